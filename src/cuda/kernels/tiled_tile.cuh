// A tile of tiled.cuh: where it lies in the result, and where its operands lie in a stage.
#pragma once

#include "epilogue.cuh"
#include "tiled_layout.h"
#ifdef GROUPED
#include "row_groups.cuh"
constexpr bool kIsGrouped = true;
#else
constexpr bool kIsGrouped = false;
#endif

constexpr kiln::smem::TiledStages kLayout{TILE_M,
                                          TILE_N,
                                          SLICE,
                                          STAGES,
                                          LINE_TAPS,
                                          (LINE_TAPS - 1) * LINE_DILATION,
                                          DIRECT ? 0 : WARPS_K,
                                          sizeof(Accumulator),
                                          USES_TMA};
constexpr int kSharedBytes = kLayout.bytes(), kStageBytes = kLayout.stage_bytes();
constexpr int kXBytes = kLayout.x_bytes(), kZerosStart = kLayout.zeros_start();
constexpr int kBarriersStart = kLayout.barriers_start();
constexpr int kSliceDepth = SLICE / sizeof(Operand), kLineBytes = smaller(SLICE, 128);

// The offset of a byte of a row, in an operand of `Rows` rows. An operand lies in planes, with a
// line of each row. A line has its 16-byte chunks in an order of its own, as TMA would leave them,
// so that the same chunk of 8 consecutive rows lies in 8 different groups of banks.
template <int Rows>
constexpr u32 swizzled(u32 row, u32 byte) {
  const u32 key = row % 8 / (128 / kLineBytes);
  return (byte / kLineBytes * Rows + row) * kLineBytes + (byte % kLineBytes ^ key * 16);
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

// A block's share of the work: a tile, and a part of its depth.
struct Place {
  Index batch, matrix;  // Of x, and of the weights.
  Index row, column, end_of_rows;
  Index part, first_k, end_k;

  bool has_slice() const { return first_k < end_k; }
  int steps() const { return ceil_div(end_k - first_k, kSliceDepth); }

#ifdef GROUPED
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

    const Index all = depth(a) / LINE_TAPS;
    const Index share = ceil_div(all, SPLIT * kSliceDepth) * kSliceDepth;
    first_k = SPLIT == 1 ? 0 : smaller(part * share, all);
    end_k = SPLIT == 1 ? all : smaller(first_k + share, all);
    return true;
  }
#endif
};

// Goes through a block's slices in the order in which they are fetched. That runs ahead of the
// products, and for a block that PERSISTS on into its next tiles. `first_k` is that of the slice.
struct SliceCursor : Place {
  Index block;

  void begin(const Place& first) { *this = {first, Index(blockIdx.x)}; }
  // True if it has come to another tile.
  bool advance(const Args& a) {
    first_k += kSliceDepth;
    return PERSISTS && !has_slice() && find(a, block += gridDim.x);
  }
};
