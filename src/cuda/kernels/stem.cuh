// Convolution of an image with very few channels, in whatever layout it has. A block holds the
// patch under its tile in shared memory, and gathers the rows for mma.sync from it.
//
// Beside what epilogue.cuh needs, the generator defines:
//   the window, and x_height() and x_width() of the image
//   x_at, w_at     the address of an element of the image, and of an aligned row of weights
//   TILE_N         columns of a tile
//   SLABS, ACROSS  runs of 16 pixels for each warp, and in each line of a tile
//   RESIDENT       blocks to leave registers for
//   DIRECT         results go to the epilogue from registers, and not through shared memory
#pragma once

#include "epilogue.cuh"
#include "moments.cuh"
#include "smem.h"

constexpr int kWarps = THREADS / 32, kLines = kWarps * SLABS / ACROSS;
constexpr int kPatchWidth = (16 * ACROSS - 1) * STRIDE.x + (TAPS.x - 1) * DILATION.x + 1;
constexpr int kPatchHeight = (kLines - 1) * STRIDE.y + (TAPS.y - 1) * DILATION.y + 1;
constexpr int kDepth = TAPS.y * TAPS.x * CHANNELS, kPerWord = 4 / sizeof(Operand);
constexpr int kPatchElements = kPatchHeight * kPatchWidth * CHANNELS;
constexpr kiln::smem::Stem kLayout{TILE_N, kWarps,         sizeof(Operand), sizeof(Result),
                                   kDepth, kPatchElements, DIRECT};
constexpr int kSharedBytes = kLayout.bytes(), kSteps = kLayout.steps();
constexpr int kWeightPitch = kLayout.weight_pitch(), kStagedPitch = kLayout.staged_pitch();
using Element = Bits<Operand>;

struct Shared {
  char weights[TILE_N * kWeightPitch];
  char staged[kWarps][16 * kStagedPitch];
  Affine affine[TILE_N];
  u32 offsets[kLayout.offsets()];  // In the patch, of each term of a sum from its window's start.
  // Channels last, so that the lanes of a gather fall into different banks.
  Element patch[kPatchElements];
};
static_assert(sizeof(Shared) <= kSharedBytes);

struct Place {
  Index image, y, x;
  static Index in_line(const Args& a) { return ceil_div(width(a), 16 * ACROSS); }
  static Index in_image(const Args& a) { return in_line(a) * ceil_div(height(a), kLines); }

  Place(const Args& a, Index tile) : image(quotient(tile, in_image(a))) {
    tile -= image * in_image(a);
    const Index line = quotient(tile, in_line(a));
    y = line * kLines, x = (tile - line * in_line(a)) * 16 * ACROSS;
  }
};

// A thread's share of a patch, on its way to shared memory.
struct Incoming {
  static constexpr int kLanes = smaller(kPatchWidth, THREADS), kAtOnce = THREADS / kLanes;
  static constexpr int kAlong = ceil_div(kPatchWidth, kLanes);
  static constexpr int kDown = ceil_div(kPatchHeight, kAtOnce);
  u32 values[kDown * kAlong][CHANNELS];

  template <class Visit>
  void each_pixel(Visit visit) {
    EACH(l, kDown * kAlong) {
      const int y = l / kAlong * kAtOnce + threadIdx.x / kLanes;
      const int x = l % kAlong * kLanes + threadIdx.x % kLanes;
      visit(values[l], y, x, threadIdx.x < kAtOnce * kLanes && y < kPatchHeight && x < kPatchWidth);
    }
  }
  void load(const Args& a, const Place& place) {
    each_pixel([&](u32* to, int dy, int dx, bool is_mine) {
      const Index y = place.y * STRIDE.y - PADDING.y + dy, x = place.x * STRIDE.x - PADDING.x + dx;
      const bool inside = is_mine && y >= 0 && y < x_height(a) && x >= 0 && x < x_width(a);
      EACH(l, CHANNELS) to[l] = inside ? bit_cast<Element>(*x_at(a, place.image, y, x, l)) : 0;
    });
  }
  void store(Element* patch) {
    each_pixel([&](const u32* from, int y, int x, bool is_mine) {
      if (!is_mine) return;
      EACH(l, CHANNELS) {
        u32 value = from[l];
        if constexpr (kPerWord == 1) value = round_to_tf32(value);
        patch[(y * kPatchWidth + x) * CHANNELS + l] = value;
      }
    });
  }
};

