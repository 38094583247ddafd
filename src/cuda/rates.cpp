#include "cuda/rates.h"

#include "cuda/architecture.h"

namespace kiln::cuda {
namespace {

// The figure of a GPU to which a rate is proportional. A latency, or a count of cycles or
// instructions, is taken to be the same on all. So are the rooms of `thin`: scaled by the shared
// memory, they led to slower choices for sm_120.
double basis_of(const NamedRate& rate, const Architecture& gpu) {
  using R = Rates;
  auto is_among = [&](std::initializer_list<double R::*> all) {
    return contains(all, rate.member);
  };
  const double all_cycles = static_cast<double>(gpu.multiprocessors) * gpu.clock;
  if (is_among({&R::tiled_tensor_cores})) return gpu.mma_rate();
  if (is_among({&R::recurrence_mma, &R::flash_product})) return 1 / gpu.mma_rate();
  if (is_among({&R::vendor_wgmma, &R::vendor_tensor_cores})) return gpu.tensor_rate;
  if (is_among({&R::tiled_scalar, &R::vendor_scalar})) return gpu.scalar_rate;
  if (is_among({&R::recurrence_fma})) return 1.0 / gpu.scalar_rate;
  if (is_among({&R::thin_l2_room, &R::wgmma_l2_room})) return static_cast<double>(gpu.l2_bytes);
  if (is_among({&R::dots_cache_bandwidth})) return all_cycles;
  if (is_among({&R::sort_merge_item, &R::sort_pair, &R::sort_block, &R::sort_round_item}))
    return 1 / all_cycles;

  const std::string_view unit = rate.unit;
  if (unit == "bytes/us") return static_cast<double>(gpu.bandwidth);
  return unit.ends_with("/us") ? gpu.clock : 1;
}

}  // namespace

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

Rates rescaled(Rates rates, const Architecture& from, const Architecture& to) {
  for (const NamedRate& rate : named_rates())
    rates.*rate.member *= basis_of(rate, to) / basis_of(rate, from);
  return rates;
}

}  // namespace kiln::cuda
