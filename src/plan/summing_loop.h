// A matmul with a long sum and few results, and a loop over its rows, such as a norm. The matmul
// can then leave the parts of its sums to that loop, so that its blocks need not exchange them.
#pragma once

#include "plan/plan.h"

namespace kiln {

// If the first two of `parts`, which share their slots, are such steps: the loop's load of the
// matmul's result.
std::optional<int> match_summing_loop(std::span<const Step> parts);

}  // namespace kiln
