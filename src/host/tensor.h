// A step's operand at the call's sizes.
#pragma once

#include "host/arrays.h"
#include "host/interpreter.h"

namespace kiln::host {

struct Tensor {
  Tensor(const Job& job, Role role) {
    const Operand& x = job.step.operand(role);
    if (!x) return;
    data = job.slots[x.slot] + job.sizes(x.offset) * byte_size(x.dtype);
    dtype = x.dtype;
    shape = job.sizes(x.shape);
    strides = job.sizes(x.strides);
  }

  // T is the type of its registers, or a float if it holds i8.
  template <class T>
  void load(int64_t first, T* to, int64_t count) const {
    if (dtype != DType::i8) return load_run(dtype, data, first, to, count);
    std::copy_n(reinterpret_cast<const int8_t*>(data) + first, count, to);
  }

  // Rows [first, first + count) of the last two axes, starting from the element `start`.
  template <class T>
  std::vector<T> rows(int64_t start, int64_t first, int64_t count) const {
    const int64_t width = shape.back(), pitch = strides[shape.size() - 2];
    std::vector<T> result(count * width);
    for (int64_t r = 0; r < count; r++)
      load(start + (first + r) * pitch, result.data() + r * width, width);
    return result;
  }

  Address data = nullptr;
  DType dtype = DType::f32;
  Ints shape, strides;
};

}  // namespace kiln::host
