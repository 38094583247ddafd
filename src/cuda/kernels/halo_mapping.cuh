// Applies a pointwise function, such as a norm's scale and shift and an activation, to each patch of
// halo.cuh where it lies in shared memory. The mapped image is then never stored. The three spare
// warps of the producer's warpgroup map one patch while the tensor cores multiply the one before.
//
// The generator defines x_images(), x_planes(), x_height() and x_width() of the image, and
// map_of(): see codegen/channel_map.h.
#pragma once

#include "wgmma_roles.cuh"

// One thread's share of a patch: the same 8 channels of some pixels.
class PatchShare {
 public:
  static constexpr int kHelpers = 3;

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
  static constexpr int kRowsAtOnce = kHelpers * 32 / kRowUnits, kBatch = 2;
  static constexpr u32 kWidth = kBoxes * kBoxWidth, kRows = kBoxes * kBoxBytes / ROW_BYTES;
  using Unit = Pack<Operand, 8>;

  template <class Function>
  void map_phase(const Args& a, char* rows, int4 corner, const Function& function) const {
    auto unit_at = [&](u32 row) {
      return rows + swizzled_offset<ROW_BYTES>(row * ROW_BYTES + thread_ % kRowUnits * 16);
    };
    Unit next[kBatch];
    auto load_batch = [&](u32 first) {
      EACH(l, kBatch) {
        const u32 row = first + l * kRowsAtOnce;
        next[l].load<16>(unit_at(row), row < kRows);
      }
    };
    load_batch(thread_ / kRowUnits);
#pragma unroll 1
    for (u32 first = thread_ / kRowUnits; first < kRows; first += kBatch * kRowsAtOnce) {
      f32 x[kBatch][8];
      EACH(l, kBatch * 8) x[l / 8][l % 8] = next[l / 8][l % 8];
      load_batch(first + kBatch * kRowsAtOnce);
      Unit mapped[kBatch];
      EACH(l, kBatch) {
        f32 y[8];
        function(x[l], y);
        mapped[l].set(y);
        // Otherwise the compiler moves each unit's work under its own branch, where it has no other
        // work to overlap with.
        EACH(word, 4) pin(mapped[l].words[word]);
      }
      EACH(l, kBatch) {
        const u32 row = first + l * kRowsAtOnce;
        const u32 line = corner.z + row / kWidth, pixel = corner.y + row % kWidth * STRIDE.x;
        if (row < kRows && line < u32(x_height(a)) && pixel < u32(x_width(a)))
          mapped[l].store<16>(unit_at(row));
      }
    }
  }

  const u32 thread_;
};

template <>
struct Roles<Shared> : PlainRoles {
  static constexpr int kProducerRegisters = 72;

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
