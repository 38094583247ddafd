// Limits on chains of pointwise ops. The time to compile a kernel grows faster than its length.
#pragma once

#include "ir/graph.h"

namespace kiln::planning {

// A bulky function counts as this many nodes towards the length at which a chain is cut.
constexpr int kLengthOfBulky = 16;
// A group with so many of them joins no other's kernel, which would undo the cut.
constexpr int kManyBulky = 8;

// Whether it is a function of hundreds of instructions, with branches.
inline bool is_bulky(const Node& x) {
  return x.is(Fn::sin) || x.is(Fn::cos) || x.is(Fn::tan) || x.is(Fn::pow) || x.is(Fn::lgamma) ||
         x.is(Fn::atan2);
}

}  // namespace kiln::planning
