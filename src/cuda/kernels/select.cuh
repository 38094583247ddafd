// A top-k of short lines for a small k, with the results of sort.cuh. A warp holds a line in its
// registers, and finds the first element that it has not given yet, k times.
//
// The generator defines what sort.cuh needs, but for TILE and `scratch`. HELD is a multiple of 32.
#pragma once

#include "sort_keys.cuh"

constexpr int kSharedBytes = 0;

KERNEL(1) {
  a.control.release_if(kAtEntry);
  const Index line = Index(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  const Index outer = line / after(a), inner = line % after(a);
  const int lane = threadIdx.x % 32;
  a.control.wait();
  if (line >= lines(a)) return a.control.finish();

  const Item nothing{~Key(0), ~Key(0)};
  Item items[HELD / 32];
  EACH(l, HELD / 32) {
    const int i = l * 32 + lane;
    items[l] = i < along(a) ? Item{Key(i), key_at(a, outer, i, inner)} : nothing;
  }
  const auto earlier = [](Item x, Item y) { return y < x ? y : x; };
#pragma unroll 1
  for (Index rank = 0; rank < kept(a); rank++) {
    Item first[1] = {nothing};
    EACH(l, HELD / 32) first[0] = earlier(first[0], items[l]);
    fold<1, 32>(first, nullptr, earlier);
    if (lane == 0) *result_at(a, outer, rank, inner) = first[0].at;
    EACH(l, HELD / 32) items[l] = items[l].at == first[0].at ? nothing : items[l];
  }
  a.control.finish();
}
