// Lists the row tiles of a grouped matmul, for a kernel whose blocks each take many. A warp finds
// one tile.
//
// Beside what row_groups.cuh needs, the generator defines TILE_M, and the memory `row_table`.
#pragma once

#include "row_groups.cuh"

constexpr int kSharedBytes = 0;

KERNEL(1) {
  a.control.release_if(kAtEntry);
  a.control.wait();
  RowTable* const table = static_cast<RowTable*>(row_table(a));
  const Index number = Index(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  Index count;
  const RowTile tile = find_row_tile<TILE_M>(a, number, count);
  if (threadIdx.x % 32 == 0 && number < count) table->tiles()[number] = tile;
  if (threadIdx.x == 0 && number == 0) table->count = count;
  a.control.finish();
}
