// The tiles of a grouped matmul. Each lies within one group of rows.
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

// What row_table.cuh writes for a later kernel.
struct RowTable {
  Index count;  // Of the tiles that are needed.
  RowTile* tiles() { return reinterpret_cast<RowTile*>(this + 1); }
};
