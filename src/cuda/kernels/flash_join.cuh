// Joins what the warps and blocks of flash.cuh have found for the same rows among different keys.
#pragma once

#include "smem.h"
#include "softmax.cuh"

constexpr int kRows = ROW_WARPS * SLABS * 16;
constexpr kiln::smem::Flash kLayout{HEAD, kRows, KEY_WARPS, KEYS, SPLIT};
constexpr int kDepth = kLayout.depth(), kPartPitch = kLayout.floats_in_partial_row();

// Four columns of a row.
struct alignas(16) Part {
  float sums[4], peak, total, unused[2];

  template <int Count, class Get>
  static Part of(Get get) {
    Part parts[Count], all{{}, minus_infinity()};
    EACH(Count) all.peak = fmaxf(all.peak, (parts[l] = get(l)).peak);
    UNROLL for (int k = 0; k < Count; k++) {
      const float weight = Softmax::rescaling(parts[k].peak, all.peak);
      all.total += weight * parts[k].total;
      EACH(4) all.sums[l] += weight * parts[k].sums[l];
    }
    return all;
  }
};
static_assert(sizeof(Part) == kLayout.kPartBytes);

// Where a block receives its share of the parts from each of the cluster, then a barrier.
constexpr int kInboxBytes = kLayout.inbox_bytes();

struct Joint {
  const Rows& rows;
  char* const inbox;
  float* const of_warps;
  const int count = (rows.end - rows.first) * (HEAD / 4);

  template <int N>
  void leave(int key_warp, int first_row, const Softmax& softmax, const float (&sums)[N][4]) const {
    const int lane = threadIdx.x % 32;
    UNROLL for (int half = 0; half < 2; half++) {
      float* to = of_warps + (key_warp * kRows + first_row + half * 8 + lane / 4) * kPartPitch;
      EACH(2 * N) to[l / 2 * 8 + lane % 4 * 2 + l % 2] = sums[l / 2][half * 2 + l % 2];
      if (lane % 4 == 0) to[kDepth] = softmax.peak[half], to[kDepth + 1] = softmax.total[half];
    }
  }

  Part of_block(int i) const {
    return Part::of<KEY_WARPS>([&](int k) {
      const float* row = of_warps + (k * kRows + i / (HEAD / 4)) * kPartPitch;
      Pack<f32, 4> x;
      x.load<16>(row + i % (HEAD / 4) * 4);
      return Part{{x[0], x[1], x[2], x[3]}, row[kDepth], row[kDepth + 1]};
    });
  }

  void write(int i, Part part) const {
    const int row = i / (HEAD / 4);
    EACH(4) part.sums[l] *= Softmax::normalizer(rows.a, part.total);
    store<8>(result_at(rows.a, rows.batch, rows.head(row), rows.query(row)) + i % (HEAD / 4) * 4,
             part.sums);
  }

#ifdef CLUSTERS
  // Blocks push parts to their owners, so no barrier of the whole cluster comes after the wait.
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
      const Part part = of_block(i);
      const u32 owner = i / share, to = in_block(owner, shared_address(slot(rank, i % share)));
      send(to, in_block(owner, arrived()), part.sums);
      const float rest[4] = {part.peak, part.total};
      send(to + 16, in_block(owner, arrived()), rest);
    }
    for (int i = threadIdx.x; i < own; i += THREADS) {
      barrier_wait_long(arrived(), 0);
      write(rank * share + i, Part::of<SPLIT>([&](int from) { return *slot(from, i); }));
    }
  }
#else
  void start() const {}
  void finish() const {
    for (int i = threadIdx.x; i < count; i += THREADS) write(i, of_block(i));
  }
#endif
};
