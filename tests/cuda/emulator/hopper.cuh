// Takes the place of src/cuda/kernels/hopper.cuh.
#pragma once

#include "stages.cuh"

using emulator::barrier_arrive;
using emulator::barrier_init;
using emulator::barrier_wait;
using emulator::cluster_arrive;
using emulator::cluster_wait;
using emulator::in_block;
using emulator::mma_commit;
using emulator::send;
using emulator::sync_warpgroup;

inline bool elect_one() { return __syncwarp(), threadIdx.x % 32 == 0; }
template <int Registers>
void take_registers() {}
template <int Registers>
void give_up_registers() {}

inline void barrier_publish() {}
inline void barrier_arrive_in_cluster(u32 barrier) { barrier_arrive(barrier); }
inline void barrier_expect(u32 barrier, u32 bytes) { barrier_arrive(barrier, bytes); }
inline void barrier_wait_long(u32 barrier, u32 parity) { barrier_wait(barrier, parity); }

inline void fence_for_copies() {}

inline void prefetch_map(const TensorMap&) {}
inline void prefetch_box(const TensorMap&, int4) {}
inline void load_box(u32 to, u32 barrier, const TensorMap& map, int4 at) {
  emulator::load_box(to, barrier, &map, &at.x);
}
inline void load_box_once(u32 to, u32 barrier, const TensorMap& map, int4 at) {
  load_box(to, barrier, map, at);
}
inline void multicast_box(u32 to, u32 barrier, const TensorMap& map, int4 at) {
  EACH(l, 2) load_box(in_block(l, to), in_block(l, barrier), map, at);
}
inline void load_pixels(u32 to, u32 barrier, const TensorMap& map, int4 at, u16 dx, u16 dy) {
  emulator::load_box(to, barrier, &map, &at.x, dx, dy);
}

inline void mma_begin() {}
template <int Pending>
void mma_wait() {
  emulator::mma_wait(Pending);
}
template <class T>
void pin(T&) {}

template <bool Transpose>
void store_matrices(u32 row, u32 first, u32 second) {
  u32 both[] = {first, second};
  emulator::store_matrices(both, emulator::shared_at(row, 1), Transpose);
}
