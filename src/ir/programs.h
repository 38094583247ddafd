// A model that branches on a size has a program for each case, and a call runs the first that
// accepts its sizes. Each program has symbols of its own. All take the same inputs and weights, and
// give outputs of the same dtypes.
#pragma once

#include "ir/graph.h"

namespace kiln {

// The graph itself, and then its later programs.
std::vector<const Graph*> programs_of(const Graph& graph);

Graph map_programs(const Graph& graph, const std::function<Graph(const Graph&)>& f);

// The programs of `graph`, followed by `program`. Their first `arguments` inputs are matched by
// position. The other inputs and the weights are matched by name, and new weights come last.
// Throws Unsupported if the two do not fit.
Graph with_program(const Graph& graph, const Graph& program, size_t arguments);

// Throws InputError unless the programs agree in their inputs, weights and outputs.
void verify_programs(const Graph& graph);

}  // namespace kiln
