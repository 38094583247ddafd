// Compiles CUDA source with NVRTC.
#pragma once

#include <atomic>

#include "base/cache.h"
#include "cuda/architecture.h"
#include "cuda/code.h"

namespace kiln::cuda {

class Jit {
 public:
  // NVRTC is opened only for a kernel that `saved` lacks.
  Jit(const Architecture& architecture, DiskCache cache, std::span<const std::string> library_dirs,
      const Code* saved = nullptr);

  // A cubin, or PTX. The source may include the files of src/cuda/kernels. Thread-safe.
  std::string compile(const std::string& source) const;
  // Whether NVRTC can be opened.
  bool is_available() const;
  // Differs wherever equal source could give different code.
  std::string identity() const;

  // The name of a source's kernel in a Code, and that Code's `toolkit`.
  std::string key_of(const std::string& source) const;
  int toolkit() const;
  // How many kernels did not come from `saved`.
  int misses() const { return misses_; }

 private:
  struct Nvrtc;
  const Nvrtc& nvrtc() const;
  std::pair<int, int> version() const;
  // NVRTC's option for `target_`, or for the nearest that it knows and that the GPU runs.
  std::string known_target() const;

  DiskCache cache_;
  std::vector<std::string> library_dirs_;
  const Code* saved_;
  int capability_;
  bool rounds_clock_;
  std::string target_, headers_;
  std::vector<std::string> includes_;  // For users' kernels: the headers beside the libraries.
  mutable std::atomic<int> misses_ = 0;
};

}  // namespace kiln::cuda
