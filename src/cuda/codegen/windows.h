// Depthwise convolution and pooling are loops that reduce over a window. Neighbouring windows
// overlap and have the same weights, so a thread that takes several loads far less for each.
#pragma once

#include "plan/loop.h"

namespace kiln::cuda {

struct WindowRun {
  Loop loop;
  Expr line;     // How many windows lie side by side. It must not be less than the run's length.
  int64_t taps;  // In a line of one window.
};

// The same loop with `length` neighbouring windows at each point, if they share any loads.
std::optional<WindowRun> run_of_windows(const Loop& loop, int length);

}  // namespace kiln::cuda
