#include "cuda/lookahead.h"

namespace kiln::cuda {
namespace {

int64_t knob(const char* name, int64_t otherwise) {
  const char* v = std::getenv(name);
  return v ? atoll(v) : otherwise;
}
// How far the pulls may lead, which L2 has to hold.
#define kWindow (knob("KX_WINDOW", 24) << 20)
// What memory gives in the time that even the smallest kernel takes.
#define kLeastShare (knob("KX_SHARE", 8) << 20)

}  // namespace

void plan_lookahead(std::span<const Streamer> streamers) {
  size_t next = 0;
  int64_t taken = 0, lead = 0;  // Bytes pulled: of streamers[next], and past the current launch.
  for (size_t k = 0; k < streamers.size(); k++) {
    const int64_t own = streamers[k].weights.bytes;
    const int64_t missing = next > k ? 0 : own - taken;  // That keeps memory busy by itself.
    lead -= own - missing;
    if (next <= k) std::tie(next, taken) = std::pair(k + 1, 0);
    int64_t share = std::max(own, kLeastShare) - missing;
    share = std::min(share, kWindow - lead) / kAlignment * kAlignment;
    for (Span& span : streamers[k].launch->control.ahead) {
      if (share <= 0 || next == streamers.size()) break;
      const Span& weights = streamers[next].weights;
      span = {weights.start + taken, std::min(share, weights.bytes - taken)};
      share -= span.bytes, lead += span.bytes, taken += span.bytes;
      if (taken == weights.bytes) std::tie(next, taken) = std::pair(next + 1, 0);
    }
  }
}

}  // namespace kiln::cuda
