// Streams 16 columns of weights to a warp of thin.cuh. A step brings one slice, which is 128 bytes
// of each column, into a ring of stages that is the warp's own. A stage has TMA's 128-byte swizzle,
// even where TMA does not fill it. What lies past an edge reads as zero.
//
// A Stream has:
//   start(pulls)               fills the stages. With `pulls`, it prefetches later steps into L2
//   wait(step), free(step)     which come before and after the warp reads a step
//   wait_for_earlier_copies()  waits for the thread's asynchronous copies from before `start`
//
// The generator defines:
//   SPLIT   warps that share the depth of the same columns
//   STAGES  steps that a warp has under way
//   PULLS   whether to prefetch into L2 the weights that have no stage yet
//   BY_TMA  a macro, if maps[0] is the weights. Otherwise it defines w_at
#pragma once

constexpr int kSlices = ceil_div(DEPTH, kSlice), kSteps = ceil_div(kSlices, SPLIT);
constexpr int kStageBytes = Layout::kStageBytes, kRingStart = Layout::kReductionBytes;

struct Stages {
  const Args& a;
  const Index first_column;
  const int first_slice, steps;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  // Where one of a column's eight runs lies in shared memory, in the first stage.
  u32 offset_of_run(int column, int run) const {
    return kRingStart + warp * STAGES * kStageBytes + column * 128 + (run ^ column % 8) * 16;
  }
  // What a step adds to that.
  static u32 offset_of_stage(u32 step) { return step % STAGES * kStageBytes; }
};

#ifdef BY_TMA
struct Stream : Stages {
  // The barriers of all stages lie just before the rows of x, last first.
  u32 barrier(int step) const {
    return shared_address(shared_memory() + kRowsStart) -
           (warp * STAGES + u32(step) % STAGES + 1) * 8;
  }
  int4 box(int step) const {
    return {(first_slice + step) * int(128 / sizeof(Weight)), int(first_column), 0, 0};
  }
  void fetch(int step) const {
    barrier_expect(barrier(step), kStageBytes);
    const u32 to = shared_address(shared_memory() + offset_of_run(0, 0) + offset_of_stage(step));
    load_box(to, barrier(step), a.maps[0], box(step));
  }

  // A paced launch, whose `control.stages` is 1, asks for each of the first steps only when the one
  // before has come. Asking for all at once would delay the reads of the kernels that still run.
  void start(bool pulls) const {
    if (elect_one()) {
      EACH(stage, STAGES) barrier_init(barrier(stage), 1);
      barrier_publish();
#pragma unroll 1
      for (int step = 0; step < (pulls ? steps : smaller(steps, STAGES)); step++) {
        const bool is_paced = a.control.stages;
        if (is_paced && step > 0 && step <= STAGES) wait(step - 1);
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
// Each step is one group of asynchronous copies, even if it copies nothing.
struct Stream : Stages {
  // The address of a run of weights, or null past an edge.
  const char* source(int step, int column, int run) const {
    const int depth = (first_slice + step) * kSlice + run * kRun;
    if (depth >= DEPTH || first_column + column >= columns(a)) return nullptr;
    return reinterpret_cast<const char*>(w_at(a, 0, first_column + column)) + depth / kRun * 16;
  }
  void fetch(int step) const {
    if (step < steps) {
      EACH(round, 4) {  // Eight lanes take a column.
        const int column = round * 4 + lane / 8;
        const void* from = source(step, column, lane % 8);
        char* const to = shared_memory() + offset_of_run(column, lane % 8) + offset_of_stage(step);
        copy_async<16>(to, from ? from : w_at(a, 0, 0), from);
      }
    }
    commit_copies();
  }

  void start(bool pulls) const {
    EACH(step, STAGES) fetch(step);
#pragma unroll 1
    for (int step = STAGES; pulls && step < steps; step++)
      if (const char* from = source(step, lane / 2, lane % 2 * 4)) prefetch_to_l2(from);
  }
  static void wait_for_earlier_copies() { wait_for_copies<STAGES>(); }
  void wait(int) const {
    wait_for_copies<STAGES - 1>();
    __syncwarp();
  }
  void free(int step) const {
    __syncwarp();
    fetch(step + STAGES);
  }
};
#endif