// The column of the tile whose filter is this row of mma.sync's operand. A lane has two columns of
// each fragment. If DIRECT, those of four fragments are the 8 neighbours of a Piece.
inline int column_of(int row) {
  return DIRECT ? row / 32 * 32 + row % 8 / 2 * 8 + row / 8 % 4 * 2 + row % 2 : row;
}

inline void fetch_constants(const Args& a, Shared& shared, Index column) {
  constexpr int kPieces = kSteps * 2, kRun = 4 * kPerWord;
  for (int i = threadIdx.x; i < TILE_N * kPieces; i += THREADS) {
    const int row = i / kPieces, k = i % kPieces * kRun;
    const Index filter = column + column_of(row);
    const bool valid = filter < columns(a) && k < kDepth;
    copy_async<16>(shared.weights + row * kWeightPitch + i % kPieces * 16,
                   valid ? w_at(a, filter) + k : w_at(a, 0), valid);
  }
  commit_copies();
  for (int i = threadIdx.x; i < TILE_N; i += THREADS)
    shared.affine[i] = Affine::of(a, 0, column + i);
  for (int k = threadIdx.x; k < kSteps * 8 * kPerWord; k += THREADS) {
    const int tap = k / CHANNELS;
    const int pixel = tap / TAPS.x * DILATION.y * kPatchWidth + tap % TAPS.x * DILATION.x;
    shared.offsets[k] = k < kDepth ? pixel * CHANNELS + k % CHANNELS : 0;
  }
}

struct Warp {
  Shared& shared;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  float sums[SLABS][TILE_N / 8][4] = {};

  // Where a slab starts in the tile.
  int line(int slab) const { return (warp * SLABS + slab) / ACROSS; }
  int pixel(int slab) const { return (warp * SLABS + slab) % ACROSS * 16; }

  template <bool IsLast>
  void multiply(int step) {
    u32 x[SLABS][4] = {}, inside[2] = {};
    UNROLL for (int i = 0; i < 2 * kPerWord; i++) {
      const int word = i / kPerWord, k = (step * 8 + word * 4 + lane % 4) * kPerWord + i % kPerWord;
      const Element* tap = shared.patch + shared.offsets[k] + lane / 4 * STRIDE.x * CHANNELS;
      if (k < kDepth) inside[word] |= u32(Element(~0u)) << i % kPerWord * 16;
      EACH(l, 2 * SLABS) {
        const int down = line(l / 2) * STRIDE.y, along = (pixel(l / 2) + l % 2 * 8) * STRIDE.x;
        const u32 value = tap[(down * kPatchWidth + along) * CHANNELS];
        if (!IsLast || k < kDepth) x[l / 2][word * 2 + l % 2] += value << i % kPerWord * 16;
      }
    }
    const char* w = shared.weights + (lane % 8 + lane / 16 * 8) * kWeightPitch + lane / 8 % 2 * 16;
    UNROLL for (int j = 0; j < TILE_N / 8; j += 2) {
      u32 ws[4];
      load_matrices(ws, w + j * 8 * kWeightPitch + step * 32);
      if (IsLast)
        EACH(l, 4) ws[l] &= inside[l % 2];
      if constexpr (kPerWord == 1)
        EACH(l, 4) ws[l] = round_to_tf32(ws[l]);
      EACH(l, SLABS) {
        mma(sums[l][j], x[l], ws[0], ws[1], Operand{});
        mma(sums[l][j + 1], x[l], ws[2], ws[3], Operand{});
      }
    }
  }

