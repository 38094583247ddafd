// CUDA graphs of kernels, which can be patched to serve other sizes.
#pragma once

#include "cuda/driver.h"

namespace kiln::cuda {

struct Recording {
  // What patching cannot change of each launch: its kernel, the size of its clusters, and whether
  // it overlaps the one before.
  using Outline = std::vector<std::tuple<CUfunction, int, bool>>;

  Recording() = default;
  ~Recording();
  Recording(const Recording&) = delete;

  CUgraph graph = nullptr;  // Its nodes name those of the instance.
  CUgraphExec instance = nullptr;
  std::vector<CUgraphNode> nodes;  // By launch. Null for a library's.
  Outline outline;
};

// The last few recordings whose sizes have gone out of use. Thread-safe.
class SpareRecordings {
 public:
  void put(std::unique_ptr<Recording> recording);
  std::unique_ptr<Recording> take(const Recording::Outline& outline);

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Recording>> spare_;
};

}  // namespace kiln::cuda
