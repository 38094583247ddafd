#include "engine/streams.h"

#include <atomic>

namespace kiln {
namespace {

class ThreadNumber {
 public:
  ThreadNumber() {
    const std::scoped_lock lock(mutex());
    while (!taken().insert(value_).second) value_++;
  }
  ~ThreadNumber() {
    const std::scoped_lock lock(mutex());
    taken().erase(value_);
  }
  ThreadNumber(const ThreadNumber&) = delete;
  int value() const { return value_; }

 private:
  // A thread may end after the statics have been destroyed.
  static std::mutex& mutex() {
    static auto& one = *new std::mutex;
    return one;
  }
  static std::set<int>& taken() {
    static auto& all = *new std::set<int>;
    return all;
  }

  int value_ = 1;
};

}  // namespace

StreamKey StreamKey::of(const Machine& machine, Stream stream) {
  if (!machine.is_per_thread(stream)) return {stream};
  thread_local const ThreadNumber number;
  return {stream, number.value()};
}

void Handover::before_use(Machine& machine, Stream stream) {
  if (!machine.is_per_thread(stream)) return;
  static std::atomic<uint64_t> threads_so_far = 0;
  thread_local const uint64_t this_thread = ++threads_so_far;
  if (last_thread_ != 0 && last_thread_ != this_thread) machine.wait_for_all_streams();
  last_thread_ = this_thread;
}

}  // namespace kiln
