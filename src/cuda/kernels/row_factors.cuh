// The side job of the matmul after a layer or RMS norm: see plan/row_norm.h. It multiplies x gamma,
// and applies each row's mean and factor to the sums. The columns' scales are then gamma w.
//
// Rounding x gamma costs no more than rounding the norm's result does, unless a row's mean is large
// beside its spread, or the row is too small for float16. A warp that has such a row, or a sum that
// is not finite, computes its sums again as eager does, with mma.sync and straight from memory.
//
// The generator defines:
//   PARTS, sums_at()       as for row_sums.cuh. The rows of a part are padded to an even number.
//   CENTRES, EPSILON       CENTRES is false for an RMS norm
//   x_at(), w_at()         by row or column, and depth
//   Gamma, Beta            can `load` 8 elements from a depth on. A call gives one of them.
//   plain_bias()           of a column, without beta w
//   SCALES_GAMMA           whether the first matmul has divided gamma by gamma_unit()
//   least_mean_square()    of a row that is not too small
#pragma once

using Eight = Pack<Operand, 8>;

inline Eight eight_at(const Operand* from) {
  Eight x;
  x.load<16>(from);
  return x;
}

// What the norm knows of one row.
struct RowFactor {
  float mean = 0, factor = 0;

  // Gives whether x gamma serves for this row.
  bool find(const Args& a, float sum, float squares, float least) {
    constexpr float kLargest = 3.4028234e38f;
    const float mean_square = squares * (1.f / depth(a));
    const float centre = sum * (1.f / depth(a)), variance = mean_square - centre * centre;
    mean = CENTRES ? centre : 0;
    factor = fn::rsqrt((CENTRES ? variance : mean_square) + EPSILON);
    const bool is_in_range = squares == 0 || (mean_square >= least && squares <= kLargest);
    return is_in_range && centre * centre <= 2 * variance;
  }

  // That variance may have cancelled. This finds it from a pass over the row.
  void recentre(const Args& a, Index row) {
    float excess = 0, squares = 0;
#pragma unroll 4
    for (Index k = 0; k < depth(a); k += 8) {
      const Eight x = eight_at(x_at(a, row, k));
      EACH(l, 8) excess += x[l] - mean, squares += (x[l] - mean) * (x[l] - mean);
    }
    excess *= 1.f / depth(a);
    mean += excess;
    factor = fn::rsqrt(fn::max(squares * (1.f / depth(a)) - excess * excess, 0.f) + EPSILON);
  }

  Eight normalize(const Eight& x, const Gamma& gamma, const Beta& beta) const {
    float y[8];
    EACH(l, 8) y[l] = (x[l] - mean) * factor * gamma(l) + beta(l);
    Eight result;
    result.set(y);
    return result;
  }
};

struct SideJob : NoJob {
  // A thread finds the factors of the rows that it has sums of. In a swapped tile those are too
  // many, so each lane takes two, and hands them to the others.
  static constexpr int kRows = SWAP ? 2 : 2 * kSlabs;
  static_assert(!SWAP || kOwned <= 8);
  using OwnRows = RowFactor[kRows];
  static constexpr bool kStartsTile = true;  // Until then, it uses the registers of the sums.

  float scales[kRows], shifts[kRows];
  bool are_rows_sound = true, is_sound = true;  // The second is for the present tile.
  Index known_tile = -1;                        // The first row of the tile that those are for.
  float unit = 1, least = 0;

  // One past the last row if there is none.
  template <class Tile, class Place>
  static Index own_row(const Tile& tile, const Place& place, int k) {
    const int i = SWAP ? 2 * tile.lane + k : tile.mma_row(k / 2) + k % 2 * 8 + tile.lane / 4;
    if (SWAP && i >= kOwned * 8) return rows(tile.a);
    return smaller(place.row_of(SWAP ? tile.mma_column(0) + i : i), rows(tile.a));
  }

  template <class Tile, class Place>
  void fetch_constants(const Tile& tile, const Place&) {
    unit = gamma_unit(tile.a), least = least_mean_square(tile.a);
  }

