// The two products of flash.cuh for float32, on tensor cores.
//
// Each operand is split into a high and a low TF32 part, and three products of parts are summed
// ("3xTF32", as in eager's fused kernel). Tensor cores cut their sums off rather than round them,
// so the small products have a sum of their own, and each step's sums are added up outside.
//
// The generator defines TF32, which says that the high parts are enough.
#pragma once

#include "flash_tiles.cuh"

static_assert(SLABS == 1 && !kSwizzles);

// Both parts are rounded. Cutting them off would be a fifth faster, but its bias makes the result's
// error up to 1.4 times that of float32 matmuls.
template <int N>
struct Parts {
  u32 high[N], low[N];

  explicit Parts(const u32 (&words)[N]) {
    EACH(l, N) {
      const float x = bit_cast<float>(words[l]);
      const u32 half = fabsf(x) < 0x1p127f ? 0x1000 : 0;  // The largest would round to infinity.
      high[l] = (words[l] + half) & 0xffffe000;
      low[l] = bit_cast<u32>(x - bit_cast<float>(high[l])) + half;  // mma ignores the last 13 bits.
    }
  }
};

struct SplitSum {
  SumFragment large = {}, small = {};

  // The right operand is words `first` and `first + 1`.
  template <int N>
  void add_product(const Parts<4>& left, const Parts<N>& right, int first = 0) {
    if constexpr (!TF32) {
      mma(small, left.low, right.high[first], right.high[first + 1], f32{});
      mma(small, left.high, right.low[first], right.low[first + 1], f32{});
    }
    mma(large, left.high, right.high[first], right.high[first + 1], f32{});
  }
  // The low part of an infinity means nothing.
  float operator[](int i) const {
    return large[i] - large[i] == 0 ? large[i] + small[i] : large[i];
  }
};

class Products {
 public:
  // The warp's rows of the tile of queries begin at `queries`.
  explicit Products(const char* queries) : query_tile_(queries) {}

  void prepare() const {}

  // scores = queries keys^T
  void score(Scores& scores, const char* keys) const {
    const int lane = threadIdx.x % 32;
    const Place of_query(row_to_load(lane), byte_to_load(lane));
    const Place of_key(right_row_to_load(lane), right_byte_to_load(lane));
    SplitSum sums[KEYS / 8];
    EACH(d, HEAD / 8) {
      LeftFragment q;
      load_matrices(q, of_query.in(query_tile_, 0, d * 32));
      const Parts<4> left(q);
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        RightFragments k;
        load_matrices(k, of_key.in(keys, j * 8, d * 32));
        const Parts<4> right(k);
        EACH(l, 2) sums[j + l].add_product(left, right, 2 * l);
      }
    }
    EACH(l, KEYS / 2) scores[0][l / 4][l % 4] = sums[l / 4][l % 4];
  }

  // sums += weights values. A lane has the weights of two neighbouring keys, where mma expects keys
  // that lie four apart. So it takes the same two keys' values.
  static void add_weighted(Sums& sums, Softmax (&softmax)[1], Scores& scores, const char* values) {
    constexpr int kAtOnce = smaller(HEAD / 8, 8), kRow = kPitch / 4;
    const u32* const own =
        reinterpret_cast<const u32*>(values) + place_in_quad() * 2 * kRow + quad_of_lane();
    EACH(j, KEYS / 8) softmax[0].exponentiate(scores[0][j]);
    UNROLL for (int first = 0; first < HEAD / 8; first += kAtOnce) {
      SplitSum step[kAtOnce];
      EACH(j, KEYS / 8) {
        LeftFragment w;
        EACH(l, 4) w[l] = bit_cast<u32>(scores[0][j][l % 2 * 2 + l / 2]);
        const Parts<4> left(w);
        EACH(d, smaller(kAtOnce, HEAD / 8 - first)) {
          const u32* v = own + j * 8 * kRow + (first + d) * 8;
          step[d].add_product(left, Parts<2>({v[0], v[kRow]}));
        }
      }
      EACH(l, smaller(kAtOnce, HEAD / 8 - first) * 4)
        sums[0][first + l / 4][l % 4] += step[l / 4][l % 4];
    }
  }

 private:
  const char* query_tile_;
};
