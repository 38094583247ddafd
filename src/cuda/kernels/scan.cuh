// A running sum, product, minimum or maximum along the middle axis of [before, along, after].
//
// The generator defines T, x_at, result_at, the sizes along, after and lines (before * after),
// `combine`, `identity`, and TEAM: 1, 32 or THREADS threads share a line.
#pragma once

#include "smem.h"

constexpr int kSharedBytes = kiln::smem::Scan{THREADS}.bytes();

KERNEL(1) {
  constexpr int kRun = 4;  // Elements that a thread takes at a time.
  a.control.release_if(kAtEntry);
  a.control.wait();
  const int member = threadIdx.x % TEAM, lane = threadIdx.x % 32;
  const Index line = Index(blockIdx.x) * (THREADS / TEAM) + threadIdx.x / TEAM;
  const Index i = line / after(a), k = line % after(a), length = line < lines(a) ? along(a) : 0;
  Wide<T>* const totals = reinterpret_cast<Wide<T>*>(shared_memory());
  Wide<T> carry = identity();
  for (Index first = 0; first < length; first += TEAM * kRun) {
    const Index j = first + member * kRun;
    Wide<T> x[kRun], before = carry;
    EACH(l, kRun) x[l] = j + l < length ? widen(*x_at(a, i, j + l, k)) : identity();
    EACH(l, kRun - 1) x[l + 1] = combine(x[l], x[l + 1]);
    Wide<T> total = x[kRun - 1];
    if constexpr (TEAM > 1) {
      auto from_lane = [&](int source) {
        return shuffled(total, [&](u32 word) { return __shfl_sync(~0u, word, source); });
      };
      UNROLL for (int step = 1; step < 32; step *= 2) {
        const Wide<T> earlier = from_lane(lane - step & 31);
        if (lane >= step) total = combine(earlier, total);
      }
      const Wide<T> in_warp = from_lane(lane - 1 & 31);
      total = from_lane(31);
      if constexpr (TEAM > 32) {
        __syncthreads();
        if (lane == 0) totals[member / 32] = total;
        __syncthreads();
        total = identity();
        for (int warp = 0; warp < TEAM / 32; warp++) {
          if (warp == member / 32) before = combine(carry, total);
          total = combine(total, totals[warp]);
        }
      }
      if (lane > 0) before = combine(before, in_warp);
    }
    carry = combine(carry, total);
    EACH(l, kRun) {
      if (j + l < length) *result_at(a, i, j + l, k) = narrow<T>(combine(before, x[l]));
    }
  }
  a.control.finish();
}
