// The forms of a contraction whose weights take less memory than its first operand's dtype would.
//
// Codes. The b of a matmul of floats, with a batch of 1, may be i8, e4m3, or u8[1, N, K / 2] in
// which each byte holds two signed 4-bit codes, the earlier in its low half. Operand kGroups, if
// there is one, is [N, K / size, 1 or 2] in a's dtype: a scale, and perhaps an offset, for each run
// of `size` codes. A weight is code * scale + offset, rounded once to a's dtype.
//
// Sparse. A `sparse` matmul or conv of 16-bit floats may hold its N x K weights once more:
// kSparseValues is [N, K / 2], two of each four. kSparsePositions says which two, in 2 bits each,
// in the order in which tensor cores take them: see `sparse_position`.
#pragma once

#include "ir/graph.h"

namespace kiln {

constexpr size_t kGroups = 4, kSparseValues = 4, kSparsePositions = 5;

// Whether tensor cores multiply 8-bit operands of this type.
constexpr bool is_code(DType t) { return t == DType::i8 || t == DType::e4m3; }
constexpr int codes_per_element(DType a, DType b) { return a != b && b == DType::u8 ? 2 : 1; }

// How many of `weights` go into each result of a matmul or conv.
inline Expr depth_of(Op op, const Shape& weights) {
  return op == Op::conv ? numel({weights.begin() + 1, weights.end()}) : weights.back();
}

inline bool has_sparse_form(Expr columns, Expr depth) {
  return (columns * depth).constant().value_or(0) > 0 && columns % 16 == 0 && depth % 128 == 0;
}

// The word of kSparsePositions, and the bit in it, of kept value k of a column, which keeps `kept`.
// A lane of a warp has two words for each 16 columns and 64 kept values.
template <class T>
std::pair<T, T> sparse_position(T column, T k, T kept) {
  const T lane = column % 8 * 4 + k / 8 % 4, block = column / 16 * (kept / 64) + k / 64;
  return {(block * 32 + lane) * 2 + k / 32 % 2, column / 8 % 2 * 16 + k % 8 * 2};
}

}  // namespace kiln
