// Applies a pointwise function, such as a norm's scale and shift and an activation, to each patch of
// halo.cuh where it lies in shared memory. The mapped image is then never stored. Seven helper
// warps map one patch while the tensor cores multiply the one before. Fewer could not hide the
// latency of shared memory, which wgmma keeps busy.
//
// The generator defines x_images(), x_planes(), x_height() and x_width() of the image, and
// map_of(): see codegen/channel_map.h.
#pragma once

#include "wgmma_roles.cuh"

// One thread's share of a patch: the same 8 channels of some pixels.
class PatchShare {
 public:
  static constexpr int kHelpers = THREADS / 32 - kConsumerWarps - 1;

  explicit PatchShare(int helper) : thread_(helper * 32 + threadIdx.x % 32) {}

  // Waits for the patch with this corner, and maps it. Padding stays zero.
  void map(const Args& a, Shared shared, Ring ring, int4 corner) const {
    const int channel = corner.x + thread_ % kRowUnits * 8;
    const bool exists = channel < CHANNELS && u32(corner.w) < u32(x_planes(a) * x_images(a));
    const auto function = map_of(a, exists ? corner.w / x_planes(a) : 0, exists ? channel / 8 : 0);
    barrier_wait(shared.x_full(ring.stage), ring.phase);
    if (!exists) return;
#pragma unroll 1
    for (int phase = 0; phase < kPhases; phase++, corner.y++)
      map_phase(a, shared_memory() + ring.stage * kXBytes + phase * kPhaseBytes, corner, function);
  }

 private:
  static constexpr int kRowsAtOnce = kHelpers * 32 / kRowUnits;
  static constexpr u32 kWidth = kBoxes * kBoxWidth, kRows = kBoxes * kBoxBytes / ROW_BYTES;
  using Unit = Pack<Operand, 8>;

  template <class Function>
  void map_phase(const Args& a, char* rows, int4 corner, const Function& function) const {
    auto unit_at = [&](u32 row) {
      return rows + swizzled_offset<ROW_BYTES>(row * ROW_BYTES + thread_ % kRowUnits * 16);
    };
    u32 row = thread_ / kRowUnits;
    Unit next;
    next.load<16>(unit_at(row), row < kRows);
#pragma unroll 1
    for (; row < kRows; row += kRowsAtOnce) {
      f32 x[8], y[8];
      EACH(l, 8) x[l] = next[l];
      if (row + kRowsAtOnce < kRows) next.load<16>(unit_at(row + kRowsAtOnce));
      function(x, y);
      const u32 line = corner.z + row / kWidth, pixel = corner.y + row % kWidth * STRIDE.x;
      if (line < u32(x_height(a)) && pixel < u32(x_width(a)))
        store<16>(reinterpret_cast<Operand*>(unit_at(row)), y);
    }
  }

  const u32 thread_;
};

template <>
struct Roles<Shared> : PlainRoles {
  static constexpr int kProducerRegisters = THREADS == 512 ? 56 : 72;

  static void set_up(const Args&, Shared shared) {
    if (threadIdx.x < X_STAGES) barrier_init(shared.x_mapped(threadIdx.x), PatchShare::kHelpers);
  }

  static void help(const Args& a, Shared shared, int helper) {
    if (kHasPeers) cluster_wait();  // See Workspace::wait_as_producer.
    barrier_wait_long(shared.inputs_ready(), 0);
    a.control.wait_for_inputs();
    const PatchShare share(helper);
    Ring ring{0, 0};
    for (u32 tile = blockIdx.x / SPLIT; tile < Place::count(a); tile += gridDim.x / SPLIT) {
      const Place place(a, tile);
#pragma unroll 1
      for (int patch = 0; patch < PATCHES; patch++, ring.advance(X_STAGES)) {
        share.map(a, shared, ring, place.corner(patch));
        fence_for_copies();
        __syncwarp();
        if (threadIdx.x % 32 == 0) barrier_arrive(shared.x_mapped(ring.stage));
      }
    }
  }
};
