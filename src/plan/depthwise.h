// The start of an inverted residual block, as in MobileNet and EfficientNet: a pointwise
// convolution expands an image to more channels, and a depthwise convolution reads that. A pool
// over each image may follow, for squeeze-and-excite. In the plan these are a matmul and two loops.
#pragma once

#include "plan/plan.h"

namespace kiln {

struct ExpandedDepthwise {
  struct Axis {
    Expr size, results;  // Pixels before and after the depthwise convolution.
    int64_t taps = 0, stride = 0, padding = 0;
  };
  Expr images, channels;
  Axis y, x;
  int expanded_slot = kNone;

  // The generated code around the sums. The last dimension of each loop is the channel, and its
  // `anchor` is the sum before it.
  struct Stage {
    Loop loop;
    int result = kNone;  // The instruction whose value goes on, if any does.
  };
  Stage activation;           // Over channels: the matmul's scale, bias and epilogue.
  Stage filter;               // Over the taps along y and x, and channels: one weight.
  Stage tail;                 // Over images, lines, pixels and channels. It stores the results.
  std::optional<Stage> pool;  // Over images and channels. It stores too.
};

// Looks at the first two or three `parts` of a run.
std::optional<ExpandedDepthwise> match_depthwise(std::span<const Step> parts);

}  // namespace kiln
