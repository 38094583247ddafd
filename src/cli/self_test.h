// `kiln doctor --self-test`: each family of kernels on the user's GPU, against the host target.
#pragma once

#include "base/common.h"

namespace kiln::cli {

// A small graph. Its floats are drawn from `unit` times -2 to 2.
struct Problem {
  const char *name, *graph;
  // The largest error that is allowed, as a share of the largest result. With whole numbers the
  // sums are exact, and the default lets no wrong term pass.
  double tolerance = 1e-3;
  double unit = 1;
  bool is_tuned = false;  // Otherwise each of its tactics is forced in turn.
};
std::span<const Problem> self_test_problems();

// Prints the report, and gives whether all passed. Each family runs on each problem that it can
// serve. Further variants follow until `seconds` have passed.
bool self_test(int device, const std::vector<std::string>& library_dirs, double seconds);

// For a report that may be made public: each line's paths give way to the last one's file name.
std::string without_paths(std::string_view text);

}  // namespace kiln::cli
