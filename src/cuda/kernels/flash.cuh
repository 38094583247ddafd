// Attention in one pass over the keys (FlashAttention), on mma.sync.
//
// A block has some rows of queries, and goes through the keys in steps. In each step a warp scores
// its rows against its keys, updates their running softmax, and adds the weighted values to its
// sums. Meanwhile the next step's keys and values are copied into the other of two stages. With few
// queries, as in decoding, warps and blocks share out the keys too, and flash_join.cuh joins their
// partial results.
//
// Beside what softmax.cuh needs, the generator defines:
//   ROW_WARPS, SLABS  warps that lie along the rows, and how many slabs of 16 rows each has
//   KEY_WARPS, KEYS   warps that lie along the keys, and how many keys each takes in a step
//   SPLIT             blocks of a cluster that take steps in turn
//   CLUSTERS          a macro, defined if SPLIT exceeds 1
//   RESIDENT          blocks to leave registers for
#pragma once

#include "flash_float32.cuh"
#include "flash_join.cuh"

constexpr int kSharedBytes = kLayout.bytes(2), kPitch = kLayout.pitch();
constexpr int kStagesStart = kLayout.stages_start();
constexpr int kStageBytes = kLayout.stage_bytes();
constexpr int kValuesStart = kStageBytes / 2;  // In a stage, after the keys.
constexpr int kStepKeys = KEY_WARPS * KEYS;
constexpr bool kSplitsKeys = KEY_WARPS * SPLIT > 1;
// Whether the queries stay in registers. Otherwise each step loads them again.
constexpr bool kHoldsQueries = kIsHalf<T> && kDepth * SLABS <= 128;

// Float32 has products of its own, for one slab. Those for 16 bits then run no round.
using Half = Choose<kIsHalf<T>, T, f16>::Type;
static_assert(kIsHalf<T> || SLABS == 1);

// What a warp holds in registers, for each of its slabs.
using Queries = LeftFragment[SLABS][kDepth / 16];
using Scores = SumFragment[SLABS][KEYS / 8];
using Sums = SumFragment[SLABS][kDepth / 8];
// Slabs share a mask that is the same for all rows.
constexpr int kMasks = MASK_BY_KEY ? 1 : SLABS;
using Masks = Softmax::Masks<KEYS / 8>[kMasks];

// Has the block start to copy `Count` rows into shared memory, in pieces of 16 bytes. A row for
// which `exists` is false becomes zero, as does the padding after HEAD.
template <int Count, class Exists, class Locate>
void fetch_rows(char* to, Exists exists, Locate locate) {
  constexpr int kPiece = 16 / sizeof(T), kPiecesInRow = kDepth / kPiece,
                kPieces = Count * kPiecesInRow;
  // If each round takes whole rows, a thread keeps its column, which saves divisions.
  constexpr bool kWholeRows = THREADS % kPiecesInRow == 0;
  EACH(round, ceil_div(kPieces, THREADS)) {
    const int piece = (kWholeRows ? 0 : round * THREADS) + threadIdx.x;
    const int row = piece / kPiecesInRow + (kWholeRows ? round * THREADS / kPiecesInRow : 0);
    const int column = piece % kPiecesInRow * kPiece;
    if (kPieces % THREADS != 0 && row >= Count) break;
    const bool valid = exists(row) && (HEAD == kDepth || column < HEAD);
    copy_async<16>(to + row * kPitch + column * sizeof(T), valid ? locate(row) + column : locate(0),
                   valid);
  }
}

