// Powers and logarithms in float64 that are right to the last bit. CUDA's may be one or two off,
// and `int(size ** 0.5)` then differs from Python's.
#pragma once

#include "common.cuh"

namespace last_bit {

// A double-double: the sum of two numbers, of which `low` holds the rounding error of `high`.
struct Long {
  f64 high, low = 0;
};

inline Long sum(f64 a, f64 b) {
  const f64 high = a + b, from_b = high - a;
  return {high, (a - (high - from_b)) + (b - from_b)};
}

inline Long operator+(Long a, Long b) {
  const Long highs = sum(a.high, b.high);
  return sum(highs.high, highs.low + a.low + b.low);
}

inline Long operator*(Long a, Long b) {
  const f64 high = __dmul_rn(a.high, b.high);
  return sum(high, fma(a.high, b.high, -high) + a.high * b.low + a.low * b.high);
}

inline Long operator/(Long a, Long b) {
  const f64 high = a.high / b.high;
  return sum(high, (a + b * Long{-high}).high / b.high);
}

// By the series of log(m) = 2 atanh(s), for s = (m - 1) / (m + 1). Each term adds five bits.
inline Long long_log2(f64 positive) {
  int exponent;
  f64 m = frexp(positive, &exponent);
  if (m < 0.70710678) m *= 2, exponent--;
  const Long s = Long{m - 1} / sum(m, 1), square = s * s;
  Long series{0};
#pragma unroll
  for (int n = 29; n > 0; n -= 2) series = series * square + Long{1} / Long{f64(n)};
  constexpr Long kTwiceLog2E{0x1.71547652b82fep+1, 0x1.777d0ffda0d24p-55};
  return Long{f64(exponent)} + s * series * kTwiceLog2E;
}

inline f64 log2(f64 a) { return a > 0 && a - a == 0 ? long_log2(a).high : ::log2(a); }

// One step of Newton's method from CUDA's result. It is not taken from zeros, infinities or NaN.
inline f64 pow(f64 a, f64 b) {
  const f64 near = ::pow(a, b);
  const Long excess = long_log2(fabs(near)) + Long{-b} * long_log2(fabs(a));
  const f64 step = -0.6931471805599453 * excess.high;
  return near != 0 && fabs(step) < 1e-14 ? fma(near, step, near) : near;
}

}  // namespace last_bit
