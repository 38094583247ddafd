// PyTorch tensors, seen through their Python interface: the core does not link libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include "engine/signature.h"
#include "plan/backend.h"

namespace kiln::bindings {

namespace nb = nanobind;

// A caller's tensor, checked against its port.
struct Argument {
  nb::object tensor;  // The caller's own, or a copy that is dense and aligned.
  Address address = nullptr;
  bool is_copy = false;
  Signature::Span span;  // The memory that the caller's tensor reaches.
};

// The deleter of the Memory that Device::allocator gives.
struct Allocation {
  nb::handle tensor;
  void operator()(Address) const {
    const nb::gil_scoped_acquire gil;
    tensor.dec_ref();
  }
};

class Device {
 public:
  // `index` is that of a CUDA device, or none for the CPU.
  explicit Device(std::optional<int> index);

  Stream current_stream() const;
  // Advances PyTorch's default generator for this device.
  uint64_t draw_seed() const;
  nb::object empty(DType dtype, const Ints& shape, const Ints& strides) const;
  // May be called, and its results dropped, without the GIL.
  Allocator allocator() const;
  // Appends the tensor's sizes to `sizes`. `role` is "input" or "weight".
  Argument accept(nb::handle given, const Port& port, const char* role, Ints& sizes) const;

 private:
  int index_;  // -1 on the CPU.
  nb::object device_;
};

Address address_of(nb::handle tensor);
// Whether this is a tensor that lies at `address` with this dtype, shape and strides.
bool lies_at(nb::handle given, Address address, DType dtype, const Ints& shape,
             const Ints& strides);
nb::object as_complex(nb::handle pairs);
// Changes when PyTorch records a write.
int64_t version_of(nb::handle tensor);

}  // namespace kiln::bindings
