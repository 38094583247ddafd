// Attention in one pass over the keys (FlashAttention), on mma.sync.
//
// A block has some rows of queries, and goes through the keys in steps. In each step a warp scores
// its rows against its keys, updates their running softmax, and adds the weighted values to its
// sums. With few queries, as in decoding, warps and blocks share out the keys too, and
// flash_join.cuh joins their partial results.
//
// Beside what softmax.cuh and the products need, the generator defines:
//   ROW_WARPS, SLABS  warps that lie along the rows, and how many slabs of 16 rows each has
//   KEY_WARPS, KEYS   warps that lie along the keys, and how many keys each takes in a step
//   STAGES            with 2, a step's keys and values arrive during the step before. With 1, its
//                     values arrive while it scores, and the next keys while it adds
//   SPLIT, CLUSTER    blocks that take steps in turn, and the same if they form a cluster, or 1
//   RESIDENT          blocks to leave registers for
//   ASYNC_COPY        whether the GPU has cp.async
//   FLOAT32           a macro, defined if T is f32
#pragma once

#ifdef FLOAT32
#include "flash_float32.cuh"
#else
#include "flash_half.cuh"
#endif
#include "flash_join.cuh"

constexpr int kSharedBytes = kLayout.bytes(STAGES), kStagesStart = kLayout.stages_start();
constexpr int kStageBytes = kLayout.stage_bytes(), kResultPitch = kLayout.result_pitch();
constexpr int kValuesStart = kStageBytes / 2;  // In a stage, after the keys.
constexpr int kStepKeys = KEY_WARPS * KEYS, kStride = SPLIT * kStepKeys;
constexpr bool kSplitsKeys = KEY_WARPS * SPLIT > 1;
static_assert((PARTS == 1 || !kSplitsKeys) && (SPLIT == 1 || KEY_WARPS > 1));
static_assert(!MMA_TOTALS || !kSplitsKeys);

// Slabs share a mask that is the same for all rows.
constexpr int kMasks = MASK_BY_KEY ? 1 : SLABS;
using Masks = Softmax::Masks<KEYS / 8>[kMasks];

inline void fetch_queries(const Args& a, const Rows& rows, char* to) {
  auto query = [&](int i, int j) {
    return q_at(a, rows.batch, rows.head(i + j), rows.query(i + j));
  };
  Fetch<kRows, HEAD>::start(to, rows.end - rows.first, query);
}

// With few queries, most of the time goes to waiting for the first keys. A prefetch changes nothing
// that a kernel can see, so it may come before the dependency wait.
inline void prefetch_first_step(const Args& a, const Rows& rows, int rank) {
  const Index end = smaller<Index>((rank + 1) * kStepKeys, keys(a));
  for (Index key = rank * kStepKeys + threadIdx.x; key < end; key += THREADS) {
    constexpr int kPart = 64 / sizeof(T);
    EACH(part, ceil_div(HEAD, kPart)) {
      prefetch_to_l2(k_at(a, rows.batch, rows.key_head, key) + part * kPart);
      prefetch_to_l2(v_at(a, rows.batch, rows.key_head, key) + part * kPart);
    }
  }
}

// Brings the block's keys and values into its stages. Each step is named by its first key.
class Stages {
 public:
  Stages(const Rows& rows, char* memory, Index end) : end(end), rows_(rows), memory_(memory) {}

  const char* keys() const { return memory_ + offset_; }
  const char* values() const { return keys() + kValuesStart; }
  // Memory that is free until the first step begins.
  char* scratch() const { return memory_ + STAGES * kValuesStart; }

  void start(Index first) const { fill(first, 0); }

  // After this the step's keys have arrived.
  void begin_step(Index first) {
    wait_for_copies<0>();
    __syncthreads();
    if constexpr (STAGES == 2) return fill(first + kStride, offset_ ^ kStageBytes);
    values_.take_off(memory_ + kValuesStart, existing(first), value_rows(first));
    commit_copies();
  }
  // After this its values have, and its keys may be gone.
  void turn_to_values(Index first) {
    if constexpr (STAGES == 2) return;
    values_.land(memory_ + kValuesStart);
    wait_for_copies<0>();
    __syncthreads();
    keys_.take_off(memory_, existing(first + kStride), key_rows(first + kStride));
    commit_copies();
  }
  void end_step() {
    if constexpr (STAGES == 1) keys_.land(memory_);
    if constexpr (STAGES == 2) offset_ ^= kStageBytes;
  }

  Index end;  // One past the last key.

