// The end of a matmul or convolution: scale and bias, then the generated pointwise `Tail`.
//
// The generator defines the types Operand and Result; the sizes batches, rows, columns and depth;
// bias_at and scale_at; Tail, whose `load` and `finish` take TAIL_WIDTH columns of one row; and the
// Factors of those columns. GAPS says that some zeros of the filters are only filling, which must
// not turn an infinite input into NaN. `term` is then one product of a sum, or 0 at such a gap.
#pragma once

using Sum = Wide<Result>;
using Accumulator = typename Choose<kSame<Operand, i8>, i32, Sum>::Type;
constexpr bool kHasAffine = HAS_BIAS || HAS_SCALE;

inline Index result_column(const Args& a, Index batch, Index column) {
  return CONVOLVES ? batch * columns(a) + column : column;
}

struct alignas(2 * sizeof(Sum)) Affine {
  Sum scale, bias;

  static Affine of(const Args& a, Index batch, Index column) {
    Affine x{1, 0};
    if (column >= columns(a)) return x;
    if constexpr (HAS_SCALE) x.scale = widen(*scale_at(a, result_column(a, batch, column)));
    if constexpr (HAS_BIAS) x.bias = widen(*bias_at(a, result_column(a, batch, column)));
    return x;
  }
  Sum operator()(Sum x) const {
    if (HAS_SCALE) x = fn::mul(x, scale);
    return HAS_BIAS ? fn::add(x, bias) : x;
  }
};

// Tensor cores multiply a gap in the filters like any weight, which matters only if it makes the
// sum NaN. So each sum in `x` that is NaN is computed again, one term at a time.
template <int N>
void sum_again_without_gaps(const Args& a, Index batch, Index row, Index column, Sum (&x)[N]) {
  bool any = false;
  EACH(l, N) any |= x[l] != x[l];
  if (!any || row >= rows(a) || a.control.worst_case) return;
#pragma unroll 1
  for (int i = 0; i < N && column + i < columns(a); i++) {
    bool is_nan = false;
    EACH(l, N) is_nan |= l == i && x[l] != x[l];
    if (!is_nan) continue;
    Sum sum = 0;
#pragma unroll 1
    for (Index k = 0; k < depth(a); k++) sum += term(a, batch, row, column + i, k);
    sum = Affine::of(a, batch, column + i)(sum);
    EACH(l, N) x[l] = l == i ? sum : x[l];
  }
}

// What a thread passes through the epilogue at a time: neighbouring columns of one row, from a
// multiple of kColumns on. They may lie past the edge.
struct Piece {
  static constexpr int kColumns = GATED ? 16 : 8, kTails = 8 / TAIL_WIDTH;
  Tail tails[kTails];

  static Index first_vector(const Args& a, Index batch, Index column) {
    return quotient<Index>(result_column(a, batch, column), kColumns / kTails);
  }
  // What pieces of the same columns share.
  struct Columns {
    Factors factors[kTails];
    Columns(const Args& a, Index batch, Index column) {
      EACH(l, kTails) {
        if (column + l * TAIL_WIDTH < columns(a))
          factors[l].load(a, first_vector(a, batch, column) + l);
      }
    }
  };

  template <class Visit>
  void each_tail(const Args& a, Index batch, Index row, Index column, Visit visit) {
    const Index result_row = CONVOLVES ? row : batch * rows(a) + row;
    const Index first = first_vector(a, batch, column);
    EACH(l, kTails) {
      if (row < rows(a) && column + l * TAIL_WIDTH < columns(a)) visit(l, result_row, first + l);
    }
  }
  // Loads the epilogue's operands, such as a residual. It may come long before `finish`, but not
  // before the dependency wait.
  void load(const Args& a, Index batch, Index row, Index column) {
    each_tail(a, batch, row, column, [&](int i, Index r, Index v) { tails[i].load(a, r, v); });
  }
  // If a side job WATCHES a store, `watch` is given its values as they lie in memory.
  template <class Watch>
  void finish(const Args& a, Index batch, Index row, Index column, const Wide<Result>* x,
              const Columns& shared, Watch watch) {
    Sum mended[kColumns];
    if constexpr (GAPS) {
      EACH(l, kColumns) mended[l] = x[l];
      sum_again_without_gaps(a, batch, row, column, mended);
      x = mended;
    }
    each_tail(a, batch, row, column, [&](int i, Index r, Index v) {
      Sum stored[TAIL_WIDTH];
      tails[i].finish(a, r, v, x + i * TAIL_WIDTH, shared.factors[i], stored);
      if constexpr (WATCHES) watch(stored);
    });
  }
  void finish(const Args& a, Index batch, Index row, Index column, const Wide<Result>* x,
              const Columns& shared) {
    finish(a, batch, row, column, x, shared, [](const Sum*) {});
  }
  void finish(const Args& a, Index batch, Index row, Index column, const Wide<Result>* x) {
    finish(a, batch, row, column, x, Columns(a, batch, column));
  }
};
