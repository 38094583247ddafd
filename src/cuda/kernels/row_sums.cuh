// The side job of the matmul before a layer or RMS norm. Beside its results x, it stores x gamma.
// For each row and each part of its columns that one warp has, it also stores the sums of x and of
// its squares. row_factors.cuh reads them, and notices where this form cancels.
//
// The generator defines PARTS, sums_at() by part and row, scaled_at() by row and column, and Gamma
// and gamma_unit() as for that file.
#pragma once

struct SideJob : NoJob {
  static constexpr int kSpan = SWAP ? 16 : kOwned * 8;  // Columns of a part.
  Gamma gammas[kColumnSets];
  float sums[kRounds][2] = {}, unit = 1;

  template <class Tile, class Place>
  void begin(Tile& tile, const Place& place) {
    unit = gamma_unit(tile.a);
    EACH(l, kColumnSets) {
      const Index column = place.column + tile.first_column(l) + tile.lane % kPiecesAcross * 8;
      gammas[l].load(tile.a, smaller(column, columns(tile.a) - 8));
    }
  }

  void watch(const Args& a, int chunk, int round, Index row, Index column, const Sum* x) {
    const float share = SCALES_GAMMA ? quick_reciprocal(unit) : 1;
    float scaled[8];
    EACH(l, 8) scaled[l] = x[l] * (gammas[column_set_of(chunk)](l) * share);
    store<16>(scaled_at(a, row, column), scaled);
    EACH(l, 8) {
      sums[round][0] += x[l];
      sums[round][1] += x[l] * x[l];
    }
  }

  template <class Tile, class Place>
  void end_chunk(Tile& tile, const Place& place, int chunk) {
    if (!SWAP && (chunk + 1) * CHUNK % kOwned != 0) return;  // The next has the same rows.
    const int place_in_row = tile.lane % kPiecesAcross;
    constexpr bool kIsPowerOfTwo = 32 % kPiecesAcross == 0;
    UNROLL for (int step = 1; step < kPiecesAcross; step *= 2) EACH(l, 2 * kRounds) {
      const float other = __shfl_sync(~0u, sums[l / 2][l % 2], (tile.lane + step) % 32);
      if (kIsPowerOfTwo || place_in_row + step < kPiecesAcross) sums[l / 2][l % 2] += other;
    }
    tile.each_piece(place, chunk, [&](int round, Index row, Index column, int) {
      const Index part = column / kSpan;
      if (place_in_row == 0 && row < rows(tile.a) && part < PARTS)
        store<8>(sums_at(tile.a, part, row), sums[round]);
    });
    EACH(l, kRounds) sums[l][0] = sums[l][1] = 0;
  }
};