  template <class Tile, class Place>
  void begin(Tile& tile, const Place& place) {
    if (place.row_of(0) != known_tile) {
      known_tile = place.row_of(0);
      OwnRows own;
      are_rows_sound = find_factors(tile, place, own);
      EACH(l, kRows) {
        scales[l] = unit * own[l].factor;
        shifts[l] = -own[l].mean * own[l].factor;
      }
    }
    tile.clear();
  }

  template <class Tile, class Place>
  void review(Tile& tile, const Place& place) {
    float zero = 0;  // Unless a sum is not finite.
    EACH(slab, kSlabs)
      EACH(l, kOwned * 4) zero += tile.sums[slab][l] * 0;
    is_sound = (__all_sync(~0u, zero == 0) && are_rows_sound) || tile.a.control.worst_case;
    if (!is_sound) multiply_again(tile, place);
  }

  void apply(int slab, int fragment, const Affine (&affine)[4], Sum (&sums)[4]) const {
    if (!is_sound) return;
    float scale[2], shift[2] = {};
    EACH(l, 2) {
      const int k = SWAP ? l : slab * 2 + l;
      const int holder = fragment * 4 + threadIdx.x % 4;
      scale[l] = SWAP ? __shfl_sync(~0u, scales[k], holder) : scales[k];
      if (CENTRES) shift[l] = SWAP ? __shfl_sync(~0u, shifts[k], holder) : shifts[k];
    }
    EACH(l, 4) {
      const int row = SWAP ? l % 2 : l / 2;
      const float rest = CENTRES ? shift[row] * affine[l].scale + affine[l].bias : affine[l].bias;
      sums[l] = HAS_BIAS ? sums[l] * scale[row] + rest : sums[l] * scale[row];
    }
  }

 private:
  // Gives whether x gamma serves for all of the warp's rows.
  template <class Tile, class Place>
  bool find_factors(const Tile& tile, const Place& place, OwnRows& own) const {
    const Args& a = tile.a;
    float sums[kRows][2] = {};
    SWAP ? add_swapped_parts(tile, place, sums) : add_parts(tile, place, sums);
    bool are_sound = true;
    EACH(l, kRows) {
      const Index row = own_row(tile, place, l);
      are_sound &= own[l].find(a, sums[l][0], sums[l][1], least) || row == rows(a);
    }
    return __all_sync(~0u, are_sound);
  }

  // The four lanes that have a row share out its parts.
  template <class Tile, class Place>
  static void add_parts(const Tile& tile, const Place& place, float (&sums)[kRows][2]) {
#pragma unroll 16
    for (int i = 0; i < ceil_div(PARTS, 4); i++) {
      const int part = i * 4 + tile.lane % 4;
      EACH(k, kRows) {
        const Index row = smaller(own_row(tile, place, k), rows(tile.a) - 1);
        Pack<f32, 2> two;
        two.load<8>(sums_at(tile.a, part, row), PARTS % 4 == 0 || part < PARTS);
        EACH(l, 2) sums[k][l] += two[l];
      }
    }
    EACH(step, 2)
      EACH(l, 2 * kRows) sums[l / 2][l % 2] += __shfl_xor_sync(~0u, sums[l / 2][l % 2], 1 << step);
  }

  // Eight lanes have the same two rows of each fragment.
  template <class Tile, class Place>
  static void add_swapped_parts(const Tile& tile, const Place& place, float (&sums)[kRows][2]) {
    constexpr int kCount = SWAP ? kOwned : 1;
    float all[kCount][4] = {};
#pragma unroll 8
    for (int i = 0; i < ceil_div(PARTS, 8); i++) {
      const int part = i * 8 + tile.lane / 4;
      EACH(fragment, kCount) {
        const Index row = place.row_of(tile.mma_column(0) + fragment * 8 + tile.lane % 4 * 2);
        Pack<f32, 4> four;
        four.load<16>(sums_at(tile.a, part, row), part < PARTS && row < rows(tile.a));
        EACH(l, 4) all[fragment][l] += four[l];
      }
    }
    EACH(fragment, kCount)
      EACH(l, 4) {
        float sum = all[fragment][l];
        EACH(step, 3) sum += __shfl_xor_sync(~0u, sum, 4 << step);
        if (tile.lane / 4 == fragment) sums[l / 2][l % 2] = sum;
      }
  }

