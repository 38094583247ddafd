// What the attention kernels share on the host.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

struct Attention {
  static constexpr int kMostColumns = 256;

  // Unless it `joins_heads`, each head is taken for a key head, and `group` is 1.
  explicit Attention(const Step& step, bool joins_heads = true);

  // Each problem is one batch and key head, with a row for each query of each head in its group.
  Expr problems() const { return batches * key_heads; }
  Expr rows() const { return queries * group; }
  // A block's registers hold the sums of only so many columns, so a large head is cut in two.
  int parts() const { return head > kMostColumns ? 2 : 1; }
  int columns() const { return head / parts(); }
  // Whether wgmma should add up the weights. With more columns their additions are hidden anyway.
  bool wants_wgmma_totals() const { return head <= 128; }
  // Whether to look through the mask for the last key that it lets through.
  bool is_worth_trimming(const Sizes& sizes) const;
  // Whether each step loads a part of the mask for each row.
  bool reads_mask_by_row() const { return has_mask && !mask_by_key && !has_spans; }
  // What the mask takes in a thread that has these many keys, and slabs of 16 rows.
  int mask_registers(int step_keys, int slabs) const;
  // Whether TMA can copy the operands in these roles.
  static bool can_map(const Step& step, std::initializer_list<Role> roles, const Sizes& sizes);
  // Defines what kernels/softmax.cuh asks for.
  void write(Source& out, bool trims, bool mma_totals) const;
  // Defines the products that kernels/wgmma_flash_rows.cuh asks for.
  void write_wgmmas(Source& out, int step_keys, bool holds_queries, bool mma_totals) const;
  // Defines `partials`, which gives the scratch memory if it `is_used`.
  static void write_partials(Source& out, bool is_used);

  Expr batches, key_heads, group, queries, keys;
  int head;
  bool has_mask, mask_by_key, adds_mask, has_spans, is_spelled;
};

// Whether the GPU has a kernel for a head above kMostColumns that beats matmuls around a softmax.
bool has_kernel_for_large_head(const Architecture& architecture, DType dtype, int64_t head);

}  // namespace kiln::cuda
