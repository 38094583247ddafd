// Takes the place of src/cuda/kernels/ptx.cuh.
#pragma once

#include "builtins.h"

using b8 = bool;
using u8 = unsigned char;
using i8 = signed char;
using u16 = unsigned short;
using i16 = short;
using u32 = unsigned;
using i32 = int;
using u64 = unsigned long long;
using i64 = long long;
using f32 = float;
using f64 = double;
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct e4m3 {
  u8 bits;
};
struct e5m2 {
  u8 bits;
};

using emulator::commit_copies;
using emulator::nanoseconds;
using emulator::shared_address;
using emulator::shared_memory;

inline void release_next_kernel() {}
inline void wait_for_previous_kernel() {}
inline void see_finished_kernels() {}
inline void fail_assertion(const char* text) { emulator::trap(text); }

inline float load_constant(const float* from) { return *from; }
inline void store_for_grid(void* to, const u32 (&x)[4]) { emulator::store_for_grid(to, x); }
inline void load_from_grid(u32 (&x)[4], const void* from) { emulator::load_from_grid(x, from); }
inline void trap() { emulator::trap("a kernel gives up"); }

inline float widen(f16 x) { return emulator::from_half(x.bits); }
inline float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

inline u32 pack(float low, float high, f16) {
  return emulator::to_half(low) | u32(emulator::to_half(high)) << 16;
}
inline u32 pack(float low, float high, bf16) {
  auto round = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

template <class T>
u32 pack_quantized(float a, float b, float c, float d, T) {
  const float low = T(-1) < 0 ? -128 : 0;
  auto one = [&](float x) {
    return u32(x != x ? 0 : int(rintf(fminf(fmaxf(x, low), low + 255)))) & 255;
  };
  return one(a) | one(b) << 8 | one(c) << 16 | one(d) << 24;
}
template <class T>
u32 fma_pairs(u32 a, u32 b, u32 c, T) {
  auto half = [&](int shift) {
    return fmaf(widen(T{u16(a >> shift)}), widen(T{u16(b >> shift)}), widen(T{u16(c >> shift)}));
  };
  return pack(half(0), half(16), T{});
}
inline u32 permute(u32 low, u32 high, u32 choice) {
  u32 word = 0;
  for (int k = 0; k < 4; k++)
    word |= ((u64(high) << 32 | low) >> 8 * (choice >> 4 * k & 7) & 255) << 8 * k;
  return word;
}
inline u32 masked_xor(u32 x, u32 mask, u32 other) { return (x & mask) ^ other; }
inline void prefetch_to_l2(const void* address) { *static_cast<const volatile char*>(address); }

inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float quick_exp2(float x) { return flushed(exp2f(x)); }
inline float quick_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float quick_tanh(float x) { return tanhf(x); }
inline float quick_divide(float a, float b) { return a / b; }
inline float min_or_nan(float a, float b) { return a != a || a < b ? a : b; }
inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

template <int Bytes>
void copy_async(void* to, const void* from, bool valid) {
  emulator::copy_async(to, from, Bytes, valid);
}
template <int Bytes>
void copy_async_if(bool wanted, u32 to, const void* from, bool valid) {
  char* const start = shared_memory();
  if (wanted) emulator::copy_async(start + (to - shared_address(start)), from, Bytes, valid);
}
template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

inline void prefetch_run(const char* address, u32 bytes) {
  prefetch_to_l2(address), prefetch_to_l2(address + bytes - 1);
}
inline u32 kept(u32 x) { return x; }
inline void load_if(bool wanted, u32 (&x)[4], const void* from) {
  if (wanted) memcpy(x, from, sizeof x);
}
template <bool Transpose = false>
void load_matrices(u32 (&x)[4], const void* row) {
  emulator::load_matrices(x, row, Transpose);
}

inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f16) {
  emulator::mma(d, a, b0, b1, emulator::Element::f16);
}
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, bf16) {
  emulator::mma(d, a, b0, b1, emulator::Element::bf16);
}
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f32) {
  emulator::mma(d, a, b0, b1, emulator::Element::tf32);
}
inline void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, i8) {
  float sums[4] = {};
  emulator::mma(sums, a, b0, b1, emulator::Element::s8);
  for (int k = 0; k < 4; k++) d[k] += i32(sums[k]);
}
#if __CUDA_ARCH__ >= 890
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, e4m3) {
  emulator::mma(d, a, b0, b1, emulator::Element::e4m3);
}
inline u32 pack_quantized(float a, float b, float c, float d, e4m3) {
  using emulator::to_e4m3;
  return to_e4m3(a) | to_e4m3(b) << 8 | to_e4m3(c) << 16 | u32(to_e4m3(d)) << 24;
}
inline u32 convert_e4m3(u16 two) {
  return pack(emulator::from_e4m3(two), emulator::from_e4m3(two >> 8), f16{});
}
#endif
inline u32 round_to_tf32(u32 x) { return (x >> 23 & 0xff) == 0xff ? x : (x + 0x1000) & 0xffffe000; }
