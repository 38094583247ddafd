// The element types, and the instructions that every GPU from sm_75 on has or can stand in for.
// Only this file and hopper.cuh hold assembly.
#pragma once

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

// The block's dynamic shared memory.
inline char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}
inline u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

inline void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
// No load of activations may be `__restrict__` or `.nc`: those can move above this.
inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// For a kernel that skips that wait: drops this multiprocessor's cached copies of memory that
// earlier kernels may have written.
inline void see_finished_kernels() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// For memory that nothing in the launch writes. The compiler may load it once for many uses.
inline float load_constant(const float* from) {
  float x;
  asm("ld.global.nc.f32 %0, [%1];" : "=f"(x) : "l"(from));
  return x;
}

// For 16 bytes that one block writes while another reads them. Each word arrives whole.
inline void store_for_grid(void* to, const u32 (&x)[4]) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(x[0]), "r"(x[1]),
               "r"(x[2]), "r"(x[3])
               : "memory");
}
inline void load_from_grid(u32 (&x)[4], const void* from) {
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "l"(from)
               : "memory");
}

inline void trap() { asm volatile("trap;"); }
// Prints the text, and makes every later CUDA call of the process fail.
extern "C" void __assertfail(const char*, const char*, u32, const char*, decltype(sizeof 0));
inline void fail_assertion(const char* text) { __assertfail(text, "kiln", 0, "engine", 1); }

inline u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now)::"memory");
#ifdef COARSE_CLOCK
  now -= now % 1024;
#endif
  return now;
}

inline float widen(f16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}
inline float widen(bf16 x) { return __uint_as_float(u32(x.bits) << 16); }

// Rounds two floats to the type of the last argument.
inline u32 pack(float low, float high, f16) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
      : "=r"(pair)
      : "f"(low), "f"(high));
#endif
  return pair;
}
inline u32 pack(float low, float high, bf16) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  auto round = [](float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

// Four floats, quantized to the type of the last argument.
#define KILN_PACK_QUANTIZED(type)                                            \
  u32 word;                                                                  \
  asm("{.reg .s32 a, b, c, d; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;" \
      "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." type     \
      ".s32.b32 %0, d, c, 0;"                                                \
      "cvt.pack.sat." type ".s32.b32 %0, b, a, %0;}"                         \
      : "=r"(word)                                                           \
      : "f"(a), "f"(b), "f"(c), "f"(d));                                     \
  return word
inline u32 pack_quantized(float a, float b, float c, float d, i8) { KILN_PACK_QUANTIZED("s8"); }
inline u32 pack_quantized(float a, float b, float c, float d, u8) { KILN_PACK_QUANTIZED("u8"); }
#if __CUDA_ARCH__ >= 890
inline u32 pack_quantized(float a, float b, float c, float d, e4m3) {
  u32 word;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(word)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}
inline u32 convert_e4m3(u16 two) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two));
  return pair;
}
#endif

// a * b + c, for pairs of the type of the last argument.
inline u32 fma_pairs(u32 a, u32 b, u32 c, f16) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
inline u32 fma_pairs(u32 a, u32 b, u32 c, bf16) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// Has the compiler hold a value, which it would otherwise work out again inside a loop.
inline u32 kept(u32 x) {
  asm volatile("" : "+r"(x));
  return x;
}
// Each digit of `choice` picks one of the eight bytes.
inline u32 permute(u32 low, u32 high, u32 choice) { return __byte_perm(low, high, choice); }
// (x & mask) ^ other, in one instruction. For constants the compiler would take two.
inline u32 masked_xor(u32 x, u32 mask, u32 other) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(other));
  return x;
}

// The next three are within two units in the last place.
inline float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
inline float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Within 2^-11 of the result.
inline float quick_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

inline float min_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a < b ? a : b;
#endif
}
inline float max_or_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || a > b ? a : b;
#endif
}

// Starts to copy 4, 8 or 16 bytes into shared memory, or zeros unless `valid`.
template <int Bytes>
void copy_async(void* to, const void* from, bool valid) {
#if __CUDA_ARCH__ >= 800
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(Bytes), "r"(valid ? Bytes : 0)
                 : "memory");
  }
#else
  struct alignas(Bytes) Piece {
    u32 words[Bytes / 4];
  };
  *static_cast<Piece*>(to) = valid ? *static_cast<const Piece*>(from) : Piece{};
#endif
}
// The same from sm_80 on, to a shared_address, in the lanes that want it. L2 gets the whole line.
#define KILN_COPY_ASYNC_IF(cache)                                                   \
  asm volatile(                                                                     \
      "{.reg .pred p, q; setp.ne.u32 p, %3, 0; setp.eq.u32 q, %4, 0;"               \
      "@p cp.async." cache ".shared.global.L2::128B [%0], [%1], %2, q;}" ::"r"(to), \
      "l"(from), "n"(Bytes), "r"(u32(wanted)), "r"(u32(valid))                      \
      : "memory")
template <int Bytes>
void copy_async_if(bool wanted, u32 to, const void* from, bool valid) {
  if constexpr (Bytes == 16) {
    KILN_COPY_ASYNC_IF("cg");
  } else {
    KILN_COPY_ASYNC_IF("ca");
  }
}
inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
inline void prefetch_run(const void* address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}
inline void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}
// Waits until at most `Pending` of this thread's committed groups are under way.
template <int Pending>
void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Loads 16 bytes of shared memory in the lanes that want them. For an `if` the compiler would
// branch.
inline void load_if(bool wanted, u32 (&x)[4], const void* from) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];}"
               : "+r"(x[0]), "+r"(x[1]), "+r"(x[2]), "+r"(x[3])
               : "r"(shared_address(from)), "r"(u32(wanted)));
}

// Four 8x8 matrices of 16-bit elements. Lane i names row i % 8 of matrix i / 8.
template <bool Transpose = false>
void load_matrices(u32 (&x)[4], const void* row) {
  if constexpr (Transpose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// d[16 x 8] += a[16 x 32 bytes] b[8 x 32 bytes]^T, in the type of the last argument.
#define KILN_MMA(shape_and_types, sum)             \
  asm("mma.sync.aligned." shape_and_types          \
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "   \
      "{%0,%1,%2,%3};"                             \
      : sum(d[0]), sum(d[1]), sum(d[2]), sum(d[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#if __CUDA_ARCH__ >= 800
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f16) {
  KILN_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, bf16) {
  KILN_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f32) {
  KILN_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}
inline void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, i8) {
  KILN_MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, e4m3) {
  KILN_MMA("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
}
// Without this, mma.sync would truncate a float to TF32 instead of rounding it.
inline u32 round_to_tf32(u32 x) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(x) : "f"(__uint_as_float(x)));
  return x;
}
#else
inline void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, f16) {
  for (int half = 0; half < 2; half++)
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, "
        "{%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
}
inline void mma(i32 (&d)[4], const u32 (&a)[4], u32 b0, u32 b1, i8) {
  for (int i = 0; i < 4; i++)
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
        : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
        : "r"(a[i]), "r"(i / 2 ? b1 : b0));
}
u32 round_to_tf32(u32 x);
#endif
