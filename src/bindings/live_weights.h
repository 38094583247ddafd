// Finds the weights that a call brings. There are hundreds, and they seldom move, so one that lies
// where it did the last time is not examined again.
#pragma once

#include "bindings/building.h"

namespace kiln::bindings {

class LiveWeights {
 public:
  struct Found {
    Addresses addresses;
    std::vector<nb::object> copies;  // Of those that are not dense and aligned.
  };

  explicit LiveWeights(const std::vector<Port>& ports) {
    for (const Port& port : ports)
      weights_.push_back(
          {port, Sizes()(port.shape), Sizes()(dense_strides(port.shape, port.order))});
  }

  // They are the operands from `first` on.
  Found find(const Device& device, const nb::args& operands, size_t first) {
    Found found;
    found.addresses.reserve(weights_.size());
    for (Weight& w : weights_) {
      const nb::handle given = operands[first++];
      if (w.address && lies_at(given, w.address, w.port.dtype, w.shape, w.strides)) {
        found.addresses.push_back(w.address);
        continue;
      }
      const Argument argument = accept_weight(device, given, w.port);
      w.address = argument.is_copy ? nullptr : argument.address;
      found.addresses.push_back(argument.address);
      if (argument.is_copy) found.copies.push_back(argument.tensor);
    }
    return found;
  }

 private:
  struct Weight {
    const Port& port;
    Ints shape, strides;
    Address address = nullptr;  // In the last call, if it could be read in place.
  };
  std::vector<Weight> weights_;
};

}  // namespace kiln::bindings
