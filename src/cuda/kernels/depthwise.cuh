// A depthwise convolution. It may also do the pointwise convolution before it, whose expanded image
// then exists only in registers, and a pool after it.
//
// A thread has two channels of a strip, which is RUN results wide, and walks down a band of lines.
// mma.sync expands each line with the weights as its left operand and pixels as its columns. That
// leaves each lane with two channels of two pixels, so each place in a quad can have a strip of its
// own. A warp thus has 16 channels of four strips, and the warps of a block share those strips.
//
// The generator defines:
//   EXPANDS                   whether there is a pointwise convolution
//   Operand, DEPTH, CHANNELS  the type and the channels of x, and the depthwise channels
//   TAPS, STRIDE, PADDING     the depthwise window
//   images, height, width     of the results, and x_height and x_width
//   x_at, w_at                the address of a pixel of x, and of a channel's pointwise weights
//   PIXELS                    how many a strip reads of each line
//   WHOLE                     a strip is as wide as the image, so those leave the padding out
//   OVERHANG                  how many of them can lie past the right edge
//   POOLED_STRIPS             if it pools, the strips of an image, which divide 4; else 0
//   STAGES, RESIDENT          stages of shared memory, and blocks to leave registers for
//   EARLY                     all that it loads but x is constant
//   Activation, Filter, Tail, Pool: the stages of plan/depthwise.h, for a pair of channels
// `control.stages` is the height of a band.
#pragma once

#include "fragments.cuh"
#include "smem.h"

constexpr int kChannelsOfBlock = THREADS / 32 * 16;
constexpr int kFetched = EXPANDS ? DEPTH : kChannelsOfBlock;  // Channels of x.
constexpr kiln::smem::Depthwise kLayout{PIXELS, kFetched, STRIDE.y, STAGES};
constexpr int kSharedBytes = kLayout.bytes(), kPitch = kLayout.pitch();
constexpr int kLineBytes = kLayout.line_bytes(), kStageBytes = kLayout.stage_bytes();
constexpr int kSteps = ceil_div(kFetched, 16);
constexpr int kOpenLines = ceil_div(TAPS.y, STRIDE.y);  // Of results, whose sums are under way.
static_assert(STRIDE.y <= 2);

struct Strip {
  Index image, x;
  bool exists;  // If not, it repeats the last one and stores nothing.

  static Index in_image(const Args& a) { return ceil_div(width(a), RUN); }
  static Index count(const Args& a) { return images(a) * in_image(a); }

  Strip(const Args& a, Index number) : exists(number < count(a)) {
    number = smaller(number, count(a) - 1);
    image = quotient(number, in_image(a));
    // The last strip of an image overlaps the one before it, rather than the edge.
    x = smaller<Index>((number - image * in_image(a)) * RUN, width(a) - RUN);
  }
  Index first_pixel() const { return WHOLE ? 0 : x * STRIDE.x - PADDING.x; }
};

// A thread's share of copying a line of x into shared memory. Each 8 rows there are the columns of
// one mma: two neighbouring pixels of each strip.
struct Fetcher {
  static constexpr int kPiecesInRow = 2 * kSteps, kPieces = ceil_div(PIXELS, 2) * 8 * kPiecesInRow;
  static constexpr int kRounds = ceil_div(kPieces, THREADS);
  Index offsets[kRounds];  // In line 0. Negative for a piece of zeros.

  Fetcher(const Args& a, Index first_strip, int first_channel) {
    EACH(l, kRounds) {
      const u32 piece = l * THREADS + threadIdx.x, row = piece / kPiecesInRow;
      const int k = first_channel + piece % kPiecesInRow * 8;
      const Strip strip(a, first_strip + row / 2 % 4);
      const Index x = strip.first_pixel() + row / 8 * 2 + row % 2;
      const bool inside = x >= 0 && x < x_width(a) && k < DEPTH;
      offsets[l] = inside ? Index(x_at(a, strip.image, 0, x) - x_at(a, 0, 0, 0)) + k : -1;
    }
  }

