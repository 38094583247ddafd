// The GPU's clock. It is the host's, unless KILN_EMULATOR_TICK gives the nanoseconds of a tick.
// Then time is made up, so that it is the same in each run: a kernel takes kLaunch, and kBlock more
// for each block.
#include "clock.h"

#include <chrono>
#include <cstdlib>
#include <random>

#include "threads.h"

namespace emulator {
namespace {

constexpr unsigned kLaunch = 2300, kBlock = 10;
unsigned long long now = 0;

}  // namespace

void pass_time_of_kernel(unsigned blocks) { now += kLaunch + kBlock * blocks; }

void pass_idle_time() {
  static std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  now += random() % 10'000;
}

unsigned long long nanoseconds() {
  const char* tick = std::getenv("KILN_EMULATOR_TICK");
  if (!tick)
    return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
  now++;  // A kernel may wait for the next tick.
  return now - now % std::atoi(tick);
}

}  // namespace emulator
