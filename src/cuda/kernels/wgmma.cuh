// Matmul and convolution on Hopper, where wgmma reads both operands from shared memory.
//
// Beside what wgmma_pipeline.cuh needs, the generator defines:
//   SLICE_BYTES  how much of a slice can be other than zero
//   PROMOTES     each stage's sums are added in float32, since wgmma keeps few bits of e4m3's
//   sparse_wgmma(), if SPARSE
//   transposing_wgmma(), if DEPTH_MAJOR
#pragma once

#include "wgmma_pipeline.cuh"

// Multiplies a stage into sums of its own, and then adds those to the tile's in float32.
template <class T>
void add_promoted(T& tile, u32 x, u32 w) {
  Accumulator part[kSlabs][kFragments * 4];
  const u64 left = describe(SWAP ? w : x) + tile.first_mma_row(0) * 8,
            right = describe(SWAP ? x : w);
  mma_begin();
  UNROLL for (int slice = 0; slice < DEPTH; slice++) {
    UNROLL for (int k = 0; k < SLICE_BYTES / 16; k += 2) EACH(l, kSlabs)
        wgmma(part[l], left + (slice * kMmaRows + l * 64) * 8 + k,
              right + slice * kMmaColumns * 8 + k, slice + k > 0);
  }
  mma_commit();
  mma_wait<0>();
  EACH(l, kAccumulators) {
    Accumulator& sum = part[l / (kFragments * 4)][l % (kFragments * 4)];
    pin(sum);
    tile.sums[l / (kFragments * 4)][l % (kFragments * 4)] += sum;
  }
}

// Multiplies a stage of 2:4 sparse weights. An instruction takes 32 bytes of their nonzero half,
// and 64 of x.
template <class T>
void add_sparse(T& tile, Shared shared, u32 x, u32 w) {
  Pack<u32, 2> positions[kSlabs][larger(DEPTH / 2, 1)];
  UNROLL for (int pair = 0; pair < DEPTH / 2; pair++) EACH(l, kSlabs) {
    const int line = tile.mma_row(l) / 16 * DEPTH + 2 * pair + tile.lane / 16;
    positions[l][pair].template load<8>(shared_memory() + (w - shared.base) + kValueBytes +
                                        line * 128 + (tile.lane % 16 * 8 ^ line % 8 * 16));
  }
  const u64 left = describe(w) + tile.first_mma_row(0) * 8, right = describe(x);
  mma_begin();
  UNROLL for (int q = 0; q < 2 * DEPTH; q++) EACH(l, kSlabs) {
    sparse_wgmma(tile.sums[l], left + (q / 4 * TILE_N + l * 64) * 8 + q % 4 * 2,
                 right + q / 2 * TILE_M * 8 + q % 2 * 4, positions[l][q / 4].words[q / 2 % 2],
                 q % 2);
  }
  mma_commit();
  mma_wait<0>();
  tile.pin_all();
}

// One instruction's products, `k` times 16 bytes into a slice of depth-major weights.
template <class T>
void add_depth_major(T& tile, u64 x, u32 w, int k) {
  const u64 right = describe(w + k * 8 * 128, 8, 64 * 128);
  EACH(l, kSlabs) transposing_wgmma(tile.sums[l], x + tile.first_mma_row(l) * 8 + k, right);
}

// Keeps the tensor cores busy by queueing each stage's instructions before the last stage's end.
template <class T>
void multiply_overlapped(const Args& a, Shared shared, T& tile, u32 nth, int team) {
  Ring ring = Ring::after(nth * steps(a), a.control.stages);
  int previous = -1;
  if (KEPT_STEPS) barrier_wait(shared.full(a.control.stages), 0);
#pragma unroll 1
  for (int step = 0; step < steps(a); step++, ring.advance(a.control.stages)) {
    const u64 x = describe(shared.x(ring.stage)),
              w = describe(KEPT_STEPS ? shared.kept(step) : shared.w(ring.stage));
    barrier_wait(shared.full(ring.stage), ring.phase);
    mma_begin();
    constexpr int kEach = SLICE_BYTES / 32, kAll = DEPTH * kEach;
    // The stage before is freed once this many instructions are queued behind it.
    constexpr int kFirst = kIsLarge ? larger(kAll / 2, 1) : kAll;
    EACH(l, kAll) {
      const int slice = l / kEach, k = l % kEach * 2;
      if constexpr (DEPTH_MAJOR) {
        add_depth_major(tile, x + slice * TILE_M * 8, shared.w(ring.stage) + slice * TILE_N * 128,
                        k);
      } else {
        tile.template multiply<32>(x + slice * TILE_M * 8 + k, w + slice * TILE_N * 8 + k);
      }
      if (l + 1 == kFirst || l + 1 == kAll) mma_commit();
      if (l + 1 != kFirst) continue;
      mma_wait<1>();
      if (previous >= 0) shared.free(previous, tile.lane);
    }
    previous = ring.stage;
  }
  if (TEAMS > 1 && tile.lane == 0) barrier_arrive(shared.turn(team ^ 1));
  mma_wait<0>();
  tile.pin_all();
  shared.free(previous, tile.lane);
}

template <class T>
void multiply(const Args& a, Shared shared, T& tile, u32 nth, int team) {
  if constexpr (SPARSE) {
    multiply_in_turn(a, shared, tile, nth, team,
                     [&](int, u32 x, u32 w) { add_sparse(tile, shared, x, w); });
  } else if constexpr (PROMOTES) {
    multiply_in_turn(a, shared, tile, nth, team,
                     [&](int, u32 x, u32 w) { add_promoted(tile, x, w); });
  } else {
    multiply_overlapped(a, shared, tile, nth, team);
  }
}

#include "wgmma_block.cuh"
