// A layer or RMS norm between two matmuls. The factor r of a row commutes with the second:
//
//   ((x - mean) r gamma + beta) w + bias  =  r ((x gamma) w) - r mean (gamma w) + (beta w + bias)
//
// So the first can store x gamma and each row's sums, and the second can finish in its epilogue.
// That pays only for a few rows. For more, it takes longer than the norm's own kernel.
#pragma once

#include "plan/plan.h"

namespace kiln {

struct RowNorm {
  // A vector of float32 that is computed from the weights, and where its parts begin. In a run it
  // has the last slot.
  struct Prepared {
    // For float16, which x gamma could overflow or underflow: the largest size of gamma, by which
    // it is then divided, and the least mean square of a row for which x gamma keeps its bits.
    Expr limits;
    Expr gamma_products, bias;  // For each column: gamma w, and beta w + bias.
    Expr size;
  };

  int store = kNone;    // In the first matmul's epilogue: that of x.
  Operand x;            // [rows, depth]
  Operand gamma, beta;  // Either may be empty.
  bool centres = false;
  Scalar epsilon;
  int64_t depth = 0, columns = 0;  // Of the second matmul.

  bool scales_gamma() const { return gamma && x.dtype == DType::f16; }
  bool has_column_terms() const { return centres || beta; }
  bool needs_preparing() const { return scales_gamma() || has_column_terms(); }
  Prepared prepared() const;
};

// `parts` share their slots. They are the two matmuls, and the norm is the second's prologue.
std::optional<RowNorm> match_row_norm(std::span<const Step> parts);

// A step that writes `norm.prepared()` to the buffer `to`. `second` is the last of those parts.
Step preparation_of(const RowNorm& norm, const Step& second, int to);

}  // namespace kiln
