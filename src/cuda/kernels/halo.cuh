// Convolution with a stride of 1 on Hopper. A tile is 8 pixels wide. It is brought in once, with
// the halo that its windows reach, and each filter tap reads it from another starting pixel.
//
// maps[0] is the image, and maps[1] the weights as [group][tap][row][depth]. Beside what
// wgmma_tile.cuh needs, the generator defines the window, and:
//   SLICES         128-byte slices of the channels that a block goes through for each tile
//   X_STAGES       how many slices of a tile there is room for
//   DEPTH          taps in a stage of the weights, which have stages of their own
//   KEEPS_WEIGHTS  those stages hold all the weights that the block ever needs
#pragma once

#include "wgmma_tile.cuh"

constexpr int kLines = TILE_M / 8;
constexpr int2 kHalo{(TAPS.x - 1) * DILATION.x, (TAPS.y - 1) * DILATION.y};
constexpr kiln::smem::Halo kLayout{TILE_M, TILE_N, DEPTH, X_STAGES, kHalo.y, kHalo.x};
constexpr int kHaloWidth = kLayout.width(), kHaloBytes = kLayout.box_bytes();
constexpr int kXBytes = kLayout.x_bytes(), kWBytes = kLayout.weight_bytes();
constexpr int kSliceSteps = TAPS.x * TAPS.y / DEPTH, kSteps = SLICES * kSliceSteps;
constexpr int kLastBytes = ceil_div((CHANNELS - 1) % kSlice + 1, kSlice / 4) * 32;
constexpr int kOtherStages = X_STAGES;

// The barriers of the stages of x follow those of the weights.
struct Shared : Workspace {
  int stages;
  explicit Shared(int stages) : Workspace(kLayout.bytes(stages)), stages(stages) {}
  u32 x(int stage) const { return base + stage * kXBytes; }
  u32 w(int stage) const { return x(X_STAGES) + stage * kWBytes; }
  u32 x_full(int stage) const { return full(stages + stage); }
  u32 x_empty(int stage) const { return empty(stages + stage); }
};

// Where a tile lies. Successive tiles differ in their columns first. So a block keeps its columns,
// and can keep their weights, if the tiles across divide the number of blocks.
struct Place {
  const Args* a;
  int batch, column, image, y, x;
  static u32 across(const Args& a) { return ceil_div(columns(a), TILE_N); }
  static u32 in_line(const Args& a) { return ceil_div(width(a), 8); }
  static u32 in_image(const Args& a) { return in_line(a) * ceil_div(height(a), kLines); }
  static u32 count(const Args& a) { return images(a) * in_image(a) * batches(a) * across(a); }

  Place(const Args& a, u32 tile) : a(&a) {
    column = tile % across(a) * TILE_N;
    batch = tile / across(a) % batches(a);
    tile /= across(a) * batches(a);
    image = tile / in_image(a);
    y = tile % in_image(a) / in_line(a) * kLines;
    x = tile % in_line(a) * 8;
  }
  Index row_of(int i) const {
    const int line = y + (i >> 3), pixel = x + (i & 7);
    const bool inside = line < height(*a) && pixel < width(*a);
    return inside ? (Index(image) * height(*a) + line) * width(*a) + pixel : rows(*a);
  }
  int4 weights(int step) const {
    const int slice = blockIdx.x % SPLIT * SLICES + step / kSliceSteps;
    return {slice * kSlice, column, step % kSliceSteps * DEPTH, batch};
  }
  int4 halo(int slice) const {
    return {int(batch * CHANNELS + (blockIdx.x % SPLIT * SLICES + slice) * kSlice), x - PADDING.x,
            y - PADDING.y, image};
  }
};

inline void produce(const Args& a, Shared shared) {
  u32 tile = blockIdx.x / SPLIT;
  Ring w_ring{0, 1}, x_ring{0, 1};
  auto load_weights = [&](const Place& place, int step) {
    barrier_expect(shared.full(w_ring.stage), kWBytes);
    load_box(shared.w(w_ring.stage), shared.full(w_ring.stage), a.maps[1], place.weights(step));
    w_ring.advance(shared.stages);
  };
  const Place first(a, tile);
  int loaded = 0;
  if (CONSTANT_WEIGHTS) {
#pragma unroll 1
    for (; loaded < smaller(shared.stages, kSteps); loaded++) load_weights(first, loaded);
    const int ahead = first.image + first.y + first.x == 0 ? 48 / DEPTH : 0;
#pragma unroll 1
    for (int step = loaded; step < smaller(kSteps, loaded + ahead); step++)
      prefetch_box(a.maps[1], first.weights(step));
  }

  shared.wait_as_producer(a);
  for (; tile < Place::count(a); tile += gridDim.x / SPLIT) {
    const Place place(a, tile);
#pragma unroll 1
    for (int slice = 0; slice < SLICES; slice++, x_ring.advance(X_STAGES)) {
      barrier_wait(shared.x_empty(x_ring.stage), x_ring.phase);
      barrier_expect(shared.x_full(x_ring.stage), kHaloBytes);
      load_box(shared.x(x_ring.stage), shared.x_full(x_ring.stage), a.maps[0], place.halo(slice));
#pragma unroll 1
      for (; loaded < (slice + 1) * kSliceSteps; loaded++) {
        barrier_wait(shared.empty(w_ring.stage), w_ring.phase);
        load_weights(place, loaded);
      }
    }
    if (!KEEPS_WEIGHTS) loaded = 0;
  }
}

// Takes a warp through the stages of one tile. It frees a stage once it has queued the next one's
// instructions.
struct Reader {
  Shared shared;
  Ring w_ring, x_ring;
  int last_w = -1, last_x = -1;

  void free_stages(int lane) {
    if (lane == 0 && !KEEPS_WEIGHTS && last_w >= 0) barrier_arrive(shared.empty(last_w));
    if (lane == 0 && last_x >= 0) barrier_arrive(shared.x_empty(last_x));
    last_x = -1;
  }

  template <int Bytes>
  void multiply_slice(Tile& tile) {
    const u64 x = describe(shared.x(x_ring.stage), kHaloWidth);
    barrier_wait(shared.x_full(x_ring.stage), x_ring.phase);
#pragma unroll 1
    for (u32 step = 0; step < kSliceSteps; step++, w_ring.advance(shared.stages)) {
      const u64 w = describe(shared.w(w_ring.stage));
      barrier_wait(shared.full(w_ring.stage), w_ring.phase);
      mma_begin();
      EACH(l, DEPTH) {
        const u32 line = DEPTH == 1 ? step / TAPS.x : step * (DEPTH / TAPS.x) + l / TAPS.x;
        const u32 pixel = (DEPTH == 1 ? step : l) % TAPS.x;
        tile.multiply<Bytes, kHaloWidth>(
            x + (line * DILATION.y * kHaloWidth + pixel * DILATION.x) * 8, w + l * TILE_N * 8);
      }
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
                Ring::after(nth * SLICES, X_STAGES)};
#pragma unroll 1
  for (int slice = 0; slice < SLICES - (kLastBytes < 128); slice++)
    reader.multiply_slice<128>(tile);
  if constexpr (kLastBytes < 128) reader.multiply_slice<kLastBytes>(tile);
  if (TEAMS > 1 && tile.lane == 0) barrier_arrive(shared.turn(team ^ 1));
  mma_wait<0>();
  tile.pin_all();
  reader.free_stages(tile.lane);
}

#include "wgmma_block.cuh"
