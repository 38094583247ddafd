// Brings the operands of a matmul or convolution to Hopper's warps. Each stage holds slices of
// both.
//
// maps[0] is x and maps[1] the weights. Beside what wgmma_tile.cuh needs, the generator defines:
//   DEPTH       128-byte slices of x in a pipeline stage
//   SPREAD      slices of x for each of the weights: more than 1 if those are quantized
//   RAGGED      the depth (of each tap) is no whole number of slices. Matrices are then mapped as
//               [batch][tap][row][depth], and otherwise as [batch][slice][row][128 bytes], so that
//               one copy brings a whole stage. What lies outside a map reads as zero.
//   ROWS_FIRST  successive tiles share their weights, rather than their rows of x
//   X_BATCHED, W_BATCHED, and steps(), the stages that a block goes through for each tile
//   KEPT_STEPS  if not 0, steps(). A block then keeps its columns, and all their weights
//   HELD_TERMS  how many of each column's scales and offsets a block holds, or 0
//   SPARSE      maps[1] has the kept half of the weights, and maps[2] their positions, as
//               [16 columns][slice][128 bytes]
//   the window
//   GROUPED     for a grouped matmul, with `groups`, and the `row_table` that row_table.cuh has
//               filled. The weights' batch is the group. If HALVES is defined, they are mapped as
//               [16 columns][half][8 columns][depth], and it is how many 16s lie between groups.
#pragma once

#include "wgmma_tile.cuh"
#ifdef GROUPED
#include "row_tile.cuh"
#endif

constexpr kiln::smem::Pipeline kLayout{TILE_M, TILE_N,     DEPTH,     SPREAD,
                                       SPARSE, KEPT_STEPS, HELD_TERMS};
constexpr int kXBytes = kLayout.x_bytes(), kValueBytes = kLayout.value_bytes();
constexpr int kWBytes = kLayout.weight_bytes();
constexpr int kStageBytes = kLayout.stage_bytes(), kKeptBytes = kLayout.kept_bytes();

static_assert(MULTICAST == 1 || (SPLIT == 1 && !KEPT_STEPS && !CONVOLVES));

constexpr bool kIsLarge = TILE_M * TILE_N >= 8192;
// Large tiles are bound by arithmetic, and keep pulling weights into L2 this many stages early.
// Small ones pull in all that they can at the start.
constexpr int kAhead = (kIsLarge ? 6 : 48) * SPREAD / DEPTH;
// The most stages of weights to fetch before the dependency wait. The first x queues behind them.
constexpr int kMostEarly = kIsLarge ? larger((80 << 10) / kWBytes, 1) : kMaxStages;
constexpr bool kLooksAhead = kIsLarge && CONSTANT_WEIGHTS && !KEPT_STEPS;
constexpr int kOtherStages = KEPT_STEPS > 0;

// Kept weights come before the stages, and their barrier after those of the stages.
struct Shared : Workspace {
  explicit Shared(int stages) : Workspace(kLayout.bytes(stages)) {}
  u32 x(int stage) const { return base + kKeptBytes + stage * kStageBytes; }
  u32 w(int stage) const { return x(stage) + kXBytes; }
  u32 kept(int step) const { return base + step * kWBytes; }
};

#ifdef GROUPED
// Where a tile lies in the result. It may be asked only after the dependency wait.
struct Place {
  static_assert(SPLIT * MULTICAST * SPREAD == 1 && !CONSTANT_WEIGHTS && W_BATCHED);
  static constexpr int batch = 0, kNoRow = 1 << 30;
  int group, row, end, column;
  static RowTable* table(const Args& a) { return static_cast<RowTable*>(row_table(a)); }
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 count(const Args& a) { return table(a)->count * across(a); }

  Place(const Args& a, u32 tile) {
    if (tile >= count(a)) tile = 0;  // Such a place is made, but not used.
    const RowTile own = table(a)->tiles()[tile / across(a)];
    const RowTile::Corner corner = own.corner<TILE_M, TILE_N>(across(a), tile % across(a));
    group = own.group, row = corner.row, end = own.end, column = corner.column;
  }
  // The tile may reach into the next group's rows. They are multiplied, but not stored.
  Index row_of(int i) const { return row + i < end ? row + i : kNoRow; }
  // For the rows that have no group, both operands are read from outside their maps, as zeros.
  int row_of_x(const Args& a) const { return group < groups(a) ? row : rows(a); }

  static int pullers(const Args&) { return 1; }
  int first_turn(int) const { return 0; }
};
#else
// Where a tile lies in the result. The blocks of a cluster that multicasts take neighbouring rows.
struct Place {
  int batch, row, column;
  static u32 down(const Args& a) { return ceil_div(rows(a), TILE_M * MULTICAST); }
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 count(const Args& a) { return batches(a) * down(a) * across(a) * MULTICAST; }

