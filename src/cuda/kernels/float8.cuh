// Conversions of the 8-bit floats, in software where the GPU has no instruction for them.
#pragma once

#include "ptx.cuh"

inline float widen(e5m2 x) { return widen(f16{u16(x.bits << 8)}); }

// The two e4m3 in the low half of a word, as two f16.
inline u32 halves_of_e4m3(u32 two) {
#if __CUDA_ARCH__ >= 890
  return convert_e4m3(two);
#else
  auto one = [](u32 bits) {
    const float value = widen(f16{u16((bits & 0x80) << 8 | (bits & 0x7f) << 7)}) * 256;
    return (bits & 0x7f) == 0x7f ? __uint_as_float(0x7fc00000) : value;
  };
  return pack(one(two), one(two >> 8), f16{});
#endif
}
inline float widen(e4m3 x) { return widen(f16{u16(halves_of_e4m3(x.bits))}); }

// Rounds to the nearest, as PyTorch does. A value that is out of range gets the bit pattern after
// the largest number's, which is NaN in e4m3 and infinity in e5m2.
template <int Mantissa>
u8 float8_bits(float x) {
  constexpr u32 kBias = (1 << (6 - Mantissa)) - 1, kDropped = 23 - Mantissa;
  constexpr u32 kOverflow = Mantissa == 3 ? 0x7f : 0x7c;
  // This float's last place is the smallest 8-bit subnormal, so adding it rounds to a subnormal.
  constexpr u32 kShifter = (127 - kBias + 1 + kDropped) << 23;
  const u32 sign = __float_as_uint(x) >> 24 & 0x80, bits = __float_as_uint(x) & 0x7fffffff;
  if (x != x) return sign | 0x7f;
  if (bits < (127 - kBias + 1) << 23)
    return sign | (__float_as_uint(fabsf(x) + __uint_as_float(kShifter)) - kShifter);
  const u32 rounded = (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  const u32 code = rounded - ((127 - kBias) << Mantissa);
  return sign | (code < kOverflow ? code : kOverflow);
}

#if __CUDA_ARCH__ < 890
inline u32 pack_quantized(float a, float b, float c, float d, e4m3) {
  auto one = [](float x) -> u32 { return float8_bits<3>(min_or_nan(max_or_nan(x, -448), 448)); };
  return one(a) | one(b) << 8 | one(c) << 16 | one(d) << 24;
}
#endif
