// Products of float32 on mma.sync for tiled_mma.cuh, as accurate as plain float32.
//
// Each warp splits its fragments into parts (see float_parts.cuh). Tensor cores truncate their
// sums, so they sum only 16 terms, and those sums are added outside them. A result that is not
// finite, because an operand is not or because the scaled sum overflowed, is computed again.
//
// The generator defines x_at and w_at: see codegen/locators.h.
#pragma once

#include "float_parts.cuh"
#include "tiled_tile.cuh"

// What a lane has of 16 floats of 16 rows. A word pairs floats that lie 4 apart: the depth may be
// in any order, as long as the two operands agree.
struct Factor {
  static constexpr int kLoads = 2;
  u32 parts[kParts][4];

  template <bool IsLeft>
  static Factor of(const u32 (&loaded)[kLoads][4]) {
    Factor x;
    EACH(load, kLoads) {
      EACH(half, 2) {  // Of the rows.
        const u32* floats = loaded[load] + (IsLeft ? half : 2 * half);
        const PairOfParts pair(bit_cast<float>(floats[0]), bit_cast<float>(floats[IsLeft ? 2 : 1]));
        EACH(l, kParts) x.parts[l][IsLeft ? 2 * load + half : 2 * half + load] = pair.words[l];
      }
    }
    return x;
  }
};

inline void add_product(float (&sums)[4], const Factor& left, const Factor& right, int half) {
  float part[4] = {};
  EACH(product, kProducts) {
    const u32* words = right.parts[right_part(product)] + 2 * half;
    mma(part, left.parts[left_part(product)], words[0], words[1], bf16{});
  }
  EACH(l, 4) sums[l] += part[l];
}

inline bool is_finite(float x) { return x - x == 0; }

// A sum in float32 overflows as eager's does. Where it does not, one in float64 is closer.
inline float sum_plainly(const Args& a, const Place& place, Index row, Index column) {
  float sum = 0;
  double closer = 0;
#pragma unroll 1
  for (Index k = place.first_k; k < place.end_k; k++) {
    const float* from = x_at(a, place.batch, row, k);
    const float x = from ? *from : 0, w = *w_at(a, place.matrix, column, k);
    sum = fmaf(x, w, sum);
    closer += double(x) * w;
  }
  return is_finite(sum) ? float(closer) : sum;
}

// Makes sums of products of parts into those of the floats, for neighbouring columns of a row.
template <int N>
void complete_sums(const Args& a, const Place& place, Index row, Index column, float (&sums)[N]) {
  static_assert(LINE_TAPS == 1);
  float total = 0;  // It cannot overflow, so it is finite if all sums are.
  EACH(l, N) total += sums[l] *= kUnitOfProducts;
  if (is_finite(total) || row >= rows(a) || a.control.worst_case) return;
#pragma unroll 1
  for (int i = 0; i < N && column + i < columns(a); i++) {
    bool is_good = true;  // Registers cannot be indexed, so they are searched.
    EACH(l, N) is_good &= l != i || is_finite(sums[l]);
    if (is_good) continue;
    const float plain = sum_plainly(a, place, row, column + i);
    EACH(l, N) sums[l] = l == i ? plain : sums[l];
  }
}
