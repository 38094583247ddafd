// What every generated kernel starts from. No CUDA header is included, which keeps NVRTC fast.
#pragma once

#include "float8.cuh"

#define UNROLL _Pragma("unroll")
// An unrolled loop in which `i` goes from 0 to `count`, which is known at compile time.
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)
// The entry point, with registers for this many blocks on a multiprocessor.
#define KERNEL(blocks)                                          \
  extern "C" __global__ void __launch_bounds__(THREADS, blocks) \
      kernel(const __grid_constant__ Args a)

// The device's side of Release and Control in launch.h, which describes their fields.
//
// With dependent launch a kernel starts before the one before it has ended. It may then fetch
// constants, but must come to its "dependency wait" before it touches any other memory.
enum Release { kAtEntry, kAfterWait, kBeforeEpilogue };
struct Control {
  u64* stamp;
  volatile u32* fault;
  const char* ahead;
  u32 bytes_ahead, fault_code;
  Release release;
  int stages;
  bool worst_case, overtakes, backwards;

  void release_if(Release now) const {
    if (release == now) release_next_kernel();
  }
  // The dependency wait.
  void wait() const {
    wait_for_inputs();
    release_if(kAfterWait);
  }
  void wait_for_inputs() const { overtakes ? see_finished_kernels() : wait_for_previous_kernel(); }
  // Prefetches the block's share of a later kernel's weights into L2. See look_ahead.h.
  void look_ahead() const {
    if (bytes_ahead && threadIdx.x == blockDim.x - 1)
      prefetch_run(ahead + blockIdx.x * bytes_ahead, bytes_ahead);
  }
  // Every kernel ends with this. A kernel that overtook the one before it waits for that one now,
  // so that its own end implies the other's. Only late blocks can be last, so only they stamp.
  void finish() const {
    if (overtakes && threadIdx.x == 0 && blockIdx.x + 1 == gridDim.x) wait_for_previous_kernel();
    if (stamp && threadIdx.x % 128 == 0 && blockIdx.x + 512 >= gridDim.x)
      atomicMax(stamp, nanoseconds());
  }
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsHalf = kSame<T, f16> || kSame<T, bf16>;
template <class T>
constexpr bool kIsFloat8 = kSame<T, e4m3> || kSame<T, e5m2>;
template <class T>
constexpr bool kIsReal = kSame<T, f32> || kSame<T, f64>;

template <bool Condition, class A, class B>
struct Choose {
  using Type = A;
};
template <class A, class B>
struct Choose<false, A, B> {
  using Type = B;
};
// The type in which registers hold a T.
template <class T>
using Wide = typename Choose<kIsHalf<T> || kIsFloat8<T>, f32, T>::Type;
// The unsigned type of T's size.
template <class T>
using Bits = typename Choose<sizeof(T) <= 2, typename Choose<sizeof(T) == 1, u8, u16>::Type,
                             typename Choose<sizeof(T) == 4, u32, u64>::Type>::Type;

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}
template <class T>
constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
template <class T>
constexpr T ceil_div(T a, int b) {
  return (a + b - 1) / b;
}
// For a >= 0. Unsigned division is cheaper.
template <class T>
T quotient(T a, T b) {
  return T(Bits<T>(a) / Bits<T>(b));
}
template <class T>
T floor_div(T a, T b) {
  return a < 0 ? ~quotient<T>(~a, b) : quotient<T>(a, b);
}

template <class T>
T widen(T x) {
  return x;
}
template <class T>
T narrow(Wide<T> x) {
  if constexpr (kIsHalf<T>) {
    return T{u16(pack(x, 0.f, T{}))};
  } else if constexpr (kIsFloat8<T>) {
    return T{float8_bits<kSame<T, e4m3> ? 3 : 2>(x)};
  } else {
    return x;
  }
}

// N consecutive elements in registers, as they lie in memory.
template <class T, int N>
struct Pack {
  static constexpr int kBytes = N * sizeof(T), kWords = kBytes / 4;
  static_assert(kBytes % 4 == 0);
  u32 words[kWords];

  Wide<T> operator[](int i) const {
    if constexpr (sizeof(T) == 8) {
      return bit_cast<T>(u64(words[2 * i + 1]) << 32 | words[2 * i]);
    } else {
      constexpr int kPerWord = 4 / sizeof(T);
      const Bits<T> bits = words[i / kPerWord] >> i % kPerWord * 8 * sizeof(T);
      if constexpr (kSame<T, b8>) return bits != 0;
      return widen(bit_cast<T>(bits));
    }
  }

  void set(const Wide<T>* x) {
    EACH(l, kWords) {
      if constexpr (kIsHalf<T>) {
        words[l] = pack(x[2 * l], x[2 * l + 1], T{});
      } else if constexpr (sizeof(T) >= 4) {
        constexpr int kPerElement = sizeof(T) / 4;
        words[l] = bit_cast<Bits<T>>(x[l / kPerElement]) >> l % kPerElement * 32;
      } else {
        constexpr int kPerWord = 4 / sizeof(T);
        words[l] = 0;
        UNROLL for (int k = 0; k < kPerWord; k++) words[l] |=
            u32(bit_cast<Bits<T>>(narrow<T>(x[l * kPerWord + k]))) << k * 8 * sizeof(T);
      }
    }
  }

  // `Bytes` (4, 8 or 16) is the size of each access, and what the address is a multiple of.
  template <int Bytes>
  void load(const void* from, bool guard = true) {
    EACH(l, kBytes / Bytes) {
      u32* to = words + l * Bytes / 4;
      if constexpr (Bytes == 16) {
        const uint4 x = guard ? static_cast<const uint4*>(from)[l] : uint4{};
        to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
      } else if constexpr (Bytes == 8) {
        const uint2 x = guard ? static_cast<const uint2*>(from)[l] : uint2{};
        to[0] = x.x, to[1] = x.y;
      } else {
        to[0] = guard ? static_cast<const u32*>(from)[l] : 0;
      }
    }
  }

  template <int Bytes>
  void store(void* to) const {
    EACH(l, kBytes / Bytes) {
      const u32* x = words + l * Bytes / 4;
      if constexpr (Bytes == 16) {
        static_cast<uint4*>(to)[l] = uint4{x[0], x[1], x[2], x[3]};
      } else if constexpr (Bytes == 8) {
        static_cast<uint2*>(to)[l] = uint2{x[0], x[1]};
      } else {
        static_cast<u32*>(to)[l] = x[0];
      }
    }
  }
};

template <int Bytes, class T, int N>
void store(T* to, const Wide<T> (&x)[N]) {
  Pack<T, N> packed;
  packed.set(x);
  packed.template store<Bytes>(to);
}

// Rounds to the nearest value of an 8-bit type, and saturates.
template <class T>
Wide<T> quantize(float x) {
  return widen(bit_cast<T>(u8(pack_quantized(x, 0, 0, 0, T{}))));
}
template <int Bytes, class T, int N>
void store_quantized(T* to, const float (&x)[N]) {
  Pack<T, N> packed;
  EACH(l, N / 4)
    packed.words[l] = pack_quantized(x[4 * l], x[4 * l + 1], x[4 * l + 2], x[4 * l + 3], T{});
  packed.template store<Bytes>(to);
}

// Whether an index that comes from data may be used. If it is `wanted` but out of range, this
// reports a fault at the step's `site`.
inline bool check_position(const Control& control, u32 site, bool wanted, i64 position,
                           i64 extent) {
  const bool inside = u64(position) < u64(extent);
  if (wanted && !inside) *control.fault = control.fault_code + site;
  return wanted && inside;
}
