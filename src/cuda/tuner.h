// Chooses tactics by timing them as they will run: in the whole chain of steps, on made-up inputs.
#pragma once

#include "cuda/catalog.h"

namespace kiln::cuda {

struct Tuner {
  const Toolkit& toolkit;
  const Plan& plan;
  Catalog& catalog;  // Of `plan.run`.
  DiskCache cache;
  int level;

  // Takes the choices that the cache has for these sizes.
  void recall(const Sizes& sizes) const;
  // Gives every kind a choice for these sizes. Only the steps before the first `read` are timed,
  // and only if their buffers fit in memory. Typical sizes get a longer search.
  void tune(const Sizes& sizes, bool is_typical, const Addresses& constants,
            const Allocator& allocate, CUstream stream) const;
};

}  // namespace kiln::cuda
