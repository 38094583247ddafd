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

// The keys from `begin` up to `end`, as expressions over the batch, head and query of the scores.
struct Band {
  Expr begin, end;
  bool operator==(const Band&) const = default;
};

// `mask` is a value of `b`. A triangle of penalties that are at most `hiding` becomes `causal`.
Mask split_mask(Builder& b, Mask mask, double hiding = -INFINITY);
// The same for a b8 mask, but bounds on the key's position, such as a sliding window's, go into
// `band` and are left out of the rest.
Mask split_mask(Builder& b, Mask mask, Band& band);

// What only passes add to an attention op.
struct Extras {
  bool spelled = false;
  double cap = 0;
  Value spans = nullptr, sinks = nullptr;  // They are broadcast.
};
Extras extras_of(Value attention);
Value with_extras(Builder& b, Value attention, const Extras& extras);

// The attention op's i32 mask, which adds the float32 `numbers` to the scores where `kept` holds,
// and puts them in the scores' place elsewhere.
Value filling_mask(Builder& b, Value numbers, Value kept);
// The float32 numbers of such a mask, or of one of floats.
Value numbers_of(Builder& b, Value mask);
// What any mask of the attention op makes of the scores.
Value masked(Builder& b, Value scores, Value mask, bool spelled);

// Models hide a key with -inf, or with the lowest number of their dtype. This is the highest such.
constexpr double kLowestHalf = -65504;
// The same for bfloat16 and float32. Only scores on the brink of overflow can make up for it.
constexpr double kLowestWide = -0x1p127;
// A key whose score lies this far below another's has no weight in float32.
constexpr double kNegligible = 128;

// The highest penalty that hides a key from the attention op whatever its queries and keys are.
double hiding_penalty(Value attention);

}  // namespace kiln::passes
