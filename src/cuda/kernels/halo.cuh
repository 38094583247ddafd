// Convolution on Hopper that brings a tile's pixels in once, with the halo that its windows reach.
// Each filter tap then reads them from another starting pixel.
//
// A tile is a run of one line, or else 8 pixels wide. A window that one patch cannot cover takes
// several passes over each slice of the channels: one for each of its planes in 3-D, or for each
// piece of a very long line.
//
// Beside what patch.cuh needs, the generator defines:
//   PATCHES        that a block goes through for each tile
//   KEEPS_WEIGHTS  the stages of the weights hold all that the block ever needs
#pragma once

#include "patch.cuh"

constexpr int kPatchSteps = PASS_TAPS * TAPS.y / DEPTH, kSteps = PATCHES * kPatchSteps;
// How much of the last slice is multiplied.
constexpr int kLastBytes = ceil_div((CHANNELS - 1) % kSliceChannels + 1, kSlice / 4) * 32;
constexpr int kOtherStages = X_STAGES;
static_assert(MULTICAST == 1 || (SPLIT == 1 && !KEEPS_WEIGHTS));

// Where a tile lies. Successive tiles differ in their columns first. So a block keeps its columns,
// and can keep their weights, if the tiles across divide the number of blocks. With multicast, the
// blocks of a cluster have neighbouring pixels, so an image's last tile may lie outside it.
struct Place {
  const Args* a;
  int batch, column, image, y, x;  // In 3-D, each plane of the result counts as an image.
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 in_line(const Args& a) { return ceil_div(width(a), PIXELS); }
  static u32 in_image(const Args& a) {
    return ceil_div(in_line(a) * ceil_div(height(a), LINES), MULTICAST) * MULTICAST;
  }
  static u32 count(const Args& a) { return images(a) * in_image(a) * batches(a) * across(a); }

  Place(const Args& a, u32 tile) : a(&a) {
    const u32 rank = tile % MULTICAST;
    tile /= MULTICAST;
    column = tile % across(a) * TILE_N;
    batch = tile / across(a) % batches(a);
    tile = tile / (across(a) * batches(a)) * MULTICAST + rank;
    if (a.control.backwards) tile = images(a) * in_image(a) - 1 - tile;
    image = tile / in_image(a);
    y = tile % in_image(a) / in_line(a) * LINES;
    x = tile % in_line(a) * PIXELS;
  }
  Index row_of(int i) const {
    const int line = LINES > 1 ? y + (i >> 3) : y, pixel = x + (LINES > 1 ? i & 7 : i);
    const bool inside = line < height(*a) && pixel < width(*a);
    return inside ? (Index(image) * height(*a) + line) * width(*a) + pixel : rows(*a);
  }

  // The blocks that split a tile take consecutive runs of its patches.
  static u32 among_all(int patch) { return blockIdx.x % SPLIT * PATCHES + patch; }
  int4 weights(int step) const {
    const u32 patch = among_all(step / kPatchSteps);
    const int tap = (patch % PASSES * kPatchSteps + step % kPatchSteps) * DEPTH;
    return {int(patch / PASSES * kSliceChannels), column, tap, batch};
  }
  int4 corner(int patch) const {
    const int slice = among_all(patch) / PASSES, pass = among_all(patch) % PASSES;
    const int first_tap = pass * PASS_TAPS % TAPS.x;
    return {batch * CHANNELS + slice * kSliceChannels,
            x * STRIDE.x - PADDING.x + first_tap * DILATION.x, y * STRIDE.y - PADDING.y,
            source_plane(*a, image, pass)};
  }
};

// With multicast, each block of a cluster fetches half of the columns of each tap for both.
inline void load_weights(const Args& a, u32 to, u32 barrier, int4 at) {
  barrier_expect(barrier, DEPTH * TILE_N * ROW_BYTES);
  if constexpr (MULTICAST == 1) return load_box(to, barrier, a.maps[1], at);
  const int first = blockIdx.x % MULTICAST * (TILE_N / MULTICAST);
  EACH(l, DEPTH) {
    multicast_box(to + (l * TILE_N + first) * ROW_BYTES, barrier, a.maps[1],
                  {at.x, at.y + first, at.z + l, at.w});
  }
}

