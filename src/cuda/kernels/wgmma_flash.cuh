// Attention in one pass over the keys, on wgmma, with one block for each run of rows. The queries
// stay in registers, and the warps that multiply also fetch the keys and values.
//
// maps[0] is the keys and maps[1] the values. Beside what wgmma_flash_rows.cuh needs, the generator
// defines:
//   STAGES    stage i holds the keys of step i and the values of step i - 1
//   RESIDENT  blocks to leave registers for
#pragma once

#include "smem.h"
#include "wgmma_flash_rows.cuh"

constexpr kiln::smem::WgmmaFlash kLayout{HEAD, 64 * GROUPS, KEYS, STAGES, MMA_TOTALS};
constexpr int kSharedBytes = kLayout.bytes(), kPitch = kLayout.result_pitch();
constexpr int kBarriersStart = kLayout.barriers_start(), kReadersStart = kLayout.readers_start();
constexpr int kOnesStart = kLayout.ones_start();
static_assert(kLayout.stage_bytes() == 2 * kTileBytes);

class Pipeline {
 public:
  explicit Pipeline(const Rows& rows) : rows_(rows) {
    if (threadIdx.x < 2) prefetch_map(rows.a.maps[threadIdx.x]);
    if (threadIdx.x == 0)
      EACH(i, STAGES) barrier_init(full(i), 1), readers()[i] = 0;
    if (MMA_TOTALS) fill_with_ones(shared_memory() + kOnesStart);
    barrier_publish();
    __syncthreads();
  }

  void start(int first_key, int steps) {
    first_key_ = first_key, steps_ = steps;
    if (threadIdx.x < 32 && elect_one())
      EACH(l, STAGES) load(l, l);
  }
  void wait_for_first() const { barrier_wait(full(0), 0); }
  void wait_for_next() const {
    Ring next = ring_;
    next.advance(STAGES);
    barrier_wait(full(next.stage), next.phase);
  }
  u32 keys() const { return address(ring_.stage); }
  u32 values() const { return keys() + kTileBytes; }
  static u32 ones() { return address(0) + kOnesStart; }

  // The last warp to be done with a stage fills it again.
  void advance(int step) {
    if (step + STAGES <= steps_ && elect_one() &&
        atomicInc(readers() + ring_.stage, 4 * GROUPS - 1) == 4 * GROUPS - 1)
      load(step + STAGES, ring_.stage);
    ring_.advance(STAGES);
  }

 private:
  static u32 address(int stage) { return shared_address(shared_memory()) + stage * 2 * kTileBytes; }
  static u32 full(int stage) { return address(0) + kBarriersStart + stage * 8; }
  static u32* readers() { return reinterpret_cast<u32*>(shared_memory() + kReadersStart); }

  void load(int step, int stage) const {
    if (step > steps_ || steps_ == 0) return;
    barrier_expect(full(stage), ((step < steps_) + (step > 0)) * kTileBytes);
    UNROLL for (int k = 0; k < 2; k++) {
      if (k == 0 ? step == steps_ : step == 0) continue;
      EACH(l, kSlices) {
        load_box(address(stage) + k * kTileBytes + l * kSliceBytes, full(stage), rows_.a.maps[k],
                 {l * 64, first_key_ + (step - k) * KEYS, int(rows_.key_head), int(rows_.batch)});
      }
    }
  }

  const Rows& rows_;
  int first_key_ = 0, steps_ = 0;
  Ring ring_{0, 0};
};

inline void load_queries(HeldQueries& q, const Rows& rows, int first_row) {
  UNROLL for (int half = 0; half < 2; half++) {
    const int row = Softmax::own_row(first_row, half);
    const auto* from =
        reinterpret_cast<const u32*>(q_at(rows.a, rows.batch, rows.head(row), rows.query(row)));
    EACH(l, 2 * kDepthSteps)
      q.words[l / 2][l % 2 * 2 + half] = l * 8 < HEAD ? from[l * 4 + threadIdx.x % 4] : 0;
  }
}

KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  const int first_row = __shfl_sync(~0u, threadIdx.x / 32, 0) * 16;
  const Rows rows(a, Run::of_block(a, blockIdx.x, 64 * GROUPS), 64 * GROUPS);
  Pipeline pipeline(rows);
  Warpgroup own;
  own.softmax.start(rows, first_row);

  a.control.wait();
  HeldQueries q;
  load_queries(q, rows, first_row);
  KeyRange range = rows.visible_keys();
  if constexpr (TRIMS) {
    range.end = last_wanted(rows, range.end, shared_memory());
    fence_for_copies();
    __syncthreads();
  }
  const int steps = ceil_div(range.end - range.begin, KEYS);
  pipeline.start(range.begin, steps);
  own.softmax.read_spans(rows, first_row);

  if (steps > 0) {
    own.softmax.load_ahead(a, own.masks, range.begin);
    pin_all(q.words);
    pipeline.wait_for_first();
    mma_begin();
    own.start_scores(q, pipeline.keys());
    mma_wait<0>();
    own.exponentiate(a, range.begin, true);
    pipeline.wait_for_next();
    pipeline.advance(0);
    own.take_weights();
#pragma unroll 1
    for (int step = 1; step < steps; step++) {
      const Index first_key = range.begin + Index(step) * KEYS;
      own.softmax.load_ahead(a, own.masks, first_key);
      mma_begin();
      own.start_scores(q, pipeline.keys());
      own.start_sums(pipeline.values(), pipeline.ones());
      mma_wait<1>();
      own.exponentiate(a, first_key);
      pipeline.wait_for_next();
      own.wait_for_sums();
      pipeline.advance(step);
      own.shrink_sums();
      own.take_weights();
    }
    mma_begin();
    own.start_sums(pipeline.values(), pipeline.ones());
    own.wait_for_sums();
  }
  a.control.release_if(kBeforeEpilogue);
  own.softmax.gather_totals(own.sums);
  __syncthreads();
  store_rows<kPitch>(rows, first_row, own.softmax, own.sums, shared_memory() + first_row * kPitch);
  a.control.finish();
}
