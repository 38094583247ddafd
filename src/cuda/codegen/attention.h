// What the attention kernels share on the host.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

struct Attention {
  explicit Attention(const Step& step);

  // Each problem is one batch and key head, with a row for each query of each head in its group.
  Expr problems() const { return batches * key_heads; }
  Expr rows() const { return queries * group; }
  // Whether to look through the mask for the last key that it lets through.
  bool is_worth_trimming(const Sizes& sizes) const;
  // What the mask takes in a thread that has these many keys, and slabs of 16 rows.
  int mask_registers(int step_keys, int slabs) const;
  // Defines what kernels/softmax.cuh asks for.
  void write(Source& out, bool trims) const;

  Expr batches, key_heads, group, queries, keys;
  int head;
  bool has_mask, mask_by_key, adds_mask, is_spelled;
};

}  // namespace kiln::cuda
