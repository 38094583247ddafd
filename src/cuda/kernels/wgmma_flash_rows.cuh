// What a warpgroup of Hopper's attention kernels does for its 64 rows in each step. It takes the
// softmax of one step while the values of the one before are multiplied.
//
// Keys and values lie in shared memory as [slice][key][128 bytes]. Beside what softmax.cuh needs,
// the generator defines:
//   GROUPS, KEYS      warpgroups that multiply, and keys in a step
//   score(), weigh()  wgmma for the two products
//   JOINED            with MMA_TOTALS, the last columns that `weigh` leaves out: 0 or a slice's 64
//   weigh_and_add()   wgmma for those and 8 columns of ones, which give the totals
#pragma once

#include "softmax.cuh"

constexpr int kSlices = ceil_div(kColumns, 64), kDepthSteps = ceil_div(kColumns, 16);
constexpr int kSliceBytes = KEYS * 128, kTileBytes = kSlices * kSliceBytes;

template <class V, int N>
void pin_all(V (&x)[N][4]) {
  EACH(l, N * 4) pin(x[l / 4][l % 4]);
}

// Fills a slice for 16 keys with ones. It has to lie after all values.
inline void fill_with_ones(char* slice) {
  for (int i = threadIdx.x; i < 16 * 32; i += THREADS)
    reinterpret_cast<u32*>(slice)[i] = pack(1, 1, T{});
  fence_for_copies();
}

// The descriptor of the `d`th 16 elements of each row of a tile.
inline u64 at_depth(u64 tile, int d, int slice_bytes) {
  return tile + d / 4 * (slice_bytes / 16) + d % 4 * 2;
}

struct HeldQueries {
  u32 words[kDepthSteps][4];
  const u32* operator[](int d) const { return words[d]; }
};

struct Warpgroup {
  Softmax softmax;
  Softmax::Masks<KEYS / 8> masks;
  float sums[kColumns / 8 + MMA_TOTALS][4] = {}, scores[KEYS / 8][4], shrink[2];
  bool shrinks;
  u32 weights[KEYS / 16][4];

  // `queries[d]` is wgmma's left operand for the `d`th 16 elements.
  template <class Queries>
  void start_scores(const Queries& queries, u32 keys) {
    const u64 tile = describe(keys);
    EACH(d, kDepthSteps) score(scores[0], queries[d], at_depth(tile, d, kSliceBytes), d > 0);
    mma_commit();
  }
  void start_sums(u32 values, u32 ones) {
    const u64 tile = describe(values, 8, kSliceBytes);
    // The ones are described as the slice after the last. As the keys go on, they stay in place.
    const u32 last = values + (kSlices - 1) * kSliceBytes;
    const u64 with_ones = JOINED ? describe(last, 8, ones - last) : describe(ones);
    constexpr int kNextKeys = JOINED ? 128 - (128 << 16) : 0;
    EACH(l, KEYS / 16) {
      if constexpr (JOINED < kColumns) weigh(sums[0], weights[l], tile + l * 128);
      if constexpr (MMA_TOTALS)
        weigh_and_add(sums[(kColumns - JOINED) / 8], weights[l], with_ones + l * kNextKeys);
    }
    mma_commit();
  }

  // This follows the wait for the scores. ptxas would move the wait for the sums above it, unless a
  // loop lies between the two, such as that of a barrier's wait.
  void exponentiate(const Args& a, Index first_key, bool is_first = false) {
    pin_all(scores);
    softmax.hide(a, scores, masks, first_key);
    shrinks = is_first || __any_sync(~0u, softmax.is_outgrown(scores));
    if (shrinks) softmax.raise_peaks(scores, shrink);
    EACH(l, KEYS / 8) softmax.exponentiate(scores[l]);
    pin_all(scores);
  }

  void wait_for_sums() {
    mma_wait<0>();
    pin_all(sums);
    pin_all(weights);
  }
  void shrink_sums() {
    if (shrinks) rescale(sums, shrink);
  }
  void take_weights() {
    EACH(l, KEYS / 16) pack_weights<T>(weights[l], scores[2 * l], scores[2 * l + 1]);
    pin_all(weights);
    pin_all(sums);
  }
};
