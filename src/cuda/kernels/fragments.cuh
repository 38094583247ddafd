// The operands of mma.sync: which lane holds which elements, and how a warp loads them from shared
// memory. One instruction adds left[16 x 16] right[8 x 16]^T to sums[16 x 8], for 16-bit elements.
#pragma once

// A lane's part of each operand. A word holds two neighbouring elements of a row.
using LeftFragment = u32[4];
using RightFragments = u32[4];  // Two fragments, for 16 columns of the result.
using SumFragment = float[4];

// A quad is four neighbouring lanes. Quad q holds rows q and q + 8 of a SumFragment, which are its
// halves 0 and 1, and each of its lanes holds two neighbouring columns.
inline int quad_of_lane() { return threadIdx.x % 32 / 4; }
inline int place_in_quad() { return threadIdx.x % 4; }

// For element i of a SumFragment.
constexpr int half_of(int i) { return i / 2; }
constexpr int column_in_pair(int i) { return i % 2; }

// Multiplies one fragment of the left operand with both of the right.
template <class T>
void mma_twice(SumFragment& first, SumFragment& second, const LeftFragment& left,
               const RightFragments& right) {
  mma(first, left, right[0], right[1], T{});
  mma(second, left, right[2], right[3], T{});
}

// ldmatrix loads a 16 x 16 block of 16-bit elements, of which each lane addresses 8. For a left
// operand, or a transposed right one, those are at this row and byte of the block.
inline int row_to_load(int lane) { return lane % 16; }
inline int byte_to_load(int lane) { return lane / 16 * 16; }
// The same for a right operand, which has a row for each column of the result.
inline int right_row_to_load(int lane) { return lane % 8 + lane / 16 * 8; }
inline int right_byte_to_load(int lane) { return lane / 8 % 2 * 16; }
