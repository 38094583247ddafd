// Attention on wgmma for long sequences, after FlashAttention-3. Blocks are persistent, and take
// one tile of rows after another. A producer warp fetches the next tile's queries and keys while
// the last tile ends. The warpgroups take turns at the tensor cores ("ping-pong"), so that one
// multiplies while another takes its softmax.
//
// Each head is a problem of its own here, so `group` is 1. maps[0] is the keys, maps[1] the values
// and maps[2] the queries. Beside what wgmma_flash_rows.cuh needs, the generator defines:
//   SLOTS          tiles of keys or values that there is room for
//   HOLDS_QUERIES  they go into registers. Otherwise wgmma reads them from shared memory
//   MULTICAST      blocks of a cluster. They have the same head, and each fetches part of its keys
//   heads_per_key
#pragma once

#include "smem.h"
#include "wgmma_flash_rows.cuh"

constexpr int kRows = 64 * GROUPS, kWarps = 4 * GROUPS;
constexpr kiln::smem::PersistentFlash kLayout{HEAD, kRows, KEYS, SLOTS};
constexpr int kSharedBytes = kLayout.bytes(), kQueryBytes = kLayout.query_bytes();
constexpr int kRangeStart = kLayout.range_start(), kBarriersStart = kLayout.barriers_start();
static_assert(kLayout.slot_bytes() == kTileBytes);
static_assert(MULTICAST == 1 || !kIsUneven, "the blocks of a cluster must see the same keys");

// The slots form a ring, through which a tile's operands pass in the order of their use: the keys
// of step 0, those of step 1, the values of step 0, the keys of step 2, and so on.
struct Shared {
  u32 base = shared_address(shared_memory());

  u32 queries() const { return base; }
  u32 slot(int i) const { return base + kQueryBytes + i * kTileBytes; }
  // The keys that the queries see.
  static KeyRange& range() { return *reinterpret_cast<KeyRange*>(shared_memory() + kRangeStart); }

  u32 full(int slot) const { return base + kBarriersStart + slot * 8; }
  u32 empty(int slot) const { return full(SLOTS + slot); }
  u32 queries_full() const { return empty(SLOTS); }
  u32 queries_empty() const { return empty(SLOTS + 1); }
  u32 turn(int warpgroup) const { return empty(SLOTS + 2 + warpgroup); }

  void init_barriers() const {
    const int i = threadIdx.x;
    if (i < SLOTS) barrier_init(full(i), 1), barrier_init(empty(i), kWarps * MULTICAST);
    if (i < GROUPS) barrier_init(turn(i), 4);
    if (i == 0) barrier_init(queries_full(), 1), barrier_init(queries_empty(), kWarps);
    barrier_publish();
  }
};

// Deals out the tiles in rounds, one to each cluster. Uneven tiles go from the longest to the
// shortest, and every other round is dealt backwards, which evens out the clusters' sums. That is
// done for one section of the problems at a time, so that several blocks want the same keys at once
// and find them in L2.
struct Schedule {
  static u32 clusters() { return gridDim.x / MULTICAST; }
  static u32 runs(const Args& a) { return ceil_div(queries(a), kRows * MULTICAST); }
  static u32 problems(const Args& a) { return batches(a) * key_heads(a); }

  static u32 tile(u32 round) {
    const u32 own = blockIdx.x / MULTICAST;
    return round * clusters() + (kIsUneven && round % 2 ? clusters() - 1 - own : own);
  }
  static bool has(const Args& a, u32 round) { return tile(round) < problems(a) * runs(a); }

  static Rows rows(const Args& a, u32 round) {
    u32 i = tile(round), problem = i / runs(a), run = i % runs(a);
    if constexpr (kIsUneven) {
      const u32 section = ceil_div(clusters(), 4), first = problem - problem % section;
      const u32 count = smaller(section, problems(a) - first);
      i -= first * runs(a);
      problem = first + i % count, run = runs(a) - 1 - i / count;
    }
    return Rows(a, {Index(problem), Index(run * MULTICAST + blockIdx.x % MULTICAST)}, kRows);
  }
};

