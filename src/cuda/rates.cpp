#include "cuda/rates.h"

namespace kiln::cuda {

std::span<const NamedRate> named_rates() {
  static constexpr NamedRate kAll[] = {
#define KILN_RATE(name, value, unit) {#name, unit, &Rates::name},
#include "cuda/rate_table.h"
#undef KILN_RATE
  };
  return kAll;
}

Rates rates_with(const std::map<std::string, double>& changes) {
  const std::span<const NamedRate> all = named_rates();
  Rates rates;
  for (const auto& [name, value] : changes) {
    const auto found = std::ranges::find(all, name, &NamedRate::name);
    if (found == all.end()) fail<InputError>("the cost models have no rate '{}'", name);
    rates.*found->member = value;
  }
  return rates;
}

}  // namespace kiln::cuda
