// Asks the cost models about a plan's steps under other rates. It needs no GPU.
#pragma once

#include "cuda/catalog.h"

namespace kiln::cuda {

class Estimator {
 public:
  Estimator(Plan plan, const Architecture& architecture);
  Estimator(const Estimator&) = delete;

  int steps() const { return static_cast<int>(plan_.run.size()); }
  // The estimated microseconds of each tactic of a step of `run`, by name, at the hinted sizes.
  // `rates` stand for those of rate_table.h, and are scaled likewise.
  std::map<std::string, double> estimates(int step, const Rates& rates) const;

 private:
  const Plan plan_;
  const Toolkit toolkit_;
  const Catalog catalog_;
};

}  // namespace kiln::cuda
