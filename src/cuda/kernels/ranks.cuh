// A sort of short lines, with the results of sort.cuh. Each element counts those that come before
// it. That is more work than a sorting network does, but no step waits for another, and even one
// line spreads over many blocks.
//
// A block holds the keys of a line and ranks 32 of them, one for each lane. Its warps share the
// comparisons. The generator defines what sort.cuh needs, but for TILE and `scratch`. HELD is a
// multiple of THREADS.
#pragma once

#include "smem.h"
#include "sort_keys.cuh"

constexpr kiln::smem::Ranks kLayout{HELD, THREADS, sizeof(Key)};
constexpr int kSharedBytes = kLayout.bytes(), kWarps = THREADS / 32;

// How many of 32 keys pass the test. The sum is a float, since the comparisons keep the integer
// units busy.
template <class Test>
float count_among(const Key* keys, Test test) {
  constexpr int kAtOnce = 16 / sizeof(Key);
  float count = 0;
  EACH(run, 32 / kAtOnce) {
    Pack<Key, kAtOnce> some;
    some.load<16>(keys + run * kAtOnce);
    EACH(l, kAtOnce) {
      if (test(some[l], run * kAtOnce + l)) count += 1;
    }
  }
  return count;
}

KERNEL(1) {
  a.control.release_if(kAtEntry);
  const int runs = ceil_div(along(a), 32), own_run = blockIdx.x % runs, lane = threadIdx.x % 32;
  const Index line = blockIdx.x / runs, outer = line / after(a), inner = line % after(a);
  Key* const keys = reinterpret_cast<Key*>(shared_memory());
  a.control.wait();
  // What lies past the end comes after all else, since ties go by position.
  EACH(round, HELD / THREADS) {
    const int i = round * THREADS + threadIdx.x;
    keys[i] = i < along(a) ? key_at(a, outer, i, inner) : ~Key(0);
  }
  __syncthreads();

  const int position = own_run * 32 + lane;
  const Key own = keys[position];
  float rank[1] = {};
  for (int run = threadIdx.x / 32; run < runs; run += kWarps) {
    const Key* const others = keys + run * 32;
    if (run < own_run) {
      rank[0] += count_among(others, [&](Key key, int) { return key <= own; });
    } else if (run > own_run) {
      rank[0] += count_among(others, [&](Key key, int) { return key < own; });
    } else {
      rank[0] +=
          count_among(others, [&](Key key, int i) { return i < lane ? key <= own : key < own; });
    }
  }
  fold<32, kWarps>(rank, shared_memory() + kLayout.counts_start(),
                   [](float x, float y) { return x + y; });
  if (threadIdx.x < 32 && position < along(a) && rank[0] < kept(a))
    *result_at(a, outer, Index(rank[0]), inner) = position;
  a.control.finish();
}