  Place(const Args& a, u32 tile) {
    const u32 rank = tile % MULTICAST;  // The second block may lie past the last row.
    tile /= MULTICAST;
    batch = X_BATCHED || W_BATCHED || batches(a) > 1 ? tile / (down(a) * across(a)) : 0;
    tile -= batch * down(a) * across(a);
    row = ((ROWS_FIRST ? tile % down(a) : tile / across(a)) * MULTICAST + rank) * TILE_M;
    column = (ROWS_FIRST ? tile / down(a) : tile % across(a)) * TILE_N;
  }
  Index row_of(int i) const { return row + i; }

  // This many tiles of the same columns run at once, and take turns to pull their weights into L2.
  static int pullers(const Args& a) {
    if (!kIsLarge) return 1;
    return ROWS_FIRST ? down(a)
                      : smaller(down(a), larger(gridDim.x / SPLIT / MULTICAST / across(a), 1u));
  }
  // The first stage that this tile prefetches. A tile that is not among the pullers has no turn.
  int first_turn(int pullers) const {
    const int own = row / (TILE_M * MULTICAST);
    return own < pullers ? own : 1 << 30;
  }
};
#endif

// Walks along the depth of a tile's operands.
struct Cursor {
  static constexpr int kSlicesPerTap = ceil_div(CHANNELS, kSlice);
  const Args& a;
  Place place;
  int first_slice;
  int4 window;

  Cursor(const Args& a, u32 tile)
      : a(a), place(a, tile), first_slice(blockIdx.x % SPLIT * steps(a) * DEPTH) {
    if constexpr (CONVOLVES) {
      const u32 pixel = place.row, line = pixel / u32(width(a)), image = line / u32(height(a));
      window.y = (pixel - line * width(a)) * STRIDE.x - PADDING.x;
      window.z = (line - image * height(a)) * STRIDE.y - PADDING.y;
      window.w = image;
    }
  }

  // Calls copy(i, coordinates) for the boxes of a stage. A slice is as deep as `Spread` slices of
  // x. With multicast, the two blocks' halves of a slice lie side by side, so each slice is a box.
  template <int Spread, int Multicast = 1, class Copy>
  void each_box(int step, int row, int batch, Copy copy) const {
    constexpr int kElements = Spread > 1 ? 128 : kSlice;
    const u32 slice = u32(first_slice + step * DEPTH) / Spread;
    if constexpr (!RAGGED) {
      EACH(l, Multicast > 1 ? DEPTH : 1) copy(l, int4{0, row, int(slice + l), batch});
      return;
    }
    EACH(l, DEPTH / Spread) {
      const u32 tap = CONVOLVES ? (slice + l) / kSlicesPerTap : 0;
      copy(l, int4{int(slice + l - tap * kSlicesPerTap) * kElements, row, int(tap), batch});
    }
  }

  int4 kept_values(int step) const {
    return {0, place.column, (first_slice + step * DEPTH) / 2, 0};
  }

  static int first_fetched() { return blockIdx.x % MULTICAST * (TILE_N / MULTICAST); }

  void prefetch_weights(int step) const {
    if constexpr (SPARSE) return prefetch_box(a.maps[1], kept_values(step));
    each_box<SPREAD, MULTICAST>(step, place.column + first_fetched(), W_BATCHED ? place.batch : 0,
                                [&](int, int4 at) { prefetch_box(a.maps[1], at); });
  }
#ifdef GROUPED
  void load_weights(int step, u32 to, u32 barrier) const {
#ifdef HALVES
    const int sixteens = place.group * HALVES + place.column / 16;
    EACH(l, DEPTH)
      load_box(to + l * TILE_N * 128, barrier, a.maps[1],
               {(step * DEPTH + l) * kSlice, 0, 0, sixteens});
#else
    each_box<1>(step, place.column, place.group,
                [&](int i, int4 at) { load_box(to + i * TILE_N * 128, barrier, a.maps[1], at); });
#endif
  }
  void load_x(int step, u32 to, u32 barrier) {
    each_box<1>(step, place.row_of_x(a), 0,
                [&](int i, int4 at) { load_box(to + i * TILE_M * 128, barrier, a.maps[0], at); });
  }
#else
  void load_weights(int step, u32 to, u32 barrier) const {
    if constexpr (SPARSE) {
      load_box(to, barrier, a.maps[1], kept_values(step));
      return load_box(to + kValueBytes, barrier, a.maps[1 + SPARSE],
                      {0, first_slice + step * DEPTH, place.column / 16, 0});
    }
    const int column = place.column + first_fetched();
    each_box<SPREAD, MULTICAST>(step, column, W_BATCHED ? place.batch : 0, [&](int i, int4 at) {
      const u32 own = to + (i * TILE_N + first_fetched()) * 128;
      MULTICAST > 1 ? multicast_box(own, barrier, a.maps[1], at)
                    : load_box(own, barrier, a.maps[1], at);
    });
  }
  void load_x(int step, u32 to, u32 barrier) {
    if constexpr (CONVOLVES) {
      EACH(l, DEPTH) {
        const u32 slice = first_slice + step * DEPTH + l, tap = slice / kSlicesPerTap;
        window.x = place.batch * CHANNELS + slice % kSlicesPerTap * kSlice;
        load_pixels(to + l * TILE_M * 128, barrier, a.maps[0], window, tap % TAPS.x * DILATION.x,
                    tap / TAPS.x * DILATION.y);
      }
    } else {
      each_box<1>(step, place.row, X_BATCHED ? place.batch : 0,
                  [&](int i, int4 at) { load_box(to + i * TILE_M * 128, barrier, a.maps[0], at); });
    }
  }
#endif
};

