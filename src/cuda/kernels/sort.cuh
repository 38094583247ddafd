// The positions of the first `kept` elements in order, along the middle axis of [before, along,
// after]. Pass 0 sorts tiles in shared memory. Each later pass merges neighbouring runs, and keeps
// only as much of a run as can still be among the first.
//
// The generator defines T, DESCENDING, x_at, result_at, `scratch`, the sizes along, after, lines
// and kept, TILE (a power of two), and HELD, the items of a block. The pass is `control.stages`.
#pragma once

#include "smem.h"
#include "sort_keys.cuh"

constexpr kiln::smem::Sort kLayout{HELD, sizeof(T)};
constexpr int kSharedBytes = kLayout.bytes();

static_assert(sizeof(Item) == kLayout.item_bytes());

inline Item* runs_of(const Args& a, int pass, Index line) {
  return reinterpret_cast<Item*>(scratch(a)) + (pass % 2 * i64(lines(a)) + line) * along(a);
}

// Stores the item of this `rank` in the sorted run of `length` that begins at `first`. It goes to
// the result if the run is the whole line, and otherwise to scratch memory for the next pass.
inline void put(const Args& a, Index line, Index first, i64 length, Index rank, Item item) {
  if (rank >= kept(a)) return;
  if (length >= along(a)) {
    *result_at(a, line / after(a), rank, line % after(a)) = item.at;
  } else {
    runs_of(a, a.control.stages, line)[first + rank] = item;
  }
}

inline void sort_tiles(const Args& a) {
  Item* const items = reinterpret_cast<Item*>(shared_memory());
  const Index tiles = ceil_div(along(a), TILE);
  auto each_item = [&](auto visit) {
    UNROLL for (int e = threadIdx.x; e < HELD; e += THREADS) {
      const Index tile = Index(blockIdx.x) * (HELD / TILE) + e / TILE, line = tile / tiles;
      const Index first = tile % tiles * TILE;
      visit(items[e], line, first, e % TILE, line < lines(a) && first + e % TILE < along(a));
    }
  };
  each_item([&](Item& item, Index line, Index first, int i, bool exists) {
    item = {~Key(0), ~Key(0)};
    if (!exists) return;
    item = {Key(first + i), key_at(a, line / after(a), first + i, line % after(a))};
  });
  __syncthreads();
  // A bitonic network. Up to a stride of 32, a warp touches only items of its own.
  for (int size = 2; size <= TILE; size *= 2) {
    for (int stride = size / 2; stride > 0; stride /= 2) {
      if (stride > 32) __syncthreads();
      UNROLL for (int pair = threadIdx.x; pair < HELD / 2; pair += THREADS) {
        const int low = 2 * pair - (pair & (stride - 1));
        const int high = stride == size / 2 ? low ^ (size - 1) : low + stride;
        const Item x = items[low], y = items[high];
        if (y < x) items[low] = y, items[high] = x;
      }
      stride == 64 ? __syncthreads() : __syncwarp();
    }
  }
  __syncthreads();
  each_item([&](Item& item, Index line, Index first, int i, bool exists) {
    if (exists) put(a, line, first, TILE, i, item);
  });
}

// A thread finds its item's rank in the neighbouring run by bisection.
inline void merge_runs(const Args& a) {
  const Index length = Index(TILE) << (a.control.stages - 1), held = smaller(length, kept(a));
  const Index runs = (along(a) - 1) / length + 1,
              thread = Index(blockIdx.x) * THREADS + threadIdx.x;
  const Index i = thread % held, run = thread / held % runs, line = thread / held / runs;
  if (line >= lines(a) || run * length + i >= along(a)) return;
  const Item* const from = runs_of(a, a.control.stages - 1, line);
  const Item item = from[run * length + i];
  const Index other = (run ^ 1) * length;
  Index low = 0, high = smaller(held, along(a) - other);
  while (low < high) {
    const Index middle = (low + high) / 2;
    if (from[other + middle] < item) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  put(a, line, run / 2 * 2 * length, 2 * i64(length), i + low, item);
}

KERNEL(1) {
  a.control.release_if(kAtEntry);
  a.control.wait();
  a.control.stages == 0 ? sort_tiles(a) : merge_runs(a);
  a.control.finish();
}
