// The dynamic shared memory of a cluster's blocks.
#pragma once

#include <csignal>
#include <cstddef>

namespace emulator {

// Each block's memory ends where unmapped pages begin, so even a plain load or store past its end
// traps. There is one of these at a time.
class SharedMemory {
 public:
  SharedMemory(size_t blocks, size_t bytes);
  ~SharedMemory();  // Traps if anything was written before the start of a block's memory.
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  char* of_block(size_t rank) const;

 private:
  static void on_fault(int signal, siginfo_t* info, void* context);

  size_t blocks_, bytes_;
  char* start_;
  struct sigaction handler_before_{};
};

}  // namespace emulator
