// Writes the shortest step that the clock is seen to take, in nanoseconds, to the fault word. If
// the clock stands still, that is 0.
#pragma once

constexpr int kSharedBytes = 0;
constexpr int kTicks = 16, kMostReadings = 1 << 20;

KERNEL(1) {
  if (threadIdx.x != 0) return;
  u64 last = nanoseconds(), shortest = 0;
  for (int ticks = 0, readings = 0; ticks < kTicks && readings < kMostReadings; readings++) {
    const u64 now = nanoseconds();
    if (now == last) continue;
    shortest = ticks++ == 0 ? now - last : smaller(shortest, now - last);
    last = now;
  }
  *a.control.fault = u32(shortest);
}
