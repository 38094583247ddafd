#include "cuda/architecture.h"

namespace kiln::cuda {

Architecture Architecture::named(const std::string& name) {
  // The limits are those of the CUDA Programming Guide's table of compute capabilities.
  static const std::vector<Architecture> known = {
      {.capability = 75, .multiprocessors = 40, .shared_bytes = 64 << 10},
      {.capability = 80, .multiprocessors = 108, .shared_bytes = 163 << 10},
      {.capability = 86, .multiprocessors = 84, .shared_bytes = 99 << 10},
      {.capability = 87, .multiprocessors = 16, .shared_bytes = 163 << 10},
      {.capability = 89, .multiprocessors = 128, .shared_bytes = 99 << 10},
      {.capability = 90, .multiprocessors = 132, .shared_bytes = 227 << 10, .has_wgmma = true},
      {.capability = 90, .multiprocessors = 132, .shared_bytes = 227 << 10},
      {.capability = 100, .multiprocessors = 148, .shared_bytes = 227 << 10},
      {.capability = 103, .multiprocessors = 148, .shared_bytes = 227 << 10},
      {.capability = 110, .multiprocessors = 20, .shared_bytes = 227 << 10},
      {.capability = 120, .multiprocessors = 170, .shared_bytes = 99 << 10},
      {.capability = 121, .multiprocessors = 48, .shared_bytes = 99 << 10}};
  const auto found = std::ranges::find(known, name, &Architecture::name);
  if (found == known.end())
    fail<InputError>("the architecture '{}' is unknown. Kiln knows {}", name,
                     fmt::join(mapped(known, std::mem_fn(&Architecture::name)), ", "));
  return *found;
}

}  // namespace kiln::cuda
