// The IR's pointwise functions, casts and reductions.
#pragma once

#include "common.cuh"
#include "last_bit.cuh"

// Converts as PyTorch does. A narrow float is rounded, and held as a float.
template <class To, class From>
Wide<To> cast(From x) {
  if constexpr (kIsHalf<To> || kIsFloat8<To>) {
    return widen(narrow<To>(float(x)));
  } else if constexpr (kSame<To, b8>) {
    return x != From(0);
  } else if constexpr (kIsReal<From> && sizeof(To) < 4) {
    return To(i64(x));
  } else {
    return To(x);
  }
}

// A value and where it was found.
template <class T>
struct Found {
  T value;
  i64 at;
};

namespace fn {

// Integers compute in this type, so that they wrap.
template <class T>
using Wrapping =
    typename Choose<kIsReal<T>, T, typename Choose<sizeof(T) == 8, u64, u32>::Type>::Type;

#define KILN_UNARY(name, result) \
  template <class T>             \
  T name(T a) {                  \
    return result;               \
  }
#define KILN_BINARY(name, result) \
  template <class T>              \
  auto name(T a, T b) {           \
    return result;                \
  }
#define KILN_LIBM(name) KILN_UNARY(name, ::name(a))

// clang-format off
KILN_LIBM(sqrt) KILN_LIBM(rsqrt) KILN_LIBM(exp) KILN_LIBM(exp2) KILN_LIBM(expm1) KILN_LIBM(log)
KILN_LIBM(log2) KILN_LIBM(log10) KILN_LIBM(log1p) KILN_LIBM(sin) KILN_LIBM(cos) KILN_LIBM(tan)
KILN_LIBM(asin) KILN_LIBM(acos) KILN_LIBM(atan) KILN_LIBM(sinh) KILN_LIBM(cosh) KILN_LIBM(tanh)
KILN_LIBM(asinh) KILN_LIBM(acosh) KILN_LIBM(atanh) KILN_LIBM(erf) KILN_LIBM(erfc)
KILN_LIBM(lgamma) KILN_LIBM(floor) KILN_LIBM(ceil) KILN_LIBM(trunc)
KILN_UNARY(round, ::rint(a))
KILN_UNARY(sigmoid, 1 / (1 + ::exp(-a)))
KILN_UNARY(gelu, a * T(0.5) * (1 + ::erf(a * T(0.70710678118654752440))))
KILN_UNARY(neg, T(-Wrapping<T>(a)))
KILN_UNARY(abs, a < 0 ? neg(a) : a)
KILN_UNARY(bit_not, T(~a))
inline f32 abs(f32 a) { return fabsf(a); }
inline f64 abs(f64 a) { return fabs(a); }
inline i32 bitcast(f32 a) { return bit_cast<i32>(a); }
inline f32 bitcast(i32 a) { return bit_cast<f32>(a); }
inline i64 bitcast(f64 a) { return bit_cast<i64>(a); }
inline f64 bitcast(i64 a) { return bit_cast<f64>(a); }
inline b8 bit_not(b8 a) { return !a; }

KILN_BINARY(add, T(Wrapping<T>(a) + Wrapping<T>(b)))
KILN_BINARY(sub, T(Wrapping<T>(a) - Wrapping<T>(b)))
KILN_BINARY(mul, T(Wrapping<T>(a) * Wrapping<T>(b)))
KILN_BINARY(div, T(b == 0 ? 0 : i64(b) == -1 ? neg(a) : a / b))
KILN_BINARY(rem, T(b == 0 || i64(b) == -1 ? 0 : a % b))
KILN_BINARY(min, a != a || a < b ? a : b)
KILN_BINARY(max, a != a || a > b ? a : b)
KILN_BINARY(pow, ::pow(a, b))
KILN_BINARY(atan2, ::atan2(a, b))
KILN_BINARY(copysign, ::copysign(a, b))
KILN_BINARY(nextafter, ::nextafter(a, b))
KILN_BINARY(bit_and, T(a & b))
KILN_BINARY(bit_or, T(a | b))
KILN_BINARY(bit_xor, T(a ^ b))
KILN_BINARY(shl, T(u64(b) < 8 * sizeof(T) ? Wrapping<T>(a) << b : 0))
KILN_BINARY(shr, T(u64(b) < 8 * sizeof(T) ? a >> b : a < 0 ? -1 : 0))
KILN_BINARY(eq, a == b)
KILN_BINARY(ne, a != b)
KILN_BINARY(lt, a < b)
KILN_BINARY(le, a <= b)
inline f32 div(f32 a, f32 b) { return a / b; }
inline f64 div(f64 a, f64 b) { return a / b; }
inline f64 pow(f64 a, f64 b) { return last_bit::pow(a, b); }
inline f64 log2(f64 a) { return last_bit::log2(a); }
inline f32 rem(f32 a, f32 b) { return fmodf(a, b); }
inline f64 rem(f64 a, f64 b) { return fmod(a, b); }
inline f32 min(f32 a, f32 b) { return min_or_nan(a, b); }
inline f32 max(f32 a, f32 b) { return max_or_nan(a, b); }
// clang-format on

template <class T>
T select(b8 condition, T a, T b) {
  return condition ? a : b;
}

// NaN beats every number, and the earlier of two equals wins.
template <class T>
Found<T> better(bool a_leads, bool b_leads, Found<T> a, Found<T> b) {
  a_leads = a_leads || (a.value != a.value && b.value == b.value);
  b_leads = b_leads || (b.value != b.value && a.value == a.value);
  return a_leads || (!b_leads && a.at < b.at) ? a : b;
}
KILN_BINARY(argmin, better(a.value < b.value, b.value < a.value, a, b))
KILN_BINARY(argmax, better(a.value > b.value, b.value > a.value, a, b))

}  // namespace fn

