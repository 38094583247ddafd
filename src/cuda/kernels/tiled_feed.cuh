// Keeps the stages of tiled.cuh filled. While one is multiplied, the others are being fetched.
//
// The generator defines X_FETCHER and W_FETCHER, the classes that fetch the two operands.
#pragma once

#include "tiled_fetch.cuh"
#ifdef DECODES
#include "tiled_decoding.cuh"
#else
constexpr float kUnitOfSums = 1;
#endif
#ifdef DEPTH_MAJOR
#include "tiled_depth_major.cuh"
#endif

class Feed {
 public:
  explicit Feed(const Args& a) : a_(a) {}

  // Starts to fill all stages. It includes the dependency wait, unless the kernel is GROUPED.
  void fill(const Place& first) {
    if (EARLY_WEIGHTS) fill_stages<false, true>(first);
    if (!kIsGrouped) a_.control.wait();
    fill_stages<true, !EARLY_WEIGHTS>(first);
    fetch();
  }

  // The offset of the stage to multiply.
  u32 stage() const { return reading_; }

  static void wait_for_stage() {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
  }

  // Starts to fill the stage that `next_stage` has left.
  void fetch() {
    x_.start(a_, slice_, filling_);
    w_.start(a_, slice_, filling_);
  }

  // Moves on, when the thread has read all of its stage.
  void next_stage() {
    x_.land(filling_), w_.land(filling_);
    commit_copies();
    next_slice();
    filling_ = reading_;
    reading_ = reading_ == kLastStage ? 0 : reading_ + kStageBytes;
    wait_for_stage();
  }

 private:
  static constexpr u32 kLastStage = (STAGES - 1) * kStageBytes;

  // Starts to fill all stages but the last, with either operand or both.
  template <bool WithX, bool WithWeights>
  void fill_stages(const Place& first) {
    slice_.begin(first);
    x_.aim(a_, slice_), w_.aim(a_, slice_);
    x_.go_to(a_, slice_), w_.go_to(a_, slice_);
#pragma unroll 1
    for (u32 stage = 0; stage < kLastStage; stage += kStageBytes) {
      if (WithWeights) w_.start(a_, slice_, stage);
      if (WithX) x_.start(a_, slice_, stage);
      if (WithWeights) w_.land(stage);
      if (WithX) x_.land(stage), commit_copies();
      next_slice();
    }
  }

  void next_slice() {
    if (slice_.advance(a_)) x_.aim(a_, slice_), w_.aim(a_, slice_);
    x_.go_to(a_, slice_), w_.go_to(a_, slice_);
  }

  const Args& a_;
  SliceCursor slice_;  // That is being fetched.
  X_FETCHER x_;
  W_FETCHER w_;
  u32 filling_ = kLastStage, reading_ = 0;  // The offsets of two stages.
};
