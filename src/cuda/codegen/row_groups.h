// What the tactics of a grouped matmul share: its tiles, and how kernels find them.
#pragma once

#include "cuda/codegen/contraction.h"
#include "plan/row_gather.h"

namespace kiln::cuda {

inline bool is_grouped(const Step& step) { return step.op == Op::grouped_matmul; }

// Whether a grouped matmul's weights have their columns innermost: see ir/depth_major.h.
inline bool is_depth_major(const Step& step) {
  const Operand& w = step.operand(Role::w);
  return is_grouped(step) && w.strides.back() != 1 && w.shape.back() != 1;
}

// The most tiles of this height that any offsets need for the rows.
Expr most_row_tiles(const Step& step, int height);
// How many they need for uneven groups, such as those that the tuner times. For cost models.
int64_t likely_row_tiles(const Step& step, int height, const Sizes& sizes);

// Defines GROUPED and the size `groups`, and what else kernels/row_groups.cuh asks for but `rows`.
void write_row_groups(Source& out, int height);
// Defines what kernels/gathered_rows.cuh asks for.
void write_row_gather(Source& out, const RowGather& gather);

}  // namespace kiln::cuda
