// Helps to recognize what a loop computes. Each function takes and gives the numbers of
// instructions. kNone stands for a failed match, and gives kNone again.
#pragma once

#include "plan/loop.h"

namespace kiln {

class LoopPattern {
 public:
  explicit LoopPattern(const Loop& loop) : code_(loop.code) {}

  const Instruction& operator[](int i) const { return code_[i]; }
  bool is(int i, Instruction::Kind kind, Fn fn = Fn::none) const {
    return i != kNone && code_[i].kind == kind && code_[i].fn == fn;
  }
  std::vector<int> all(Instruction::Kind kind) const {
    std::vector<int> found;
    for (int i = 0; i < code_.size(); i++)
      if (code_[i].kind == kind) found.push_back(i);
    return found;
  }

  // The kth operand, if instruction i is that map.
  int operand(int i, Fn fn, int k) const {
    return is(i, Instruction::map, fn) ? code_[i].in[k] : kNone;
  }
  // x, given sum(x).
  int term(int i) const { return is(i, Instruction::reduce, Fn::add) ? code_[i].in[0] : kNone; }
  // x, given x * x.
  int root(int i) const {
    return operand(i, Fn::mul, 0) == operand(i, Fn::mul, 1) ? operand(i, Fn::mul, 0) : kNone;
  }

 private:
  const std::vector<Instruction>& code_;
};

// The store with which an epilogue puts its results in a slot as rows of a matrix.
struct StoredMatrix {
  int store = kNone;
  Expr offset, pitch;

  Expr address(Expr row, Expr column) const { return offset + row * pitch + column; }
};
// Empty unless the elements have 16 bits, and the rows are whole, aligned vectors.
std::optional<StoredMatrix> stored_matrix(const Loop& epilogue, int slot);

}  // namespace kiln
