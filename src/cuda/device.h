// One GPU, as all engines of the process share it.
#pragma once

#include "cuda/architecture.h"
#include "cuda/driver.h"
#include "plan/backend.h"

namespace kiln::cuda {

class Device {
 public:
  static Device& get(int ordinal);

  const std::string& name() const { return name_; }
  // What engines are built for: the hardware, or what KILN_STAND_IN has it stand in for.
  const Architecture& architecture() const { return architecture_; }
  const Architecture& hardware() const { return hardware_; }
  // Whether its memory is the host's, as on a Jetson.
  bool is_integrated() const { return is_integrated_; }

  // Makes the device current in this thread while it lives. Everything below needs one.
  class Scope {
   public:
    explicit Scope(const Device& device);
    ~Scope();
    Scope(const Scope&) = delete;

   private:
    bool pushed_ = false;
  };

  // A library's plan must be destroyed on the GPU that it was made on. So a destructor enters this
  // as its first member, which outlives the others.
  class LastScope {
   public:
    void enter(const Device& device) noexcept;

   private:
    std::optional<Scope> scope_;
  };

  int64_t free_bytes() const;
  // The function "kernel" of a cubin or of PTX. Modules are never unloaded, because a caller's own
  // CUDA graph may launch them after the engine is gone. Equal images are loaded once.
  // `room` is the percentage of a multiprocessor's shared memory that its blocks may fill.
  CUfunction function(const std::string& image, int shared_bytes, bool prefers_l1, int room = 100);
  std::string image_of(CUfunction function);
  // For the same reason, these words are never reused.
  FaultWord new_fault_word();
  // Nor is this freed. It lies in host memory that kernels can read. Equal bytes are kept once.
  Address lasting_copy(const std::string& bytes);
  // Records what `enqueue` puts on the stream that it is given.
  CUgraph capture(const std::function<void(CUstream)>& enqueue);

 private:
  struct Function {
    CUfunction handle = nullptr;
    int shared_bytes = -1;  // The most that its launches may take.
  };

  explicit Device(int ordinal);

  std::string name_;
  Architecture hardware_, architecture_;
  bool is_integrated_ = false;
  CUcontext context_ = nullptr;
  std::mutex mutex_, capturing_;
  std::unordered_map<std::string, Function> functions_;
  std::unordered_set<std::string_view> lasting_;
  std::span<uint32_t> free_words_;
  CUstream capture_stream_ = nullptr;
};

}  // namespace kiln::cuda
