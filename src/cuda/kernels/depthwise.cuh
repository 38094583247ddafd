// A depthwise convolution. It may also do the pointwise convolution before it, whose expanded image
// then exists only in registers. After it may come a pool, or a projection: a second pointwise
// convolution, which reads its results from shared memory.
//
// A thread has two channels of a strip, which is RUN results wide, and walks down a band of lines.
// mma.sync expands each line with the weights as its left operand and pixels as its columns. That
// leaves each lane with two channels of two pixels, so each place in a quad can have a strip of its
// own. A warp thus has 16 channels of four strips, and the warps of a block share those strips.
//
// The generator defines:
//   EXPANDS                   whether there is a pointwise convolution before
//   Operand, DEPTH, CHANNELS  the type and the channels of x, and the depthwise channels
//   PROJECTED                 the channels after the projection, or 0
//   TAPS, STRIDE, PADDING     the depthwise window
//   images, height, width     of the results, and x_height and x_width
//   x_at                      the address of a pixel of x
//   expanding_at, projecting_at  the address of a filter of either pointwise convolution
//   PIXELS                    how many a strip reads of each line
//   WHOLE                     a strip is as wide as the image, so those leave the padding out
//   OVERHANG                  how many of them can lie past the right edge
//   POOLED_STRIPS             if it pools, the strips of an image, which divide 4; else 0
//   STAGES, RESIDENT          stages of shared memory, and blocks to leave registers for
//   EARLY                     all that a thread loads at its start is constant
//   Activation, Filter, Tail, Pool, Projection: see codegen/pair_stage.h and plan/depthwise.h
// `control.stages` is the height of a band.
#pragma once

#include "depthwise_strips.cuh"

constexpr int kSharedBytes = kLayout.bytes();
constexpr int kLineBytes = kLayout.line_bytes(), kStageBytes = kLayout.stage_bytes();
constexpr int kResultPitch = kLayout.result_pitch(), kResultsStart = kLayout.results_start();
constexpr int kResultLineBytes = kLayout.result_line_bytes();
constexpr int kOpenLines = ceil_div(TAPS.y, STRIDE.y);  // Of results, whose sums are under way.
static_assert(STRIDE.y <= 2);

// The results of line y wait here for the projection, while those of the next line are written.
inline char* results_of_line(Index y) {
  return shared_memory() + kResultsStart + (y & 1) * kResultLineBytes;
}

// Keeps what a thread has loaded at its start, or zeros if it has no channels. This makes it wait
// for those loads now. Otherwise ptxas waits for them in the kernel's loop, on a counter that the
// loop's loads of a residual share, and every turn would stall for those.
template <class... Loaded>
void settle(bool has_channels, Loaded&... loaded) {
  const u32 mask = kept(has_channels ? ~0u : 0);
  ((loaded = shuffled(loaded, [&](u32 word) { return word & mask; })), ...);
}

// A thread's part of the depthwise convolution.
struct Convolver {
  const Args& a;
  const Strip& strip;
  const Index pair;  // Of channels. A thread past the last repeats that one.
  const bool has_channels;
  Pointwise<EXPANDS ? DEPTH : 16> expansion;
  float filter[TAPS.y][TAPS.x][2];
  Activation activation;
  Tail tail;
  float sums[kOpenLines][RUN][2] = {};  // The newest line first.
  float pooled[2] = {};

  Convolver(const Args& a, const Strip& strip, Index wanted_pair)
      : a(a),
        strip(strip),
        pair(smaller<Index>(wanted_pair, CHANNELS / 2 - 1)),
        has_channels(wanted_pair == pair) {
    if constexpr (EXPANDS)
      expansion.load(expanding_at(a, 0, 2 * pair), expanding_at(a, 0, 2 * pair + 1));
    EACH(tap, TAPS.y * TAPS.x) {
      Filter::Point point{tap / TAPS.x, tap % TAPS.x, pair};
      point.load(a);
      Filter().apply(a, point, nullptr, filter[tap / TAPS.x][tap % TAPS.x]);
    }
    activation.load(a, pair);
    tail.load(a, pair);
    if constexpr (PROJECTED > 0) settle(has_channels, activation, tail);
    if constexpr (PROJECTED > 0 && EXPANDS) settle(has_channels, expansion);
  }

  // Adds a pixel to each window that holds it. `line` counts from the top of the newest windows.
  void add_pixel(int line, int pixel, const float (&given)[2]) {
    float value[2];
    activation.apply(a, {pair}, given, value);
    if (!WHOLE && (pixel < PADDING.x || pixel >= PIXELS - OVERHANG)) {
      const Index x = strip.first_pixel() + pixel;
      EACH(l, 2) value[l] = x >= 0 && x < x_width(a) ? value[l] : 0;
    }
    EACH(result, RUN) {
      const int x = pixel + (WHOLE ? PADDING.x : 0) - result * STRIDE.x;
      UNROLL for (int open = kOpenLines - 1; open >= 0; open--) {
        const int y = open * STRIDE.y + line;
        if (y < TAPS.y && x >= 0 && x < TAPS.x)
          EACH(l, 2) sums[open][result][l] += value[l] * filter[y][x][l];
      }
    }
  }

  void add_line(int line, const char* pixels) {
    UNROLL for (int first = 0; first < PIXELS; first += 4) {
      const int count = smaller(PIXELS - first, 4);
      float values[4][2];
      if constexpr (EXPANDS) {
        expansion.multiply<kPitch>(pixels, first, count, values);
      } else {
        EACH(l, 4) {
          Pack<Operand, 2> two;
          two.load<4>(pixels + own_byte<kPitch>(first + l), l < count);
          values[l][0] = two[0], values[l][1] = two[1];
        }
      }
      EACH(l, 4) {
        if (l < count) add_pixel(line, first + l, values[l]);
      }
    }
  }

