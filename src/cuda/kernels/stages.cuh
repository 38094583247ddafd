// How Hopper's kernels name their pipeline stages and the operands in them.
#pragma once

#include "functions.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A position in a ring of pipeline stages. `phase` flips with each turn, as the stages' barriers
// do.
struct Ring {
  int stage, phase;
  static Ring after(u32 steps, u32 stages) {
    return {int(steps % stages), int(steps / stages & 1)};
  }
  void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// wgmma's descriptor of an operand in shared memory. The operand has rows of 128 swizzled bytes, in
// groups of 8 that lie `pitch` rows apart. A transposed operand that is wider than one row goes on
// `slice_bytes` later. In a cluster an address carries the block's rank, which is masked off.
// Adding 1 to a descriptor moves it on by 16 bytes, since the swizzle depends on the address alone.
inline u64 describe(u32 address, u64 pitch = 8, u32 slice_bytes = 16) {
  return 1ull << 62 | pitch * 8 << 32 | slice_bytes / 16 << 16 | (address & 0x3ffff) >> 4;
}
// The same for rows of 32, 64 or 128 bytes.
template <int RowBytes>
u64 describe_narrow(u32 address, u64 pitch = 8) {
  constexpr u64 kSwizzle = RowBytes == 128 ? 1 : RowBytes == 64 ? 2 : 3;
  return kSwizzle << 62 | pitch * (RowBytes / 16) << 32 | 1 << 16 | (address & 0x3ffff) >> 4;
}

// Where a byte of such rows lies, given its offset from a multiple of 1024.
template <int RowBytes>
u32 swizzled_offset(u32 offset) {
  return offset ^ (offset >> 3 & (RowBytes - 16));
}
