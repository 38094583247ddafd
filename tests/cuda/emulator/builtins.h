// What NVRTC declares by itself, as far as Kiln's kernels use it.
#pragma once

#include "threads.h"

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static

struct int2 {
  int x, y;
};
struct int4 {
  int x, y, z, w;
};
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern "C" void* memcpy(void*, const void*, emulator::Size);

#define LIBM_1(name)               \
  extern "C" double name(double);  \
  extern "C" float name##f(float); \
  inline float name(float a) { return name##f(a); }
#define LIBM_2(name)                      \
  extern "C" double name(double, double); \
  extern "C" float name##f(float, float); \
  inline float name(float a, float b) { return name##f(a, b); }
// clang-format off
LIBM_1(sqrt) LIBM_1(exp) LIBM_1(exp2) LIBM_1(expm1) LIBM_1(log) LIBM_1(log2) LIBM_1(log10)
LIBM_1(log1p) LIBM_1(sin) LIBM_1(cos) LIBM_1(tan) LIBM_1(asin) LIBM_1(acos) LIBM_1(atan)
LIBM_1(sinh) LIBM_1(cosh) LIBM_1(tanh) LIBM_1(asinh) LIBM_1(acosh) LIBM_1(atanh) LIBM_1(erf)
LIBM_1(erfc) LIBM_1(lgamma) LIBM_1(floor) LIBM_1(ceil) LIBM_1(trunc) LIBM_1(rint) LIBM_1(fabs)
LIBM_2(pow) LIBM_2(atan2) LIBM_2(copysign) LIBM_2(nextafter) LIBM_2(fmod) LIBM_2(fmax) LIBM_2(fmin)
extern "C" float fmaf(float, float, float);
extern "C" double fma(double, double, double);
extern "C" double frexp(double, int*);
// clang-format on
inline float rsqrt(float a) { return 1 / sqrt(a); }
inline double rsqrt(double a) { return 1 / sqrt(a); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp() { emulator::sync_warp(); }
inline void __threadfence() {}
inline unsigned __ballot_sync(unsigned, bool vote) { return emulator::ballot(vote); }
inline bool __any_sync(unsigned, bool vote) { return emulator::ballot(vote) != 0; }
inline bool __all_sync(unsigned, bool vote) { return emulator::ballot(!vote) == 0; }

template <class T>
T __shfl_sync(unsigned, T x, int lane) {
  return __builtin_bit_cast(T, emulator::shuffle(__builtin_bit_cast(unsigned, x), lane & 31));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T x, int bits) {
  return __shfl_sync(mask, x, threadIdx.x ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T x, unsigned by) {
  return __shfl_sync(mask, x, threadIdx.x % 32 < by ? threadIdx.x : threadIdx.x - by);
}

// Only one thread runs at a time.
template <class T>
T atomicCAS(T* at, T expected, T x) {
  const T old = *at;
  if (old == expected) *at = x;
  return old;
}
template <class T>
T atomicAdd(T* at, T x) {
  const T old = *at;
  *at = old + x;
  return old;
}
inline unsigned atomicInc(unsigned* at, unsigned last) {
  return atomicCAS(at, *at, *at < last ? *at + 1 : 0);
}
template <class T>
T atomicMax(T* at, T x) {
  return atomicCAS(at, *at, *at < x ? x : *at);
}