  // The result's row for pixel i of a slab, or one past the last.
  Index row_of(const Args& a, const Place& place, int slab, int i) const {
    const Index y = place.y + line(slab), x = place.x + pixel(slab) + i;
    return y < height(a) && x < width(a) ? (place.image * height(a) + y) * width(a) + x : rows(a);
  }

  void finish_directly(const Args& a, const Place& place, Index column, int slab) {
    const Index rows[] = {row_of(a, place, slab, lane / 4), row_of(a, place, slab, lane / 4 + 8)};
    EACH(run, TILE_N / 32) {
      const int at = run * 32 + lane % 4 * 8;
      Piece pieces[2];
      EACH(half, 2) pieces[half].load(a, 0, rows[half], column + at);
      float values[2][8];
      EACH(l, 8) {
        const Affine affine = shared.affine[at + l];
        EACH(half, 2) values[half][l] = affine(sums[slab][run * 4 + l / 2][half * 2 + l % 2]);
      }
      EACH(half, 2) pieces[half].finish(a, 0, rows[half], column + at, values[half]);
    }
  }

  void finish(const Args& a, const Place& place, Index column, int slab, Moments& moments) {
    if constexpr (DIRECT) return finish_directly(a, place, column, slab);
    constexpr int kPieces = TILE_N / 8;
    char* const staged = shared.staged[warp];
    __syncwarp();
    UNROLL for (int i = 0; i < 2 * kPieces; i++) {
      const int j = i / 2, half = i % 2, at = j * 8 + lane % 4 * 2;
      float pair[2];
      EACH(l, 2) pair[l] = shared.affine[at + l](sums[slab][j][half * 2 + l]);
      auto* to = reinterpret_cast<Result*>(staged + (lane / 4 + half * 8) * kStagedPitch) + at;
      store<2 * sizeof(Result)>(to, pair);
    }
    __syncwarp();
    UNROLL for (int round = 0; round < kPieces / 2; round++) {
      const int i = (round * 32 + lane) / kPieces, at = (round * 32 + lane) % kPieces * 8;
      const Index row = row_of(a, place, slab, i);
      Piece piece;
      piece.load(a, 0, row, column + at);
      Pack<Result, 8> packed;
      packed.load<16>(staged + i * kStagedPitch + at * sizeof(Result));
      float values[8];
      EACH(l, 8) values[l] = packed[l];
      piece.finish(a, 0, row, column + at, values, {a, 0, column + at},
                   [&](const Sum* stored) { moments.add(stored); });
    }
    moments.settle();
  }
};

// Blocks are persistent. Each keeps its columns, and so their weights, for all of its tiles.
KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const u32 across = ceil_div(columns(a), TILE_N), blocks = gridDim.x / across;
  const Index column = blockIdx.x % across * TILE_N, count = images(a) * Place::in_image(a);
  constexpr bool kIsEarly = CONSTANT_WEIGHTS && CONSTANT_AFFINE;
  if (!kIsEarly) a.control.wait();
  fetch_constants(a, shared, column);
  if (kIsEarly) a.control.wait();

  Moments moments;  // Only for the side job of a norm.
  Incoming incoming;
  incoming.load(a, Place(a, blockIdx.x / across));
  wait_for_copies<0>();
#pragma unroll 1
  for (Index tile = blockIdx.x / across; tile < count; tile += blocks) {
    __syncthreads();
    incoming.store(shared.patch);
    __syncthreads();
    if (tile + blocks < count) incoming.load(a, Place(a, tile + blocks));
    Warp warp{shared};
#pragma unroll 3
    for (int step = 0; step < kSteps - 1; step++) warp.multiply<false>(step);
    warp.multiply<true>(kSteps - 1);
    EACH(l, SLABS) warp.finish(a, Place(a, tile), column, l, moments);
    const Turn turn{u32(tile), blocks, u32(Place::in_image(a))};
    if (WATCHES && turn.leaves_image())
      moments.hand_in<TILE_N / 8>(a, turn.image(), turn.entry(warp.warp), column);
  }
  a.control.finish();
}
