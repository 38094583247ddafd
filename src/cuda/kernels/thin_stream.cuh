// Brings 16 columns of weights to a warp of thin.cuh, 128 bytes of each in a step, through stages
// of its own. They lie as TMA leaves them. What is past an edge reads as zero.
//
// The generator defines:
//   SPLIT   warps that share the depth of the same columns
//   STAGES  steps that a warp has under way
//   PULLS   whether to pull the weights that have no stage yet into L2
//   BY_TMA  if maps[0] is the weights, and otherwise w_at
#pragma once

constexpr int kSlices = ceil_div(DEPTH, kSlice), kSteps = ceil_div(kSlices, SPLIT);
constexpr int kStageBytes = Layout::kStageBytes, kRingStart = Layout::kReductionBytes;

struct Stages {
  const Args& a;
  const Index first_column;
  const int first_slice, steps;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  // The offset in shared memory of 16 bytes in the first stage, and what a step adds to it.
  u32 run(int column, int number) const {
    return kRingStart + warp * STAGES * kStageBytes + column * 128 + (number ^ column % 8) * 16;
  }
  static u32 stage(u32 step) { return step % STAGES * kStageBytes; }
};

#ifdef BY_TMA
struct Stream : Stages {
  u32 barrier(int step) const {
    return shared_address(shared_memory() + kRowsStart) -
           (warp * STAGES + u32(step) % STAGES + 1) * 8;
  }
  int4 box(int step) const {
    return {(first_slice + step) * int(128 / sizeof(Code)), int(first_column), 0, 0};
  }
  void fetch(int step) const {
    barrier_expect(barrier(step), kStageBytes);
    load_box(shared_address(shared_memory() + run(0, 0) + stage(step)), barrier(step), a.maps[0],
             box(step));
  }

  // If `control.stages` is 1, steps come one at a time until the stages are full. A flood of them
  // would keep the kernels before waiting for their own reads.
  void start(bool pulls) const {
    if (elect_one()) {
      EACH(STAGES) barrier_init(barrier(l), 1);
      barrier_publish();
#pragma unroll 1
      for (int step = 0; step < (pulls ? steps : smaller(steps, STAGES)); step++) {
        if (a.control.stages && step > 0 && step <= STAGES) wait(step - 1);
        step < STAGES ? fetch(step) : prefetch_box(a.maps[0], box(step));
      }
    }
    __syncwarp();
  }
  static void wait_for_earlier_copies() { wait_for_copies<0>(); }
  void wait(int step) const { barrier_wait(barrier(step), u32(step) / STAGES % 2); }
  void free(int step) const {
    if (STAGES >= kSteps || step + STAGES >= steps) return;
    fence_for_copies();
    __syncwarp();
    if (elect_one()) fetch(step + STAGES);
  }
};
#else
struct Stream : Stages {
  // Null past an edge.
  const char* source(int step, int column, int number) const {
    const int position = (first_slice + step) * kSlice + number * kRun;
    if (position >= DEPTH || first_column + column >= columns(a)) return nullptr;
    return reinterpret_cast<const char*>(w_at(a, 0, first_column + column)) + position / kRun * 16;
  }
  void fetch(int step) const {
    if (step < steps) EACH(4) {
        const int column = l * 4 + lane / 8;
        const void* from = source(step, column, lane % 8);
        copy_async<16>(shared_memory() + run(column, lane % 8) + stage(step),
                       from ? from : w_at(a, 0, 0), from);
      }
    commit_copies();
  }

  void start(bool pulls) const {
    EACH(STAGES) fetch(l);
#pragma unroll 1
    for (int step = STAGES; pulls && step < steps; step++)
      if (const char* from = source(step, lane / 2, lane % 2 * 4)) prefetch_to_l2(from);
  }
  static void wait_for_earlier_copies() { wait_for_copies<STAGES>(); }
  void wait(int) const { wait_for_copies<STAGES - 1>(), __syncwarp(); }
  void free(int step) const { __syncwarp(), fetch(step + STAGES); }
};
#endif
