// The side job of the matmul after a layer or RMS norm: see plan/row_norm.h. It multiplies x gamma,
// and applies each row's mean and factor to the sums. The columns' scales are then gamma w.
//
// Rounding x gamma costs no more than rounding the norm's result does, unless a row's mean is large
// beside its spread, or the row is too small for float16. A warp that has such a row computes its
// sums again from normalized rows, with mma.sync and straight from memory.
//
// The generator defines:
//   PARTS, sums_at()       as for row_sums.cuh. The rows of a part are padded to an even number.
//   CENTRES, EPSILON       CENTRES is false for an RMS norm
//   x_at(), w_at()         by row or column, and depth
//   COPIES, result_at()    later steps need the norm's result, so the tiles of a row store it
//   Gamma, Beta            `prefetch` or `load` 8 elements from a depth on. A call gives one of them.
//   ScaledGamma            the same for the gamma by which the first matmul has multiplied
//   SCALES_GAMMA           whether that differs, by the factor gamma_unit()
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

  // Gives whether x gamma serves for this row. A NaN needs no second look.
  bool find(const Args& a, Index row, float sum, float squares, float least) {
    constexpr float kLargest = 3.4028234e38f;
    const float mean_square = squares * (1.f / depth(a));
    mean = CENTRES ? sum * (1.f / depth(a)) : 0;
    float variance = mean_square - mean * mean;
    const bool is_in_range =
        squares == 0 || (mean_square >= least && squares <= kLargest);
    const bool is_sound = squares != squares || a.control.worst_case ||
                          (is_in_range && mean * mean <= 2 * variance);
    if (CENTRES && !is_sound && !(mean * mean <= 32 * variance)) variance = recentre(a, row);
    factor = fn::rsqrt(variance + EPSILON);
    return is_sound;
  }

  template <class Scale, class Shift>
  Eight normalize(const Eight& x, Scale gamma, Shift beta) const {
    float y[8];
    EACH(l, 8) y[l] = (x[l] - mean) * factor * gamma(l) + beta(l);
    Eight result;
    result.set(y);
    return result;
  }

 private:
  // Gives the variance from a pass over the row, and corrects the mean.
  float recentre(const Args& a, Index row) {
    float excess = 0, squares = 0;
#pragma unroll 2
    for (Index k = 0; k < depth(a); k += 8) {
      const Eight x = eight_at(x_at(a, row, k));
      EACH(l, 8) excess += x[l] - mean, squares += (x[l] - mean) * (x[l] - mean);
    }
    excess *= 1.f / depth(a);
    mean += excess;
    return fn::max(squares * (1.f / depth(a)) - excess * excess, 0.f);
  }
};

struct SideJob : NoJob {
  // A thread finds the factors of the rows that it has sums of. In a swapped tile those are too
  // many, so each lane takes two of every 64, and hands them to the others.
  static constexpr int kRows = SWAP ? 2 * ceil_div(kOwned, 8) : 2 * kSlabs;
  // It keeps float16's subnormal numbers away from normalized rows.
  static constexpr float kHeadroom = SCALES_GAMMA ? 128 : 1;
  RowFactor own[kRows];
  Index known_tile = -1;  // The first row of the tile that `own` is for.
  bool is_sound = true;
  float unit = 1, least = 0, scales[kRows], shifts[kRows];

  // One past the last row if there is none.
  template <class Tile, class Place>
  static Index own_row(const Tile& tile, const Place& place, int k) {
    const int i = SWAP ? k / 2 * 64 + 2 * tile.lane + k % 2
                       : tile.mma_row(k / 2) + k % 2 * 8 + tile.lane / 4;
    if (SWAP && i >= kOwned * 8) return rows(tile.a);
    return smaller(place.row_of(SWAP ? tile.mma_column(0) + i : i), rows(tile.a));
  }

  // The threads that have the same rows, in all tiles across, share out the copying of those.
  static constexpr int kCopiers = SWAP ? 4 * GROUPS : 4 * OWNERS;
  template <class Tile, class Place>
  static Index first_to_copy(const Tile& tile, const Place& place) {
    const int copier = SWAP ? tile.warp % kCopiers : tile.rank * 4 + tile.lane % 4;
    return (place.column / TILE_N * kCopiers + copier) * 8;
  }

  template <class Tile, class Place>
  void fetch_constants(const Tile& tile, const Place& place) {
    const Args& a = tile.a;
    unit = gamma_unit(a), least = least_mean_square(a);
    const Index k = first_to_copy(tile, place);
    if (COPIES && k < depth(a)) Gamma::prefetch(a, k), Beta::prefetch(a, k);
  }

  template <class Tile, class Place>
  void begin(Tile& tile, const Place& place) {
    const Args& a = tile.a;
    Index k = first_to_copy(tile, place);
    // The first loads are under way beside those of the sums.
    Copy copy(tile, place, k);
    if (place.row_of(0) != known_tile) find_factors(tile, place);
    known_tile = place.row_of(0);
    if constexpr (COPIES) {
#pragma unroll 1
      while (k < depth(a)) {
        EACH(l, kRows) {
          const Index row = own_row(tile, place, l);
          const Eight y = own[l].normalize(copy.x[l], copy.gammas, copy.betas);
          if (row < rows(a)) y.store<16>(result_at(a, row, k));
        }
        k += Place::across(a) * kCopiers * 8;
        if (k < depth(a)) copy = Copy(tile, place, k);
      }
    }
    if (SWAP) tile.start();  // So that the registers of its zeros are free for the work above.
  }

