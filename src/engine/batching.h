// Proves that calls can be joined along a dynamic size, and their results cut apart again.
#pragma once

#include "ir/graph.h"

namespace kiln {

struct Batching {
  // Why no size qualifies. If it is empty, each row of every output depends on that row of the
  // inputs alone: not on other rows, on its own position, or on how many there are.
  std::string obstacle;
  // The axis of each that holds the rows, or -1 for one that all rows share. A row is one entry of
  // an input's axis, and a run of entries of an output's. Only calls whose inputs all have as
  // many rows may be joined.
  Ints inputs, outputs;
};

// Errs only towards an obstacle. What the graph writes to its inputs is not considered.
Batching find_batching(const Graph& graph);

}  // namespace kiln