  void fetch(const Args& a, Index y, char* to) const {
    const Operand* line = x_at(a, 0, y, 0);
    EACH(l, kRounds) {
      const u32 piece = l * THREADS + threadIdx.x;
      if (kPieces % THREADS == 0 || piece < kPieces)
        copy_async<16>(to + piece / kPiecesInRow * kPitch + piece % kPiecesInRow * 16,
                       line + larger<Index>(offsets[l], 0), offsets[l] >= 0);
    }
  }
};

struct Thread {
  const Args& a;
  const Strip strip;
  const Index pair;  // Of channels.
  const bool stores;
  LeftFragment weights[kSteps];
  float filter[TAPS.y][TAPS.x][2];
  Activation activation;
  Tail tail;
  float sums[kOpenLines][RUN][2] = {};  // The newest line first.
  float pooled[2] = {};

  Thread(const Args& a, Index strip_number, Index wanted_pair)
      : a(a),
        strip(a, strip_number),
        pair(smaller<Index>(wanted_pair, CHANNELS / 2 - 1)),
        stores(strip.exists && wanted_pair == pair) {
    // Rows q and q + 8 of the left operand are the two channels of quad q.
    EACH(step, EXPANDS ? kSteps : 0)
      EACH(l, 4) {
        const int k = step * 16 + l / 2 * 8;
        const Operand* from = w_at(a, 0, 2 * pair + l % 2) + k + 2 * place_in_quad();
        weights[step][l] = k < DEPTH ? *reinterpret_cast<const u32*>(from) : 0;
      }
    EACH(y, TAPS.y)
      EACH(x, TAPS.x) Filter().apply(a, y, x, pair, nullptr, filter[y][x]);
    activation.load(a, pair);
    tail.load(a, pair);
  }

  // Adds a pixel to each window that holds it. `line` counts from the top of the newest windows.
  void add_pixel(int line, int pixel, const float (&product)[2]) {
    float value[2];
    activation.apply(a, pair, product, value);
    if (!WHOLE && (pixel < PADDING.x || pixel >= PIXELS - OVERHANG)) {
      const Index x = strip.first_pixel() + pixel;
      EACH(l, 2) value[l] = x >= 0 && x < x_width(a) ? value[l] : 0;
    }
    EACH(result, RUN) UNROLL for (int open = kOpenLines - 1; open >= 0; open--) {
        const int y = open * STRIDE.y + line,
                  x = pixel + (WHOLE ? PADDING.x : 0) - result * STRIDE.x;
        if (y < TAPS.y && x >= 0 && x < TAPS.x)
          EACH(l, 2) sums[open][result][l] += value[l] * filter[y][x][l];
      }
  }

  void add_line(int line, const char* pixels) {
    EXPANDS ? add_expanded_line(line, pixels) : add_plain_line(line, pixels);
  }

  void add_plain_line(int line, const char* pixels) {
    const char* own = pixels + 2 * place_in_quad() * kPitch + threadIdx.x / 4 * 4;
    EACH(pixel, PIXELS) {
      Pack<Operand, 2> two;
      two.load<4>(own + (pixel / 2 * 8 + pixel % 2) * kPitch);
      add_pixel(line, pixel, {two[0], two[1]});
    }
  }

  void add_expanded_line(int line, const char* pixels) {
    const int lane = threadIdx.x % 32;
    const char* own = pixels + right_row_to_load(lane) * kPitch + right_byte_to_load(lane);
    UNROLL for (int first = 0; first < PIXELS; first += 4) {
      SumFragment products[2] = {};
      EACH(step, kSteps) {
        RightFragments x;
        load_matrices(x, own + first * 4 * kPitch + step * 32);
        mma(products[0], weights[step], x[0], x[1], Operand{});
        if (first + 2 < PIXELS) mma(products[1], weights[step], x[2], x[3], Operand{});
      }
      EACH(l, 4) {
        const float product[2] = {products[l / 2][l % 2], products[l / 2][l % 2 + 2]};
        if (first + l < PIXELS) add_pixel(line, first + l, product);
      }
    }
  }

