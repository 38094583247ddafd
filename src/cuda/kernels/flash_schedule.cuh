// Which rows and keys each cluster of persistent_flash.cuh takes, and where their results go.
//
// Beside what softmax.cuh needs, the generator defines:
//   GROUPS, KEYS  warpgroups that multiply, with 64 rows each, and keys in a step
//   MULTICAST     blocks of a cluster that have the same keys, and rows of their own
//   SHARES_TAIL   the tiles that would not fill the last round are cut along their keys
//   LEAST_SHARE   the fewest steps that a cluster takes of those
//   partials      scratch memory for the results of such pieces
#pragma once

#include "softmax.cuh"

constexpr int kRows = 64 * GROUPS, kWarps = 4 * GROUPS;
constexpr int kCluster = MULTICAST * PARTS;  // Blocks.
static_assert(kCluster <= 2);
static_assert(!kIsUneven || (MULTICAST == 1 && !SHARES_TAIL), "tiles must have the same keys");

// Deals out the tiles in rounds, one to each cluster. Uneven tiles go from the longest to the
// shortest, and every other round is dealt backwards, which evens out the clusters' sums. That is
// done for one section of the problems at a time, so that several blocks want the same keys at once
// and find them in L2.
//
// With SHARES_TAIL, the steps of the tiles after the last full round are put in a row, of which
// each cluster takes an equal share (Stream-K). A share is a piece of one tile, or pieces of two.
struct Schedule {
  const Args& a;
  const u32 clusters = gridDim.x / kCluster, own = blockIdx.x / kCluster;
  const u32 full_rounds = tiles() / clusters, tail = tiles() % clusters;
  const u32 share = smaller(larger<u32>(ceil_div(tail * steps(), clusters), LEAST_SHARE), steps());

  u32 runs() const { return ceil_div(queries(a), kRows * MULTICAST); }
  u32 problems() const { return batches(a) * key_heads(a); }
  u32 tiles() const { return problems() * runs(); }
  u32 steps() const { return ceil_div(keys(a), KEYS); }

  bool is_piece(u32 round) const { return SHARES_TAIL && round >= full_rounds; }
  // The tile of a piece, among those of the tail.
  u32 tile_in_tail(u32 round) const { return own * share / steps() + round - full_rounds; }

  bool has(u32 round) const {
    if (!is_piece(round)) return tile(round) < tiles();
    const u32 i = tile_in_tail(round);
    return i < tail && i * steps() < (own + 1) * share;
  }
  u32 tile(u32 round) const {
    if (is_piece(round)) return full_rounds * clusters + tile_in_tail(round);
    return round * clusters + (kIsUneven && round % 2 ? clusters - 1 - own : own);
  }
  KeyRange keys_of_piece(u32 round) const {
    const int first = own * share - tile_in_tail(round) * steps();
    return {larger(first, 0) * KEYS, smaller<Index>((first + int(share)) * KEYS, keys(a))};
  }

  // Whether the last tile of each problem leaves a warpgroup idle. Those tiles then come last of
  // all, so that each cluster gets its share. Their keys come from memory again, so they must be
  // few.
  bool ends_short() const { return runs() >= 4 && runs() * kRows * MULTICAST >= queries(a) + 64; }

  Rows rows(u32 tile) const {
    u32 problem = tile / runs(), run = tile % runs();
    if constexpr (kIsUneven) {
      const u32 section = ceil_div(clusters, 4), first = problem - problem % section;
      const u32 count = smaller(section, problems() - first), i = tile - first * runs();
      problem = first + i % count, run = runs() - 1 - i / count;
    } else if (ends_short()) {
      const u32 full = runs() - 1;
      if (tile < problems() * full) {
        problem = tile / full, run = tile % full;
      } else {
        problem = tile - problems() * full, run = full;
      }
    }
    return Rows(a, {Index(problem), Index(run * MULTICAST + blockIdx.x % MULTICAST)}, kRows);
  }
};

// A thread's part of the result of a piece: its sums, and then its two peaks and two totals.
class Partial {
 public:
  static constexpr int kSums = kColumns / 8;

  // Each next piece has the next tile or the next cluster, so their sum tells pieces apart.
  Partial(const Args& a, u32 tile_in_tail, u32 cluster, int warp) {
    const u32 block = (tile_in_tail + cluster) * kCluster + blockIdx.x % kCluster;
    own_ = reinterpret_cast<float4*>(partials(a)) + (block * kWarps + warp) * (kSums + 1) * 32 +
           threadIdx.x % 32;
  }
  float4& operator[](int fragment) const { return own_[fragment * 32]; }

 private:
  float4* own_;
};

// Before, lane i of a quad has word i of four pieces. After, it has the four words of piece i.
inline void transpose_in_quad(u32 (&words)[4]) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) EACH(l, 2) {
    u32 &low = words[l * (3 - bit)], &high = words[l * (3 - bit) + bit];
    const bool is_upper = threadIdx.x & bit;
    const u32 taken = __shfl_xor_sync(~0u, is_upper ? low : high, bit);
    low = is_upper ? taken : low, high = is_upper ? high : taken;
  }
}

// Shared memory is in use for the next tile, so the result does not pass through it.
inline void store_result(const Rows& rows, int first_row, const Softmax& softmax,
                         const float (*sums)[4]) {
  UNROLL for (int half = 0; half < 2; half++) {
    const float scale = softmax.normalizer(rows, first_row, half);
    const int row = Softmax::own_row(first_row, half);
    T* const to = rows.result(row);
    UNROLL for (int first = 0; first < kColumns / 8; first += 4) {
      u32 words[4] = {};
      EACH(l, smaller(4, kColumns / 8 - first)) {
        const float* pair = sums[first + l] + half * 2;
        words[l] = pack(pair[0] * scale, pair[1] * scale, T{});
      }
      transpose_in_quad(words);
      const int piece = first + threadIdx.x % 4;
      if (rows.has(row) && piece < kColumns / 8)
        reinterpret_cast<uint4*>(to)[piece] = {words[0], words[1], words[2], words[3]};
    }
  }
}