 private:
  struct EvenRows {
    const T* first;
    i64 stride;
    const T* operator()(u32 i, int j) const { return first + i * stride + j * stride; }
  };
  template <class Accessor>
  EvenRows rows_from(Accessor at, Index first, int column) const {
    const T* const origin = at(rows_.a, rows_.batch, rows_.key_head, 0);
    const i64 stride = at(rows_.a, 0, 0, 1) - at(rows_.a, 0, 0, 0);
    return {origin + column + first * stride, stride};
  }
  EvenRows key_rows(Index first) const { return rows_from(k_at, first, 0); }
  EvenRows value_rows(Index first) const { return rows_from(v_at, first, first_column()); }
  int existing(Index first) const { return smaller<Index>(end - first, kStepKeys); }

  void fill(Index first, int offset) const {
    if (first < end) {
      char* const to = memory_ + offset;
      keys_.start(to, existing(first), key_rows(first));
      if (STAGES == 2) values_.start(to + kValuesStart, existing(first), value_rows(first));
    }
    commit_copies();
  }

  const Rows& rows_;
  char* memory_;
  int offset_ = 0;  // Of the step's stage.
  Fetch<kStepKeys, HEAD> keys_;
  Fetch<kStepKeys, kColumns> values_;
};

KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  char* const query_tile = shared_memory();
  char* const after_queries = query_tile + kStagesStart;
  const int warp = threadIdx.x / 32;
  const int rank = blockIdx.x % SPLIT;                  // Among the blocks that have these rows.
  const int first_row = warp % ROW_WARPS * SLABS * 16;  // Of the warp, among the block's.
  const int key_warp = KEY_WARPS > 1 ? warp / ROW_WARPS : 0;  // Which KEYS of each step it takes.
  const Rows rows(a, Run::of_block(a, blockIdx.x / (SPLIT * PARTS), kRows), kRows);
  const Joiner joiner{rows, after_queries - kInboxBytes, reinterpret_cast<float*>(after_queries)};
  Softmax softmax[SLABS];
  EACH(slab, SLABS) softmax[slab].start(rows, first_row + slab * 16);
  // How many keys the causal mask shows to the warp's last row.
  const Index any_visible = rows.causal_end(first_row + SLABS * 16 - 1);

  if constexpr (kSplitsKeys) prefetch_first_step(a, rows, rank);
  joiner.start();
  a.control.wait();
  fetch_queries(a, rows, query_tile);
  EACH(slab, SLABS) softmax[slab].read_spans(rows, first_row + slab * 16);
  const KeyRange range = rows.visible_keys();
  const Index begin = range.begin + rank * kStepKeys;
  Stages stages(rows, after_queries, range.end);
  stages.start(begin);
  if constexpr (TRIMS) stages.end = last_wanted(rows, stages.end, stages.scratch());

  Products products(query_tile + first_row * kPitch);
  Sums sums = {};
#pragma unroll 1
  for (Index first = begin; first < stages.end; first += kStride) {
    const Index first_key = first + key_warp * KEYS;
    const bool has_keys =
        (!CAUSAL && KEY_WARPS == 1) || first_key < smaller(stages.end, any_visible);
    Masks masks;
    EACH(slab, kMasks) softmax[slab].load_ahead(a, masks[slab], first_key);

    stages.begin_step(first);
    if (first == begin) {
      if (kSplitsKeys) a.control.look_ahead();
      products.prepare();
    }
    Scores scores;
    if (has_keys) {
      products.score(scores, stages.keys() + key_warp * KEYS * kPitch);
      EACH(slab, SLABS)
        softmax[slab].hide(a, scores[slab], masks[MASK_BY_KEY ? 0 : slab], first_key);
      bool outgrows = false;
      EACH(slab, SLABS) outgrows |= softmax[slab].is_outgrown(scores[slab]);
      if (__any_sync(~0u, outgrows)) {
        EACH(slab, SLABS) {
          float shrink[2];
          softmax[slab].raise_peaks(scores[slab], shrink);
          rescale(sums[slab], shrink);
        }
      }
    }
    stages.turn_to_values(first);
    if (has_keys)
      products.add_weighted(sums, softmax, scores, stages.values() + key_warp * KEYS * kPitch);
    stages.end_step();
  }

  a.control.release_if(kBeforeEpilogue);
  EACH(slab, SLABS) softmax[slab].gather_totals(sums[slab]);
  // The results take the place of the queries and the stages, so all use of those has to end.
  wait_for_copies<0>();
  __syncthreads();
  if constexpr (kSplitsKeys) {
    EACH(slab, SLABS)
      joiner.store_partial(key_warp, first_row + slab * 16, softmax[slab], sums[slab]);
    __syncthreads();
    joiner.finish();
  } else {
    EACH(slab, SLABS) {
      const int row = first_row + slab * 16;
      char* const staged = shared_memory() + row * kResultPitch;
      store_rows<kResultPitch>(rows, row, softmax[slab], sums[slab], staged);
    }
  }
  a.control.finish();
}