inline void produce(const Args& a, Shared shared) {
  u32 tile = blockIdx.x / SPLIT;
  Ring w_ring{0, 1}, x_ring{0, 1};
  auto load_step = [&](const Place& place, int step) {
    load_weights(a, shared.w(w_ring.stage), shared.full(w_ring.stage), place.weights(step));
    w_ring.advance(shared.stages);
  };
  const Place first(a, tile);
  int loaded = 0;
  if (MULTICAST > 1) cluster_wait();
  if (CONSTANT_WEIGHTS) {
#pragma unroll 1
    for (; loaded < smaller(shared.stages, kSteps); loaded++) load_step(first, loaded);
    const int ahead = MULTICAST == 1 && tile < Place::across(a) * batches(a) ? 48 / DEPTH : 0;
#pragma unroll 1
    for (int step = loaded; step < smaller(kSteps, loaded + ahead); step++)
      prefetch_box(a.maps[1], first.weights(step));
  }

  shared.wait_as_producer(a);
  for (; tile < Place::count(a); tile += gridDim.x / SPLIT) {
    const Place place(a, tile);
#pragma unroll 1
    for (int patch = 0; patch < PATCHES; patch++, x_ring.advance(X_STAGES)) {
      barrier_wait(shared.x_empty(x_ring.stage), x_ring.phase);
      load_patch(a, shared.x(x_ring.stage), shared.x_full(x_ring.stage), place.corner(patch));
#pragma unroll 1
      for (; loaded < (patch + 1) * kPatchSteps; loaded++) {
        barrier_wait(shared.empty(w_ring.stage), w_ring.phase);
        load_step(place, loaded);
      }
    }
    if (!KEEPS_WEIGHTS) loaded = 0;
  }
  // With multicast, the other block still arrives on this one's barriers, which must outlive that.
#pragma unroll 1
  for (int i = 0; MULTICAST > 1 && i < shared.stages; i++, w_ring.advance(shared.stages))
    barrier_wait(shared.empty(w_ring.stage), w_ring.phase);
}

// Adds one tap's products over `Bytes` of the channels.
template <int Bytes>
void multiply_tap(Tile& tile, u64 x, u64 w) {
  constexpr int kEightRows = SWAP ? 8 * kRowUnits : kRunUnits;
  const u64 left = (SWAP ? w : x) + tile.first_mma_row(0) / 8 * kEightRows, right = SWAP ? x : w;
  UNROLL for (int k = 0; k < Bytes / 16; k += 2) EACH(l, kSlabs)
      wgmma(tile.sums[l], left + l * 8 * kEightRows + k, right + k);
}

// Takes a warp through the stages of one tile. It frees a stage once it has queued the next one's
// instructions.
struct Reader {
  Shared shared;
  Ring w_ring, x_ring;
  int last_w = -1, last_x = -1;

  void free_stages(int lane) {
    if (!KEEPS_WEIGHTS && last_w >= 0) shared.free(last_w, lane);
    // All barriers count the warps of a whole cluster, but a patch is the block's own.
    if (lane < MULTICAST && last_x >= 0) barrier_arrive(shared.x_empty(last_x));
    last_x = -1;
  }

  template <int Bytes>
  void multiply_patch(Tile& tile) {
    const u64 x = describe_rows(shared.x(x_ring.stage), kRunPitch);
    barrier_wait(shared.x_full(x_ring.stage), x_ring.phase);
#pragma unroll 1
    for (u32 step = 0; step < kPatchSteps; step++, w_ring.advance(shared.stages)) {
      const u64 w = describe_rows(shared.w(w_ring.stage));
      barrier_wait(shared.full(w_ring.stage), w_ring.phase);
      mma_begin();
      EACH(l, DEPTH)
        multiply_tap<Bytes>(tile, x + start_of_tap(step, l), w + l * TILE_N * kRowUnits);
      mma_commit();
      mma_wait<1>();
      free_stages(tile.lane);
      last_w = w_ring.stage;
    }
    last_x = x_ring.stage;
    x_ring.advance(X_STAGES);
  }
};

inline void multiply(const Args& a, Shared shared, Tile& tile, u32 nth, int team) {
  Reader reader{shared, Ring::after(KEEPS_WEIGHTS ? 0 : nth * kSteps, shared.stages),
                Ring::after(nth * PATCHES, X_STAGES)};
  constexpr int kPartPatches = kLastBytes < ROW_BYTES ? PASSES : 0;
#pragma unroll 1
  for (int patch = 0; patch < PATCHES - kPartPatches; patch++)
    reader.multiply_patch<ROW_BYTES>(tile);
#pragma unroll 1
  for (int patch = 0; patch < kPartPatches; patch++) reader.multiply_patch<kLastBytes>(tile);
  if (TEAMS > 1 && tile.lane == 0) barrier_arrive(shared.turn(team ^ 1));
  mma_wait<0>();
  tile.pin_all();
  reader.free_stages(tile.lane);
}

#include "wgmma_block.cuh"
