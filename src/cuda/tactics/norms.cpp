#include "cuda/tactics/norms.h"

#include "cuda/families.h"

namespace kiln::cuda {

Tiling Carrier::tiling_at(const Task& task, const Sizes& sizes) const {
  return dynamic_cast<const TakesSideJobs&>(*tactic).tiling(task, sizes).value();
}

std::vector<Carrier> carriers_for(const Task& task, const Sizes& sizes) {
  std::vector<Carrier> carriers;
  for (const auto& tactic :
       best_tactics(propose_tactics(task, sizes), kAllKernels, task.architecture)) {
    const auto* able = dynamic_cast<const TakesSideJobs*>(tactic.get());
    if (const std::optional<Tiling> tiling = able ? able->tiling(task, sizes) : std::nullopt)
      carriers.push_back({tactic, *tiling});
  }
  return carriers;
}

double epilogue_time(const Task& task, const Sizes& sizes, double instructions) {
  constexpr int kLanes = 128;  // Of a multiprocessor.
  const Architecture& gpu = task.architecture;
  return static_cast<double>(sizes(task.step.work())) * instructions /
         (kLanes * gpu.multiprocessors * gpu.rates.clock);
}

Tactics norm_tactics(const Task& task, const Sizes& sizes) {
  if (task.step.parts.empty()) return {};
  return joined(joined(image_norm_tactics(task, sizes), row_norm_tactics(task, sizes)),
                summing_loop_tactics(task, sizes));
}

}  // namespace kiln::cuda
