#include "base/forking.h"

#include <thread>

#ifndef _WIN32
#include <pthread.h>
#endif

namespace kiln {
namespace {

struct Registry {
  std::mutex mutex;
  std::set<std::mutex*> guarded;
  std::set<const std::function<void()>*> repairs;

  // All or none, since other threads may take several of these in any order.
  bool try_lock_all() {
    mutex.lock();
    const auto busy = std::ranges::find_if_not(guarded, &std::mutex::try_lock);
    if (busy == guarded.end()) return true;
    std::for_each(guarded.begin(), busy, std::mem_fn(&std::mutex::unlock));
    mutex.unlock();
    return false;
  }

  void unlock_all() {
    std::ranges::for_each(guarded, &std::mutex::unlock);
    mutex.unlock();
  }
};

Registry& registry() {
  static auto& all = *new Registry;
  return all;
}

#ifndef _WIN32
void before_fork() {
  while (!registry().try_lock_all()) std::this_thread::sleep_for(std::chrono::microseconds(50));
}

void in_parent() { registry().unlock_all(); }

void in_child() {
  registry().unlock_all();
  for (const auto* repair : registry().repairs) (*repair)();
}

[[maybe_unused]] const int kRegistered = pthread_atfork(before_fork, in_parent, in_child);
#endif

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  registry().guarded.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::scoped_lock lock(registry().mutex);
  registry().guarded.erase(this);
}

AfterFork::AfterFork(std::function<void()> repair) : repair_(std::move(repair)) {
  const std::scoped_lock lock(registry().mutex);
  registry().repairs.insert(&repair_);
}

AfterFork::~AfterFork() {
  const std::scoped_lock lock(registry().mutex);
  registry().repairs.erase(&repair_);
}

}  // namespace kiln
