// Runs .kiln files from C++17. Failures are the exceptions of kiln/error.h. Paths are UTF-8.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/dtype.h"
#include "kiln/error.h"
#include "kiln/export.h"

namespace kiln::runtime {

using Shape = std::vector<int64_t>;
using Stream = void*;  // A cudaStream_t. An engine on the host ignores it.

constexpr int kHost = -1;
constexpr int kAnyDevice = -2;  // The first GPU, or else the host, with a note.
constexpr int64_t kAutomaticBudget = -1;

// An int is an int64 tensor of no axes on the host. A complex number is a last axis of 2.
struct Tensor {
  DType dtype = DType::f32;
  Shape shape;
  void* data = nullptr;
  bool on_gpu = false;
  Shape strides = {};                      // In elements. Empty means row-major.
  std::shared_ptr<const void> owner = {};  // Keeps `data` alive in the tensors that Kiln returns.

  int64_t bytes() const {
    int64_t product = byte_size(dtype);
    for (int64_t size : shape) product *= size;
    return product;
  }
};

struct Port {
  std::string name;
  DType dtype = DType::f32;
  // `typical` is what the engine was tuned for. In `max`, -1 means that there is no bound.
  Shape min, typical, max;
  bool is_int = false;      // Then the three hold its value alone.
  bool is_written = false;  // A call changes this input in place.
  bool is_complex = false;
  Shape order;  // Of the axes in memory, outermost first, if that is not row-major.
};

struct Options {
  int device = kAnyDevice;  // Or the number of a GPU.
  int threads = 0;          // On the host. 0 takes all that the process may use.
  // How many bytes of weights stay on the GPU. Each call brings the rest from the host.
  std::optional<int64_t> weight_budget;
  // These two matter only if kernels have to be compiled. An empty folder means no cache.
  std::optional<int> optimization_level;
  std::optional<std::string> cache_dir;
  std::vector<std::string> library_dirs;  // Searched first for NVIDIA's libraries.
  // Gives the device's memory in place of the driver, aligned to 256 bytes.
  std::function<std::shared_ptr<void>(int64_t bytes)> allocate;
};

struct StepTime {
  std::string name, tactic;
  double microseconds = 0;
};

// A loaded file. Copies share it, and any thread may use it.
class KILN_API Engine {
 public:
  // The file must not be overwritten while the engine lives. Replacing or removing it is fine.
  static Engine load(const std::string& path, const Options& options = {});
  static Engine from_bytes(std::string bytes, const Options& options = {});

  int device() const;
  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  const std::vector<Port>& weights() const;
  // What the user should be told, such as that kernels had to be compiled again.
  std::vector<std::string> notes() const;

  // Replaces some or all weights by their names in the model, after the calls under way. Floats
  // are cast. If it fails, the old weights stay.
  void refit(const std::map<std::string, Tensor>& weights);
  // The same, from a safetensors file, which must then not be overwritten either.
  void refit(const std::string& path);
  // Reads all `weights()` where they are, until this is called again. Not for use with `refit`.
  void borrow(const std::vector<Tensor>& weights, Stream stream);

 private:
  friend class Context;
  struct State;
  explicit Engine(std::shared_ptr<State> state) : state_(std::move(state)) {}
  std::shared_ptr<State> state_;
};

// Calls an engine on one stream, from one thread at a time. It has its own copy of the buffers
// that the model writes, such as a key-value cache. The stream must outlive it.
class KILN_API Context {
 public:
  explicit Context(const Engine& engine, Stream stream = nullptr);
  Context(Context&&) noexcept;
  ~Context();

  // Gives device memory, aligned to 16 bytes, for the output at `position`.
  using OutputAllocator = std::function<void*(int position, const Tensor& output)>;

  // Puts a call on the stream and returns. Inputs on the host are copied to the device, and may
  // have any strides. The memory of outputs is used again once they are dropped.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const OutputAllocator& allocate = {});
  // Waits for the calls so far. Throws InputError if one met an index out of range.
  void wait();
  // On a GPU, an index out of range is a device-side assert, as in PyTorch: nothing can read the
  // call's results, and every later CUDA call of the process fails. A checked call instead waits
  // for its own end and throws InputError, and the context stays usable.
  void set_checked(bool is_checked);

  Tensor to_device(const Tensor& tensor);
  // Waits, and gives a row-major tensor.
  Tensor to_host(const Tensor& tensor);

  // Gives the model's buffers the values that they were saved with.
  void reset_state();
  // Equal seeds give equal random numbers in the calls that follow.
  void seed(uint64_t seed);
  // Runs a call and times its steps.
  std::vector<StepTime> profile(const std::vector<Tensor>& inputs);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

KILN_API const char* version();

}  // namespace kiln::runtime
