// What a warpgroup of Hopper's attention kernels does for its 64 rows in each step. It takes the
// softmax of one step while the values of the one before are multiplied.
//
// Keys and values lie in shared memory as [slice][key][128 bytes]. Beside what softmax.cuh needs,
// the generator defines:
//   GROUPS, KEYS      warpgroups that multiply, and keys in a step
//   score(), weigh()  wgmma for the two products
#pragma once

#include "softmax.cuh"

constexpr int kSlices = ceil_div(HEAD, 64), kDepthSteps = ceil_div(HEAD, 16);
constexpr int kSliceBytes = KEYS * 128, kTileBytes = kSlices * kSliceBytes;

template <class V, int N>
void pin_all(V (&x)[N][4]) {
  EACH(l, N * 4) pin(x[l / 4][l % 4]);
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
  float sums[HEAD / 8][4] = {}, scores[KEYS / 8][4], shrink[2];
  u32 weights[KEYS / 16][4];

  // `queries[d]` is wgmma's left operand for the `d`th 16 elements.
  template <class Queries>
  void start_scores(const Queries& queries, u32 keys) {
    const u64 tile = describe(keys);
    EACH(d, kDepthSteps) score(scores[0], queries[d], at_depth(tile, d, kSliceBytes), d > 0);
    mma_commit();
  }
  void start_sums(u32 values) {
    const u64 tile = describe(values, 8, kSliceBytes);
    EACH(l, KEYS / 16) weigh(sums[0], weights[l], tile + l * 128);
    mma_commit();
  }

  // This follows the wait for the scores. ptxas would move the wait for the sums above it, unless a
  // loop lies between the two, such as that of a barrier's wait.
  void exponentiate(const Args& a, Index first_key) {
    pin_all(scores);
    softmax.hide(a, scores, masks, first_key);
    softmax.add(scores, shrink);
    pin_all(scores);
  }

  void wait_for_sums() {
    mma_wait<0>();
    pin_all(sums);
    pin_all(weights);
  }
  void shrink_sums() {
    // Late steps seldom find a larger score.
    if (__all_sync(~0u, shrink[0] == 1 && shrink[1] == 1)) return;
    EACH(l, HEAD / 2) sums[l / 4][l % 4] *= shrink[l % 4 / 2];
  }
  void take_weights() {
    EACH(l, KEYS / 16) pack_weights<T>(weights[l], scores[2 * l], scores[2 * l + 1]);
    pin_all(weights);
    pin_all(sums);
  }
};
