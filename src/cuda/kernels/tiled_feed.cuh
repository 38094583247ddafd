// Keeps the stages of tiled.cuh filled. While one is multiplied, the others are being fetched.
//
// The generator defines X_FETCHER and W_FETCHER, and EARLY_WEIGHTS if the weights can be fetched
// while the kernel before this one still runs.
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

  // Starts to fill all stages but one with a tile's first slices. For the kernel's first tile, it
  // includes the dependency wait.
  template <bool Waits>
  void fill(const Place& place) {
    constexpr bool kIsEarly = Waits && EARLY_WEIGHTS;
    w_.aim(a_, place);
    if constexpr (kIsEarly) {
      w_.begin(a_);
#pragma unroll 1
      for (u32 stage = 0; stage < kLastStage; stage += kStageBytes)
        w_.start(a_, stage, 0, 1), w_.land(a_, stage);
    }
    x_.aim(a_, place);
    if (Waits) a_.control.wait();
    if (!kIsEarly) w_.begin(a_);
    x_.begin(a_);
#pragma unroll 1
    for (u32 stage = 0; stage < kLastStage; stage += kStageBytes) {
      if (!kIsEarly) w_.start(a_, stage, 0, 1);
      x_.start(a_, stage, 0, 1);
      if (!kIsEarly) w_.land(a_, stage);
      x_.land(a_, stage);
      commit_copies();
    }
    filling_ = {kLastStage}, reading_ = {0};
  }

  // The offset of the stage to multiply.
  u32 stage() const { return reading_.offset; }

  void wait_for_stage() const {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
  }

  // Starts a share of the copies into the stage that was multiplied last.
  void fetch(int call, int calls) {
    x_.start(a_, filling_.offset, call, calls);
    w_.start(a_, filling_.offset, call, calls);
  }

  // Moves on, when the thread has made all calls of `fetch` and has read all of its stage.
  void next_stage() {
    x_.land(a_, filling_.offset);
    w_.land(a_, filling_.offset);
    commit_copies();
    filling_ = reading_;
    reading_.advance();
    wait_for_stage();
  }

 private:
  static constexpr u32 kLastStage = (STAGES - 1) * kStageBytes;
  const Args& a_;
  X_FETCHER x_;
  W_FETCHER w_;
  StageCursor filling_, reading_;
};
