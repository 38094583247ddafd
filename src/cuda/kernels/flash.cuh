// Attention in one pass over the keys, on mma.sync.
//
// Beside what softmax.cuh needs, the generator defines:
//   ROW_WARPS, SLABS  warps that lie along the rows, and how many slabs of 16 rows each has
//   KEY_WARPS, KEYS   warps that lie along the keys, and how many keys each takes in a step
//   SPLIT             blocks of a cluster that take steps in turn. If it exceeds 1, so is CLUSTERS
//   RESIDENT          blocks to leave registers for
#pragma once

#include "flash_join.cuh"

constexpr int kSharedBytes = kLayout.bytes(2), kPitch = kLayout.pitch();
constexpr int kStagesStart = kLayout.stages_start();
constexpr int kStepKeys = KEY_WARPS * KEYS;
constexpr int kStageBytes = kLayout.stage_bytes();  // Keys, then values.
constexpr int kParts = KEY_WARPS * SPLIT;
constexpr bool kHoldsQueries = kDepth * SLABS <= 128;

// Starts to copy rows into shared memory. Those that `has` denies, and the padding, become zero.
template <int Count, class Has, class Locate>
void fetch(char* to, Has has, Locate locate) {
  constexpr int kPieces = kDepth / 8;
  EACH(ceil_div(Count * kPieces, THREADS)) {
    constexpr bool kEven = THREADS % kPieces == 0;
    const int piece = (kEven ? 0 : l * THREADS) + threadIdx.x;
    const int row = piece / kPieces + (kEven ? l * THREADS / kPieces : 0),
              column = piece % kPieces * 8;
    if (Count * kPieces % THREADS != 0 && row >= Count) break;
    const bool valid = has(row) && (HEAD == kDepth || column < HEAD);
    copy_async<16>(to + row * kPitch + column * 2, valid ? locate(row) + column : locate(0), valid);
  }
}

KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  char* const queries_here = shared_memory();
  char* const stages = queries_here + kStagesStart;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, rank = blockIdx.x % SPLIT;
  const int first_row = warp % ROW_WARPS * SLABS * 16, key_warp = warp / ROW_WARPS;
  const Rows rows(a, blockIdx.x / SPLIT, kRows);
  const Joint joint{rows, stages - kInboxBytes, reinterpret_cast<float*>(stages)};
  Softmax softmax[SLABS];
  EACH(SLABS) softmax[l].start(rows, first_row + l * 16);
  const Index all_visible = CAUSAL ? smaller(keys(a), rows.query(first_row) + 1) : keys(a);
  const Index any_visible = CAUSAL ? rows.query(first_row + SLABS * 16 - 1) + 1 : keys(a);

  if constexpr (kParts > 1) {  // Few queries: the first keys' way from memory is most of the time.
    const Index end = smaller<Index>((rank + 1) * kStepKeys, keys(a));
    for (Index key = rank * kStepKeys + threadIdx.x; key < end; key += THREADS) {
      EACH(ceil_div(HEAD, 32)) {
        prefetch_to_l2(k_at(a, rows.batch, rows.key_head, key) + l * 32);
        prefetch_to_l2(v_at(a, rows.batch, rows.key_head, key) + l * 32);
      }
    }
  }
  joint.start();
  a.control.wait();
  fetch<kRows>(
      queries_here, [&](int i) { return rows.has(i); },
      [&](int i) { return q_at(a, rows.batch, rows.head(i), rows.query(i)); });
  Index end = rows.visible_keys();
  auto fetch_step = [&](Index first, int stage) {
    auto has = [&](int i) { return first + i < end; };
    char* to = stages + stage * kStageBytes;
    if (first < end) {
      fetch<kStepKeys>(to, has,
                       [&](int i) { return k_at(a, rows.batch, rows.key_head, first + i); });
      fetch<kStepKeys>(to + kStageBytes / 2, has,
                       [&](int i) { return v_at(a, rows.batch, rows.key_head, first + i); });
    }
    commit_copies();
  };
  fetch_step(rank * kStepKeys, 0);
  if constexpr (TRIMS) end = last_wanted(rows, end, stages + kStageBytes);

  const char* const my_queries = queries_here + (first_row + lane % 16) * kPitch + lane / 16 * 16;
  u32 q[SLABS][kDepth / 16][4];
  float sums[SLABS][kDepth / 8][4] = {};
  int stage = 0;
#pragma unroll 1
  for (Index first = rank * kStepKeys; first < end; first += SPLIT * kStepKeys, stage ^= 1) {
    const Index first_key = first + key_warp * KEYS;
    Softmax::Masks<KEYS / 8> masks[MASK_BY_KEY ? 1 : SLABS];
    EACH(MASK_BY_KEY ? 1 : SLABS) softmax[l].load(a, masks[l], first_key);
    wait_for_copies<0>();
    __syncthreads();
    if (kParts > 1 && first == rank * kStepKeys) a.control.look_ahead();
    fetch_step(first + SPLIT * kStepKeys, stage ^ 1);
    if (kHoldsQueries && first == rank * kStepKeys) {
      UNROLL for (int d = 0; d < kDepth / 16; d++) EACH(SLABS)
          load_matrices(q[l][d], my_queries + l * 16 * kPitch + d * 32);
    }
    if (first_key >= smaller(end, any_visible)) continue;

    const char* const k = stages + stage * kStageBytes + key_warp * KEYS * kPitch;
    float scores[SLABS][KEYS / 8][4] = {};
    UNROLL for (int d = 0; d < kDepth / 16; d++) {
      if (!kHoldsQueries) EACH(SLABS) load_matrices(q[l][d], my_queries + l * 16 * kPitch + d * 32);
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        u32 x[4];
        load_matrices(x,
                      k + (j * 8 + lane % 8 + lane / 16 * 8) * kPitch + d * 32 + lane / 8 % 2 * 16);
        EACH(SLABS) {
          mma(scores[l][j], q[l][d], x[0], x[1], T{});
          mma(scores[l][j + 1], q[l][d], x[2], x[3], T{});
        }
      }
    }

    UNROLL for (int slab = 0; slab < SLABS; slab++) {
      float shrink[2];
      softmax[slab].hide(a, scores[slab], masks[MASK_BY_KEY ? 0 : slab], first_key, all_visible);
      softmax[slab].add(scores[slab], shrink);
      EACH(kDepth / 2) sums[slab][l / 4][l % 4] *= shrink[l % 4 / 2];
    }

    const char* const v = k + kStageBytes / 2 + lane % 16 * kPitch + lane / 16 * 16;
    UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
      u32 weights[SLABS][4];
      EACH(SLABS) pack_weights(weights[l], scores[l][j], scores[l][j + 1]);
      UNROLL for (int d = 0; d < kDepth / 8; d += 2) {
        u32 x[4];
        load_matrices<true>(x, v + j * 8 * kPitch + d * 16);
        EACH(SLABS) {
          mma(sums[l][d], weights[l], x[0], x[1], T{});
          mma(sums[l][d + 1], weights[l], x[2], x[3], T{});
        }
      }
    }
  }
  a.control.release_if(kBeforeEpilogue);
  EACH(SLABS) softmax[l].gather_totals();
  wait_for_copies<0>();
  __syncthreads();

  if constexpr (kParts == 1) {
    EACH(SLABS) {
      const int row = first_row + l * 16;
      store_rows<kPitch>(rows, row, softmax[l], sums[l], queries_here + row * kPitch);
    }
  } else {
    EACH(SLABS) joint.leave(key_warp, first_row + l * 16, softmax[l], sums[l]);
    __syncthreads();
    joint.finish();
  }
  a.control.finish();
}
