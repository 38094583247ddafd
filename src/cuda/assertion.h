// The last launch of a call whose faults are fatal. See kernels/assertion.cuh.
#pragma once

#include "cuda/catalog.h"

namespace kiln::cuda {

class Assertion {
 public:
  // None if no step can fault.
  static std::optional<Assertion> of(const Toolkit& toolkit, std::span<const Step> steps);

  const Kernel& kernel() const { return kernel_; }
  Launch launch(FaultWord word) const;
  // The launch's one slot.
  Address messages() const { return messages_; }

 private:
  Kernel kernel_;
  Address messages_ = nullptr;
};

}  // namespace kiln::cuda
