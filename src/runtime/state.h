// What the public Engine and its Contexts share.
#pragma once

#include "base/forking.h"
#include "engine/engine.h"
#include "engine/file.h"
#include "runtime/host_tensors.h"

namespace kiln::runtime {

// The ports of a file, without those of its state.
struct Ports {
  explicit Ports(const EngineFile& file);
  std::vector<Port> inputs, outputs, weights;
};

struct Engine::State {
  State(std::shared_ptr<const EngineFile> opened, const Options& options);

  // Keeps what is allocated during the caller's stream capture, for that graph's sake.
  Memory allocate(int64_t bytes);
  static inline thread_local bool is_capturing = false;
  // A copy that belongs to the host, and is dense in this order.
  Tensor on_host(const Tensor& x, const Ints& order, Stream stream) const;
  // Loads `next`, if with the file's it has every weight, and then keeps it.
  void take(std::vector<Tensor> next);
  void load(std::span<const Source> sources, const std::function<void()>& overwrite = {});
  // Throws InputError if a tensor that the file lacks has not been given yet.
  void require_tensors();

  std::shared_ptr<const EngineFile> file;
  Ports ports;
  std::vector<kiln::Port> stored;
  Options options;
  std::vector<std::string> notes;
  int device;
  Machine& machine;

  ForkSafeMutex mutex;  // For the next four.
  // Of `stored`: the weights that take the place of the file's, and the state's first values.
  std::vector<Tensor> refitted;
  std::vector<Dependent> dependents;  // With the digests of the weights as they are now.
  bool is_loaded = false;
  // The last Context on a stream makes the engine forget that.
  std::map<Stream, int> users;
  // Set if a refit failed and could not be undone.
  std::atomic<bool> has_lost_weights = false;
  std::mutex keeping;
  std::vector<Memory> kept;

  kiln::Engine engine;
};

// Throws InputError if `x` has not the port's rank, or is where the engine cannot reach it.
void check_tensor(const Tensor& x, const kiln::Port& port, const char* role, int device);
// Also if it has not the port's shape.
void check_weight(const Tensor& x, const kiln::Port& port, const std::string& name, int device);

}  // namespace kiln::runtime
