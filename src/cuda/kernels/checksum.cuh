// Adds up a hash of each 8 bytes of a tensor and of their position. A sum takes its terms in any
// order, so blocks share a tensor, and one launch serves all tensors at the speed of memory.
#pragma once

constexpr int kSharedBytes = 0;

// As in checksum.cpp.
struct Region {
  const u8* start;
  i64 bytes, first_block;
  u64 sum;
};

// SplitMix64's last step, which is one to one.
inline u64 term(u64 word, i64 position) {
  u64 bits = word + u64(position + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

inline u64 sum_over_warp(u64 x) {
  UNROLL for (int lanes = 16; lanes > 0; lanes /= 2) {
    const u32 low = __shfl_xor_sync(~0u, u32(x), lanes);
    x += u64(__shfl_xor_sync(~0u, u32(x >> 32), lanes)) << 32 | low;
  }
  return x;
}

KERNEL(4) {
  // The regions are in the order of their first blocks.
  auto* region = reinterpret_cast<Region*>(a.p0);
  for (Index count = regions(a); count > 1;) {
    const Index half = count / 2;
    if (region[half].first_block <= blockIdx.x) region += half;
    count -= half;
  }
  const u8* start = region->start;
  const i64 begin = (blockIdx.x - region->first_block) * BLOCK_BYTES;
  const i64 end = smaller<i64>(begin + BLOCK_BYTES, region->bytes);
  const i64 vectors_end = u64(start) % 16 == 0 ? end / 16 * 16 : begin;

  u64 sum = 0;
#pragma unroll 8
  for (i64 at = begin + 16 * threadIdx.x; at < vectors_end; at += 16 * THREADS) {
    const uint4 x = *reinterpret_cast<const uint4*>(start + at);
    sum += term(u64(x.y) << 32 | x.x, at) + term(u64(x.w) << 32 | x.z, at + 8);
  }
  for (i64 at = vectors_end + threadIdx.x; at < end; at += THREADS) sum += term(start[at], at);
  sum = sum_over_warp(sum);
  if (threadIdx.x % 32 == 0) atomicAdd(&region->sum, sum);
}
