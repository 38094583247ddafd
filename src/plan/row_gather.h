// A mixture of experts sorts its tokens by expert: a loop copies each row of the grouped matmul's x
// from where an index says. The two steps form a run, so a kernel may fetch the rows from there.
#pragma once

#include "plan/plan.h"

namespace kiln {

struct RowGather {
  // It has a point for each row of x. Its last instruction is the index of the row's first element
  // in the source, and the others of the row follow that one. Rows are aligned.
  Loop rows;
  int slot = kNone;   // Of the source.
  int guard = kNone;  // An instruction of `rows`. It fails if the index is out of range.
};

// `steps` share their slots, as the parts of a run do.
std::optional<RowGather> match_row_gather(std::span<const Step> steps);

namespace planning {

// Moves each such loop right before its matmul, and joins the two.
void offer_row_gathers(std::vector<Step>& steps, std::span<const Buffer> buffers);

}  // namespace planning
}  // namespace kiln
