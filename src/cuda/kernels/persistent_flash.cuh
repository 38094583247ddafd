// Attention on wgmma for long sequences, after FlashAttention-3. Blocks are persistent, and take
// one tile of rows after another. A producer warp fetches the next tile's queries and keys while
// the last tile ends. The warpgroups take turns at the tensor cores ("ping-pong"), so that one
// multiplies while another takes its softmax.
//
// A head above 256 is too large for a block's registers, so the two blocks of a cluster take half
// of its columns each. They swap their halves' products, whose sums are the scores.
//
// Each head is a problem of its own here, so `group` is 1. maps[0] is the keys, maps[1] the values
// and maps[2] the queries. Beside what the included files need, the generator defines:
//   SLOTS          tiles of keys or values that there is room for
//   HOLDS_QUERIES  they go into registers. Otherwise wgmma reads them from shared memory
//   heads_per_key
#pragma once

#include "flash_schedule.cuh"
#include "multicast.cuh"
#include "smem.h"
#include "wgmma_flash_rows.cuh"

constexpr kiln::smem::PersistentFlash kLayout{kColumns, kRows, KEYS, SLOTS, MMA_TOTALS, PARTS > 1};
constexpr int kSharedBytes = kLayout.bytes(), kQueryBytes = kLayout.query_bytes();
constexpr int kRangeStart = kLayout.range_start(), kBarriersStart = kLayout.barriers_start();
constexpr int kOnesStart = kLayout.ones_start(), kInboxStart = kLayout.inbox_start();
static_assert(kLayout.slot_bytes() == kTileBytes);

// The slots form a ring, through which a tile's operands pass in the order of their use: the keys
// of step 0, those of step 1, the values of step 0, the keys of step 2, and so on.
struct Shared {
  u32 base = shared_address(shared_memory());

  u32 queries() const { return base; }
  u32 slot(int i) const { return base + kQueryBytes + i * kTileBytes; }
  u32 ones() const { return base + kOnesStart; }
  // The keys that the queries see.
  static KeyRange& range() { return *reinterpret_cast<KeyRange*>(shared_memory() + kRangeStart); }

  u32 full(int slot) const { return base + kBarriersStart + slot * 8; }
  u32 empty(int slot) const { return full(SLOTS + slot); }
  u32 queries_full() const { return empty(SLOTS); }
  u32 queries_empty() const { return empty(SLOTS + 1); }
  u32 turn(int warpgroup) const { return empty(SLOTS + 2 + warpgroup); }
  u32 inbox_full(int warp) const { return turn(GROUPS + warp); }
  u32 outbox_empty(int warp) const { return inbox_full(kWarps + warp); }

  void init_barriers() const {
    if (threadIdx.x > 0) return;
    EACH(i, SLOTS) barrier_init(full(i), 1), barrier_init(empty(i), kWarps * MULTICAST);
    EACH(i, GROUPS) barrier_init(turn(i), 4);
    barrier_init(queries_full(), 1), barrier_init(queries_empty(), kWarps * 32);
    if constexpr (PARTS > 1)
      EACH(i, kWarps) barrier_init(inbox_full(i), 32), barrier_init(outbox_empty(i), 1);
    barrier_publish();
  }
};

// All lanes of the producer warp go through this, since they find the visible keys together.
inline void produce(const Args& a, Shared shared, Schedule schedule) {
  Ring ring{0, 1};
  for (u32 round = 0; schedule.has(round); round++) {
    const Rows rows = schedule.rows(schedule.tile(round));
    const KeyRange range =
        schedule.is_piece(round) ? schedule.keys_of_piece(round) : rows.visible_keys();
    auto queries = [&](int slice) {
      return int4{first_column() + slice * 64, int(rows.first), int(rows.key_head),
                  int(rows.batch)};
    };
    if (!HOLDS_QUERIES && round > 0 && elect_one())
      EACH(l, kSlices) prefetch_box(a.maps[2], queries(l));
    barrier_wait(shared.queries_empty(), round % 2 ^ 1);
    if (elect_one()) {
      if (SPANS || SHARES_TAIL) Shared::range() = range;
      barrier_expect(shared.queries_full(), kQueryBytes);
      EACH(l, kSlices)
        load_box(shared.queries() + l * kRows * 128, shared.queries_full(), a.maps[2], queries(l));
    }

    const int key_head = quotient(rows.key_head, heads_per_key(a));
    auto fill = [&](const TensorMap& map, int first_key) {
      const int part = blockIdx.x % MULTICAST * (KEYS / MULTICAST);
      barrier_wait(shared.empty(ring.stage), ring.phase);
      if (elect_one()) {
        const u32 barrier = shared.full(ring.stage);
        barrier_expect(barrier, kTileBytes);
        EACH(l, kSlices) {
          const u32 to = shared.slot(ring.stage) + l * kSliceBytes + part * 128;
          const int4 at{first_column() + l * 64, first_key + part, key_head, int(rows.batch)};
          MULTICAST > 1 ? multicast_box(to, barrier, map, at) : load_box(to, barrier, map, at);
        }
      }
      ring.advance(SLOTS);
    };
    if (range.begin < range.end) fill(a.maps[0], range.begin);
#pragma unroll 1
    for (int key = range.begin; key < range.end; key += KEYS) {
      if (key + KEYS < range.end) fill(a.maps[0], key + KEYS);
      fill(a.maps[1], key);
    }
  }
  // The other block still arrives on this one's barriers, which must outlive that.
#pragma unroll 1
  for (int i = 0; MULTICAST > 1 && i < SLOTS; i++, ring.advance(SLOTS))
    barrier_wait(shared.empty(ring.stage), ring.phase);
}

