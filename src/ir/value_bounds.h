// What is known of the values in a tensor of whole numbers, whatever the inputs are. The positions
// that a sort gives lie within its axis, for one, and so do their copies and quotients.
#pragma once

#include "ir/graph.h"

namespace kiln {

class ValueBounds {
 public:
  // The least and the greatest element that x can hold, if they are known and not huge. If x is a
  // sum, it then does not wrap.
  std::optional<Range> of(Value x);
  // Whether x is a cast that is known to change no value.
  bool is_harmless_cast(Value x) { return x->op == Op::cast && of(x) && of(x) == of(x->in[0]); }

 private:
  std::optional<Range> derive(Value x);
  std::optional<Range> of_map(Value x);
  std::optional<Range> of_fold(Value x);
  std::optional<Range> of_any(std::span<const Value> values);

  std::unordered_map<Value, std::optional<Range>> known_;
  int depth_ = 0;
};

}  // namespace kiln
