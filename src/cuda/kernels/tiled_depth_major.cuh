// A fetcher of tiled.cuh for the weights of a grouped matmul that have their columns innermost.
#pragma once

#include "tiled_fetch.cuh"

// Neighbouring threads take neighbouring columns, and each collects 16 bytes of its column's depth.
class DepthMajorFetcher {
  static constexpr int kRun = 16 / sizeof(Operand);

 public:
  void aim(const Args&, const Place&) {}
  void go_to(const Args&, const Place&) {}
  void start(const Args& a, const Place& slice, u32 stage) {
    if (!slice.has_slice()) return;
#pragma unroll 4
    for (u32 i = threadIdx.x; i < TILE_N * SLICE / 16; i += THREADS) {
      const u32 column = i % TILE_N, run = i / TILE_N;
      const Spot row = WSide::row(a, slice, column);
      struct alignas(16) Collected {
        Operand at[kRun];
      } own{};
      EACH(l, kRun) {
        const Index k = slice.first_k + run * kRun + l;
        if (row.exists && k < slice.end_k) own.at[l] = w_start(a)[row.offset + w_depth(a, k)];
      }
      char* to =
          shared_memory() + stage + kXBytes + swizzled<TILE_N>(row_of_column(column), run * 16);
      *reinterpret_cast<Collected*>(to) = own;
    }
  }
  void land(u32) {}
};