struct SharedQueries {
  u64 tile;
  u64 operator[](int d) const { return at_depth(tile, d, kRows * 128); }
};

inline void take_queries(SharedQueries& q, Shared shared, int warp) {
  q.tile = describe(shared.queries() + warp / 4 * 64 * 128);
}
inline void take_queries(HeldQueries& q, Shared, int warp) {
  const int lane = threadIdx.x % 32;
  const char* const row = shared_memory() + (warp * 16 + lane % 16) * 128;
  EACH(d, kDepthSteps) {
    const int swizzled = (d % 4 * 2 + lane / 16) ^ lane % 8;
    load_matrices(q.words[d], row + d / 4 * kRows * 128 + swizzled * 16);
  }
  pin_all(q.words);
}

// Adds to a warp's scores those of the same warp in the cluster's other block. Both get the same
// bits, so they agree on every weight.
class ScoreSwap {
 public:
  ScoreSwap(Shared shared, int warp) : shared_(shared), warp_(warp) {}

  void complete(float (&scores)[KEYS / 8][4]) {
    constexpr int kWarpBytes = 16 * KEYS * 4;
    const int lane = threadIdx.x % 32;
    const u32 other = blockIdx.x % 2 ^ 1, full = shared_.inbox_full(warp_);
    const int own = kInboxStart + warp_ * kWarpBytes + lane * 16;
    pin_all(scores);
    wait_until_read();
    EACH(l, KEYS / 8)
      send(in_block(other, shared_.base + own) + l * 512, in_block(other, full), scores[l]);
    // If one lane expected all bytes, ptxas would take wgmma's descriptors for divergent.
    barrier_expect(full, kWarpBytes / 32);
    barrier_wait(full, phase_);
    EACH(l, KEYS / 8) {
      Pack<f32, 4> theirs;
      theirs.load<16>(shared_memory() + own + l * 512);
      EACH(i, 4) scores[l][i] += theirs[i];
    }
    pin_all(scores);
    __syncwarp();
    if (lane == 0) barrier_arrive_in_cluster(in_block(other, shared_.outbox_empty(warp_)));
    phase_ ^= 1;
  }
  // The other block says so on this one's barrier, so this one must not end before.
  void wait_until_read() const { barrier_wait(shared_.outbox_empty(warp_), phase_ ^ 1); }

 private:
  Shared shared_;
  int warp_, phase_ = 0;
};

// One of the warps that multiply.
class Consumer {
 public:
  Consumer(const Args& a, Shared shared, int warp)
      : a_(a), shared_(shared), swap_(shared, warp), warp_(warp), turn_phase_(warp < 4) {}

  void run(Schedule schedule) {
#pragma unroll 1
    for (u32 round = 0; schedule.has(round); round++) run_tile(schedule, round);
    if (PARTS > 1) swap_.wait_until_read();
  }