  void clear() {
    EACH(l, kOpenLines * RUN * 2) sums[l / (RUN * 2)][l / 2 % RUN][l % 2] = 0;
  }

  void open_line() {
    UNROLL for (int open = kOpenLines - 1; open >= 0; open--) {
      EACH(l, RUN * 2) sums[open][l / 2][l % 2] = open ? sums[open - 1][l / 2][l % 2] : 0;
    }
  }

  // The oldest open line is complete, and is line y of the results.
  void finish_line(Index y) {
    if (!PROJECTED && !(strip.exists && has_channels)) return;
    Tail::Point points[RUN];
    EACH(l, RUN) (points[l] = {strip.image, y, strip.x + l, pair}).load(a);
    EACH(result, RUN) {
      float value[2];
      tail.apply(a, points[result], sums[kOpenLines - 1][result], value);
      if constexpr (POOLED_STRIPS > 0) pooled[0] += value[0], pooled[1] += value[1];
      if constexpr (PROJECTED > 0) {
        u32* to = reinterpret_cast<u32*>(results_of_line(y) + own_byte<kResultPitch>(result));
        *to = has_channels ? pack(value[0], value[1], Operand{}) : 0;
      }
    }
  }

  void finish_pool() {
    constexpr int kStrips = larger(POOLED_STRIPS, 1);
    fold<1, kStrips>(pooled, nullptr, [](float x, float y) { return x + y; });
    if (!strip.exists || !has_channels || place_in_quad() % kStrips != 0) return;
    Pool pool;
    Pool::Point point{strip.image, pair};
    pool.load(a, pair);
    point.load(a);
    pool.apply(a, point, pooled, nullptr);
  }
};

// A thread's part of the projection. A warp has 16 of its channels. If there are more warps than
// that takes, they share the results of a line, four at a time.
struct Projector {
  static constexpr int kGroups = ceil_div(larger(PROJECTED, 1), 16);
  static constexpr int kShares = larger(THREADS / 32 / kGroups, 1),
                       kRounds = ceil_div(RUN, 4 * kShares);
  const Args& a;
  const Strip& strip;
  const int share = threadIdx.x / 32 / kGroups;
  const int wanted_pair = threadIdx.x / 4 % (8 * kGroups);
  const Index pair = smaller(wanted_pair, larger(PROJECTED / 2 - 1, 0));
  Pointwise<PROJECTED ? CHANNELS : 16> filters;
  Projection projection;
  Projection::Point points[kRounds][4];

  Projector(const Args& a, const Strip& strip) : a(a), strip(strip) {
    if constexpr (PROJECTED > 0) {
      filters.load(projecting_at(a, 0, 2 * pair), projecting_at(a, 0, 2 * pair + 1));
      projection.load(a, pair);
      settle(pair == wanted_pair, filters, projection);
    }
  }

  int first_result(int round) const { return 4 * (round * kShares + share); }

  // Loads what the epilogue adds to line y, such as a residual.
  void load(Index y) {
    EACH(l, kRounds * 4) {
      const Index x = strip.x + smaller(first_result(l / 4) + l % 4, RUN - 1);
      (points[l / 4][l % 4] = {strip.image, y, x, pair}).load(a);
    }
  }

  void finish(Index y) {
    EACH(round, kRounds) {
      const int first = first_result(round);
      if (share >= kShares || first >= RUN) continue;
      float sums[4][2];
      filters.multiply<kResultPitch>(results_of_line(y), first, 4, sums);
      EACH(l, 4) {
        if (strip.exists && pair == wanted_pair && first + l < RUN)
          projection.apply(a, points[round][l], sums[l], nullptr);
      }
    }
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
  const Strip strip(a, first_strip + place_in_quad());
  Convolver convolver(a, strip, first_channel / 2 + threadIdx.x / 4);
  Projector projector(a, strip);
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
  // The line of results that a turn completes, and that the next one projects.
  auto line_of = [&](int turn) { return first_line + turn - (kOpenLines - 1); };
  auto projects = [&](int turn) { return PROJECTED && line_of(turn) > first_line; };
  auto finish = [&](int turn) {
    if (line_of(turn) >= first_line) convolver.finish_line(line_of(turn));
  };

  int turn = larger<Index>(-top, 0) / STRIDE.y;  // Those before it have only padding.
  EACH(l, STAGES - 1) fetch(turn + l);
#pragma unroll 1
  for (; top + turn * STRIDE.y < bottom; turn++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    fetch(turn + STAGES - 1);
    if (PROJECTED) projector.load(larger(line_of(turn - 1), first_line));
    // With no branch between these two, the sums move up by being added to.
    const Index y = top + turn * STRIDE.y;
    convolver.open_line();
    convolver.add_line(0, line_in_stage(turn, 0));
    if (PADDING.y % STRIDE.y != 0 && y < 0) convolver.clear();
    if (STRIDE.y > 1 && y + 1 < bottom) convolver.add_line(1, line_in_stage(turn, 1));
    finish(turn);
    if (projects(turn)) projector.finish(line_of(turn - 1));
  }
  // These turns have only padding. A projection needs one more.
#pragma unroll 1
  for (; line_of(turn) < first_line + lines + (PROJECTED > 0); turn++) {
    if (projects(turn)) {
      projector.load(line_of(turn - 1));
      __syncthreads();
      projector.finish(line_of(turn - 1));
    }
    convolver.open_line();
    if (line_of(turn) < first_line + lines) finish(turn);
  }
  if (POOLED_STRIPS) convolver.finish_pool();
  a.control.finish();
}
