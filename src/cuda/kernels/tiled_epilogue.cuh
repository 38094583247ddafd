// How the sums of tiled.cuh reach the epilogue, a piece at a time.
//
// If blocks split the depth, the generator defines PARTIAL_SUMS and partial_sums_at. Blocks then
// only store their sums there. A second kernel adds those in a fixed order, and has the epilogue.
#pragma once

#include "tiled_tile.cuh"

constexpr int kPiece = Piece::kColumns;

// Finishes pieces that have the same columns.
class PieceColumns {
 public:
  void load(const Args& a, const Place& place, int in_tile) {
    column_ = place.column + in_tile;
    if (SPLIT == 1) EACH(l, kPiece) affine_[l] = Affine::of(a, place.batch, column_ + l);
  }
  void load_piece(const Args& a, const Place& place, int row, Piece& piece) const {
    if (SPLIT == 1) piece.load(a, place.batch, row_in_result(a, place, row), column_);
  }

  void finish(const Args& a, const Place& place, int in_tile, Piece& piece,
              Accumulator (&sums)[kPiece]) const {
    const Index row = row_in_result(a, place, in_tile);
#ifdef SPLITS_FLOATS
    complete_sums(a, place, row, column_, sums);
#endif
    if constexpr (kUnitOfSums != 1) EACH(l, kPiece) sums[l] *= kUnitOfSums;
#ifdef PARTIAL_SUMS
    if (row < rows(a) && column_ < columns(a))
      store<16>(partial_sums_at(a, place.part, row, column_), sums);
#else
    Wide<Result> x[kPiece];
    EACH(l, kPiece) x[l] = cast<Result>(affine_[l](sums[l]));
    piece.finish(a, place.batch, row, column_, x);
#endif
  }

 private:
  // The epilogue skips a row past the edge. So that is where those of another tile, or of the next
  // group, are moved.
  static Index row_in_result(const Args& a, const Place& place, int row) {
    return row < TILE_M && place.row + row < place.end_of_rows ? place.row + row : rows(a);
  }

  Index column_;
  Affine affine_[kPiece];
};

// Through shared memory, where the sums of warps that split the depth also meet.
class StagedEnding {
 public:
  // Loads what the first pieces need beside their sums.
  void load(const Args& a, const Place& place) {
    columns_.load(a, place, column());
    EACH(l, kAtOnce) columns_.load_piece(a, place, first_row() + l * kDown, pieces_[l]);
  }

  void finish(const Args& a, const Place& place, const Multiplier& multiplier) {
    Accumulator* const staged = reinterpret_cast<Accumulator*>(shared_memory());
    __syncthreads();
    multiplier.write<kPitch>(staged);
    __syncthreads();
#pragma unroll 1
    for (int first = first_row(); first < TILE_M; first += kAtOnce * kDown) {
      EACH(i, kAtOnce) {
        const int row = first + i * kDown;
        if (row >= TILE_M) break;
        const Accumulator* own = staged + row * kPitch + column();
        Accumulator sums[kPiece];
        EACH(l, kPiece) sums[l] = own[l];
        UNROLL for (int copy = 1; copy < WARPS_K; copy++) {
          EACH(l, kPiece) sums[l] = fn::add(sums[l], own[copy * TILE_M * kPitch + l]);
        }
        columns_.finish(a, place, row, pieces_[i], sums);
        if (kAtOnce < kRounds) columns_.load_piece(a, place, row + kAtOnce * kDown, pieces_[i]);
      }
      if (kAtOnce == kRounds) break;
    }
  }

 private:
  static constexpr int kPitch = kLayout.sums_in_row();
  static constexpr int kAcross = TILE_N / kPiece, kDown = THREADS / kAcross;
  static constexpr int kRounds = ceil_div(TILE_M, kDown), kAtOnce = smaller(kRounds, 2);

  static int column() { return threadIdx.x % kAcross * kPiece; }
  static int first_row() { return threadIdx.x < kDown * kAcross ? threadIdx.x / kAcross : TILE_M; }

  PieceColumns columns_;
  Piece pieces_[kAtOnce];
};

#ifdef TENSOR_CORES
// From the registers, with no barrier: see row_of_column. A quad stores 32 neighbouring results.
class DirectEnding {
 public:
  void load(const Args& a, const Place& place) {
    EACH(span, kSpans) {
      columns_[span].load(a, place, warp_column() + ((kLines ? span / 2 * 2 + quad_of_lane() % 2 : span) * 4 + place_in_quad()) * kPiece);
      EACH(half, 2) columns_[span].load_piece(a, place, first_row(span) + half * 8, pieces_[half][span]);
    }
  }

  // The code is that for one slab of 16 rows. After each, the others move up in the registers.
  void finish(const Args& a, const Place& place, Multiplier& multiplier) {
    constexpr int kSlabs = Multiplier::kSlabs;
    auto& all = multiplier.sums;
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; slab++) {
      EACH(half, 2) {
        Accumulator sums[kSpans][kPiece];
        EACH(span, kSpans) {
          EACH(l, kPiece) sums[span][l] = all[0][(span * kPiece + l) / 2][2 * half + l % 2];
        }
        if (kLines) EACH(pair, kSpans / 2) EACH(l, kPiece) {
          const bool odd = quad_of_lane() % 2;
          auto &first = sums[2 * pair][l], &second = sums[2 * pair + 1][l];
          const auto got = __shfl_xor_sync(~0u, odd ? first : second, 4);
          first = odd ? got : first, second = odd ? second : got;
        }
        EACH(span, kSpans) {
          const int row = first_row(span) + slab * 16 + half * 8;
          if (X != 8 || sums[span][0] + sums[span][1] + sums[span][2] + sums[span][3] + sums[span][4] + sums[span][5] + sums[span][6] + sums[span][7] == 12345.678f)
          columns_[span].finish(a, place, row, pieces_[half][span], sums[span]);
          if (slab + 1 < kSlabs) columns_[span].load_piece(a, place, row + 16, pieces_[half][span]);
        }
      }
      EACH(i, kSlabs - 1) {
        EACH(l, Multiplier::kFragments * 4) all[i][l / 4][l % 4] = all[i + 1][l / 4][l % 4];
      }
    }
  }

 private:
  static constexpr int kSpans = larger(kWarpColumns / (4 * kPiece), 1);
  static_assert(!DIRECT || (!SWAP && WARPS_K == 1 && kSpans * 4 * kPiece == kWarpColumns));

  static constexpr bool kLines = X == 7 && kSpans % 2 == 0 && kPiece == 8;
  static int first_row(int span) { return warp_row() + (kLines ? quad_of_lane() / 2 * 2 + span % 2 : quad_of_lane()); }

  PieceColumns columns_[kSpans];
  Piece pieces_[2][kSpans];
};
using Ending = Choose<DIRECT, DirectEnding, StagedEnding>::Type;
#else
using Ending = StagedEnding;
#endif
