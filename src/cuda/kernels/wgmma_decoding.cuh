// A matmul on Hopper whose weights are quantized. TMA brings them in as they are, and each warp
// decodes those of its 16 columns in registers. Tiles are swapped: the weights are the left
// operand.
//
// Beside what wgmma_pipeline.cuh and decoding.cuh need, the generator defines:
//   BY_WARPS    mma.sync multiplies, which is quicker for few rows. Otherwise:
//   wgmma_of_registers()
#pragma once

#include "decoding.cuh"
#include "wgmma_pipeline.cuh"

static_assert(SWAP && kSlabs == 1 && TEAMS == 1);
constexpr int kTermPitch = kLayout.terms_in_column(), kTermsBytes = kLayout.terms_bytes();
constexpr int kBytesOfSlice = 128 / SPREAD;  // Of the weights that meet one slice of x.

// What a warp reads of a tile's weights. Depths count from the start of the block's share.
struct Weights {
  const Tile& tile;
  const Shared& shared;
  const u32 start = tile.rank * steps(tile.a) * DEPTH * kSlice;
  const int first_term = start / larger(GROUP, 1) * TERMS / 8 * 8;

  Operand* held_terms(int column) const {
    return reinterpret_cast<Operand*>(shared.tile - kTermsBytes) +
           (tile.mma_row(0) + column) * kTermPitch;
  }
  const char* at(u32 stage, int line, int byte) const {
    return shared_memory() + (stage - shared.base) + line * 128 + (byte ^ line % 8 * 16);
  }
  // In a stage whose weights are at `w`: `byte` bytes into those that meet `slice` of its x.
  const char* address_of(u32 w, int slice, int column, int byte) const {
    return at(w + (slice / SPREAD * TILE_N + tile.mma_row(0) + column / 8 * 8) * 128, column % 8,
              slice % SPREAD * kBytesOfSlice + byte);
  }
  template <int Count>
  void scale(int column, u32 depth, u32* pairs) const {
    if constexpr (GROUP > 0) {
      const int term = (start + depth) / larger(GROUP, 1) * TERMS;
      apply_terms<true, Count>(held_terms(column) + (term - first_term), pairs);
    }
  }
};

inline void prepare(const Shared& shared, const Tile& tile, const Place& place) {
  if constexpr (GROUP > 0) {
    const Weights weights{tile, shared};
    const Args& a = tile.a;
    // Rows without a matrix take the zeros that follow the last term.
    const bool has_terms = place.has_matrix(a);
    __syncwarp();
    fetch_terms<16, larger(HELD_TERMS, 1), kTermPitch, 32>(
        a, weights.held_terms(0), place.column + tile.mma_row(0),
        has_terms ? weights.first_term : kTerms, has_terms ? place.matrix() * columns(a) : 0);
  }
}

// mma.sync lets the depth be in any order, so each lane takes 16 neighbouring weights of a slice.
// Lanes take their columns in bit-reversed order, which keeps them to different banks.
class ByWarps {
 public:
  ByWarps(Tile& tile, const Shared& shared) : tile_(tile), weights_{tile, shared} {}

  void add(int step, u32 x, u32 w) {
    UNROLL for (int slice = 0; slice < DEPTH; slice++) {
      u32 pairs[2][8];
      UNROLL for (int half = 0; half < 2; half++) {
        Pack<u8, kBytesOfSlice / 4> run;
        run.load<sizeof run>(weights_.address_of(w, slice, column_ + 8 * half, part_ * sizeof run));
        EACH(l, run.kWords) decode<true>(run.words[l], pairs[half] + l * kPairsInWord);
        weights_.scale<8>(column_ + 8 * half, (step * DEPTH + slice) * kSlice + part_ * 16,
                          pairs[half]);
      }
      UNROLL for (int i = 0; i < 2 * kFragments; i++) {
        Pack<u32, 4> eight;
        eight.load<16>(
            weights_.at(x + (slice * TILE_M + i / 2 * 8) * 128, row_, part_ * 32 + i % 2 * 16));
        EACH(l, 2) {
          const int k = i % 2 * 4 + l * 2;
          const u32 left[4] = {pairs[0][k], pairs[1][k], pairs[0][k + 1], pairs[1][k + 1]};
          mma(sums_[i / 2][l], left, eight.words[2 * l], eight.words[2 * l + 1], Operand{});
        }
      }
    }
  }