  void clear() {
    EACH(open, kOpenLines)
      EACH(result, RUN)
        EACH(l, 2) sums[open][result][l] = 0;
  }

  void open_line() {
    UNROLL for (int open = kOpenLines - 1; open >= 0; open--) {
      EACH(result, RUN)
        EACH(l, 2) sums[open][result][l] = open ? sums[open - 1][result][l] : 0;
    }
  }

  // The oldest open line is complete, and is line y of the results.
  void finish_line(Index y) {
    if (!stores) return;
    EACH(result, RUN) {
      float value[2];
      tail.apply(a, strip.image, y, strip.x + result, pair, sums[kOpenLines - 1][result], value);
      if (POOLED_STRIPS)
        EACH(l, 2) pooled[l] += value[l];
    }
  }

  void finish_pool() {
    constexpr int kStrips = larger(POOLED_STRIPS, 1);
    fold<1, kStrips>(pooled, nullptr, [](float x, float y) { return x + y; });
    if (!stores || place_in_quad() % kStrips != 0) return;
    Pool pool;
    pool.load(a, pair);
    pool.apply(a, strip.image, pair, pooled, nullptr);
  }
};

// Blocks that follow each other have the same pixels, and then the same strips.
KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  const u32 across = ceil_div(CHANNELS, kChannelsOfBlock);
  const u32 bands = ceil_div(height(a), a.control.stages);
  const int first_channel = blockIdx.x % across * kChannelsOfBlock;
  const Index first_line = blockIdx.x / across % bands * a.control.stages;
  const Index first_strip = Index(blockIdx.x / across / bands) * 4;
  const Index lines = smaller<Index>(a.control.stages, height(a) - first_line);
  // The lines of x that the band's windows reach. Each turn takes STRIDE.y of them.
  const Index top = first_line * STRIDE.y - PADDING.y;
  const Index bottom = smaller<Index>(top + (lines - 1) * STRIDE.y + TAPS.y, x_height(a));

  if (!EARLY) a.control.wait();
  Thread thread(a, first_strip + place_in_quad(), first_channel / 2 + threadIdx.x / 4);
  const Fetcher fetcher(a, first_strip, EXPANDS ? 0 : first_channel);
  if (EARLY) a.control.wait();

  auto line_in_stage = [&](u32 turn, int line) {
    return shared_memory() + turn % STAGES * kStageBytes + line * kLineBytes;
  };
  auto fetch = [&](int turn) {
    EACH(line, STRIDE.y) {
      const Index y = top + turn * STRIDE.y + line;
      if (y < bottom) fetcher.fetch(a, larger<Index>(y, 0), line_in_stage(turn, line));
    }
    commit_copies();
  };
  auto finish = [&](int turn) {
    if (turn >= kOpenLines - 1) thread.finish_line(first_line + turn - (kOpenLines - 1));
  };
  int turn = larger<Index>(-top, 0) / STRIDE.y;  // Those before it have only padding.
  EACH(l, STAGES - 1) fetch(turn + l);
#pragma unroll 1
  for (; top + turn * STRIDE.y < bottom; turn++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(turn + STAGES - 1);
    // With no branch between these two, the sums move up by being added to.
    const Index y = top + turn * STRIDE.y;
    thread.open_line();
    thread.add_line(0, line_in_stage(turn, 0));
    if (PADDING.y % STRIDE.y != 0 && y < 0) thread.clear();
    if (STRIDE.y > 1 && y + 1 < bottom) thread.add_line(1, line_in_stage(turn, 1));
    finish(turn);
  }
#pragma unroll 1
  for (; turn < lines + kOpenLines - 1; turn++) {
    thread.open_line();
    finish(turn);
  }
  if (POOLED_STRIPS) thread.finish_pool();
  a.control.finish();
}
