// A tile of tiled.cuh: where it lies in the result, and where its operands lie in a stage.
#pragma once

#include "epilogue.cuh"
#include "tiled_layout.h"
#ifdef GROUPED
#include "row_groups.cuh"
#endif

constexpr kiln::smem::TiledStages kLayout{
    TILE_M, TILE_N, SLICE, STAGES, TAPS, (TAPS - 1) * DILATION, DIRECT ? 0 : WARPS_K,
    sizeof(Accumulator)};
constexpr int kSharedBytes = kLayout.bytes(), kStageBytes = kLayout.stage_bytes();
constexpr int kXBytes = kLayout.x_bytes(), kZerosStart = kLayout.zeros_start();
constexpr int kSliceDepth = SLICE / sizeof(Operand);

// The offset of a byte of a row. Each row has its 16-byte chunks in an order of its own, so that
// the same chunk of 8 consecutive rows lies in 8 different groups of banks.
constexpr u32 swizzled(u32 row, u32 byte) {
  const u32 key = SLICE >= 128 ? row % 8 : row % 8 / (128 / smaller(SLICE, 128));
  return row * SLICE + (byte ^ key * 16);
}
// Adds two such offsets whose rows, and whose bytes, have no bits in common. If `by` is a
// constant, most of it becomes a part of the instruction that uses the address.
inline u32 moved(u32 offset, u32 by) { return (offset ^ by % 128) + by / 128 * 128; }

// The row of a stage that holds a column's weights. A lane gets two neighbouring sums from each 8
// rows. For a DIRECT epilogue the columns are so dealt that a lane's sums make whole pieces.
constexpr u32 row_of_column(u32 column) {
  constexpr u32 kPiece = Piece::kColumns, kSpan = 4 * kPiece;
  if (!DIRECT) return column;
  const u32 lane = column % kSpan / kPiece, pair = column % kPiece / 2;
  return column / kSpan * kSpan + pair * 8 + lane * 2 + column % 2;
}

// The offset of a stage in the ring of stages.
struct StageCursor {
  u32 offset = 0;
  void advance() { offset = offset == (STAGES - 1) * kStageBytes ? 0 : offset + kStageBytes; }
};

// A block's share of the work: a tile, and a part of its depth.
struct Place {
  Index batch, matrix;  // Of x, and of the weights.
  Index row, column, end_of_rows;
  Index part, first_k, end_k;

  int steps() const { return ceil_div(end_k - first_k, kSliceDepth); }

#ifdef GROUPED
  static constexpr bool has_whole_tiles(const Args&) { return false; }

  // False if the offsets need fewer blocks than this.
  bool find(const Args& a, Index block) {
    const Index across = ceil_div(columns(a), TILE_N);
    Index count;
    const RowTile tile = find_row_tile<TILE_M>(a, block / across, count);
    if (block / across >= count) return false;
    const RowTile::Corner corner = tile.corner<TILE_M, TILE_N>(across, block % across);
    const Index end = tile.group < groups(a) ? depth(a) : 0;
    *this = {0, tile.group, corner.row, corner.column, tile.end, 0, 0, end};
    return true;
  }
#else
  static bool has_whole_tiles(const Args& a) { return rows(a) % TILE_M == 0; }

  // Tiles go down a band of rows before they go across it. So those that run at the same time make
  // a compact patch, and share their operands in L2.
  bool find(const Args& a, Index block) {
    constexpr Index kBand = TILE_M > 128 ? 8 : 16;
    const Index across = ceil_div(columns(a), TILE_N), down = ceil_div(rows(a), TILE_M);
    const Index count = batches(a) * down * across * SPLIT;
    if (PERSISTS && block >= count) return false;
    if (a.control.backwards) block = count - 1 - block;
    Index tile = quotient<Index>(block, SPLIT);
    part = block - tile * SPLIT;
    batch = matrix = batches(a) == 1 ? 0 : quotient(tile, down * across);
    tile -= batch * down * across;

    const Index top = down <= kBand ? 0 : quotient(tile, kBand * across) * kBand;
    const Index in_band = tile - top * across;
    const Index nth = top + kBand <= down ? quotient(in_band, kBand)
                                          : quotient(in_band, larger<Index>(down % kBand, 1));
    row = (top + in_band - nth * smaller(down - top, kBand)) * TILE_M;
    column = nth * TILE_N;
    end_of_rows = rows(a);

    const Index all = depth(a) / TAPS, share = ceil_div(all, SPLIT * kSliceDepth) * kSliceDepth;
    first_k = SPLIT == 1 ? 0 : smaller(part * share, all);
    end_k = SPLIT == 1 ? all : smaller(first_k + share, all);
    return true;
  }
#endif
};