  void finish() {
    EACH(l, 4 * kFragments) {
      const float sum = sums_[l / 4][0][l % 4] + sums_[l / 4][1][l % 4];
      tile_.sums[0][l] = __shfl_sync(~0u, sum * kUnitOfSums, column_ * 4 + part_);
    }
  }

 private:
  Tile& tile_;
  const Weights weights_;
  const int part_ = tile_.lane % 4, quad_ = tile_.lane / 4;
  const int column_ = quad_ % 2 * 4 + (quad_ & 2) + quad_ / 4;
  // Lanes that have no row read row 0, which is a broadcast and so costs no extra access.
  const int row_ = quad_ < rows(tile_.a) ? quad_ : 0;
  float sums_[kFragments][2][4] = {};  // Two chains hide the latency of mma.
};

// wgmma fixes the order of the depth, so each lane picks its pairs from all the weights. One slice
// is decoded while the one before it is multiplied.
class ByWarpgroups {
 public:
  ByWarpgroups(Tile& tile, const Shared& shared) : tile_(tile), weights_{tile, shared} {}

  void add(int step, u32 x, u32 w) {
    u32 left[2][4][4];
    UNROLL for (int slice = 0; slice < DEPTH; slice++) {
      UNROLL for (int half = 0; half < 2; half++) {
        const int column = tile_.lane / 4 + 8 * half;
        u32 pairs[8];
        EACH(l, kBytesOfSlice / 16)
          decode<true>(own_word(weights_.address_of(w, slice, column, l * 16)),
                       pairs + l * kPairsInWord);
        EACH(l, 2)
          weights_.scale<4>(column, (step * DEPTH + slice) * kSlice + l * 32, pairs + 4 * l);
        EACH(l, 8) pin(left[slice % 2][l / 2][l % 2 * 2 + half] = pairs[l]);
      }
      if (slice > 0) wait_for(left[(slice + 1) % 2]);
      mma_begin();
      EACH(l, 4)
        wgmma_of_registers(tile_.sums[0], left[slice % 2][l],
                           describe(x) + slice * TILE_M * 8 + l * 2);
      mma_commit();
    }
    wait_for(left[(DEPTH + 1) % 2]);
  }

  void finish() {
    EACH(l, 4 * kFragments) tile_.sums[0][l] *= kUnitOfSums;
  }

 private:
  // Of each four pairs of weights, the lane takes pair lane % 4.
  u32 own_word(const char* sixteen_bytes) const {
    Pack<u32, 4> all;
    all.load<16>(sixteen_bytes);
    const u32 bytes =
        kSame<Weight, u8> ? 0x40 + tile_.lane % 4 * 0x11 : 0x10 + tile_.lane % 4 * 0x22;
    return permute(permute(all.words[0], all.words[1], bytes),
                   permute(all.words[2], all.words[3], bytes), 0x5410);
  }
  void wait_for(u32 (&in_use)[4][4]) {
    mma_wait<0>();
    tile_.pin_all();
    EACH(l, 16) pin(in_use[l / 4][l % 4]);
  }

  Tile& tile_;
  const Weights weights_;
};

inline void multiply(const Args& a, Shared shared, Tile& tile, u32 nth, int team) {
  if (GROUP > 0) wait_for_copies<0>(), __syncwarp();
  typename Choose<BY_WARPS, ByWarps, ByWarpgroups>::Type product(tile, shared);
  multiply_in_turn(a, shared, tile, nth, team, [&](int step, u32 x, u32 w) {
    product.add(step, x, w);
    // The stage is about to be freed. Unlike wgmma, mma.sync has no wait that ends its reads.
    if (BY_WARPS) fence_for_copies();
    __syncwarp();
  });
  product.finish();
}

#include "wgmma_block.cuh"