// All lanes of the producer warp go through this, since they find the visible keys together.
inline void produce(const Args& a, Shared shared) {
  Ring ring{0, 1};
  for (u32 round = 0; Schedule::has(a, round); round++) {
    const Rows rows = Schedule::rows(a, round);
    const KeyRange range = rows.visible_keys();
    auto queries = [&](int slice) {
      return int4{slice * 64, int(rows.first), int(rows.key_head), int(rows.batch)};
    };
    if (!HOLDS_QUERIES && round > 0 && elect_one())
      EACH(l, kSlices) prefetch_box(a.maps[2], queries(l));
    barrier_wait(shared.queries_empty(), round % 2 ^ 1);
    if (elect_one()) {
      if (SPANS) Shared::range() = range;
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
          const int4 at{l * 64, first_key + part, key_head, int(rows.batch)};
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

// Before, lane i of a quad has word i of four pieces. After, it has the four words of piece i.
inline void transpose_in_quad(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) EACH(l, 2) {
    u32 &low = words[l * (3 - bit)], &high = words[l * (3 - bit) + bit];
    const bool is_upper = threadIdx.x & bit;
    const u32 taken = __shfl_xor_sync(~0u, is_upper ? low : high, bit);
    low = is_upper ? taken : low, high = is_upper ? high : taken;
  }
}

// The slots are in use for the next tile, so the result does not pass through shared memory.
inline void store_result(const Rows& rows, int first_row, const Warpgroup& own) {
  UNROLL for (int half = 0; half < 2; half++) {
    const float scale = own.softmax.normalizer(rows, first_row, half);
    const int row = Softmax::own_row(first_row, half);
    T* const to = result_at(rows.a, rows.batch, rows.head(row), rows.query(row));
    UNROLL for (int first = 0; first < HEAD / 8; first += 4) {
      u32 words[4] = {};
      EACH(l, smaller(4, HEAD / 8 - first)) {
        const float* pair = own.sums[first + l] + half * 2;
        words[l] = pack(pair[0] * scale, pair[1] * scale, T{});
      }
      transpose_in_quad(words);
      const int piece = first + threadIdx.x % 4;
      if (rows.has(row) && piece < HEAD / 8)
        reinterpret_cast<uint4*>(to)[piece] = {words[0], words[1], words[2], words[3]};
    }
  }
}

// One of the warps that multiply.
class Consumer {
 public:
  Consumer(const Args& a, Shared shared, int warp)
      : a_(a), shared_(shared), warp_(warp), turn_phase_(warp < 4) {}

  void run_tile(u32 round) {
    const Rows rows = Schedule::rows(a_, round);
    Warpgroup own;
    own.softmax.start(rows, warp_ * 16);
    own.softmax.read_spans(rows, warp_ * 16);
    barrier_wait(shared_.queries_full(), round % 2);
    const KeyRange range = SPANS ? Shared::range() : rows.visible_keys();
    range.begin < range.end ? attend(own, range) : free_queries();
    own.softmax.gather_totals();
    store_result(rows, warp_ * 16, own);
  }

 private:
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
    own.exponentiate(a_, range.begin);
    next = take_slot();
    own.take_weights();
#pragma unroll 1
    for (Index first_key = range.begin + KEYS; first_key < range.end; first_key += KEYS) {
      own.softmax.load_ahead(a_, own.masks, first_key);
      wait_for_turn();
      mma_begin();
      own.start_scores(q, shared_.slot(next));
      const int values = take_slot();
      mma_begin();
      own.start_sums(shared_.slot(values));
      pass_turn();
      mma_wait<1>();
      free_slot(next);
      if (!HOLDS_QUERIES && first_key + KEYS >= range.end) free_queries();
      own.exponentiate(a_, first_key);
      next = take_slot();
      own.wait_for_sums();
      free_slot(values);
      own.shrink_sums();
      own.take_weights();
    }
    mma_begin();
    own.start_sums(shared_.slot(next));
    own.wait_for_sums();
    free_slot(next);
  }

  int take_slot() {
    const int slot = ring_.stage;
    barrier_wait(shared_.full(slot), ring_.phase);
    ring_.advance(SLOTS);
    return slot;
  }
  void free_slot(int slot) const {
    const int lane = threadIdx.x % 32;
    if (lane >= MULTICAST) return;
    MULTICAST > 1 ? barrier_arrive_in_cluster(in_block(lane, shared_.empty(slot)))
                  : barrier_arrive(shared_.empty(slot));
  }
  void free_queries() const {
    __syncwarp();  // Every lane has read the range.
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_.queries_empty());
  }

  void wait_for_turn() {
    barrier_wait(shared_.turn(warp_ / 4), turn_phase_);
    turn_phase_ ^= 1;
  }
  void pass_turn() const {
    if (threadIdx.x % 32 == 0) barrier_arrive(shared_.turn((warp_ / 4 + 1) % GROUPS));
  }

  const Args& a_;
  Shared shared_;
  int warp_;
  Ring ring_{0, 0};
  int turn_phase_;  // Waiting for phase 1 of a new barrier takes no time, so warpgroup 0 begins.
};

KERNEL(1) {
  const Shared shared;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  a.control.release_if(kAtEntry);
  if (threadIdx.x < 3) prefetch_map(a.maps[threadIdx.x]);
  shared.init_barriers();
  __syncthreads();
  if (MULTICAST > 1) cluster_arrive(), cluster_wait();
  a.control.wait();

  if (warp >= kWarps) {
    give_up_registers<GROUPS == 2 ? 24 : 32>();
    if (warp == kWarps) produce(a, shared);
  } else {
    take_registers<GROUPS == 2 ? 240 : 160>();
    Consumer consumer(a, shared, warp);
#pragma unroll 1
    for (u32 round = 0; Schedule::has(a, round); round++) consumer.run_tile(round);
    a.control.finish();
  }
}