  // Each lane loads 8 neighbouring elements of both operands. That permutes the depth, in the same
  // way for both.
  template <class Tile, class Place>
  void multiply_again(Tile& tile, const Place& place) const {
    const Args& a = tile.a;
    const int line = tile.lane / 4;  // Of a fragment's operand.
    OwnRows own;
    find_factors(tile, place, own);
    if (CENTRES)
      EACH(l, kRows) own[l].recentre(a, smaller(own_row(tile, place, l), rows(a) - 1));
    EACH(slab, kSlabs)
      EACH(l, kOwned * 4) {
        const int i = SWAP ? tile.mma_row(slab) + line + l % 4 / 2 * 8
                           : tile.mma_column(0) + l / 4 * 8 + tile.lane % 4 * 2 + l % 2;
        tile.sums[slab][l] = plain_bias(a, smaller<Index>(place.column + i, columns(a) - 1));
      }
#pragma unroll 1
    for (Index k = tile.lane % 4 * 8; k < depth(a); k += 32) {
      Gamma gammas;
      Beta betas;
      gammas.load(a, k), betas.load(a, k);
      // Past the edge these load the last vector. Such addresses also cannot be moved out of the
      // loop, where they would take too many registers.
      auto row_of_x = [&](int i, const RowFactor& of) {
        const Index last = x_at(a, rows(a) - 1, depth(a) - 8) - x_at(a, 0, 0);
        const Index wanted = x_at(a, place.row_of(i), k) - x_at(a, 0, 0);
        const Eight x = eight_at(x_at(a, 0, 0) + smaller(wanted, last));
        return of.normalize(x, gammas, betas);
      };
      auto row_of_w = [&](int i) {
        const Index last = w_at(a, 0, columns(a) - 1, depth(a) - 8) - w_at(a, 0, 0, 0);
        const Index wanted = w_at(a, 0, place.column + i, k) - w_at(a, 0, 0, 0);
        return eight_at(w_at(a, 0, 0, 0) + smaller(wanted, last));
      };
      Eight left[2 * kSlabs];
      EACH(l, 2 * kSlabs) {
        const int i = tile.mma_row(l / 2) + l % 2 * 8 + line;
        left[l] = SWAP ? row_of_w(i) : row_of_x(i, own[SWAP ? 0 : l]);
      }
      EACH(fragment, kOwned) {
        const int i = tile.mma_column(0) + fragment * 8 + line;
        const Eight right = SWAP ? row_of_x(i, from_holder(own, fragment, line)) : row_of_w(i);
        EACH(slab, kSlabs)
          add_products(tile.sums[slab] + fragment * 4, left[2 * slab], left[2 * slab + 1], right);
      }
    }
  }

  // In a swapped tile: the factor of a row of a fragment.
  static RowFactor from_holder(const OwnRows& own, int fragment, int row) {
    const int holder = fragment * 4 + row / 2;
    RowFactor two[2];
    EACH(l, 2)
      two[l] = {__shfl_sync(~0u, own[l].mean, holder), __shfl_sync(~0u, own[l].factor, holder)};
    return row % 2 ? two[1] : two[0];
  }

  static void add_products(float* sums, const Eight& upper, const Eight& lower,
                           const Eight& right) {
    float d[4];
    EACH(l, 4) d[l] = sums[l];
    UNROLL for (int i = 0; i < 4; i += 2) {
      const u32 left[4] = {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]};
      mma(d, left, right.words[i], right.words[i + 1], Operand{});
    }
    EACH(l, 4) sums[l] = d[l];
  }
};
