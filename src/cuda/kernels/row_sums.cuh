// The side job of the matmul before a layer or RMS norm. For each row and each part of its columns
// that one warp has, it stores the sum of the results and the sum of their squares. row_factors.cuh
// reads them, and notices where this form cancels.
//
// The generator defines PARTS, and sums_at() by part and row.
#pragma once

struct SideJob : NoJob {
  static constexpr int kSpan = SWAP ? 16 : kOwned * 8;  // Columns of a part.
  float sums[kRounds][2] = {};

  void watch(int, int round, const Sum* x) {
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
