// A depthwise convolution, which in a plan is a loop, and the steps around it that an inverted
// residual block has, as in MobileNet. Before it, a matmul may expand the image to more channels.
// After it, a loop may pool each image, for squeeze-and-excite, or a matmul may project the image
// to fewer channels.
#pragma once

#include "plan/plan.h"

namespace kiln {

struct Depthwise {
  // One block of threads needs all channels of a pixel to project them.
  static constexpr int64_t kMostChannelsToProject = 192;

  struct Axis {
    Expr size, results;  // Pixels before and after the depthwise convolution.
    int64_t taps = 0, stride = 0, padding = 0;
  };
  Expr images, channels;
  Axis y, x;
  Operand image;              // [images, y, x, channels], before any expansion.
  int expanded_slot = kNone;  // If there is a matmul, its result.
  bool expands() const { return expanded_slot != kNone; }

  // The generated code around the sums. The last dimension of each loop is the channel, and its
  // `anchor` is the sum before it.
  struct Stage {
    Loop loop;
    int result = kNone;  // The instruction whose value goes on, if any does.
  };
  Stage activation;  // Over channels: the matmul's scale, bias and epilogue.
  Stage filter;      // Over the taps along y and x, and channels: one weight.
  Stage tail;        // Over images, lines, pixels and channels. It stores the results.
  // Over images, lines, pixels and the second matmul's columns: its scale, bias and epilogue.
  // `tail` then has one store, of that matmul's x.
  std::optional<Stage> projection;
  std::optional<Stage> pool;  // Over images and channels. It stores too.

  int steps() const { return expands() + 1 + (pool || projection); }
};

// Matches as many of `parts` as it can, from the first on. They share their slots.
std::optional<Depthwise> match_depthwise(std::span<const Step> parts);

}  // namespace kiln
