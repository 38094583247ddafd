#include "aten/sharing.h"

namespace kiln::aten {

Expr distance_from_dense(const Shape& shape, const Shape& strides, const Ints& order) {
  const Shape dense = dense_strides(shape, order);
  Expr sum = 0;
  for (size_t k = 0; k < shape.size(); ++k)
    sum = sum + min(distance(shape[k], 1), distance(strides[k], dense[k]));
  return sum;
}

// Wherever the strides break a run, the new shape needs a boundary too. Axes of size 1 don't count.
Expr distance_from_view(const Shape& shape, const Shape& strides, const Shape& new_shape) {
  const Shape inside = dense_strides(shape), boundaries = joined(dense_strides(new_shape), {1});
  if (strides == inside) return 0;
  Expr sum = 0, next_in_run = 1;
  for (size_t k = shape.size(); k-- > 0;) {
    const Expr counts = min(distance(shape[k], 1), 1);
    Expr least = min(counts, distance(strides[k], next_in_run));
    for (Expr boundary : boundaries) least = min(least, distance(inside[k], boundary));
    sum = sum + least;
    next_in_run = next_in_run + counts * (strides[k] * shape[k] - next_in_run);
  }
  return sum;
}

int Sharing::branch(int side, std::function<void()> require_as_traced) {
  note_read(side);
  sides_.push_back({side, std::move(require_as_traced), writers_.size()});
  return static_cast<int>(sides_.size()) - 1;
}

void Sharing::note_read(int side) {
  for (size_t& seen = sides_[side].writes_seen; seen < writers_.size(); ++seen) {
    for (int a = side, b = writers_[seen]; a != b; a = sides_[a].parent) {
      if (a < b) std::swap(a, b);
      std::function<void()>& require = sides_[a].require_as_traced;
      if (require) require();
      require = nullptr;
    }
  }
}

}  // namespace kiln::aten
