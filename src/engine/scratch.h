// The temporary memory of calls. All engines that run on one stream share it.
#pragma once

#include <atomic>

#include "engine/streams.h"

namespace kiln {

// Decides when a block that is kept for later calls has become too large for them.
class Demand {
 public:
  // Notes what one call needed of the block. Gives whether it should now be freed.
  bool has_fallen(int64_t needed_bytes, int64_t block_bytes);

 private:
  int small_calls_ = 0;
};

class Scratch {
 public:
  // It is freed with the last engine that has used it.
  static std::shared_ptr<Scratch> of(Machine& machine, StreamKey key);
  ~Scratch();

  // One call's use of the memory. Other calls on the stream wait until it ends.
  class Lease {
   public:
    // A `caching` allocator is quick, and orders its frees on the stream, as PyTorch's does. A
    // large block then goes back to it after each call, and other tensors can have that memory.
    Lease(Scratch& scratch, const Allocator& allocate, bool is_caching);
    Lease(const Lease&) = delete;

    // Grows if it must, and then keeps the first `live_bytes`.
    Address reserve(int64_t bytes, int64_t live_bytes);

   private:
    const std::scoped_lock<std::mutex> lock_;
    Scratch& scratch_;
    const Allocator& allocate_;
    bool is_caching_;
    Memory memory_;
    int64_t bytes_ = 0;
  };

 private:
  Scratch(Machine& machine, StreamKey key, std::atomic<int64_t>& kept_on_machine)
      : machine_(machine), key_(key), kept_on_machine_(kept_on_machine) {}
  void keep(Memory memory, int64_t bytes);
  // Frees the kept block, for an allocator that does not wait for the stream by itself.
  void release();

  Machine& machine_;
  StreamKey key_;
  std::atomic<int64_t>& kept_on_machine_;  // Bytes, over all its streams.
  std::mutex mutex_;
  Handover handover_;
  Memory kept_;
  int64_t kept_bytes_ = 0, last_need_ = 0;
  Demand demand_;
};

}  // namespace kiln
