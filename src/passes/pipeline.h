// Rewrites a graph into an equivalent one that runs faster. pipeline.cpp lists the passes.
#pragma once

#include "ir/graph.h"

namespace kiln {

// A gated epilogue sees columns in runs of this many: a run of one half, then a run of the other.
constexpr int64_t kGateRun = 8;

struct PassOptions {
  // Whether the target has an attention kernel for this dtype and these head sizes. Unset means no.
  std::function<bool(DType, int64_t head, int64_t value_head)> fuses_attention;
  // Whether it should run this recurrence as one kernel. Unset means no.
  std::function<bool(const Node&)> fuses_recurrence;
  // Whether its tensor cores take e4m3, and weights with the 2:4 pattern.
  bool multiplies_fp8 = true, multiplies_sparse = true;
  // The 16-bit type in which float32 contractions may take their operands.
  std::optional<DType> lower_precision;
  // Whether the weights may change between any two calls. What is computed from them is then
  // computed in each call, so a pass must not rearrange them only to save a launch.
  bool live_weights = false;
  // How many multiprocessors the target has to keep busy; 1 on host.
  int64_t parallelism = 1;
  // If set, is shown the graph after each pass.
  std::function<void(std::string_view pass, const Graph&)> dump;
};

// Keeps the inputs, weights, outputs and updates, each in their order.
Graph optimize(const Graph& graph, const PassOptions& options);

}  // namespace kiln
