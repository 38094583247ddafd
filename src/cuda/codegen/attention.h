// What the attention kernels share on the host.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

struct Attention {
  // Unless it `joins_heads`, each head is taken for a key head, and `group` is 1.
  explicit Attention(const Step& step, bool joins_heads = true);

  // Each problem is one batch and key head, with a row for each query of each head in its group.
  Expr problems() const { return batches * key_heads; }
  Expr rows() const { return queries * group; }
  // Whether to look through the mask for the last key that it lets through.
  bool is_worth_trimming(const Sizes& sizes) const;
  // Whether each step loads a part of the mask for each row.
  bool reads_mask_by_row() const { return has_mask && !mask_by_key && !has_spans; }
  // What the mask takes in a thread that has these many keys, and slabs of 16 rows.
  int mask_registers(int step_keys, int slabs) const;
  // Whether TMA can copy the operands in these roles.
  static bool can_map(const Step& step, std::initializer_list<Role> roles, const Sizes& sizes);
  // Defines what kernels/softmax.cuh asks for.
  void write(Source& out, bool trims) const;

  Expr batches, key_heads, group, queries, keys;
  int head;
  bool has_mask, mask_by_key, adds_mask, has_spans, is_spelled;
};

}  // namespace kiln::cuda
