// Attention in one pass over the keys, on wgmma. Each warpgroup has 64 rows, whose queries stay in
// registers. It takes the softmax of one step while the values of the one before are multiplied.
//
// maps[0] is the keys and maps[1] the values. Beside what softmax.cuh needs, the generator defines:
//   GROUPS, KEYS      warpgroups, and keys in a step
//   STAGES            stage i holds the keys of step i and the values of step i - 1
//   RESIDENT          blocks to leave registers for
//   score(), weigh()  wgmma for the two products
#pragma once

#include "smem.h"
#include "softmax.cuh"

constexpr kiln::smem::WgmmaFlash kLayout{HEAD, 64 * GROUPS, KEYS, STAGES};
constexpr int kSharedBytes = kLayout.bytes(), kPitch = kLayout.result_pitch();
constexpr int kBarriersStart = kLayout.barriers_start(), kReadersStart = kLayout.readers_start();
constexpr int kSlices = kLayout.slices(), kDepthSteps = ceil_div(HEAD, 16);
constexpr int kHalfBytes = kLayout.stage_bytes() / 2, kSliceBytes = kHalfBytes / kSlices;

class Pipeline {
 public:
  explicit Pipeline(const Rows& rows) : rows_(rows) {
    if (threadIdx.x < 2) prefetch_map(rows.a.maps[threadIdx.x]);
    if (threadIdx.x < STAGES) barrier_init(full(threadIdx.x), 1), readers()[threadIdx.x] = 0;
    barrier_publish();
    __syncthreads();
  }

  void start(int steps) {
    steps_ = steps;
    if (threadIdx.x < 32 && elect_one())
      EACH(l, STAGES) load(l, l);
  }
  void wait_for_first() const { barrier_wait(full(0), 0); }
  void wait_for_next() const {
    Ring next = ring_;
    next.advance(STAGES);
    barrier_wait(full(next.stage), next.phase);
  }
  u64 keys() const { return describe(address(ring_.stage)); }
  u64 values() const { return describe(address(ring_.stage) + kHalfBytes, 8, kSliceBytes); }

  // The last warp to be done with a stage fills it again.
  void advance(int step) {
    if (step + STAGES <= steps_ && elect_one() &&
        atomicInc(readers() + ring_.stage, 4 * GROUPS - 1) == 4 * GROUPS - 1)
      load(step + STAGES, ring_.stage);
    ring_.advance(STAGES);
  }

 private:
  static u32 address(int stage) { return shared_address(shared_memory()) + stage * 2 * kHalfBytes; }
  static u32 full(int stage) { return address(0) + kBarriersStart + stage * 8; }
  static u32* readers() { return reinterpret_cast<u32*>(shared_memory() + kReadersStart); }

  void load(int step, int stage) const {
    if (step > steps_ || steps_ == 0) return;
    barrier_expect(full(stage), ((step < steps_) + (step > 0)) * kHalfBytes);
    UNROLL for (int k = 0; k < 2; k++) {
      if (k == 0 ? step == steps_ : step == 0) continue;
      EACH(l, kSlices) {
        load_box(address(stage) + k * kHalfBytes + l * kSliceBytes, full(stage), rows_.a.maps[k],
                 {l * 64, (step - k) * KEYS, int(rows_.key_head), int(rows_.batch)});
      }
    }
  }

  const Rows& rows_;
  int steps_ = 0;
  Ring ring_{0, 0};
};

template <class V, int N>
void pin_all(V (&x)[N][4]) {
  EACH(l, N * 4) pin(x[l / 4][l % 4]);
}

KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  const int lane = threadIdx.x % 32, first_row = __shfl_sync(~0u, threadIdx.x / 32, 0) * 16;
  const Rows rows(a, blockIdx.x, 64 * GROUPS);
  Pipeline pipeline(rows);
  Softmax softmax;
  softmax.start(rows, first_row);
  const Index all_visible = CAUSAL ? smaller(keys(a), rows.query(first_row) + 1) : keys(a);

  a.control.wait();
  u32 q[kDepthSteps][4];
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = first_row + lane / 4 + half * 8;
    const auto* from =
        reinterpret_cast<const u32*>(q_at(a, rows.batch, rows.head(row), rows.query(row)));
    EACH(l, 2 * kDepthSteps) q[l / 2][l % 2 * 2 + half] = l * 8 < HEAD ? from[l * 4 + lane % 4] : 0;
  }
  Index end = rows.visible_keys();
  if constexpr (TRIMS) {
    end = last_wanted(rows, end, shared_memory());
    fence_for_copies();
    __syncthreads();
  }
  const int steps = ceil_div(end, KEYS);
  pipeline.start(steps);

  float sums[HEAD / 8][4] = {}, scores[KEYS / 8][4], shrink[2];
  u32 weights[KEYS / 16][4];
  Softmax::Masks<KEYS / 8> masks;
  auto start_scores = [&] {
    EACH(l, kDepthSteps)
      score(scores[0], q[l], pipeline.keys() + l / 4 * (kSliceBytes / 16) + l % 4 * 2, l > 0);
    mma_commit();
  };
  auto start_sums = [&] {
    EACH(l, KEYS / 16) weigh(sums[0], weights[l], pipeline.values() + l * 128);
    mma_commit();
  };
  auto exponentiate = [&](int step) {
    pin_all(scores);
    softmax.hide(a, scores, masks, Index(step) * KEYS, all_visible);
    softmax.add(scores, shrink);
    pin_all(scores);
    // The loop in this wait also keeps ptxas from moving the wait for the sums above the softmax.
    pipeline.wait_for_next();
  };
  auto pack_all = [&] {
    EACH(l, KEYS / 16) pack_weights(weights[l], scores[2 * l], scores[2 * l + 1]);
    pin_all(weights);
    pin_all(sums);
  };

  if (steps > 0) {
    softmax.load(a, masks, 0);
    pin_all(q);
    pipeline.wait_for_first();
    mma_begin();
    start_scores();
    mma_wait<0>();
    exponentiate(0);
    pipeline.advance(0);
    pack_all();
#pragma unroll 1
    for (int step = 1; step < steps; step++) {
      softmax.load(a, masks, Index(step) * KEYS);
      mma_begin();
      start_scores();
      start_sums();
      mma_wait<1>();
      exponentiate(step);
      mma_wait<0>();
      pin_all(sums);
      pin_all(weights);
      pipeline.advance(step);
      EACH(l, HEAD / 2) sums[l / 4][l % 4] *= shrink[l % 4 / 2];
      pack_all();
    }
    mma_begin();
    start_sums();
    mma_wait<0>();
    pin_all(sums);
  }
  a.control.release_if(kBeforeEpilogue);
  softmax.gather_totals();
  __syncthreads();
  store_rows<kPitch>(rows, first_row, softmax, sums, shared_memory() + first_row * kPitch);
  a.control.finish();
}
