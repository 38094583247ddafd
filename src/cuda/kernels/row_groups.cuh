// Deals the rows of a grouped matmul to tiles, each of which lies within one group. The host does
// not know the offsets, so it launches enough blocks for any.
//
// The generator defines the sizes rows and groups, and offset_at.
#pragma once

// The `nth` tile down the group whose rows are [start, end). The rows that follow the last offset
// count as one more group, whose number is groups(a). A tile that is not needed has no rows.
struct RowTile {
  Index group, start, end, nth;

  struct Corner {
    Index row, column;
  };
  // Where a tile of the result lies. Each RowTile stands for `across` of them, and this is the kth.
  // They are dealt down the group's rows first, so that those which run at once share weights.
  template <int Rows, int Columns>
  Corner corner(Index across, Index k) const {
    const Index down = ceil_div(end - start, Rows), number = nth * across + k;
    const Index column = quotient(number, down);
    return {start + (number - column * down) * Rows, column * Columns};
  }
};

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

// Calls visit(group, first row, end, tiles before the group) for a run of groups in each lane of a
// warp, and gives how many tiles all groups need. It needs no barrier. Groups past groups(a) may be
// visited, and have no rows.
template <int Rows, class Visit>
Index visit_groups(const Args& a, Visit visit) {
  const int lane = threadIdx.x % 32;
  const Index run = ceil_div(groups(a) + 1, 32);
  // The lane's groups begin at the row `first`. An end is clamped, so whatever the offsets are,
  // each row is in one group.
  auto walk = [&](Index first, auto each) {
    for (Index k = 0; k < run; k++) {
      const Index group = lane * run + k;
      Index offset = group < groups(a) ? Index(*offset_at(a, group)) : rows(a);
      // The tuner's rows are all alike and choose the same few groups, which real ones do not. It
      // times groups that have, in turn, half the mean number of rows and one and a half times it.
      if (a.control.worst_case && group + 1 < groups(a))
        offset = Index(i64(rows(a)) * (2 * group + 1 + group % 2) / (2 * groups(a)));
      if (a.control.worst_case && group + 1 == groups(a)) offset = rows(a);
      const Index end = larger(first, smaller(offset, rows(a)));
      each(group, first, end);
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
  Index earlier_tiles = so_far - own_tiles;
  walk(start, [&](Index group, Index first, Index end) {
    visit(group, first, end, earlier_tiles);
    earlier_tiles += ceil_div(end - first, Rows);
  });
  return shuffled(so_far, [](u32 word) { return __shfl_sync(~0u, word, 31); });
}

// For a block that takes one tile. `count` receives how many tiles are needed.
template <int Rows>
RowTile find_row_tile(const Args& a, Index tile, Index& count) {
  Index found[4] = {};  // At most one lane finds the tile, and the others give zeros.
  count = visit_groups<Rows>(a, [&](Index group, Index first, Index end, Index earlier_tiles) {
    const Index nth = tile - earlier_tiles;
    if (nth >= 0 && nth < ceil_div(end - first, Rows))
      found[0] = group, found[1] = first, found[2] = end, found[3] = nth;
  });
  fold<1, 32>(found, nullptr, [](Index x, Index y) { return larger(x, y); });
  return {found[0], found[1], found[2], found[3]};
}
