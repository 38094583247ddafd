// The passes. Each is in the file of its name, which says what it is for.
#pragma once

#include "passes/match.h"
#include "passes/pipeline.h"

namespace kiln::passes {

Graph simplify(const Graph&, const PassOptions&);
Graph bound_integers(const Graph&, const PassOptions&);
Graph count_at_once(const Graph&, const PassOptions&);
Graph undo_permutations(const Graph&, const PassOptions&);
Graph expand_short_sorts(const Graph&, const PassOptions&);
Graph recognize_attention(const Graph&, const PassOptions&);
Graph tighten_attention(const Graph&, const PassOptions&);
Graph drop_unread(const Graph&, const PassOptions&);
Graph lower_precision(const Graph&, const PassOptions&);
Graph decompose_attention(const Graph&, const PassOptions&);
Graph find_spans(const Graph&, const PassOptions&);
Graph decompose_recurrences(const Graph&, const PassOptions&);
Graph hoist_multipliers(const Graph&, const PassOptions&);
Graph fuse_dequantize(const Graph&, const PassOptions&);
Graph pack_sparse(const Graph&, const PassOptions&);
Graph fold_affine(const Graph&, const PassOptions&);
Graph derive_statistics(const Graph&, const PassOptions&);
Graph fold_upsampling(const Graph&, const PassOptions&);
Graph scale_filters(const Graph&, const PassOptions&);
Graph reshape_contractions(const Graph&, const PassOptions&);
Graph order_columns(const Graph&, const PassOptions&);
Graph align_columns(const Graph&, const PassOptions&);
Graph interleave_gates(const Graph&, const PassOptions&);
Graph merge_siblings(const Graph&, const PassOptions&);
Graph pair_rotations(const Graph&, const PassOptions&);
Graph split_reductions(const Graph&, const PassOptions&);
Graph split_scans(const Graph&, const PassOptions&);
Graph mark_exact(const Graph&, const PassOptions&);

// What `simplify` makes of x, a value of `b` whose operands are simple already.
Value simplified(Builder& b, Value x);

// Whether attention on operands of this dtype will run as one kernel.
bool is_fused(const PassOptions& options, DType dtype, Expr head, Expr value_head);

// The operands of a matmul or conv. All but the first two may be null.
struct ContractionOperands {
  Value x = nullptr, w = nullptr, bias = nullptr, scale = nullptr;
  Value group_scales = nullptr, sparse_values = nullptr, sparse_positions = nullptr;
};
// A matmul or conv with the op, dtype and attributes of `model`.
Value contraction_like(Builder& b, const Node& model, Shape shape, ContractionOperands operands);

}  // namespace kiln::passes
