// A compiled graph with its weights. Its methods may be called from several threads.
#pragma once

#include <atomic>
#include <shared_mutex>

#include "base/forking.h"
#include "cuda/backend.h"
#include "engine/constants.h"
#include "engine/packings.h"
#include "engine/signature.h"
#include "engine/streams.h"

namespace kiln {

struct BuildOptions {
  std::optional<DType> lower_precision;
  bool oracle = false;  // Runs the graph as it is given: no passes and no fusion.
  int threads = 1;
  bool live_weights = false;           // Each call brings the weights, and prepares them.
  bool has_caching_allocator = false;  // As in Scratch::Lease.
  std::optional<cuda::Options> cuda;   // Without these, the target is host.
  std::vector<std::map<std::string, int64_t>> profiles;  // More sizes to tune for, by symbol.
};

// Of the graph's first program.
Plan optimize_and_plan(const Graph& graph, PassOptions passes, const BuildOptions& options);
struct Plans {
  std::vector<Plan> of_programs;
  Plan whole;  // As `link_plans` gives it.
};
Plans plan_programs(const Graph& graph, const PassOptions& passes, const BuildOptions& options);
// For `options.cuda->arch`, with no GPU.
cuda::Code build_code(const Graph& graph, const BuildOptions& options);
// As cuda::list_tactics, for the plan that an engine with these options would have.
std::vector<cuda::TacticList> list_tactics(const Graph& graph, const cuda::Options& options);

struct StepTime {
  std::string name, tactic;
  double microseconds = 0, flops = 0, bytes = 0;
  int64_t scratch_bytes = 0;  // What the call holds while the step runs.
  double weight_bytes = 0;    // The part of `bytes` that is weights.
};

// One call. Tensors are dense in their port's order, and start at a multiple of kAlignment.
struct Call {
  std::span<const int64_t> sizes;  // As Signature::solve takes them.
  std::span<const Address> inputs;
  Stream stream = nullptr;
  // Makes the tensor for an output. For an int, `shape` holds its value alone.
  std::function<Address(int output, const Ints& shape, const Ints& strides)> make_output;
  std::vector<StepTime>* profile = nullptr;
  uint64_t seed = 0;                      // Equal seeds give equal random numbers.
  std::span<const Address> weights = {};  // If they are live.
  // The call waits for its end, and throws InputError if it met an index out of range. On a GPU,
  // any other call that meets one ends in a device-side assert.
  bool is_checked = false;
};

class Context;

class Engine {
 public:
  Engine(const Graph& graph, Allocator allocator, const BuildOptions& options);
  ~Engine();

  const Signature& signature() const { return signature_; }

  // Takes new weights. First it gets all the memory that it needs and waits for the calls under
  // way. If that succeeds it calls `overwrite`, in which the caller may change borrowed weights. An
  // engine with live weights needs one load, and uses those weights only for tuning.
  void load(const Weights& weights, Stream stream, const std::function<void()>& overwrite = {});
  void run(const Call& call);
  // Waits for the calls on this stream. Throws InputError if one met an index out of range.
  void wait(Stream stream);
  // Must be called before a stream that it has run on is destroyed.
  void forget(Stream stream) noexcept;
  bool is_capturing(Stream stream) const { return machine_.is_capturing(stream); }

  // The size of all weights that calls read, as given or as prepared.
  int64_t weight_bytes() const;
  // As many of those bytes as leave a quarter of the device's room free.
  int64_t automatic_budget();
  // With the steps of all programs.
  const Plan& plan() const { return plans_.whole; }
  // A prepared buffer's memory on the device. Without a budget, every load keeps the same.
  const Memory& memory_of(int buffer) const { return constants_.memory_of(buffer); }
  // The compiled kernels and the chosen tactics, for a file. The host has none.
  std::optional<cuda::Code> code();
  // Why kernels had to be compiled although a file brought code. Empty if none had to be.
  std::string rebuild_note() const;
  // One line for each step.
  std::string describe() const;
  // Every step in full.
  std::string listing() const;

 private:
  friend class Context;
  struct Program {
    const Signature& signature;
    const Plan& plan;
    std::unique_ptr<Backend> backend;
    std::vector<Stage> stages;
  };

  Context& context_for(Stream stream);
  std::unique_ptr<Launcher> bind(const Program& program, Stage stage, const Sizes& sizes,
                                 Faults faults) const;
  std::unique_lock<std::shared_mutex> stop_calls();
  void forget_calls();
  void tune(Stream stream);
  void wait_for(StreamKey key);
  void wait_quietly(StreamKey key) noexcept;

  Signature signature_;
  bool is_on_host_, has_caching_allocator_;
  std::unique_ptr<Backend> first_backend_;  // Until the first program has it.
  Machine& machine_;
  Plans plans_;
  std::vector<Program> programs_;
  Allocator allocate_;

  std::mutex gate_;
  std::atomic<bool> is_stopping_ = false;
  std::shared_mutex loading_;
  std::optional<Stream> load_stream_;
  std::shared_ptr<uint32_t> load_fault_;
  Constants constants_;

  std::mutex pool_;
  std::map<StreamKey, std::unique_ptr<Context>> contexts_;
  AfterFork after_fork_{[this] { forget_calls(); }};
};

}  // namespace kiln
