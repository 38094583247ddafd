// Makes the plans of a graph's programs share their weights, as given and as prepared.
#pragma once

#include "plan/plan.h"

namespace kiln {

// Renumbers the plans' buffers, so that a number means one buffer in all. The first plan gets the
// `prepare` of all, in which equal work is done once. Gives one plan with the steps of all, which
// tells how the constants are used.
Plan link_plans(std::span<Plan> plans);

}  // namespace kiln
