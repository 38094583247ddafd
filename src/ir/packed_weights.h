// The forms of a matmul or conv whose weights take less memory than the dtype of x would.
//
// Quantized weights. In a matmul of floats with a batch of 1, w may be i8, e4m3, or u8[1, N, K / 2]
// in which each byte holds two signed 4-bit values, the earlier in its low half. The optional
// operand `group_scales` is [N, K / size, 1 or 2] in the dtype of x: a scale, and perhaps an
// offset, for each run of `size` values. A weight is value * scale + offset, rounded once to that
// dtype.
//
// The weights of a grouped matmul may be quantized likewise. They always have `group_scales`, which
// come before the offsets. Those are [G * N, K / size, 1 or 2], and `size` is a multiple of 32.
//
// Sparse weights. A `sparse` matmul or conv of 16-bit floats may hold its N x K weights a second
// time. `sparse_values` is [N, K / 2], two of each four. `sparse_positions` says which two, in 2
// bits each, in the order in which tensor cores take them: see `sparse_position`.
#pragma once

#include "ir/graph.h"

namespace kiln {

// Whether this is one of the 8-bit types that tensor cores multiply.
constexpr bool is_quantized(DType t) { return t == DType::i8 || t == DType::e4m3; }
// How many weights one element of w holds.
constexpr int weights_per_element(DType x, DType w) { return x != w && w == DType::u8 ? 2 : 1; }

// How many of `weights` go into each result of a matmul or conv.
inline Expr depth_of(Op op, const Shape& weights) {
  return op == Op::conv ? numel({weights.begin() + 1, weights.end()}) : weights.back();
}

inline bool has_sparse_form(Expr columns, Expr depth) {
  return (columns * depth).constant().value_or(0) > 0 && columns % 16 == 0 && depth % 128 == 0;
}

// The word of `sparse_positions` and the bit in it for value k of the `kept` that a column keeps.
// A lane of a warp has two words for each 16 columns and 64 kept values.
template <class T>
std::pair<T, T> sparse_position(T column, T k, T kept) {
  const T lane = column % 8 * 4 + k / 8 % 4, block = column / 16 * (kept / 64) + k / 64;
  return {(block * 32 + lane) * 2 + k / 32 % 2, column / 8 % 2 * 16 + k % 8 * 2};
}

}  // namespace kiln
