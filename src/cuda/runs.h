// The tactics of a run of steps (plan/runs.h). One of them always leaves the steps apart.
#pragma once

#include "cuda/tactic.h"

namespace kiln::cuda {

// Each estimate is for the whole run. The first tactic is the one that serves no part.
Tactics tactics_of_run(const Task& task, const Sizes& sizes);

}  // namespace kiln::cuda
