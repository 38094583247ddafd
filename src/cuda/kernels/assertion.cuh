// Follows steps that may meet an index out of range. If one did, it fails with a device-side
// assert, as PyTorch's kernels do. The steps cannot do that themselves: a call of a function in a
// kernel makes its wgmma instructions wait for each other.
#pragma once

constexpr int kSharedBytes = 0;

// As in assertion.cpp.
struct Message {
  u32 code;
  char text[1020];
};

// The driver reads the text from device memory.
__device__ Message reported;

KERNEL(1) {
  a.control.wait();
  if (const u32 code = *a.control.fault) {
    const auto* message = reinterpret_cast<const Message*>(a.p0);
    while (message->code != code && message->code != 0) message++;
    reported = *message;
    fail_assertion(reported.text);
  }
  a.control.finish();
}
