#include "cuda/look_ahead.h"

namespace kiln::cuda {
namespace {

constexpr double kGap = 1.64;  // Microseconds from one kernel's last read to the next one's first.
// More than this for each multiprocessor delays the kernels' own reads, however fast the memory.
constexpr int64_t kMost = 41'700;
constexpr double kKept = 0.38;  // The share of L2 that keeps what was pulled.
// A kernel has time to fetch fewer bytes than this for each multiprocessor by itself.
constexpr int64_t kLeast = 45'500;

}  // namespace

void plan_look_ahead(std::span<const Link> chain, const Card& gpu) {
  const auto delivered = static_cast<int64_t>(kGap * static_cast<double>(gpu.bandwidth));
  const int64_t burst = std::min(delivered, kMost * gpu.multiprocessors);
  const auto window = static_cast<int64_t>(kKept * static_cast<double>(gpu.l2_bytes));
  Ints pulled(chain.size());
  int64_t waiting = 0;
  for (size_t i = 0, target = 0; i < chain.size(); i++) {
    Launch& launch = chain[i].launch;
    waiting -= pulled[i];
    if (!launch.looks_ahead) continue;
    auto left = [&](size_t k) {
      const int64_t all = chain[k].launch.streamed.bytes;
      return all < kLeast * gpu.multiprocessors ? 0 : all - pulled[k];
    };
    target = std::max(target, i + 2);  // The next has started on its own weights by then.
    while (target < chain.size() && left(target) < launch.blocks * 1024) target++;
    if (target >= chain.size()) return;
    const int64_t bytes = std::min({burst, window - waiting, left(target)});
    launch.control.ahead = chain[target].weights + pulled[target];
    launch.control.bytes_ahead = static_cast<int32_t>(bytes / launch.blocks / 128 * 128);
    pulled[target] += launch.control.bytes_ahead * launch.blocks;
    waiting += launch.control.bytes_ahead * launch.blocks;
  }
}

}  // namespace kiln::cuda
