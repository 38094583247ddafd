// Runs a matmul's prologue as a kernel of its own, before a tactic that knows nothing of it.
#include "cuda/tactic.h"

namespace kiln::cuda {
namespace {

class AfterPrologue : public Tactic {
 public:
  AfterPrologue(std::shared_ptr<const Tactic> rest, std::shared_ptr<const LoopKernel> prologue)
      : rest_(std::move(rest)), prologue_(std::move(prologue)) {
    static_cast<Tactic&>(*this) = *rest_;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    return joined({prologue_->kernel}, rest_->generate(task, wide));
  }
  bool accepts(const Task& task, const Sizes& sizes) const override {
    return rest_->accepts(task, sizes);
  }
  int64_t scratch_bytes(const Task& task, const Sizes& sizes) const override {
    return rest_->scratch_bytes(task, sizes);
  }
  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    return joined({Launch(kernels[0], sizes, sizes(prologue_->blocks), kernels[0].shared_limit)},
                  rest_->launches(task, kernels.subspan(1), sizes));
  }

 private:
  std::shared_ptr<const Tactic> rest_;
  std::shared_ptr<const LoopKernel> prologue_;
};

}  // namespace

void add_prologues(const Task& task, const Sizes& sizes, Tactics& tactics) {
  if (!task.step.prologue()) return;
  const auto prologue = std::make_shared<const LoopKernel>(
      generate_loops(task, {task.step.prologue(), 1}, sizes, true));
  const Architecture& gpu = task.architecture;
  const double microseconds =
      gpu.has_dependent_launch() ? gpu.rates.prologue_overlapped : gpu.rates.prologue_alone;
  for (std::shared_ptr<const Tactic>& tactic : tactics) {
    if (tactic->runs_prologue) continue;
    auto both = std::make_shared<AfterPrologue>(tactic, prologue);
    both->estimate += microseconds;
    tactic = std::move(both);
  }
}

}  // namespace kiln::cuda
