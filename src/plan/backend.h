// What a target implements.
#pragma once

#include "passes/pipeline.h"
#include "plan/faults.h"
#include "plan/memory.h"

namespace kiln {

using Stream = void*;
using Address = std::byte*;
using Addresses = std::vector<Address>;  // By buffer.
// Target memory, for use on the caller's current stream. It is freed with its last owner.
using Memory = std::shared_ptr<std::byte>;
using Allocator = std::function<Memory(int64_t bytes)>;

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
  // Launches, waits, and gives the microseconds that each step of the stage took.
  virtual std::vector<double> profile(const Addresses& buffers, Address scratch, Stream stream) = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;
  virtual PassOptions pass_options() const = 0;
  // `plan` outlives the backend. `samples` are sizes that calls may bring, the likeliest first.
  virtual void compile(const Plan& plan, std::vector<Sizes> samples) = 0;
  // Called once, when `buffers` holds the addresses of the constant ones.
  virtual void tune(const Addresses& /*buffers*/, const Allocator&, Stream) {}
  // `steps` is the plan's `prepare` or `run`.
  virtual std::unique_ptr<Launcher> bind(const std::vector<Step>& steps, Stage stage,
                                         const Sizes& sizes, Faults faults) = 0;
  // How a step of `run` is carried out at these sizes, for people.
  virtual std::string tactic_name(int step, const Sizes& sizes) const = 0;

  virtual FaultWord new_fault_word() = 0;
  virtual void copy(Address to, Address from, int64_t bytes, Stream stream) = 0;
  virtual void set(Address to, uint64_t value, Stream stream) = 0;
  // Waits for the stream.
  virtual void copy_to_host(void* to, Address from, int64_t bytes, Stream stream) = 0;
  virtual void wait(Stream) {}
  // Whether the caller is recording the stream into a graph of their own.
  virtual bool is_capturing(Stream) const { return false; }
};

// The shapes for which the cuda target has an attention kernel. host follows it, so that both run
// the same plans.
inline bool has_attention_kernel(DType dtype, int64_t head, int64_t value_head) {
  return is_half(dtype) && head == value_head && head % 8 == 0 && head <= 256;
}

}  // namespace kiln
