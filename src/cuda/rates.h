// The numbers from which the cost models estimate a tactic's time. rate_table.h lists them.
#pragma once

#include "base/common.h"

namespace kiln::cuda {

struct Rates {
#define KILN_RATE(name, value, unit) double name = (value);
#include "cuda/rate_table.h"
#undef KILN_RATE
};

// For the tool that fits them.
struct NamedRate {
  const char *name, *unit;
  double Rates::* member;
};
std::span<const NamedRate> named_rates();
// The usual rates, except for those that are given. Throws InputError if a name is unknown.
Rates rates_with(const std::map<std::string, double>& changes);

struct Architecture;
// Rates that hold on one GPU, as they would be on another.
Rates rescaled(Rates rates, const Architecture& from, const Architecture& to);

}  // namespace kiln::cuda
