// Shares out the depth of the last tiles, if those would leave half of the blocks idle or more.
//
// The generator defines MOST_CUTS, the most blocks that share a tile; and, for use if that exceeds
// 1, exchange(a): global memory with 32 zeros for each block, and then room for their sums.
#pragma once

// What a block multiplies in one turn: a tile, or one cut of its depth. Of n blocks, each takes
// every nth job, so a cut is a block's last.
struct Job {
  u32 tile, cut = 0, cuts = 1;

  static u32 last_tiles(const Args& a) { return Place::count(a) % gridDim.x; }
  static u32 cuts_of_last_tiles(const Args& a) {
    if (MOST_CUTS == 1 || last_tiles(a) == 0) return 1;
    return smaller<u32>(gridDim.x / last_tiles(a), smaller<u32>(MOST_CUTS, steps(a)));
  }
  static u32 count(const Args& a) {
    return Place::count(a) + (cuts_of_last_tiles(a) - 1) * last_tiles(a);
  }

  Job(const Args& a, u32 number) : tile(number) {
    const u32 first = Place::count(a) - last_tiles(a);
    if (cuts_of_last_tiles(a) == 1 || number < first) return;
    cuts = cuts_of_last_tiles(a);
    cut = (number - first) / last_tiles(a);
    tile -= cut * last_tiles(a);
  }
  int first_step(const Args& a) const { return cut * steps(a) / cuts; }
  int end_step(const Args& a) const { return (cut + 1) * steps(a) / cuts; }
};

// Orders the thread's accesses to global memory, as other blocks see them.
inline void fence_for_grid() { see_finished_kernels(); }

// Each warp leaves its sums of a cut in global memory. Whichever is the last to do so for its part
// of a tile adds them all up, in a fixed order, so none waits. This says whether it has the total.
template <class Tile>
bool add_cuts(Tile& tile, const Job& job) {
  if constexpr (MOST_CUTS > 1) {
    if (job.cuts == 1) return true;
    const u32 apart = Job::last_tiles(tile.a), first_block = blockIdx.x - job.cut * apart;
    u32* const arrivals = exchange(tile.a) + first_block * kConsumerWarps + tile.warp;
    auto sums = [&](u32 block, int fragment) {
      const u32 line = block * kFragments + fragment;
      u32* const all = exchange(tile.a) + gridDim.x * 32;
      return reinterpret_cast<f32*>(all) + (line * 32 * kConsumerWarps + threadIdx.x) * 4;
    };
    EACH(fragment, kFragments) {
      // If a store takes the sums' own registers, ptxas 13.0 serializes all of a kernel's wgmma.
      f32 four[4];
      EACH(i, 4) four[i] = tile.sums[0][fragment * 4 + i] + 0.f;
      store<16>(sums(blockIdx.x, fragment), four);
    }
    fence_for_grid();
    __syncwarp();
    u32 earlier = 0;
    if (tile.lane == 0) fence_for_grid(), earlier = atomicAdd(arrivals, 1u), fence_for_grid();
    if (__shfl_sync(~0u, earlier, 0) + 1 < job.cuts) return false;
    __syncwarp();
    fence_for_grid();
    EACH(fragment, kFragments)
      EACH(cut, MOST_CUTS) {
        Pack<f32, 4> four;
        four.load<16>(sums(first_block + cut * apart, fragment), cut < job.cuts);
        EACH(i, 4) {
          Accumulator& sum = tile.sums[0][fragment * 4 + i];
          sum = cut ? sum + four[i] : four[i];
        }
      }
  }
  return true;
}
