// Ends persistent_flash.cuh's attention where the clusters shared the last tiles: joins the pieces
// of each. It has that kernel's grid, and each thread joins what the same thread of the others
// left.
#pragma once

#include "flash_schedule.cuh"

constexpr int kSharedBytes = 0;

KERNEL(1) {
  const Schedule schedule{a};
  const u32 tile = schedule.own, steps = schedule.steps(), share = schedule.share;
  const int warp = threadIdx.x / 32;
  a.control.wait();
  if (tile < schedule.tail) {
    Softmax softmax;
    float sums[Partial::kSums][4] = {};
#pragma unroll 1
    for (u32 cluster = tile * steps / share; cluster * share < (tile + 1) * steps; cluster++) {
      const Partial partial(a, tile, cluster, warp);
      const float4 state = partial[Partial::kSums];
      const float peaks[2] = {state.x, state.y}, totals[2] = {state.z, state.w};
      float shrink[2], weight[2];
      EACH(half, 2) {
        const float top = fmaxf(softmax.peak[half], peaks[half]);
        shrink[half] = Softmax::rescaling(softmax.peak[half], top);
        weight[half] = Softmax::rescaling(peaks[half], top);
        softmax.peak[half] = top;
        softmax.total[half] = softmax.total[half] * shrink[half] + totals[half] * weight[half];
      }
      EACH(l, Partial::kSums) {
        const float4 x = partial[l];
        const float more[4] = {x.x, x.y, x.z, x.w};
        EACH(i, 4) sums[l][i] = sums[l][i] * shrink[i / 2] + more[i] * weight[i / 2];
      }
    }
    const Rows rows = schedule.rows(schedule.full_rounds * schedule.clusters + tile);
    store_result(rows, warp * 16, softmax, sums);
  }
  a.control.finish();
}
