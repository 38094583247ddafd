// 3-D convolution with few filters on Hopper. A wgmma of few columns waits for its pixels to come
// from shared memory. But each plane of the image serves several planes of the result, with other
// taps. So a block marches through the planes, and one wider wgmma adds a patch to all the results
// that are under way. Each step finishes the oldest of them.
//
// To wgmma_block.cuh, a whole march is one tile. A block keeps all its weights, with a stage for
// each slice, as [tap of a plane][plane of the window, last first][row][depth].
//
// Beside what patch.cuh needs, the generator defines:
//   SLICES        of the channels
//   MARCHES       into which the planes of an image are divided
//   planes()      of each image of the result
//   wide_wgmma()  for PASSES times the columns of a tile
#pragma once

#include "patch.cuh"

static_assert(!SWAP && TEAMS * SPLIT == 1 && X_STAGES >= SLICES);
constexpr int kPlaneTaps = TAPS.x * TAPS.y, kTapBytes = TILE_N * ROW_BYTES;
constexpr int kPlaneSums = kFragments * 4;
// After the barriers of the patches, one for each warpgroup's turn.
constexpr int kOtherStages = X_STAGES + GROUPS;

inline int march_length(const Args& a) { return ceil_div(planes(a), MARCHES); }
inline int march_steps(const Args& a) { return march_length(a) + PASSES - 1; }

// Where one plane of a march lies: at first, its last. As in halo.cuh, a block keeps its columns.
struct Place {
  const Args* a;
  int batch, column, image, z, y, x;
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 in_line(const Args& a) { return ceil_div(width(a), PIXELS); }
  static u32 in_plane(const Args& a) { return in_line(a) * ceil_div(height(a), LINES); }
  static u32 count(const Args& a) {
    return images(a) / planes(a) * MARCHES * in_plane(a) * batches(a) * across(a);
  }

  Place(const Args& a, u32 tile) : a(&a) {
    column = tile % across(a) * TILE_N;
    batch = tile / across(a) % batches(a);
    tile /= across(a) * batches(a);
    image = tile / in_plane(a) / MARCHES;
    z = (tile / in_plane(a) % MARCHES + 1) * march_length(a) - 1;
    y = tile % in_plane(a) / in_line(a) * LINES;
    x = tile % in_line(a) * PIXELS;
  }
  static Place first_of(const Args& a, u32 tile) {
    Place place(a, tile);
    place.z -= march_length(a) - 1;
    return place;
  }
  Index row_of(int i) const {
    const int line = y + (i >> 3), pixel = x + (i & 7);
    const bool inside = z < planes(*a) && line < height(*a) && pixel < width(*a);
    const Index plane = Index(image) * planes(*a) + z;
    return inside ? (plane * height(*a) + line) * width(*a) + pixel : rows(*a);
  }
  // Of the patch that is read `step` steps after this plane's first.
  int4 corner(int slice, int step) const {
    return {batch * CHANNELS + slice * kSliceChannels, x * STRIDE.x - PADDING.x,
            y * STRIDE.y - PADDING.y, source_plane(*a, image * planes(*a) + z, step)};
  }
};

inline void load_weights(const Args& a, Shared shared) {
  const Place place(a, blockIdx.x);
#pragma unroll 1
  for (int slice = 0; slice < SLICES; slice++) {
    barrier_expect(shared.full(slice), DEPTH * kTapBytes);
#pragma unroll 1
    for (int tap = 0; tap < DEPTH; tap++) {
      const int position = tap % kPlaneTaps * PASSES + PASSES - 1 - tap / kPlaneTaps;
      load_box(shared.w(slice) + position * kTapBytes, shared.full(slice), a.maps[1],
               {slice * kSliceChannels, place.column, tap, place.batch});
    }
  }
}

