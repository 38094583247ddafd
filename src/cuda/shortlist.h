// Picks the tactics of a step that are worth compiling and timing.
#pragma once

#include "cuda/tactic.h"

namespace kiln::cuda {

// As a number of kernels: even those that are hopeless.
inline constexpr int kAllKernels = 10'000;

// Every family's tactics for the task, in no particular order.
Tactics propose_tactics(const Task& task, const Sizes& sizes);

// The tactics that run the best `kernels` distinct kernels by their estimates, best first. `all`
// is not empty. On a GPU that has not been measured, a search of the default length or more also
// gets every library's.
Tactics best_tactics(Tactics all, int kernels, const Architecture& gpu);

}  // namespace kiln::cuda
