// Kernels take weights with the depth innermost, so other weights are packed at load. Live weights
// and inputs would be packed in each call, and a grouped matmul may need only a few of its
// matrices. So it reads those as [G, K, N], where they lie.
#pragma once

#include "ir/graph.h"

namespace kiln {

// Whether the grouped matmul reads its weights with the columns innermost.
inline bool reads_depth_major(const Node& grouped, bool live_weights) {
  Value w = grouped.operand(Role::w), given = w->op == Op::view ? w->in[0] : w;
  const bool changes = given->op == Op::input || (given->op == Op::weight && live_weights);
  if (!changes || w->rank() != 3 || w->dtype != grouped.operand(Role::x)->dtype) return false;
  const Index axes = axes_of(w->shape);
  const Expr address = dot(w == given ? axes : w->index, dense_strides(given->shape, given->axes));
  const auto affine = as_affine(address, axes);
  return affine && affine->strides[1] == 1 && affine->strides[2] != 0;
}

}  // namespace kiln