  template <class Tile, class Place>
  void review(Tile& tile, const Place& place) {
    if (!is_sound) multiply_again(tile, place);
    EACH(l, kRows) {
      scales[l] = unit * (is_sound ? own[l].factor : 1 / kHeadroom);
      shifts[l] = is_sound ? -own[l].mean * own[l].factor : 0;
    }
  }

  void apply(int slab, int fragment, const Affine (&affine)[4], Sum (&sums)[4]) const {
    float scale[2], shift[2] = {};
    EACH(l, 2) {
      const int k = (SWAP ? fragment / 8 : slab) * 2 + l;
      const int holder = fragment % 8 * 4 + threadIdx.x % 4;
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
  // What a thread needs to store one vector of each of its rows.
  struct Copy {
    Eight x[kRows];
    Gamma gammas;
    Beta betas;

    template <class Tile, class Place>
    Copy(const Tile& tile, const Place& place, Index k) {
      const Args& a = tile.a;
      if (!COPIES || k >= depth(a)) return;
      EACH(l, kRows) x[l] = eight_at(x_at(a, smaller(own_row(tile, place, l), rows(a) - 1), k));
      gammas.load(a, k);
      betas.load(a, k);
    }
  };

  template <class Tile, class Place>
  void find_factors(const Tile& tile, const Place& place) {
    const Args& a = tile.a;
    float sums[kRows][2] = {};
    SWAP ? add_swapped_parts(tile, place, sums) : add_parts(tile, place, sums);
    bool are_sound = true;
    EACH(l, kRows) {
      const Index row = own_row(tile, place, l);
      if (row < rows(a)) are_sound &= own[l].find(a, row, sums[l][0], sums[l][1], least);
    }
    is_sound = __all_sync(~0u, are_sound);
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
    EACH(fragment, kCount) EACH(l, 4) {
      float sum = all[fragment][l];
      EACH(step, 3) sum += __shfl_xor_sync(~0u, sum, 4 << step);
      if (tile.lane / 4 == fragment % 8) sums[fragment / 8 * 2 + l / 2][l % 2] = sum;
    }
  }

  // Each lane loads 8 neighbouring elements of both operands. That permutes the depth, in the same
  // way for both.
  template <class Tile, class Place>
  void multiply_again(Tile& tile, const Place& place) const {
    const Args& a = tile.a;
    const int line = tile.lane / 4;  // Of a fragment's operand.
    EACH(slab, kSlabs) EACH(l, kOwned * 4) tile.sums[slab][l] = 0;
#pragma unroll 1
    for (Index k = tile.lane % 4 * 8; k < depth(a); k += 32) {
      ScaledGamma gammas;
      gammas.load(a, k);
      auto row_of_x = [&](int i, RowFactor of) {
        of.factor *= kHeadroom;
        const Eight x = eight_at(x_at(a, smaller(place.row_of(i), rows(a) - 1), k));
        return of.normalize(x, gammas, [](int) { return 0.f; });
      };
      auto row_of_w = [&](int i) {
        return eight_at(w_at(a, 0, smaller<Index>(place.column + i, columns(a) - 1), k));
      };
      Eight left[2 * kSlabs];
      EACH(l, 2 * kSlabs) {
        const int i = tile.mma_row(l / 2) + l % 2 * 8 + line;
        left[l] = SWAP ? row_of_w(i) : row_of_x(i, own[SWAP ? 0 : l]);
      }
      EACH(fragment, kOwned) {
        const int i = tile.mma_column(0) + fragment * 8 + line;
        const Eight right = SWAP ? row_of_x(i, from_holder(fragment, line)) : row_of_w(i);
        EACH(slab, kSlabs)
          add_products(tile.sums[slab] + fragment * 4, left[2 * slab], left[2 * slab + 1], right);
      }
    }
  }

  // In a swapped tile: the factor of a row of a fragment.
  RowFactor from_holder(int fragment, int row) const {
    const int holder = fragment % 8 * 4 + row / 2;
    RowFactor two[2];
    EACH(l, 2) {
      const RowFactor& held = own[SWAP ? fragment / 8 * 2 + l : 0];
      two[l] = {__shfl_sync(~0u, held.mean, holder), __shfl_sync(~0u, held.factor, holder)};
    }
    return row % 2 ? two[1] : two[0];
  }

  static void add_products(float* sums, const Eight& upper, const Eight& lower, const Eight& right) {
    float d[4];
    EACH(l, 4) d[l] = sums[l];
    UNROLL for (int i = 0; i < 4; i += 2) {
      const u32 left[4] = {upper.words[i], lower.words[i], upper.words[i + 1], lower.words[i + 1]};
      mma(d, left, right.words[i], right.words[i + 1], Operand{});
    }
    EACH(l, 4) sums[l] = d[l];
  }
};
