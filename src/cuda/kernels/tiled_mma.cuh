// The main loop of tiled.cuh on mma.sync.
//
// A warp has a rectangle of the tile, and every WARPS_K-th part of each slice. It goes through a
// stage in turns. In each it multiplies the fragments that it holds, while it loads those of the
// next turn. So the stage is free one turn early, and its next copies start then.
#pragma once

#include "fragments.cuh"

#ifdef SPLITS_FLOATS
#include "tiled_float32.cuh"
#else
// What a lane has of 16 rows of an operand, in the form that the tensor cores take.
struct Factor {
  static constexpr int kLoads = 1;  // Of 32 bytes of each row.
  u32 words[4];

  template <bool IsLeft>
  static Factor of(const u32 (&loaded)[kLoads][4]) {
    Factor x;
    EACH(l, 4)
      x.words[l] = kSame<Operand, f32> && !USES_TMA ? round_to_tf32(loaded[0][l]) : loaded[0][l];
    return x;
  }
};

// Adds the product with the first or the second 8 rows of `right`.
inline void add_product(Accumulator (&sums)[4], const Factor& left, const Factor& right, int half) {
  Accumulator part[4] = {};
  mma(PROMOTES ? part : sums, left.words, right.words[2 * half], right.words[2 * half + 1],
      Operand{});
  if (PROMOTES)
    EACH(l, 4) sums[l] += part[l];
}
#endif

constexpr int kWarpRows = TILE_M / WARPS_M, kWarpColumns = TILE_N / WARPS_N;
constexpr int kTurnBytes = 32 * Factor::kLoads;
constexpr int kTurnsOfTap = SLICE / (WARPS_K * kTurnBytes), kTurns = LINE_TAPS * kTurnsOfTap;

// The warp's place in the block.
inline u32 warp_row() { return threadIdx.x / 32 % WARPS_M * kWarpRows; }
inline u32 warp_column() { return threadIdx.x / 32 / WARPS_M % WARPS_N * kWarpColumns; }
inline u32 warp_depth() { return WARPS_K == 1 ? 0 : threadIdx.x / 32 / (WARPS_M * WARPS_N); }

// A warp's fragments of x or of the weights, in blocks of 16 rows.
template <bool IsX>
class Fragments {
 public:
  static constexpr bool kIsLeft = IsX != SWAP;
  static constexpr int kRows = IsX ? kWarpRows : kWarpColumns, kBlocks = ceil_div(kRows, 16);

  Fragments(const Args& a, const Place& place) {
    const u32 lane = threadIdx.x % 32;
    const u32 byte =
        warp_depth() * kTurnBytes + (kIsLeft ? byte_to_load(lane) : right_byte_to_load(lane));
    EACH(block, kBlocks) {
      // Of a last block of 8 rows, ldmatrix loads those twice.
      const u32 height = smaller(kRows - block * 16, 16);
      const u32 row = (IsX ? warp_row() : warp_column()) +
                      (kIsLeft ? row_to_load(lane) : right_row_to_load(lane)) % height;
      if constexpr (kHasOffsetsOfTaps) {
        // A tap reads the row of a later pixel, or zeros in the same banks if it leaves the line.
        const Index pixel = Bits<Index>(place.row + row + block * 16) % Bits<Index>(line_width(a));
        EACH(tap, LINE_TAPS) {
          const u32 later = row + block * 16 + tap * LINE_DILATION;
          const bool inside =
              Bits<Index>(pixel + tap * LINE_DILATION - LINE_PADDING) < Bits<Index>(line_width(a));
          offsets_[tap][block] = swizzled<kAllRows>(inside ? later : kZerosStart + later % 8, byte);
        }
      } else {
        offsets_[0][block] = swizzled<kAllRows>(row, byte);
      }
    }
  }

  void load(int block, u32 stage, int turn) {
    const int tap = turn / kTurnsOfTap, byte = turn % kTurnsOfTap * WARPS_K * kTurnBytes;
    const u32 own = stage + offsets_[kHasOffsetsOfTaps ? tap : 0][block];
    const int rows_before = kHasOffsetsOfTaps ? 0 : tap * TILE_N + block * 16;
    const char* start = shared_memory() + (IsX ? 0 : kXBytes) + rows_before * kLineBytes;
    EACH(l, Factor::kLoads)
      load_matrices(words_[block][l], start + moved(own, swizzled<kAllRows>(0, byte + l * 32)));
  }
  Factor factor(int block) const { return Factor::of<kIsLeft>(words_[block]); }

 private:
  static constexpr int kAllRows = IsX ? kLayout.x_rows() : kLayout.w_rows();
  static constexpr bool kHasOffsetsOfTaps = IsX && LINE_TAPS > 1;
  u32 offsets_[kHasOffsetsOfTaps ? LINE_TAPS : 1][kBlocks];
  u32 words_[kBlocks][Factor::kLoads][4];
};

struct Multiplier {
  using Left = Fragments<!SWAP>;
  using Right = Fragments<SWAP>;
  static constexpr int kSlabs = Left::kBlocks, kFragments = Right::kRows / 8;
  static_assert(Left::kRows % 16 == 0 && Right::kRows % 8 == 0 && kTurnsOfTap > 0);
  Accumulator sums[kSlabs][kFragments][4] = {};

  // The first stage has arrived.
  void run(const Args& a, const Place& place, Feed& feed) {
    Left left(a, place);
    Right right(a, place);
    EACH(i, kSlabs) left.load(i, feed.stage(), 0);
    EACH(j, Right::kBlocks) right.load(j, feed.stage(), 0);
#pragma unroll 1
    for (int steps = place.steps(); steps > 0; steps--) take_turns<0>(left, right, feed);
  }

  // From this one to the stage's last. As a loop, the compiler would not always unroll them.
  template <int Turn>
  void take_turns(Left& left, Right& right, Feed& feed) {
    constexpr int kNext = (Turn + 1) % kTurns;
    if constexpr (kNext == 0) feed.next_stage();
    Factor lefts[kSlabs];
    EACH(i, kSlabs) lefts[i] = left.factor(i), left.load(i, feed.stage(), kNext);
    if constexpr (kNext == 0) feed.fetch();
    EACH(j, Right::kBlocks) {
      const Factor both = right.factor(j);
      EACH(half, 2) {
        if (2 * j + half < kFragments)
          EACH(i, kSlabs) add_product(sums[i][2 * j + half], lefts[i], both, half);
      }
      right.load(j, feed.stage(), kNext);
    }
    if constexpr (kNext > 0) take_turns<kNext>(left, right, feed);
  }

  // Writes the sums to the warp's copy of the tile, whose rows are `Pitch` sums apart.
  template <int Pitch>
  void write(Accumulator* to) const {
    constexpr int kLeftStride = SWAP ? 1 : Pitch, kRightStride = SWAP ? Pitch : 1;
    to += (warp_depth() * TILE_M + warp_row()) * Pitch + warp_column();
    to += quad_of_lane() * kLeftStride + place_in_quad() * 2 * kRightStride;
    EACH(i, kSlabs) {
      EACH(j, kFragments) {
        EACH(l, 4) {
          const int in_left = i * 16 + half_of(l) * 8, in_right = j * 8 + column_in_pair(l);
          to[in_left * kLeftStride + in_right * kRightStride] = sums[i][j][l];
        }
      }
    }
  }
};
