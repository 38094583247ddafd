// `reshape` and `contiguous` give a view or a copy, as the strides allow. A graph has the choice
// that was traced, but eager may make the other at other sizes.
#pragma once

#include "ir/shape.h"

namespace kiln::aten {

// Each is 0 where a tensor with elements has that property, and above 0 elsewhere.
Expr distance_from_dense(const Shape& shape, const Shape& strides, const Ints& order);
Expr distance_from_view(const Shape& shape, const Shape& strides, const Shape& new_shape);

// A tree whose edges are such choices. A node, or side, stands for the tensors that none separates.
// A choice matters only if it lies between a write and a later read.
class Sharing {
 public:
  static constexpr int kRoot = 0;

  // Gives the new side. `require_as_traced` refuses the sizes at which eager chooses otherwise.
  int branch(int side, std::function<void()> require_as_traced);
  void note_write(int side) { writers_.push_back(side); }
  void note_read(int side);

 private:
  struct Side {
    int parent = kRoot;                       // It comes earlier in the list.
    std::function<void()> require_as_traced;  // Empty once it has been called.
    size_t writes_seen = 0;
  };
  std::vector<Side> sides_{1};
  std::vector<int> writers_;
};

}  // namespace kiln::aten
