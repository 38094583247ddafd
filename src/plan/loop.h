// The body of a generated kernel, or of an epilogue: straight-line code over flat variables.
//
// The code runs once for each point of `outer`. An instruction with a `domain` runs for each point
// of that inner dimension too, and only `reduce` brings a value back out of it.
// At each point, all loads come before all stores.
// Registers hold the compute type: a 16-bit dtype says what is loaded, stored or rounded to.
#pragma once

#include "passes/pipeline.h"

namespace kiln {

struct Dimension {
  Expr variable, extent;  // With an extent of 1 the variable is the constant 0.
};

constexpr int kNone = -1;

struct Instruction {
  enum Kind : uint8_t {
    constant,
    index,  // The value of `expr`.
    holds,  // Whether `expr` >= 0.
    load,   // slot[expr], or 0 where the guard fails.
    // Whether the guard holds and in[0] lies in [0, extent); outside it is a fault. Gives the
    // variable `expr` that value, or 0.
    position,
    map,
    cast,    // It quantizes if `fn` is round.
    reduce,  // `fn` of in[0] over the dimension `over`.
    anchor,  // In an epilogue, the matmul's result. In a gated one `slot` picks the half.
    store,   // slot[expr] = in[0] where the guard holds, combined by `fn` with what is there.
  };
  Kind kind = constant;
  DType dtype = DType::f32;
  Fn fn = Fn::none;
  std::vector<int> in;
  int guard = kNone;
  Expr expr, extent;
  int slot = kNone;
  Scalar value;
  bool exact = false;
  int domain = kNone, over = kNone;
  int site = 0;  // Of a position: which of its step's `indexing` ops it belongs to.

  bool operator==(const Instruction&) const = default;
};

struct Loop {
  std::vector<Dimension> outer;  // One dimension; in an epilogue the rows and the columns.
  std::vector<Dimension> inner;
  std::vector<Instruction> code;
  // An epilogue whose points are pairs of columns, kGateRun apart, as a gated activation needs.
  bool gated = false;
  // It runs this many times, each time on the next `slots_per_copy` slots of its step.
  int copies = 1, slots_per_copy = 0;

  // The instructions that `code[i]` uses: operands, guard, and those that define its variables.
  std::vector<int> dependencies(int i) const;
  // Drops what no store needs.
  void sweep();
  std::string text() const;
};

}  // namespace kiln
