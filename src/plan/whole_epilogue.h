#pragma once

#include "plan/plan.h"

namespace kiln {

// The epilogue of a matmul or a convolution, with the step's scale and bias before it. Both are
// read along the epilogue's second dimension.
Loop whole_epilogue(const Step& step);

}  // namespace kiln
