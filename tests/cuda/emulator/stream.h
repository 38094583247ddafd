// How the stand-ins for vendor libraries put work on an emulated stream, and keep to one GPU.
#pragma once

#include <cuda.h>

#include <functional>

namespace emulator {

// Runs `work` at once, or records it if the stream is being captured.
void enqueue(CUstream stream, std::function<void()> work);

// Something that belongs to the context that was current when it was made.
struct Owned {
  Owned();
  // Ends the process unless that context is current.
  void check(const char* what) const;
  CUcontext owner;
};

}  // namespace emulator