inline void produce(const Args& a, Shared shared) {
  if (CONSTANT_WEIGHTS) load_weights(a, shared);
  shared.wait_as_producer(a);
  if (!CONSTANT_WEIGHTS) load_weights(a, shared);
  Ring ring{0, 1};
  for (u32 tile = blockIdx.x; tile < Place::count(a); tile += gridDim.x) {
    const Place place = Place::first_of(a, tile);
#pragma unroll 1
    for (u32 patch = 0; patch < march_steps(a) * SLICES; patch++, ring.advance(X_STAGES)) {
      barrier_wait(shared.x_empty(ring.stage), ring.phase);
      load_patch(a, shared.x(ring.stage), shared.x_full(ring.stage),
                 place.corner(patch % SLICES, patch / SLICES));
    }
  }
}

// A warp's sums of the planes that are under way, the oldest first.
struct Window {
  Accumulator sums[kSlabs][PASSES * kPlaneSums] = {};

  void pin_all() {
    EACH(slab, kSlabs)
      EACH(l, PASSES * kPlaneSums) pin(sums[slab][l]);
  }
  // Queues the products of one plane of the image, whose first patch is at `ring`.
  void add_plane(Shared shared, Ring ring, int first_row) {
    pin_all();
#pragma unroll 1
    for (int slice = 0; slice < SLICES; slice++, ring.advance(X_STAGES)) {
      const u64 x = describe_rows(shared.x(ring.stage), kRunPitch) + first_row / 8 * kRunUnits;
      const u64 w = describe_rows(shared.w(slice));
      barrier_wait(shared.x_full(ring.stage), ring.phase);
      mma_begin();
      EACH(tap, kPlaneTaps) {
        UNROLL for (int k = 0; k < kRowUnits; k += 2) EACH(l, kSlabs)
            wide_wgmma(sums[l], x + start_of_tap(0, tap) + l * 8 * kRunUnits + k,
                       w + tap * PASSES * (kTapBytes / 16) + k);
      }
      mma_commit();
    }
  }
  // Moves the oldest plane into the tile, and begins a new one.
  void advance(Tile& tile) {
    pin_all();
    EACH(slab, kSlabs)
      EACH(l, PASSES * kPlaneSums) {
        if (l < kPlaneSums) tile.sums[slab][l] = sums[slab][l];
        sums[slab][l] = l < (PASSES - 1) * kPlaneSums ? sums[slab][l + kPlaneSums] : 0;
      }
  }
};

// Stores all planes of a march but the last, which it leaves in the tile. Two warpgroups take
// turns, so that one multiplies while the other stores.
inline void multiply(const Args& a, Shared shared, Tile& tile, u32 nth, int) {
  const u32 group = tile.warp / 4, steps_before = nth * march_steps(a);
  auto turn = [&](u32 whose) { return shared.x_empty(X_STAGES + whose); };
  Place place = Place::first_of(a, blockIdx.x + nth * gridDim.x);
  Ring ring = Ring::after(steps_before * SLICES, X_STAGES);
  Window window;
  EACH(l, SLICES) barrier_wait(shared.full(l), 0);
#pragma unroll 1
  for (int step = 0;; step++) {
    const bool ends_plane = step >= PASSES - 1;
    if (ends_plane) tile.load_ahead(place);
    if (GROUPS > 1) barrier_wait(turn(group), (steps_before + step + group + 1) & 1);
    window.add_plane(shared, ring, tile.first_mma_row(0));
    // The barrier counts an arrival for each warp of both warpgroups.
    if (GROUPS > 1 && tile.lane < GROUPS) barrier_arrive(turn(group ^ 1));
    mma_wait<0>();
    EACH(l, SLICES) {
      if (tile.lane == 0) barrier_arrive(shared.x_empty(ring.stage));
      ring.advance(X_STAGES);
    }
    window.advance(tile);
    if (step + 1 == march_steps(a)) return;
    if (ends_plane) tile.finish(place), place.z++;
  }
}

#include "wgmma_block.cuh"
