// The tile schedule of a matmul or convolution: tiles cover each batch's result in a regular grid.
//
// Successive tiles go down the rows if ROWS_FIRST, and otherwise across the columns, but only for
// band() tiles, which the generator defines. Blocks go through all of one band before the next. So
// its share of one operand stays in L2 while the other operand streams past.
#pragma once

#include "wgmma_tile.cuh"

// Where a tile lies in the result. The blocks of a cluster that multicasts take neighbouring rows.
struct Place {
  int batch, row, column;
  // This many tiles of the same columns run at once, and take turns to pull their weights into L2.
  int pullers, turn;
  static u32 down(const Args& a) { return ceil_div(rows(a), TILE_M * MULTICAST); }
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 count(const Args& a) { return batches(a) * down(a) * across(a) * MULTICAST; }

  Place(const Args& a, u32 tile) {
    const u32 rank = tile % MULTICAST;  // The second block may lie past the last row.
    tile /= MULTICAST;
    batch = X_BATCHED || W_BATCHED || batches(a) > 1 ? tile / (down(a) * across(a)) : 0;
    tile -= batch * down(a) * across(a);
    const u32 inner = ROWS_FIRST ? down(a) : across(a), outer = ROWS_FIRST ? across(a) : down(a);
    const u32 nth_band = band(a) < inner ? tile / (band(a) * outer) : 0, start = nth_band * band(a);
    const u32 width = start < inner ? smaller<u32>(band(a), inner - start) : 1;
    tile -= start * outer;
    const u32 line = tile / width, within = tile % width;
    // Every other band goes back, and so begins with what the one before it has left in L2.
    const u32 along = nth_band % 2 ? outer - 1 - line : line;
    u32 nth_row = ROWS_FIRST ? start + within : along;
    if (a.control.backwards) nth_row = down(a) - 1 - nth_row, batch = batches(a) - 1 - batch;
    row = (nth_row * MULTICAST + rank) * TILE_M;
    column = (ROWS_FIRST ? along : start + within) * TILE_N;
    pullers = !kIsLarge    ? 1
              : ROWS_FIRST ? width
                           : smaller(down(a), larger(gridDim.x / SPLIT / MULTICAST / width, 1u));
    turn = ROWS_FIRST ? within : line;
  }
  Index row_of(int i) const { return row + i; }
  // The first row of x that the tile reads, and its matrix of weights.
  int row_of_x(const Args&) const { return row; }
  int matrix() const { return W_BATCHED ? batch : 0; }
  bool has_matrix(const Args&) const { return true; }
  // Whether it is known that no other tile needs the same weights, in this call or soon after.
  bool is_only_reader() const { return false; }

  // The first stage that this tile prefetches. A tile that is not among the pullers has no turn.
  int first_turn() const { return turn < pullers ? turn : 1 << 30; }
};
