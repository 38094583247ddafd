// The memory and the streams of one device, which all engines of the process share. A Machine knows
// nothing of plans or kernels: those are the job of plan/backend.h.
#pragma once

#include "base/address.h"
#include "base/system.h"

namespace kiln {

// Where the bytes of a dense tensor are.
struct Source {
  Address address = nullptr;
  bool is_remote = false;            // In host memory, from which it has to be copied.
  const MappedFile* file = nullptr;  // If set, it lies in there.
};

class Machine {
 public:
  static Machine& host();
  static Machine& gpu(int ordinal, std::span<const std::string> library_dirs);

  // These throw OutOfMemory. Freeing waits for the work that is under way.
  virtual Memory allocate(int64_t bytes) = 0;
  // Host memory that the device copies from while it computes.
  virtual Memory allocate_pinned(int64_t bytes) = 0;
  // A word of 0 that kernels can write and the host can read. See plan/faults.h.
  virtual std::shared_ptr<uint32_t> allocate_fault_word() = 0;
  // kInfinite if the memory is the host's, so that moving something there would free none.
  virtual int64_t free_bytes() = 0;

  // Between any two kinds of memory. Ordinary host memory may be reused as soon as this returns.
  virtual void copy(void* to, const void* from, int64_t bytes, Stream stream) = 0;
  // A copy that, if it reads a mapped file, leaves no part of that resident.
  void fetch(Address to, const Source& from, int64_t bytes, Stream stream);
  // Writes 8 bytes of the device's memory, without waiting for the stream.
  virtual void set(Address to, uint64_t value, Stream stream) = 0;

  // Whether the caller is recording the stream into a CUDA graph of their own.
  virtual bool is_capturing(Stream) const { return false; }
  virtual void wait(Stream) {}
  // Waiting would end a capture with an error, and what is captured does not run yet.
  void wait_unless_capturing(Stream stream) {
    if (!is_capturing(stream)) wait(stream);
  }
  virtual void wait_for_all_streams() {}
  // Whether the handle names another stream in each thread, as cudaStreamPerThread does.
  virtual bool is_per_thread(Stream) const { return false; }

  // A second stream that belongs to `stream`.
  virtual Stream side_of(Stream stream) { return stream; }
  // What `later` is given from now on waits for what `earlier` has been given so far.
  virtual void order(Stream /*later*/, Stream /*earlier*/) {}

 protected:
  ~Machine() = default;
};

}  // namespace kiln
