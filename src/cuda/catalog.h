// The tactics of a list of steps: which there are, their kernels, and which serves what sizes.
#pragma once

#include <deque>

#include "base/progress.h"
#include "cuda/device.h"
#include "cuda/jit.h"
#include "cuda/shortlist.h"

namespace kiln::cuda {

// A tactic with its kernels.
struct Built {
  std::shared_ptr<const Tactic> tactic;
  std::vector<Kernel> kernels;

  bool serves(const Task& task, const Sizes& sizes) const;
};

// Steps, or runs of steps, that differ only in their buffers.
struct Kind {
  struct Choice {
    Sizes sizes;
    const Built* built;
    std::string timings;  // Of its rivals too, if it was tuned in this build.
  };
  Task task;
  std::vector<int> steps;  // For runs, the first step of each.
  std::vector<Expr> symbols;
  std::vector<Choice> choices;
  std::deque<Built> built;
};

// What all steps of an engine are built with.
struct Toolkit {
  Architecture architecture;
  Jit jit;
  Device* device;  // If null, kernels are compiled but not loaded.
  std::vector<std::string> library_dirs, preferred;
  mutable Progress progress;

  bool prefers(const Tactic& tactic) const;
  // Whether a kernel may start while the one before it still runs.
  bool overlaps_kernels() const;
  // Gives the kernel its function, or keeps the image in it if there is no device.
  void load(Kernel& kernel, const std::string& image) const;
};

class Catalog {
 public:
  static constexpr int kAll = kAllKernels;

  // With `has_constants`, the steps write no weights and no prepared buffers.
  Catalog(const Toolkit& toolkit, std::span<const Step> steps, std::span<const Buffer> buffers,
          bool has_constants);

  std::deque<Kind>& kinds() { return kinds_; }
  Kind& kind_of(int step) const { return *kind_of_[step]; }
  // Of the run that begins with this step, or null.
  Kind* kind_of_run(int step) const { return kind_of_run_[step]; }

  // The `best_tactics` of those that the user prefers, or of all if there are none. A stand-in
  // gets no library's unless it is preferred, since that would use the real GPU's instructions.
  Tactics shortlist(const Kind& kind, const Sizes& sizes, int kernels) const;

  struct Order {
    Kind* kind;
    std::shared_ptr<const Tactic> tactic;
    const Sizes* sizes;
  };
  // Compiles on all cores. Gives null for a tactic whose library is missing or declines the work,
  // unless it is preferred.
  std::vector<const Built*> build(std::span<const Order> orders);
  // For each kind, the best tactic by its estimate that can be built, unless it has a choice for
  // these sizes already.
  void choose_by_estimate(std::span<Kind* const> kinds, const Sizes& sizes);

  // The choice that was made for the nearest sizes, unless another's estimate for these is better.
  // Builds one if none serves them. Thread-safe.
  const Built& select(Kind& kind, const Sizes& sizes);
  const Built& select(int step, const Sizes& sizes) { return select(kind_of(step), sizes); }
  // The same for the run that begins with this step. Null if there is none, or it stays apart.
  const Built* select_run(int step, const Sizes& sizes);

 private:
  const Toolkit& toolkit_;
  std::deque<Kind> kinds_;
  std::deque<Step> runs_;  // Each as one step.
  std::vector<Kind*> kind_of_, kind_of_run_;
  std::mutex selecting_;
};

// Whether the kind's steps are the same at both.
bool has_same_sizes(const Kind& kind, const Sizes& a, const Sizes& b);
bool has_choice(const Kind& kind, const Sizes& sizes);
bool has_work_in_all_parts(const Kind& run, const Sizes& sizes);

}  // namespace kiln::cuda
