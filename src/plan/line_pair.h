// A run of two narrow 1-D convolutions, as in the residual blocks of a vocoder. One kernel can keep
// what lies between them on the chip.
#pragma once

#include "plan/plan.h"

namespace kiln {

// Whether the step convolves a line with a stride of 1, has few enough channels for one block to
// hold all of its filters, and has no more filters than channels.
bool is_narrow_line(const Step& step);

// For two such convolutions in a row, which share their slots: the first one's scale, bias and
// epilogue, if those treat all pixels alike. It is a loop over images and channels. Its `anchor` is
// the sum, and its last instruction, a store that is not to be carried out, takes the result.
std::optional<Loop> match_line_pair(std::span<const Step> parts);

// If these two steps form such a run, the buffer between them. Otherwise kNone.
int buffer_within_line_pair(const Step& first, const Step& second);

}  // namespace kiln
