// Runs the first stage of a plan on made-up inputs, and times choices of tactics in it.
#pragma once

#include "cuda/sequence.h"

namespace kiln::cuda {

// A run of steps that it leaves out stays apart.
using Lineup = std::map<const Kind*, const Built*>;
using Times = std::vector<double>;  // Microseconds.

class Bench {
 public:
  static constexpr double kLongRun = 1500;  // Microseconds.

  Bench(const Toolkit& toolkit, const Plan& plan, const Catalog& catalog, const Sizes& sizes,
        const Allocator& allocate, CUstream stream);

  // Those that have work.
  const std::vector<int>& steps() const { return steps_; }
  bool fits_in_memory() const;
  void allocate(const Addresses& constants);

  // For each lineup, the typical time of each of `steps()`. They take turns, since the GPU's clock
  // drifts under load. The time of a kernel for several steps goes to the first.
  std::vector<Times> time_steps(const std::vector<Lineup>& lineups, int turns);
  // For each lineup, the median time of a whole run, among others back to back.
  Times time_runs(const std::vector<Lineup>& lineups, int turns);

 private:
  struct Sequences {
    Memory scratch;
    std::deque<Sequence> all;
    std::vector<std::vector<size_t>> launched;  // For each, which of `steps()` it was given.
  };
  Sequences line_up(const std::vector<Lineup>& lineups, bool times_steps) const;
  Times measure(Sequence& sequence);
  // How often to time a lineup's steps in one turn.
  int readings_in_turn() const;

  const Toolkit& toolkit_;
  const Plan& plan_;
  const Catalog& catalog_;
  const Sizes& sizes_;
  const Allocator& allocate_;
  CUstream stream_;
  Arena arena_;
  std::vector<int> steps_;
  std::map<int, int64_t> outside_;  // The bytes of inputs and outputs.
  std::vector<Memory> memory_;
  Addresses addresses_;
  Kernel marker_;
  FaultWord fault_ = nullptr;
  double cool_length_ = 0;  // How often a run may start, if the GPU is to keep its clock.
  double length_ = 0;       // Of the last run whose steps were timed.
  double tick_ = 0;         // Of the clock that times steps.
};

}  // namespace kiln::cuda
