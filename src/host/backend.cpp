#include "host/backend.h"

#include <chrono>

#include "host/tensor.h"
#include "plan/process_group.h"

namespace kiln::host {
namespace {

void run_copies(Job job, const Loop& loop) {
  for (int copy = 0; copy < loop.copies; copy++) {
    run_loop(job, loop);
    job.slots.erase(job.slots.begin(), job.slots.begin() + loop.slots_per_copy);
  }
}

class HostLauncher : public Launcher {
 public:
  HostLauncher(const Plan& plan, const std::vector<Step>& steps, Stage stage, Sizes sizes,
               FaultWord fault, int threads)
      : plan_(plan),
        steps_(steps),
        stage_(stage),
        sizes_(std::move(sizes)),
        fault_(fault),
        threads_(threads) {}

  void launch(const Addresses& buffers, Address scratch, Stream stream) override {
    profile(buffers, scratch, stream);
  }

  std::vector<double> profile(const Addresses& buffers, Address, Stream) override {
    std::vector<double> times(stage_.end - stage_.begin);
    for (int64_t i : order()) {
      const auto start = std::chrono::steady_clock::now();
      if (sizes_(steps_[i].work()) > 0) run(static_cast<int>(i), buffers);
      const std::chrono::duration<double, std::micro> taken =
          std::chrono::steady_clock::now() - start;
      times[i - stage_.begin] = taken.count();
    }
    return times;
  }

 private:
  // Each wave runs backwards, so that a dependence within it shows here as it might on a GPU.
  Ints order() const {
    Ints steps;
    for (int i = stage_.begin, wave = 0; i < stage_.end; i++) {
      if (!steps_[i].overtakes) wave = i - stage_.begin;
      steps.insert(steps.begin() + wave, i);
    }
    return steps;
  }

  void run(int i, const Addresses& buffers) const {
    const Step& step = steps_[i];
    if (poisons_) poison(i, buffers);
    const Job job{step, sizes_, mapped(step.slots, [&](Access a) { return buffers[a.buffer]; }),
                  [&](int site) { *fault_ = fault_code(i, site); }, threads_};
    if (step.op == Op::map) {
      for (const Loop& loop : step.loops) run_copies(job, loop);
    } else if (step.op == Op::attention) {
      run_attention(job);
    } else if (step.op == Op::recurrence) {
      run_recurrence(job);
    } else if (step.op == Op::scan) {
      run_scan(job);
    } else if (step.op == Op::sort) {
      run_sort(job);
    } else if (const auto* collective = step.calls<Collective>()) {
      const Tensor x(job, Role::x), result(job, Role::result);
      process_group(collective->group)
          ->on_host(*collective, x.dtype, {x.data, x.shape[0]}, {result.data, result.shape[0]});
    } else if (step.op == Op::call) {
      run_call(job);
    } else if (step.op != Op::read) {
      if (step.prologue()) run_loop(job, *step.prologue());
      run_contraction(job);
    }
  }

  // Fills the buffers that step i is the first to use, so that tests see a read of stale memory.
  void poison(int i, const Addresses& buffers) const {
    for (const Access& slot : steps_[i].slots) {
      const Buffer& buffer = plan_.buffers[slot.buffer];
      if (buffer.storage == Storage::input || buffer.is_constant()) continue;
      if (!seen_.insert(slot.buffer).second) continue;
      std::memset(buffers[slot.buffer], 0xff, bytes_of(buffer, sizes_));
    }
  }

  const Plan& plan_;
  const std::vector<Step>& steps_;
  Stage stage_;
  Sizes sizes_;
  FaultWord fault_;
  int threads_;
  bool poisons_ = stage_.begin == 0 && std::getenv("KILN_POISON");
  mutable std::unordered_set<int> seen_;
};

// run_recurrence takes one row at a time, so a large batch is faster as a matmul for each step.
bool has_few_rows(const Node& recurrence) { return recurrence.shape[1].hint() <= 8; }

class HostBackend : public Backend {
 public:
  explicit HostBackend(int threads) : threads_(threads) {}

  PassOptions pass_options() const override {
    return {.fuses_attention = has_attention_kernel, .fuses_recurrence = has_few_rows};
  }
  void compile(const Plan& plan, std::vector<Sizes>) override {
    for (const auto* steps : {&plan.prepare, &plan.run})
      for (const Step& step : *steps)
        if (is_user_kernel(step)) fail<Unsupported>("the {} runs only on a GPU", step.title());
    plan_ = &plan;
  }
  std::unique_ptr<Launcher> bind(const std::vector<Step>& steps, Stage stage, const Sizes& sizes,
                                 Faults faults) override {
    return std::make_unique<HostLauncher>(*plan_, steps, stage, sizes, faults.word, threads_);
  }
  std::string tactic_name(int, const Sizes&) const override { return "host"; }

 private:
  const Plan* plan_ = nullptr;
  int threads_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int threads) {
  return std::make_unique<HostBackend>(threads);
}

}  // namespace kiln::host
