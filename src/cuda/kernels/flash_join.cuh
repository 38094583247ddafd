// Joins the partial results that the warps and blocks of flash.cuh have for the same rows, each
// from keys of its own (split-KV, as in Flash-Decoding). The warps of a block meet in its shared
// memory. The blocks of a cluster then share out the result, and send each other their parts of it.
// Without clusters they leave their parts in scratch memory, for flash_parts.cuh.
//
// The generator defines the macro CLUSTERS if CLUSTER exceeds 1, and `partials` for that memory.
#pragma once

#include "flash_tiles.cuh"

constexpr int kPartPitch = kLayout.floats_in_partial_row();
constexpr int kPartsInRow = HEAD / 4;

// A partial result for four columns of a row, with the softmax's maximum and total for its keys.
struct alignas(16) Part {
  float sums[4], peak, total, unused[2];

  // Joins get(0) to get(Count - 1).
  template <int Count, class Get>
  static Part join(Get get) {
    Part parts[Count], all{{}, minus_infinity()};
    EACH(k, Count) all.peak = fmaxf(all.peak, (parts[k] = get(k)).peak);
    EACH(k, Count) {
      const float weight = Softmax::rescaling(parts[k].peak, all.peak);
      all.total += weight * parts[k].total;
      EACH(i, 4) all.sums[i] += weight * parts[k].sums[i];
    }
    return all;
  }
};
static_assert(sizeof(Part) == kLayout.kPartBytes);

// The inbox receives the block's share of the parts from each block of the cluster. It ends with a
// barrier that counts their bytes.
constexpr int kInboxBytes = kLayout.inbox_bytes();

// Parts are numbered along the block's rows.
struct Joiner {
  const Rows& rows;
  char* const inbox;
  float* const of_warps;  // As [key warp][row][kDepth sums, then the peak and the total].
  const int count = (rows.end - rows.first) * kPartsInRow;

  // Stores what a warp has for the 16 rows from `first_row` on.
  template <int N>
  void store_partial(int key_warp, int first_row, const Softmax& softmax,
                     const float (&sums)[N][4]) const {
    const int lane = threadIdx.x % 32;
    EACH(half, 2) {
      float* row = of_warps + (key_warp * kRows + first_row + half * 8 + lane / 4) * kPartPitch;
      EACH(i, 2 * N) row[i / 2 * 8 + lane % 4 * 2 + i % 2] = sums[i / 2][half * 2 + i % 2];
      if (lane % 4 == 0) {
        row[kDepth] = softmax.peak[half];
        row[kDepth + 1] = softmax.total[half];
      }
    }
  }

  Part join_warps(int i) const {
    return Part::join<KEY_WARPS>([&](int key_warp) {
      const float* row = of_warps + (key_warp * kRows + i / kPartsInRow) * kPartPitch;
      Pack<f32, 4> x;
      x.load<16>(row + i % kPartsInRow * 4);
      return Part{{x[0], x[1], x[2], x[3]}, row[kDepth], row[kDepth + 1]};
    });
  }

  void write_result(int i, Part part) const {
    const int row = i / kPartsInRow;
    const float scale = Softmax::normalizer(rows, row, part.peak, part.total);
    EACH(k, 4) part.sums[k] *= scale;
    store<4 * sizeof(T)>(rows.result(row) + i % kPartsInRow * 4, part.sums);
  }

#ifdef CLUSTERS
  // Each block owns a run of `share` parts, of which `own` exist. The others push theirs to it, so
  // the only barrier of the whole cluster is in `start`, before the dependency wait.
  const int rank = blockIdx.x % SPLIT, share = ceil_div(count, SPLIT);
  const int own = larger(smaller(share, count - rank * share), 0);

  u32 arrived() const { return shared_address(inbox + kInboxBytes - 16); }
  Part* slot(int from, int i) const { return reinterpret_cast<Part*>(inbox) + from * share + i; }

  void start() const {
    if (threadIdx.x == 0) {
      barrier_init(arrived(), 1);
      barrier_expect(arrived(), SPLIT * own * sizeof(Part));
      barrier_publish();
    }
    cluster_arrive();
    cluster_wait();
  }

  void finish() const {
    for (int i = threadIdx.x; i < count; i += THREADS) {
      const Part part = join_warps(i);
      const u32 owner = i / share;
      const u32 to = in_block(owner, shared_address(slot(rank, i % share)));
      send(to, in_block(owner, arrived()), part.sums);
      const float rest[4] = {part.peak, part.total};
      send(to + 16, in_block(owner, arrived()), rest);
    }
    for (int i = threadIdx.x; i < own; i += THREADS) {
      barrier_wait_long(arrived(), 0);
      write_result(rank * share + i, Part::join<SPLIT>([&](int from) { return *slot(from, i); }));
    }
  }
#else
  Part& stored(u32 block, int i) const {
    return reinterpret_cast<Part*>(partials(rows.a))[i64(block) * kRows * kPartsInRow + i];
  }

  void start() const {}
  void finish() const {
    for (int i = threadIdx.x; i < count; i += THREADS) {
      if constexpr (SPLIT == 1) write_result(i, join_warps(i));
      if constexpr (SPLIT > 1) stored(blockIdx.x, i) = join_warps(i);
    }
  }
#endif
};
