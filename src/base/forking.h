// A forked child has only the thread that forked. A lock that another thread held stays locked.
#pragma once

#include "base/common.h"

namespace kiln {

// A fork waits until it is unlocked. Its holder must never wait for Python's GIL, which the thread
// that forks has.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
};

// While it lives, `repair` runs in each forked child, before anything else does.
class AfterFork {
 public:
  explicit AfterFork(std::function<void()> repair);
  ~AfterFork();
  AfterFork(const AfterFork&) = delete;

 private:
  std::function<void()> repair_;
};

// Makes each object new without destroying it, whatever another thread was doing to it.
template <class... Objects>
void renew(Objects&... objects) {
  (std::construct_at(&objects), ...);
}

}  // namespace kiln
