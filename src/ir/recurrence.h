// A recurrence (see Op::recurrence), as one node and as the plain ops that it stands for.
#pragma once

#include "ir/builder.h"

namespace kiln {

// `bias` may be null.
Value recurrence(Builder& b, Cell cell, Value x, Value w, Value bias, Value state,
                 Rounding rounding);

// One direction of a recurrence, spelled out. A state is the last output[B, H], and for an LSTM
// also its memory[B, H].
struct Direction {
  Cell cell = Cell::none;
  Value w = nullptr;           // [G * H, H]
  Value bias = nullptr;        // [H], of a GRU's last gate. It may be null.
  Value projection = nullptr;  // [P, H]. If set, an LSTM's outputs are multiplied by it, and H is P
                               // in them and in the last axis of w.
  Rounding rounding;
  bool is_reversed = false;

  // The state after a step, for which the input's part of the gates is x[B, G * H].
  Values step(Builder& b, Value x, const Values& state) const;
  // The outputs[T, B, H] for x[T, B, G * H]. It leaves the last state in `state`.
  Value run(Builder& b, Value x, Values& state) const;
};

// x at this position of the axis, which is dropped.
Value pick(Builder& b, Value x, int64_t axis, Expr position);
// The parts along a new axis.
Value stacked(Builder& b, const Values& parts, int64_t axis);

}  // namespace kiln
