// The Feed of tiled.cuh on GPUs with TMA: see tiled_feed.cuh. A few instructions ask for a whole
// stage, which leaves all others to the products. TMA also rounds floats to TF32.
//
// maps[0] is of x, for a convolution in im2col mode, with the constants of write_window. maps[1] is
// of the weights. A box is one plane of a stage, or for a DIRECT epilogue one span of its columns,
// which the map deals as row_of_column does.
#pragma once

#include "hopper.cuh"
#include "tiled_tile.cuh"

constexpr float kUnitOfSums = 1;

class Feed {
 public:
  explicit Feed(const Args& a) : a_(a) {
    if (threadIdx.x < 2) prefetch_map(a.maps[threadIdx.x]);
    if (threadIdx.x < STAGES) barrier_init(barrier(threadIdx.x), kPlanes * (kSpans + 1));
    barrier_publish();
    __syncthreads();
  }

  void fill(const Place& first) {
    if (EARLY_WEIGHTS) fill_stages<false, true>(first);
    a_.control.wait();
    fill_stages<true, !EARLY_WEIGHTS>(first);
  }

  u32 stage() const { return ring_.stage * kStageBytes; }

  void wait_for_stage() const {
    if (filled_ > 0) barrier_wait(barrier(ring_.stage), ring_.phase);
  }

  void fetch() {}

  void next_stage() {
    if (slice_.has_slice()) {
      // The last fragments may still be on their way, and the barrier alone orders those loads
      // only before the accesses of threads, not before TMA's.
      fence_for_copies();
      __syncthreads();
      load_weights(ring_.stage), load_x(ring_.stage);
      next_slice();
    } else {
      filled_--;
    }
    ring_.advance(STAGES);
    wait_for_stage();
  }

 private:
  static constexpr int kPlanes = SLICE / kLineBytes, kPlaneDepth = kLineBytes / sizeof(Operand);
  static constexpr int kSpan = DIRECT ? 4 * Piece::kColumns : TILE_N, kSpans = TILE_N / kSpan;
  static constexpr int kWarps = THREADS / 32;
  static_assert(kLineBytes == 128 && LINE_TAPS == 1);

  static u32 start(int stage) { return shared_address(shared_memory()) + stage * kStageBytes; }
  static u32 barrier(int stage) {
    return shared_address(shared_memory()) + kBarriersStart + stage * kiln::smem::kBarrierBytes;
  }

  template <bool WithX, bool WithWeights>
  void fill_stages(const Place& first) {
    slice_.begin(first);
    aim();
#pragma unroll 1
    for (filled_ = 0; filled_ < STAGES && slice_.has_slice(); filled_++) {
      if (WithWeights) load_weights(filled_);
      if (WithX) load_x(filled_);
      next_slice();
    }
  }

  void next_slice() {
    if (slice_.advance(a_)) aim();
  }

  void aim() {
    const int row = slice_.row;
    const int line = quotient<int>(row, width(a_)), image = quotient<int>(line, height(a_));
    window_ = {0, (row - line * int(width(a_))) * STRIDE.x - PADDING.x,
               (line - image * int(height(a_))) * STRIDE.y - PADDING.y, image};
  }

  // The warps take turns at the boxes, the weights' from the first warp on and x's from the last.
  void load_weights(int stage) const {
#pragma unroll 1
    for (u32 box = warp_; box < kPlanes * kSpans; box += kWarps) {
      const int plane = box / kSpans, first = box % kSpans * kSpan;
      const int depth = slice_.first_k + plane * kPlaneDepth, column = slice_.column + first;
      const int4 at = DIRECT ? int4{depth, 0, int(u32(column) / Piece::kColumns), 0}
                             : int4{depth, column, 0, 0};
      const u32 to = start(stage) + kXBytes + (plane * TILE_N + first) * kLineBytes;
      if (elect_one()) {
        barrier_expect(barrier(stage), kSpan * kLineBytes);
        load_box(to, barrier(stage), a_.maps[1], at);
      }
    }
  }

  void load_x(int stage) const {
    static_assert(kPlanes <= kWarps);
    const u32 plane = kWarps - 1 - warp_;
    if (plane >= kPlanes) return;
    const u32 to = start(stage) + plane * TILE_M * kLineBytes;
    const u32 depth = slice_.first_k + plane * kPlaneDepth, tap = depth / CHANNELS;
    if (!elect_one()) return;
    barrier_expect(barrier(stage), TILE_M * kLineBytes);
    if constexpr (CONVOLVES) {
      const int4 at{int(depth % CHANNELS), window_.y, window_.z, window_.w};
      load_pixels(to, barrier(stage), a_.maps[0], at, tap % TAPS.x * DILATION.x,
                  tap / TAPS.x * DILATION.y);
    } else {
      load_box(to, barrier(stage), a_.maps[0], {int(depth), int(slice_.row), 0, 0});
    }
  }

  const Args& a_;
  // The shuffle tells ptxas that the lanes agree.
  const u32 warp_ = __shfl_sync(~0u, threadIdx.x / 32, 0);
  Ring ring_{0, 0};    // The stage to multiply.
  int filled_;         // How many stages from that one on hold a slice, or soon will.
  SliceCursor slice_;  // The next to fetch.
  int4 window_;        // Where that of the tile's first pixel starts.
};
