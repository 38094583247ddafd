// A convolution, matmul or pointwise loop, and the two loops that find the statistics of a group or
// instance norm of its result. As `split-reductions` made them, the first sums chunks of each
// channel's pixels, and the second joins the chunks of each group.
#pragma once

#include "plan/plan.h"

namespace kiln {

struct ImageNorm {
  static constexpr int kSteps = 3;

  int store = kNone;  // In the first step: that of the images.
  Expr images, pixels;
  int64_t channels = 0, group_size = 0;
  // In the last loop, whose points are the groups of each image: the sum of a group's elements,
  // their mean, and the sum of their squared deviations from it.
  int total = kNone, mean = kNone, squares = kNone;
};

// `parts` share their slots.
std::optional<ImageNorm> match_image_norm(std::span<const Step> parts);

}  // namespace kiln
