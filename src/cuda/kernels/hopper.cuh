// The instructions that came with Hopper: barriers, clusters, TMA and wgmma. Only sm_90a may use
// wgmma, multicast, and the moving of registers. Shared-memory addresses are 32-bit.
#pragma once

#include "stages.cuh"

// Unlike `lane == 0`, this tells ptxas that one thread runs, so TMA operands stay uniform.
inline bool elect_one() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, ~0; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
template <int Registers>
void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
inline void sync_warpgroup(int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory");
}

inline void barrier_init(u32 barrier, u32 count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}
inline void barrier_publish() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}
// The barrier may be another block's: see `in_block`.
inline void barrier_arrive_in_cluster(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
inline void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
// Traps rather than hangs if the phase never completes. That takes far longer than any tile, but an
// earlier kernel may take longer still: see `barrier_wait_long`.
inline void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"
      "AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra DONE;\n"
      "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 0x400000; @p bra AGAIN; trap;\n"
      "DONE:}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
inline void barrier_wait_long(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra AGAIN;}" ::
          "r"(barrier),
      "r"(parity)
      : "memory");
}

inline void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
// The same place in the shared memory of another block of the cluster.
inline u32 in_block(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
// Writes four words into another block's shared memory and counts them on its barrier.
template <class T>
void send(u32 to, u32 barrier, const T* v) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2,%3,%4,%5}, "
      "[%1];" ::"r"(to),
      "r"(barrier), "r"(bit_cast<u32>(v[0])), "r"(bit_cast<u32>(v[1])), "r"(bit_cast<u32>(v[2])),
      "r"(bit_cast<u32>(v[3]))
      : "memory");
}

// Orders the thread's use of shared memory so far before what TMA and wgmma do with it.
inline void fence_for_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Where TMA puts a box. On sm_120 a load into the cluster's memory is a call into the driver, even
// if it stays within the block. The other form came with CUDA 12.8.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1208
#define KILN_OWN_SHARED "shared::cluster"
#else
#define KILN_OWN_SHARED "shared::cta"
#endif

inline void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
// Boxes of four-dimensional tensors, with the innermost coordinate first.
inline void prefetch_box(const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}
inline void load_box(u32 to, u32 barrier, const TensorMap& map, int4 at) {
  asm volatile("cp.async.bulk.tensor.4d." KILN_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes"
               " [%0], [%2, {%3,%4,%5,%6}], [%1];" ::"r"(to),
               "r"(barrier), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}
// The same for a box that nothing reads again, and that L2 may thus drop first.
inline void load_box_once(u32 to, u32 barrier, const TensorMap& map, int4 at) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
      "cp.async.bulk.tensor.4d." KILN_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%2, {%3,%4,%5,%6}], [%1], policy;}" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
      : "memory");
}
// Loads a box into both blocks of a cluster of two. Each counts its bytes on its own barrier.
inline void multicast_box(u32 to, u32 barrier, const TensorMap& map, int4 at) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%2, {%3,%4,%5,%6}], [%1], %7;" ::"r"(to),
      "r"(barrier), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(u16(3))
      : "memory");
}
// TMA's im2col: loads what one filter tap reads for consecutive pixels of the result. `at` is where
// the first pixel's window starts.
inline void load_pixels(u32 to, u32 barrier, const TensorMap& map, int4 at, u16 dx, u16 dy) {
  asm volatile("cp.async.bulk.tensor.4d." KILN_OWN_SHARED
               ".global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%2, {%3,%4,%5,%6}], [%1], {%7,%8};" ::"r"(to),
               "r"(barrier), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "h"(dx), "h"(dy)
               : "memory");
}

inline void mma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}
// Stops the compiler moving a use of an accumulator across the asynchronous multiply.
inline void pin(float& v) { asm volatile("" : "+f"(v)::"memory"); }
inline void pin(i32& v) { asm volatile("" : "+r"(v)::"memory"); }
inline void pin(u32& v) { asm volatile("" : "+r"(v)::"memory"); }

// Two 8x8 matrices of 16-bit elements. Lane i < 16 names row i % 8 of matrix i / 8.
template <bool Transpose>
void store_matrices(u32 row, u32 first, u32 second) {
  if constexpr (Transpose) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1,%2};" ::"r"(row),
                 "r"(first), "r"(second)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1,%2};" ::"r"(row), "r"(first),
                 "r"(second)
                 : "memory");
  }
}