// The producer thread, which fetches the operands of all of the block's tiles.
inline void produce(const Args& a, Shared shared) {
  const int stages = a.control.stages, count = steps(a), pullers = Place::pullers(a);
  u32 tile = blockIdx.x / SPLIT;
  Cursor first(a, tile);
  if (MULTICAST > 1) cluster_wait();
  // Weights do not depend on the previous kernel: fill the first stages, and pull more into L2.
  const int early =
      CONSTANT_WEIGHTS && !KEPT_STEPS ? smaller(smaller(stages, kMostEarly), count) : 0;
  if (KEPT_STEPS) barrier_expect(shared.full(stages), kKeptBytes);
#pragma unroll 1
  for (int step = 0; step < KEPT_STEPS; step++)
    first.load_weights(step, shared.kept(step), shared.full(stages));
#pragma unroll 1
  for (int step = 0; step < early; step++) {
    barrier_expect(shared.full(step), kStageBytes);
    first.load_weights(step, shared.w(step), shared.full(step));
  }
  auto pull_first = [&] {
    const int end = smaller(count, early + kAhead);
#pragma unroll 1
    for (int step = early + first.place.first_turn(pullers); step < end; step += pullers)
      first.prefetch_weights(step);
  };
  if (early && !kIsLarge) pull_first();

  shared.wait_as_producer(a);
  Ring ring{0, 1};
  int step = 0;
#pragma unroll 1
  for (; step < early; step++, ring.advance(stages))
    first.load_x(step, shared.x(step), shared.full(step));
  if (early && kIsLarge) pull_first();
  for (; tile < Place::count(a); tile += gridDim.x / SPLIT, step = 0) {
    Cursor cursor(a, tile);
    int turn = step + cursor.place.first_turn(pullers);
#pragma unroll 1
    for (; step < count; step++, ring.advance(stages)) {
      barrier_wait(shared.empty(ring.stage), ring.phase);
      barrier_expect(shared.full(ring.stage), kStageBytes);
      if (!KEPT_STEPS) cursor.load_weights(step, shared.w(ring.stage), shared.full(ring.stage));
      cursor.load_x(step, shared.x(ring.stage), shared.full(ring.stage));
      if (!kLooksAhead || count <= kAhead || step != turn) continue;
      turn += pullers;
      if (step + kAhead < count) {
        cursor.prefetch_weights(step + kAhead);
      } else if (const u32 next = tile + gridDim.x / SPLIT; ROWS_FIRST && next < Place::count(a)) {
        Cursor(a, next).prefetch_weights(step + kAhead - count);
      }
    }
  }
  // With multicast, the other block still arrives on this one's barriers, which must outlive that.
#pragma unroll 1
  for (int i = 0; MULTICAST > 1 && i < stages; i++, ring.advance(stages))
    barrier_wait(shared.empty(ring.stage), ring.phase);
}

// Multiplies one stage at a time, with no overlap. It is for products whose stages use registers,
// beside the sums, that the next stage needs again.
template <class Stage>
void multiply_in_turn(const Args& a, Shared shared, Tile& tile, u32 nth, int team, Stage stage) {
  Ring ring = Ring::after(nth * steps(a), a.control.stages);
  if (KEPT_STEPS) barrier_wait(shared.full(a.control.stages), 0);
#pragma unroll 1
  for (int step = 0; step < steps(a); step++, ring.advance(a.control.stages)) {
    barrier_wait(shared.full(ring.stage), ring.phase);
    stage(step, shared.x(ring.stage), KEPT_STEPS ? shared.kept(step) : shared.w(ring.stage));
    shared.free(ring.stage, tile.lane);
  }
  if (TEAMS > 1 && tile.lane == 0) barrier_arrive(shared.turn(team ^ 1));
}
