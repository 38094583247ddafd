// The strips of depthwise.cuh, and how their pixels lie in shared memory.
//
// There each pixel has a row with its channels. Each 8 rows are two neighbouring pixels of each of
// a block's four strips. If those are the columns of an mma, each place in a quad gets one strip's.
#pragma once

#include "fragments.cuh"
#include "smem.h"

constexpr int kChannelsOfBlock = THREADS / 32 * 16;
constexpr int kFetched = EXPANDS ? DEPTH : kChannelsOfBlock;  // Channels of x.
constexpr kiln::smem::Depthwise kLayout{PIXELS,  kFetched, STRIDE.y, STAGES, PROJECTED ? RUN : 0,
                                        CHANNELS};
constexpr int kPitch = kLayout.pitch();

// Where this thread's two channels of one of its strip's pixels lie in a line.
template <int Pitch>
int own_byte(int pixel) {
  return (pixel / 2 * 8 + 2 * place_in_quad() + pixel % 2) * Pitch + threadIdx.x / 4 * 4;
}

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

// A thread's share of copying a line of x into shared memory.
struct Fetcher {
  static constexpr int kPiecesInRow = 2 * ceil_div(kFetched, 16),
                       kPieces = ceil_div(PIXELS, 2) * 8 * kPiecesInRow;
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

// A warp's 16 filters of a pointwise convolution, as the left operand. Rows q and q + 8 of that are
// the two channels of quad q.
template <int Depth>
struct Pointwise {
  static constexpr int kSteps = ceil_div(Depth, 16);
  LeftFragment weights[kSteps];

  void load(const Operand* first_filter, const Operand* second_filter) {
    EACH(l, 4 * kSteps) {
      const int k = l / 2 * 8;
      const Operand* from = (l % 2 ? second_filter : first_filter) + k + 2 * place_in_quad();
      weights[l / 4][l % 4] = k < Depth ? *reinterpret_cast<const u32*>(from) : 0;
    }
  }

  // Gives this thread's two channels of `count` pixels, at most 4, from pixel `first` of a line on.
  template <int Pitch>
  void multiply(const char* line, int first, int count, float (&products)[4][2]) const {
    const int lane = threadIdx.x % 32;
    const char* own =
        line + (4 * first + right_row_to_load(lane)) * Pitch + right_byte_to_load(lane);
    SumFragment sums[2] = {};
    EACH(step, kSteps) {
      RightFragments x;
      load_matrices(x, own + step * 32);
      mma(sums[0], weights[step], x[0], x[1], Operand{});
      if (count > 2) mma(sums[1], weights[step], x[2], x[3], Operand{});
    }
    EACH(l, 8) products[l / 4 * 2 + l % 2][l / 2 % 2] = sums[l / 4][l % 4];
  }
};
