// What a target implements to turn a plan into work that can be launched. A Backend belongs to one
// engine, and knows its kernels. Memory and streams are the job of engine/machine.h.
#pragma once

#include "base/address.h"
#include "passes/pipeline.h"
#include "plan/faults.h"
#include "plan/memory.h"

namespace kiln {

// What becomes of an index out of range.
struct Faults {
  FaultWord word = nullptr;
  // Nobody is going to wait for the launch and read the word. So the launch itself fails, as one of
  // PyTorch's does, and its results cannot be read.
  bool are_fatal = false;
};

// One stage at fixed sizes. Between launches, only inputs and outputs may move.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual int64_t scratch_bytes() const { return 0; }
  virtual void launch(const Addresses& buffers, Address scratch, Stream stream) = 0;
  // The trips of a counted loop whose body is this stage.
  virtual void repeat(const Addresses& buffers, Address scratch, Stream stream, int64_t times) {
    while (times-- > 0) launch(buffers, scratch, stream);
  }
  // Launches, waits, and gives the microseconds that each step of the stage took.
  virtual std::vector<double> profile(const Addresses& buffers, Address scratch, Stream stream) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;
  // What the passes must know of this target.
  virtual PassOptions pass_options() const = 0;
  // `plan` outlives the backend. `samples` are sizes that calls may bring, the likeliest first.
  virtual void compile(const Plan& plan, std::vector<Sizes> samples) = 0;
  // Times tactics and keeps the fastest. Called once, when `buffers` holds the addresses of the
  // constant ones.
  virtual void tune(const Addresses& /*buffers*/, const Allocator&, Stream) {}
  // Fixes the sizes of one stage of `steps`, which is the plan's `prepare` or `run`.
  virtual std::unique_ptr<Launcher> bind(const std::vector<Step>& steps, Stage stage,
                                         const Sizes& sizes, Faults faults) = 0;
  // How a step of `run` is carried out at these sizes, for people.
  virtual std::string tactic_name(int step, const Sizes& sizes) const = 0;
};

// The shapes for which the cuda target has an attention kernel. host follows it, so that both run
// the same plans.
inline bool has_attention_kernel(DType dtype, int64_t head, int64_t value_head) {
  const int64_t largest = is_half(dtype) ? 256 : dtype == DType::f32 ? 128 : 0;
  return head == value_head && head % 8 == 0 && largest > 0 && head <= largest;
}

}  // namespace kiln
