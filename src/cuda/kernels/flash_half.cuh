// The two products of flash.cuh for float16 and bfloat16.
//
// The generator defines HOLDS_QUERIES, which says that they stay in registers. Otherwise each step
// loads them again.
#pragma once

#include "flash_tiles.cuh"

class Products {
 public:
  // The warp's rows of the tile of queries begin at `queries`.
  explicit Products(const char* queries) : query_tile_(queries) {}

  // This follows the queries' arrival.
  void prepare() {
    if constexpr (HOLDS_QUERIES)
      EACH(d, kDepth / 16) load_queries(d);
  }

  // scores = queries keys^T
  void score(Scores& scores, const char* keys) {
    const Place own(right_row_to_load(lane()), right_byte_to_load(lane()));
    EACH(slab, SLABS)
      EACH(i, KEYS / 2) scores[slab][i / 4][i % 4] = 0;
    EACH(d, kDepth / 16) {
      if (!HOLDS_QUERIES) load_queries(d);
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        RightFragments k;
        load_matrices(k, own.in(keys, j * 8, d * 32));
        EACH(slab, SLABS) mma_twice<T>(scores[slab][j], scores[slab][j + 1], queries_[slab][d], k);
      }
    }
  }

  // sums += weights values. Each 16 keys' exponentials can run beside the products of the last.
  static void add_weighted(Sums& sums, Softmax (&softmax)[SLABS], Scores& scores,
                           const char* values) {
    const Place own(row_to_load(lane()), byte_to_load(lane()));
    const u32 ones = pack(1, 1, T{});
    UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
      LeftFragment weights[SLABS];
      EACH(slab, SLABS) {
        EACH(l, 2) softmax[slab].exponentiate(scores[slab][j + l]);
        pack_weights<T>(weights[slab], scores[slab][j], scores[slab][j + 1]);
        if constexpr (MMA_TOTALS) mma(sums[slab][kSumFragments], weights[slab], ones, ones, T{});
      }
      UNROLL for (int d = 0; d < kSumFragments; d += 2) {
        RightFragments v;
        load_matrices<true>(v, own.in(values, j * 8, d * 16));
        EACH(slab, SLABS) mma_twice<T>(sums[slab][d], sums[slab][d + 1], weights[slab], v);
      }
    }
  }

 private:
  static int lane() { return threadIdx.x % 32; }

  // Loads the `d`th 16 elements of each query.
  void load_queries(int d) {
    const Place own(row_to_load(lane()), byte_to_load(lane()));
    EACH(slab, SLABS) load_matrices(queries_[slab][d], own.in(query_tile_, slab * 16, d * 32));
  }

  const char* query_tile_;
  LeftFragment queries_[SLABS][kDepth / 16];
};
