// Runs a stage of a plan at fixed sizes: directly the first time, and then as a CUDA graph.
#pragma once

#include "cuda/sequence.h"

namespace kiln::cuda {

// What all launchers of one list of steps share. It outlives them.
struct LaunchKit {
  const Toolkit& toolkit;
  const std::vector<Step>& steps;
  Catalog& catalog;
  bool overlaps;               // As in Sequence.
  const Assertion* assertion;  // If a step can fault.
  std::shared_ptr<SpareRecordings> spare;
};

std::unique_ptr<Launcher> make_launcher(const LaunchKit& kit, Stage stage, const Sizes& sizes,
                                        Faults faults);

bool is_being_captured(CUstream stream);

}  // namespace kiln::cuda
