// The family `norm`: tactics for runs in which a norm and the steps beside it share out their work
// in another way.
#pragma once

#include "cuda/runs.h"
#include "cuda/shortlist.h"
#include "cuda/side_job.h"
#include "plan/image_norm.h"

namespace kiln::cuda {

Tactics image_norm_tactics(const Task& task, const Sizes& sizes);
Tactics row_norm_tactics(const Task& task, const Sizes& sizes);
Tactics summing_loop_tactics(const Task& task, const Sizes& sizes);

// The task of a step that shares the slots of `run`.
inline Task task_of(const Step& step, const Task& run, const SideJob* job = nullptr) {
  return {step, run.roles, run.architecture, run.library_dirs, job};
}

// A step's tactic that can do a side job.
struct Carrier {
  std::shared_ptr<const Tactic> tactic;
  Tiling tiling;  // At the sizes that it was proposed for.

  Tiling tiling_at(const Task& task, const Sizes& sizes) const;
  // What its name has beyond its `code`.
  std::string settings() const { return tactic->name.substr(tactic->code_name().size()); }
};
// Best first.
std::vector<Carrier> carriers_for(const Task& task, const Sizes& sizes);
// For the pointwise loop that stores a norm's images.
std::vector<Carrier> watched_loops(const Task& task, const ImageNorm& norm, const Sizes& sizes);

// The microseconds that a step takes for so many more instructions on each result.
double epilogue_time(const Task& task, const Sizes& sizes, double instructions);

}  // namespace kiln::cuda
