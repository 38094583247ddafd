// Deals the rows of a grouped matmul to tiles, each of which lies within one group. The host does
// not know the offsets, so it launches the most tiles that any offsets could need.
//
// The generator defines the sizes rows and groups, and offset_at.
#pragma once

#include "row_tile.cuh"

// Combines the values of this lane and of those before it.
template <class Combine>
Index through_lane(Index x, Combine combine) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int step = 1; step < 32; step *= 2) {
    const Index earlier = shuffled(x, [&](u32 word) { return __shfl_up_sync(~0u, word, step); });
    if (lane >= step) x = combine(x, earlier);
  }
  return x;
}

// Each warp finds the answer by itself, so this needs no barrier. A lane has a run of groups.
// `count` receives how many tiles are needed.
template <int Rows>
RowTile find_row_tile(const Args& a, Index tile, Index& count) {
  const int lane = threadIdx.x % 32;
  const Index run = ceil_div(groups(a) + 1, 32);
  // Calls visit(group, first row, end) for the lane's groups, which begin at the row `first`. An
  // end is clamped, so whatever the offsets are, each row is in one group.
  auto walk = [&](Index first, auto visit) {
    for (Index k = 0; k < run; k++) {
      const Index group = lane * run + k;
      Index offset = group < groups(a) ? Index(*offset_at(a, group)) : rows(a);
      // The tuner's rows are all alike and choose the same few groups, which real ones do not. It
      // times groups that have, in turn, half the mean number of rows and one and a half times it.
      if (a.control.worst_case && group + 1 < groups(a))
        offset = Index(i64(rows(a)) * (2 * group + 1 + group % 2) / (2 * groups(a)));
      if (a.control.worst_case && group + 1 == groups(a)) offset = rows(a);
      const Index end = larger(first, smaller(offset, rows(a)));
      visit(group, first, end);
      first = end;
    }
    return first;
  };

  const auto most = [](Index x, Index y) { return larger(x, y); };
  const Index reached = through_lane(walk(0, [](Index, Index, Index) {}), most);
  const Index before = shuffled(reached, [](u32 word) { return __shfl_up_sync(~0u, word, 1); });
  const Index start = lane == 0 ? 0 : before;

  Index own_tiles = 0;
  walk(start, [&](Index, Index first, Index end) { own_tiles += ceil_div(end - first, Rows); });
  const Index so_far = through_lane(own_tiles, [](Index x, Index y) { return x + y; });
  count = shuffled(so_far, [](u32 word) { return __shfl_sync(~0u, word, 31); });
  tile -= so_far - own_tiles;

  // At most one lane finds the tile, and the others give zeros.
  Index found[4] = {};
  walk(start, [&](Index group, Index first, Index end) {
    const Index tiles = ceil_div(end - first, Rows);
    if (tile >= 0 && tile < tiles)
      found[0] = group, found[1] = first, found[2] = end, found[3] = tile;
    tile -= tiles;
  });
  fold<1, 32>(found, nullptr, most);
  return {found[0], found[1], found[2], found[3]};
}
