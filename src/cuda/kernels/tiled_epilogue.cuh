// How the sums of tiled.cuh reach the epilogue, a piece at a time.
//
// If blocks split the depth, the generator defines PARTIAL_SUMS and partial_sums_at. Blocks then
// only store their sums there. A second kernel adds those in a fixed order, and has the epilogue.
//
// It also defines ONLY_STORES if the epilogue just stores the results in their own type, which
// rounds them, and SHORT_EPILOGUE if a thread may have a copy of its code for each piece.
#pragma once

#include "tiled_tile.cuh"

constexpr int kPiece = Piece::kColumns;

// Like `cast`, but one instruction rounds two halves.
template <class T>
void round_to(Wide<T> (&x)[kPiece]) {
  if constexpr (kIsHalf<T>) {
    Pack<T, kPiece> rounded;
    rounded.set(x);
    EACH(l, kPiece) x[l] = rounded[l];
  } else {
    EACH(l, kPiece) x[l] = cast<T>(x[l]);
  }
}

// Finishes pieces that have the same columns.
class PieceColumns {
 public:
  void load(const Args& a, const Place& place, int in_tile) {
    column_ = place.column + in_tile;
    if (SPLIT == 1)
      EACH(l, kPiece) affine_[l] = Affine::of(a, place.batch, column_ + l);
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
    if constexpr (kUnitOfSums != 1)
      EACH(l, kPiece) sums[l] *= kUnitOfSums;
#ifdef PARTIAL_SUMS
    if (row < rows(a) && column_ < columns(a))
      store<16>(partial_sums_at(a, place.part, row, column_), sums);
#else
    Wide<Result> x[kPiece];
    EACH(l, kPiece) x[l] = affine_[l](sums[l]);
    if (!ONLY_STORES) round_to<Result>(x);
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
      columns_[span].load(a, place, warp_column() + (span * 4 + place_in_quad()) * kPiece);
      EACH(i, 2 * kSlabsAhead)
        columns_[span].load_piece(a, place, first_row() + i * 8, pieces_[i][span]);
    }
  }

  void finish(const Args& a, const Place& place, Multiplier& multiplier) {
    auto& sums = multiplier.sums;
    if constexpr (SHORT_EPILOGUE) {
      EACH(slab, kSlabs) finish_slab(a, place, slab, sums[slab]);
    } else {  // There is code for one slab only, so the others move up in the registers.
#pragma unroll 1
      for (int slab = 0; slab < kSlabs; slab++) {
        finish_slab(a, place, slab, sums[0]);
        EACH(i, kSlabs - 1) {
          EACH(l, kFragments * 4) sums[i][l / 4][l % 4] = sums[i + 1][l / 4][l % 4];
        }
      }
    }
  }

 private:
  static constexpr int kSlabs = Multiplier::kSlabs, kFragments = Multiplier::kFragments;
  static constexpr int kSpans = larger(kWarpColumns / (4 * kPiece), 1);
  // The registers that the fragments have left hold a 16-bit residual for all slabs.
  static constexpr int kSlabsAhead = SHORT_EPILOGUE && sizeof(Piece) <= 2 * kPiece ? kSlabs : 1;
  static_assert(!DIRECT || (!SWAP && WARPS_K == 1 && kSpans * 4 * kPiece == kWarpColumns));

  static int first_row() { return warp_row() + quad_of_lane(); }

  // 16 rows.
  void finish_slab(const Args& a, const Place& place, int slab,
                   const Accumulator (&fragments)[kFragments][4]) {
    EACH(half, 2) {
      const int row = first_row() + slab * 16 + half * 8;
      EACH(span, kSpans) {
        Accumulator sums[kPiece];
        EACH(l, kPiece) sums[l] = fragments[(span * kPiece + l) / 2][2 * half + l % 2];
        Piece& piece = pieces_[slab % kSlabsAhead * 2 + half][span];
        columns_[span].finish(a, place, row, piece, sums);
        if (slab + kSlabsAhead < kSlabs) columns_[span].load_piece(a, place, row + 16, piece);
      }
    }
  }

  PieceColumns columns_[kSpans];
  Piece pieces_[2 * kSlabsAhead][kSpans];
};
using Ending = Choose<DIRECT, DirectEnding, StagedEnding>::Type;
#else
using Ending = StagedEnding;
#endif