 private:
  void run_tile(Schedule schedule, u32 round) {
    const Rows rows = schedule.rows(schedule.tile(round));
    Warpgroup own;
    own.softmax.start(rows, warp_ * 16);
    own.softmax.read_spans(rows, warp_ * 16);
    barrier_wait(shared_.queries_full(), round % 2);
    const KeyRange range = SPANS || SHARES_TAIL ? Shared::range() : rows.visible_keys();
    if (!rows.has(warp_ / 4 * 64)) return stand_by(range);
    range.begin < range.end ? attend(own, range) : free_queries();
    own.softmax.gather_totals(own.sums);
    if (!schedule.is_piece(round)) return store_result(rows, warp_ * 16, own.softmax, own.sums);
    const Partial partial(a_, schedule.tile_in_tail(round), schedule.own, warp_);
    EACH(l, Partial::kSums)
      partial[l] = {own.sums[l][0], own.sums[l][1], own.sums[l][2], own.sums[l][3]};
    const Softmax& s = own.softmax;
    partial[Partial::kSums] = {s.peak[0], s.peak[1], s.total[0], s.total[1]};
  }

  // A warpgroup that has no rows in a tile only keeps the others going.
  void stand_by(KeyRange range) {
    free_queries();
#pragma unroll 1
    for (Index first_key = range.begin; first_key < range.end; first_key += KEYS) {
      if (first_key > range.begin) wait_for_turn(), pass_turn();
      EACH(l, 2) free_slot(take_slot());
    }
  }

  void attend(Warpgroup& own, KeyRange range) {
    Choose<HOLDS_QUERIES, HeldQueries, SharedQueries>::Type q;
    take_queries(q, shared_, warp_);
    own.softmax.load_ahead(a_, own.masks, range.begin);
    int next = take_slot();
    mma_begin();
    own.start_scores(q, shared_.slot(next));
    mma_wait<0>();
    free_slot(next);
    if (HOLDS_QUERIES || range.begin + KEYS >= range.end) free_queries();
    if (PARTS > 1) swap_.complete(own.scores);
    own.exponentiate(a_, range.begin, true);
    next = take_slot();
    own.take_weights();
#pragma unroll 1
    for (Index first_key = range.begin + KEYS; first_key < range.end; first_key += KEYS) {
      own.softmax.load_ahead(a_, own.masks, first_key);
      // Behind a shuffle, ptxas does not spend 32 registers on holding the queries' descriptors.
      if (PARTS > 1 && !HOLDS_QUERIES) take_queries(q, shared_, __shfl_sync(~0u, warp_, 0));
      wait_for_turn();
      mma_begin();
      own.start_scores(q, shared_.slot(next));
      const int values = take_slot();
      mma_begin();
      own.start_sums(shared_.slot(values), shared_.ones());
      pass_turn();
      mma_wait<1>();
      free_slot(next);
      if (!HOLDS_QUERIES && first_key + KEYS >= range.end) free_queries();
      if (PARTS > 1) swap_.complete(own.scores);
      own.exponentiate(a_, first_key);
      next = take_slot();
      own.wait_for_sums();
      free_slot(values);
      own.shrink_sums();
      own.take_weights();
    }
    mma_begin();
    own.start_sums(shared_.slot(next), shared_.ones());
    own.wait_for_sums();
    free_slot(next);
  }

  int take_slot() {
    const int slot = ring_.stage;
    barrier_wait(shared_.full(slot), ring_.phase);
    ring_.advance(SLOTS);
    return slot;
  }
  void free_slot(int slot) const { free_stage<MULTICAST>(shared_.empty(slot), threadIdx.x % 32); }
  // Every lane says so, since each has read the range.
  void free_queries() const { barrier_arrive(shared_.queries_empty()); }

  void wait_for_turn() {
    barrier_wait(shared_.turn(warp_ / 4), turn_phase_);
    turn_phase_ ^= 1;
  }
  void pass_turn() const {
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_.turn((warp_ / 4 + 1) % GROUPS));
  }

  const Args& a_;
  Shared shared_;
  ScoreSwap swap_;
  int warp_;
  Ring ring_{0, 0};
  int turn_phase_;  // Waiting for phase 1 of a new barrier takes no time, so warpgroup 0 begins.
};

KERNEL(1) {
  const Shared shared;
  const Schedule schedule{a};
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  a.control.release_if(kAtEntry);
  if (threadIdx.x < 3) prefetch_map(a.maps[threadIdx.x]);
  shared.init_barriers();
  if (MMA_TOTALS) fill_with_ones(shared_memory() + kOnesStart);
  __syncthreads();
  if (kCluster > 1) cluster_arrive(), cluster_wait();
  a.control.wait();

  if (warp >= kWarps) {
    give_up_registers<GROUPS == 2 ? 24 : 32>();
    if (warp == kWarps) produce(a, shared, schedule);
  } else {
    take_registers<GROUPS == 2 ? 240 : 160>();
    Consumer(a, shared, warp).run(schedule);
    a.control.finish();
  }
}
