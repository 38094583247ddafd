// What the tactics of a grouped matmul share: its tiles, and how kernels find them.
#pragma once

#include "cuda/codegen/contraction.h"

namespace kiln::cuda {

inline bool is_grouped(const Step& step) { return step.op == Op::grouped_matmul; }

// The most tiles of this height that any offsets need for the rows.
Expr most_row_tiles(const Step& step, int height);
// How many they need for uneven groups, such as those that the tuner times. For cost models.
int64_t likely_row_tiles(const Step& step, int height, const Sizes& sizes);

// Defines GROUPED and the size `groups`, and what else kernels/row_groups.cuh asks for but `rows`.
void write_row_groups(Source& out, int height);

// The kernel of kernels/row_table.cuh, which fills the tactic's scratch memory.
struct RowTable {
  const Task& task;
  int height;

  // Defines `void* row_table(const Args&)`.
  void write_address(Source& out) const;
  Kernel generate(bool wide) const;
  int64_t bytes(const Sizes& sizes) const;
  Launch launch(const Kernel& kernel, const Sizes& sizes) const;
};

}  // namespace kiln::cuda
