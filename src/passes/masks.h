// Takes an attention mask apart. Models build the causal triangle as a tensor and combine it with
// their padding; a kernel that is told of the triangle skips half its work, and reads no mask or a
// small one.
#pragma once

#include "passes/match.h"

namespace kiln::passes {

struct Mask {
  Value rest = nullptr;  // [B, H, Q, K], as the attention op takes it. Null if nothing is left.
  bool causal = false;
};

// `mask` is a value of `b`.
Mask split_mask(Builder& b, Mask mask);

// The same attention, marked as `spelled`.
Value as_spelled(Builder& b, Value attention);

// The attention op's i32 mask, which adds the float32 `numbers` to the scores where `kept` holds,
// and puts them in the scores' place elsewhere.
Value filling_mask(Builder& b, Value numbers, Value kept);
// What any mask of the attention op makes of the scores.
Value masked(Builder& b, Value scores, Value mask, bool spelled);

// Models hide a key with -inf, or with the lowest number of their dtype. This is the highest such.
constexpr double kLowestHalf = -65504;

}  // namespace kiln::passes