inline void fetch_queries(const Args& a, const Rows& rows, char* to) {
  auto exists = [&](int i) { return rows.has(i); };
  auto query = [&](int i) { return q_at(a, rows.batch, rows.head(i), rows.query(i)); };
  fetch_rows<kRows>(to, exists, query);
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

// Loads the `d`th 16 elements of each of the warp's queries.
inline void load_queries(Queries& queries, const LeftTile<kPitch>& tile, int d) {
  EACH(slab, SLABS) tile.load(queries[slab][d], slab * 16, d * 16);
}

// Makes a slab's sums relative to the new maximum of each row.
inline void rescale(SumFragment (&sums)[kDepth / 8], const float (&factors)[2]) {
  EACH(i, kDepth / 2) sums[i / 4][i % 4] *= factors[half_of(i % 4)];
}

// The two products are written out in the loop. In functions of their own they compile to another
// schedule and allocation of registers.
KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  char* const query_rows = shared_memory();
  char* const stages = query_rows + kStagesStart;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int rank = blockIdx.x % SPLIT;                  // Of the block in its cluster.
  const int first_row = warp % ROW_WARPS * SLABS * 16;  // Of the warp, among the block's.
  const int key_warp = warp / ROW_WARPS;                // Which KEYS of each step the warp takes.
  const Rows rows(a, Run::of_block(a, blockIdx.x / SPLIT, kRows), kRows);
  const Joiner joiner{rows, stages - kInboxBytes, reinterpret_cast<float*>(stages)};
  Softmax softmax[SLABS];
  EACH(slab, SLABS) softmax[slab].start(rows, first_row + slab * 16);
  // How many keys the causal mask shows to the warp's last row.
  const Index any_visible = CAUSAL ? rows.query(first_row + SLABS * 16 - 1) + 1 : keys(a);

  if constexpr (kSplitsKeys) prefetch_first_step(a, rows, rank);
  joiner.start();
  a.control.wait();
  fetch_queries(a, rows, query_rows);
  EACH(slab, SLABS) softmax[slab].read_spans(rows, first_row + slab * 16);
  const KeyRange range = rows.visible_keys();
  const Index begin = range.begin + rank * kStepKeys;
  Index end = range.end;
  // Starts to fill a stage with the keys and values of the step that begins at key `first`.
  auto fetch_step = [&](Index first, int stage) {
    auto exists = [&](int i) { return first + i < end; };
    auto key = [&](int i) { return k_at(a, rows.batch, rows.key_head, first + i); };
    auto value = [&](int i) { return v_at(a, rows.batch, rows.key_head, first + i); };
    char* const to = stages + stage * kStageBytes;
    if (first < end) {
      fetch_rows<kStepKeys>(to, exists, key);
      fetch_rows<kStepKeys>(to + kValuesStart, exists, value);
    }
    commit_copies();
  };
  fetch_step(begin, 0);
  // The second stage is still free to serve as scratch memory.
  if constexpr (TRIMS) end = last_wanted(rows, end, stages + kStageBytes);

  const LeftTile<kPitch> query_tile(query_rows, first_row, lane);
  Queries queries;
  Sums sums = {};
  int stage = 0;
  constexpr int kStride = SPLIT * kStepKeys;
#pragma unroll 1
  for (Index first = begin; first < end; first += kStride, stage ^= 1) {
    const Index first_key = first + key_warp * KEYS;
    Masks masks;
    EACH(slab, kMasks) softmax[slab].load_ahead(a, masks[slab], first_key);

    // After this, the step's stage is full, and no warp still reads the other.
    wait_for_copies<0>();
    __syncthreads();
    if (kSplitsKeys && first == begin) a.control.look_ahead();
    fetch_step(first + kStride, stage ^ 1);
    if (kHoldsQueries && first == begin)
      EACH(d, kDepth / 16) load_queries(queries, query_tile, d);
    if (first_key >= smaller(end, any_visible)) continue;

    // scores = queries keys^T
    const char* const own_keys = stages + stage * kStageBytes + key_warp * KEYS * kPitch;
    Scores scores = {};
    if constexpr (!kIsHalf<T>) multiply_queries<HEAD>(scores[0], query_tile, own_keys);
    EACH(d, kIsHalf<T> ? kDepth / 16 : 0) {
      if (!kHoldsQueries) load_queries(queries, query_tile, d);
      UNROLL for (int j = 0; j < KEYS / 8; j += 2) {
        RightFragments k;
        const int key = j * 8 + right_row_to_load(lane);
        load_matrices(k, own_keys + key * kPitch + d * 32 + right_byte_to_load(lane));
        EACH(slab, SLABS)
          mma_twice<Half>(scores[slab][j], scores[slab][j + 1], queries[slab][d], k);
      }
    }

    // The softmax turns the scores into weights, in place.
    EACH(slab, SLABS) {
      float factors[2];
      softmax[slab].hide(a, scores[slab], masks[MASK_BY_KEY ? 0 : slab], first_key);
      softmax[slab].add(scores[slab], factors);
      rescale(sums[slab], factors);
    }

    // sums += weights values
    const TransposedRightTile<kPitch> value_tile(own_keys + kValuesStart +
                                                 row_to_load(lane) * kPitch + byte_to_load(lane));
    if constexpr (!kIsHalf<T>)
      add_weighted<HEAD, kPitch>(sums[0], scores[0], own_keys + kValuesStart);
    UNROLL for (int j = 0; j < (kIsHalf<T> ? KEYS / 8 : 0); j += 2) {
      LeftFragment weights[SLABS];
      EACH(slab, SLABS) pack_weights<Half>(weights[slab], scores[slab][j], scores[slab][j + 1]);
      UNROLL for (int d = 0; d < kDepth / 8; d += 2) {
        RightFragments v;
        value_tile.load(v, j * 8, d * 8);
        EACH(slab, SLABS) mma_twice<Half>(sums[slab][d], sums[slab][d + 1], weights[slab], v);
      }
    }
  }

  a.control.release_if(kBeforeEpilogue);
  EACH(slab, SLABS) softmax[slab].gather_totals();
  // The results take the place of the queries or of the stages, so all use of those has to end.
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
      store_rows<kPitch>(rows, row, softmax[slab], sums[slab], query_rows + row * kPitch);
    }
  }
  a.control.finish();
}
