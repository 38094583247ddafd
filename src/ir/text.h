// The IR as text, one node a line. docs/architecture.md shows the form.
#pragma once

#include "ir/graph.h"

namespace kiln {

// Leaves out the origins, unless asked: they are no part of what a graph computes.
std::string print(const Graph& graph, bool with_origins = false);
std::string print(const Node& node, bool with_origin = false);
// With the origins as a file holds them: each source is a `portable_source`.
std::string print_portable(const Graph& graph);
// "file:line" without the folders of this machine. An installed package keeps its own folders.
std::string portable_source(std::string source);
// Throws InputError, naming the line, if the text is no valid graph.
Graph parse(std::string_view text);

}  // namespace kiln
