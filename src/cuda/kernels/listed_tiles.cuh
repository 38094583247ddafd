// The tile schedule of a grouped matmul, whose tiles each lie within one group of rows. A block
// first lists where the groups begin, in its shared memory. The members of Place are those of
// grid_tiles.cuh.
//
// The generator defines what row_groups.cuh needs.
#pragma once

#include "row_groups.cuh"
#include "wgmma_roles.cuh"
#include "wgmma_tile.cuh"

// The list has one for each group, one for the rows that have none, and one for the end.
struct alignas(8) GroupStart {
  int row, tile;
};
inline GroupStart* group_starts() { return reinterpret_cast<GroupStart*>(shared_memory()); }

struct Place {
  static_assert(SPLIT * MULTICAST == 1 && !CONSTANT_WEIGHTS);
  static constexpr int batch = 0, pullers = 1, kNoRow = 1 << 30;
  int group = 0, row, end, column;
  bool is_whole_group;
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 count(const Args& a) { return group_starts()[groups(a) + 1].tile * across(a); }

  Place(const Args& a, u32 tile) {
    if (tile >= count(a)) tile = 0;  // Such a place is made, but not used.
    const GroupStart* const starts = group_starts();
    const int down = tile / across(a);
    // Bisects for the last group that starts at or before the tile.
    for (int left = groups(a) + 1; left > 1; left -= left / 2)
      if (starts[group + left / 2].tile <= down) group += left / 2;
    end = starts[group + 1].row;
    const RowTile own{group, starts[group].row, end, down - starts[group].tile};
    const RowTile::Corner corner = own.corner<TILE_M, TILE_N>(across(a), tile % across(a));
    is_whole_group = end - own.start <= TILE_M;
    row = corner.row, column = corner.column;
  }
  // The tile may reach into the next group's rows. They are multiplied, but not stored.
  Index row_of(int i) const { return row + i < end ? row + i : kNoRow; }
  // For the rows that have no group, both operands are read from outside their maps, as zeros.
  int row_of_x(const Args& a) const { return has_matrix(a) ? row : rows(a); }
  int matrix() const { return group; }
  bool has_matrix(const Args& a) const { return group < groups(a); }
  bool is_only_reader() const { return is_whole_group; }

  int first_turn() const { return 0; }
};

template <>
inline void list_tiles<Place>(const Args& a) {
  a.control.wait_for_inputs();  // An earlier kernel writes the offsets.
  if (threadIdx.x >= 32) return;
  const int all = visit_groups<TILE_M>(a, [&](int group, int first, int, int earlier_tiles) {
    if (group <= groups(a)) group_starts()[group] = {first, earlier_tiles};
  });
  if (threadIdx.x == 0) group_starts()[groups(a) + 1] = {int(rows(a)), all};
}
