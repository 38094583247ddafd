// The tile schedule of a matmul or convolution: tiles cover each batch's result in a regular grid.
#pragma once

#include "wgmma_tile.cuh"

// Where a tile lies in the result. The blocks of a cluster that multicasts take neighbouring rows.
struct Place {
  int batch, row, column;
  static u32 down(const Args& a) { return ceil_div(rows(a), TILE_M * MULTICAST); }
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 count(const Args& a) { return batches(a) * down(a) * across(a) * MULTICAST; }

  Place(const Args& a, u32 tile) {
    const u32 rank = tile % MULTICAST;  // The second block may lie past the last row.
    tile /= MULTICAST;
    batch = X_BATCHED || W_BATCHED || batches(a) > 1 ? tile / (down(a) * across(a)) : 0;
    tile -= batch * down(a) * across(a);
    row = ((ROWS_FIRST ? tile % down(a) : tile / across(a)) * MULTICAST + rank) * TILE_M;
    column = (ROWS_FIRST ? tile / down(a) : tile % across(a)) * TILE_N;
  }
  Index row_of(int i) const { return row + i; }
  // The first row of x that the tile reads, and its matrix of weights.
  int row_of_x(const Args&) const { return row; }
  int matrix() const { return W_BATCHED ? batch : 0; }
  bool has_matrix(const Args&) const { return true; }
  // Whether it is known that no other tile needs the same weights, in this call or soon after.
  bool is_only_reader() const { return false; }

  // This many tiles of the same columns run at once, and take turns to pull their weights into L2.
  static int pullers(const Args& a) {
    if (!kIsLarge) return 1;
    return ROWS_FIRST ? down(a)
                      : smaller(down(a), larger(gridDim.x / SPLIT / MULTICAST / across(a), 1u));
  }
  // The first stage that this tile prefetches. A tile that is not among the pullers has no turn.
  int first_turn(int pullers) const {
    const int own = row / (TILE_M * MULTICAST);
    return own < pullers ? own : 1 << 30;
  }
};