// A product that is rounded before it is used, and so is never part of a fused multiply-add.
namespace rounded {
inline f32 mul(f32 a, f32 b) { return __fmul_rn(a, b); }
inline f64 mul(f64 a, f64 b) { return __dmul_rn(a, b); }
}  // namespace rounded

// For values that end up in 16 bits. Their errors lie far below that rounding.
namespace quick {
constexpr float kLog2E = 1.4426950408889634f;
inline float exp(float a) { return quick_exp2(a * kLog2E); }
inline float sigmoid(float a) { return quick_reciprocal(1 + quick_exp2(a * -kLog2E)); }
inline float div(float a, float b) { return quick_divide(a, b); }
// A minimax fit to the logarithm of the normal tail. The result is off by less than 3e-6.
inline float gelu(float a) {
  const float x = fabsf(a);
  const float high = -5.1004328e-2f + x * (6.5900062e-3f + x * -3.8139423e-4f);
  const float tail = quick_exp2(-1 + x * (-1.1508454f + x * (-0.46039192f + x * high)));
  return a * (a > 0 ? 1 - tail : tail);
}
}  // namespace quick

// Applies `shuffle` to each word of x.
template <class T, class Shuffle>
T shuffled(T x, Shuffle shuffle) {
  u32 words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &x, sizeof x);
  EACH(l, sizeof words / 4) words[l] = shuffle(words[l]);
  memcpy(&x, words, sizeof x);
  return x;
}

// Folds each x[l] over `Count` threads that lie `Stride` apart, and gives all of them the result.
// Every thread of the block takes part. It needs N * sizeof(T) bytes of `scratch` for each
// max(1, 32 / Stride) threads, which the next fold must not share.
template <int Stride, int Count, class T, int N, class Combine>
void fold(T (&x)[N], char* scratch, Combine combine) {
  constexpr int kSpan = Stride * Count;
  UNROLL for (int step = Stride; step < smaller(kSpan, 32); step *= 2) {
    auto partner = [&](u32 word) { return __shfl_xor_sync(~0u, word, step); };
    EACH(l, N) x[l] = combine(x[l], shuffled(x[l], partner));
  }
  if constexpr (kSpan > 32 && Count > 1) {
    constexpr int kPart = larger(Stride, 32), kParts = kSpan / kPart;
    const int thread = threadIdx.x, part = thread % kSpan / kPart;
    T* parts =
        reinterpret_cast<T*>(scratch) + thread / kSpan * kParts * N * Stride + thread % Stride;
    if (thread % kPart < Stride)
      EACH(l, N) parts[(part * N + l) * Stride] = x[l];
    __syncthreads();
    EACH(l, N) {
      x[l] = parts[l * Stride];
      UNROLL for (int k = 1; k < kParts; k++) x[l] = combine(x[l], parts[(k * N + l) * Stride]);
    }
  }
}

// *to = combine(*to, x), atomically.
template <class T, class Combine>
void update(T* to, Wide<T> x, Combine combine) {
  using Word = typename Choose<sizeof(T) == 8, u64, u32>::Type;
  const int offset = reinterpret_cast<u64>(to) % sizeof(Word), shift = 8 * offset;
  Word* word = reinterpret_cast<Word*>(reinterpret_cast<char*>(to) - offset);
  for (Word seen = *word, expected = ~seen; seen != expected;) {
    expected = seen;
    const Bits<T> before = expected >> shift;
    const auto after = bit_cast<Bits<T>>(narrow<T>(combine(widen(bit_cast<T>(before)), x)));
    seen = atomicCAS(word, expected, expected ^ Word(before ^ after) << shift);
  }
}

template <class T>
void accumulate(T* to, Wide<T> x) {
  if constexpr (kIsReal<T>) {
    atomicAdd(to, x);
  } else if constexpr (sizeof(T) >= 4) {
    atomicAdd(reinterpret_cast<Bits<T>*>(to), Bits<T>(x));
  } else {
    update(to, x, [](auto a, auto b) { return fn::add(a, b); });
  }
}
