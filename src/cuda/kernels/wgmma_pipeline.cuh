// Brings the operands of a matmul or convolution to Hopper's warps. Each stage holds slices of
// both.
//
// maps[0] is x and maps[1] the weights. Beside what wgmma_tile.cuh and last_wave.cuh need,
// the generator defines:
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
//   SPARE_ROWS  rows of 128 bytes at the end of each stage, which no copy fills
//   HALVES      if not 0, the weights are mapped as [16 columns][half][8 columns][depth], and this
//               is how many 16s lie between their matrices
//   DEPTH_MAJOR the weights are mapped as [matrix][depth][columns]. A slice is then a box for each
//               64 columns, whose rows are its depth
//   LISTED      for a grouped matmul, the most groups that it can have. Otherwise 0
//   GATHERS     a macro. If true, gathered_rows.cuh fetches x
//   SCHEDULE    the file that defines Place: grid_tiles.cuh or listed_tiles.cuh
//   the window
#pragma once

#include "wgmma_roles.cuh"
#include "wgmma_tile.cuh"

constexpr kiln::smem::Pipeline kLayout{TILE_M,     TILE_N,     DEPTH,      SPREAD, SPARSE,
                                       KEPT_STEPS, HELD_TERMS, SPARE_ROWS, LISTED};
constexpr int kXBytes = kLayout.x_bytes(), kValueBytes = kLayout.value_bytes();
constexpr int kWBytes = kLayout.weight_bytes();
constexpr int kStageBytes = kLayout.stage_bytes(), kKeptBytes = kLayout.kept_bytes();
constexpr int kFetchedBytes = kLayout.fetched_bytes() - (GATHERS ? kXBytes : 0);  // By TMA.
constexpr int kStagesStart = kLayout.stages_start();

static_assert(MULTICAST == 1 || (SPLIT == 1 && !KEPT_STEPS && !CONVOLVES));

constexpr bool kIsLarge = TILE_M * TILE_N >= 8192;
// Large tiles are bound by arithmetic, and keep pulling weights into L2 this many stages early.
// Small ones pull in all that they can at the start.
constexpr int kAhead = (kIsLarge ? 6 : 48) * SPREAD / DEPTH;
// The most stages of weights to fetch before the dependency wait. The first x queues behind them.
constexpr int kMostEarly = kIsLarge ? larger((80 << 10) / kWBytes, 1) : kMaxStages;
constexpr bool kLooksAhead = kIsLarge && CONSTANT_WEIGHTS && !KEPT_STEPS;
constexpr bool kMayStall = SPARE_ROWS > 0;  // See wgmma_float32.cuh.
constexpr int kOtherStages = KEPT_STEPS > 0;

// Kept weights come before the stages, and their barrier after those of the stages.
struct Shared : Workspace {
  explicit Shared(int stages) : Workspace(kLayout.bytes(stages)) {}
  u32 x(int stage) const { return base + kStagesStart + stage * kStageBytes; }
  u32 w(int stage) const { return x(stage) + kXBytes; }
  u32 spare(int stage) const { return x(stage) + kLayout.fetched_bytes(); }
  u32 kept(int step) const { return base + step * kWBytes; }
};

#include SCHEDULE
#include "last_wave.cuh"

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
    each_box<SPREAD, MULTICAST>(step, place.column + first_fetched(), place.matrix(),
                                [&](int, int4 at) { prefetch_box(a.maps[1], at); });
  }
  void load_weights(int step, u32 to, u32 barrier) const {
    if constexpr (SPARSE) {
      load_box(to, barrier, a.maps[1], kept_values(step));
      return load_box(to + kValueBytes, barrier, a.maps[1 + SPARSE],
                      {0, first_slice + step * DEPTH, place.column / 16, 0});
    }
    auto load = [&](u32 own, int4 at) {
      place.is_only_reader() ? load_box_once(own, barrier, a.maps[1], at)
                             : load_box(own, barrier, a.maps[1], at);
    };
    if constexpr (DEPTH_MAJOR) {
      EACH(l, DEPTH)
        EACH(box, TILE_N / 64) {
          load(to + (l * TILE_N + box * 64) * 128,
               {place.column + box * 64, (step * DEPTH + l) * kSlice, place.matrix(), 0});
        }
      return;
    }
    if constexpr (HALVES > 0) {
      const int sixteens = place.matrix() * HALVES + place.column / 16;
      EACH(l, DEPTH / SPREAD)
        load(to + l * TILE_N * 128,
             {(step * (DEPTH / SPREAD) + l) * (SPREAD > 1 ? 128 : kSlice), 0, 0, sixteens});
      return;
    }
    const int column = place.column + first_fetched();
    each_box<SPREAD, MULTICAST>(step, column, place.matrix(), [&](int i, int4 at) {
      const u32 own = to + (i * TILE_N + first_fetched()) * 128;
      MULTICAST > 1 ? multicast_box(own, barrier, a.maps[1], at) : load(own, at);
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
    } else if constexpr (!GATHERS) {
      each_box<1>(step, place.row_of_x(a), X_BATCHED ? place.batch : 0,
                  [&](int i, int4 at) { load_box(to + i * TILE_M * 128, barrier, a.maps[0], at); });
    }
  }
};

// The producer thread, which fetches the operands of all of the block's tiles.
inline void produce(const Args& a, Shared shared) {
  const int stages = a.control.stages, count = steps(a);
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
    barrier_expect(shared.full(step), kFetchedBytes);
    first.load_weights(step, shared.w(step), shared.full(step));
  }
  auto pull_first = [&] {
    const int end = smaller(count, early + kAhead);
#pragma unroll 1
    for (int step = early + first.place.first_turn(); step < end; step += first.place.pullers)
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
  for (; tile < Job::count(a); tile += gridDim.x / SPLIT, step = 0) {
    const Job job(a, tile);
    Cursor cursor(a, job.tile);
    step += job.first_step(a);
    int turn = step + cursor.place.first_turn();
#pragma unroll 1
    for (const int end = job.end_step(a); step < end; step++, ring.advance(stages)) {
      kMayStall ? barrier_wait_long(shared.empty(ring.stage), ring.phase)
                : barrier_wait(shared.empty(ring.stage), ring.phase);
      barrier_expect(shared.full(ring.stage), kFetchedBytes);
      if (!KEPT_STEPS) cursor.load_weights(step, shared.w(ring.stage), shared.full(ring.stage));
      cursor.load_x(step, shared.x(ring.stage), shared.full(ring.stage));
      if (!kLooksAhead || count <= kAhead || step != turn) continue;
      turn += cursor.place.pullers;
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

#if GATHERS
#include "gathered_rows.cuh"
#endif
