// A run is a few steps in a row that one kernel might carry out faster than they run apart. The
// planner only offers it: the steps stay in the plan, each complete, and the target decides.
#pragma once

#include "plan/plan.h"

namespace kiln {

// The steps of the run that begins at `first`, or none.
std::span<const Step> run_at(std::span<const Step> steps, size_t first);

// One slot for each buffer of these steps.
std::vector<Access> slots_of(std::span<const Step> steps);

// A step that has these as its `parts`, with those slots.
Step as_one_step(std::span<const Step> steps);

}  // namespace kiln
