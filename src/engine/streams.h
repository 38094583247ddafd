// Tells streams apart. Their handles alone do not: cudaStreamPerThread is one in each thread.
#pragma once

#include "engine/machine.h"

namespace kiln {

struct StreamKey {
  // The stream that the handle names in this thread.
  static StreamKey of(const Machine& machine, Stream stream);

  Stream stream = nullptr;
  // For a per-thread stream, a number from 1 that no other living thread has. One that ends leaves
  // its number, and all that is kept under it, to a later one.
  int thread = 0;

  auto operator<=>(const StreamKey&) const = default;
};

// For memory that relies on the order of a stream, and that may pass from thread to thread.
class Handover {
 public:
  // If the last use was on another thread's per-thread stream, waits for that.
  void before_use(Machine& machine, Stream stream);

 private:
  uint64_t last_thread_ = 0;
};

}  // namespace kiln
