// Matmul and convolution for any GPU, type and alignment.
//
// A block takes a tile of the result, and goes through the depth in slices:
//   tiled_tile.cuh      says where the tile lies, and how a stage is laid out
//   tiled_feed.cuh      keeps a ring of stages filled, with the fetchers of tiled_fetch.cuh
//   tiled_tma.cuh       does the same by TMA
//   tiled_mma.cuh       multiplies the stages on tensor cores
//   tiled_scalar.cuh    multiplies them without
//   tiled_epilogue.cuh  passes the sums to the epilogue
//
// Beside what those files and epilogue.cuh name, the generator defines these constants:
//   TILE_M, TILE_N   the size of a tile
//   SLICE, STAGES    bytes of depth in a stage, and how many stages there are
//   WARPS_M, _N, _K  how many warps lie along the rows, the columns and the depth
//   SWAP             the weights are the left operand of mma.sync, so rows can come in eights
//   PROMOTES         each mma's sums are added in float32, since Ada keeps few bits of e4m3's
//   DIRECT           the epilogue takes the sums from the registers
//   PERSISTS         a block takes several tiles, and fetches for the next before one ends
//   RESIDENT         how many blocks must have registers on a multiprocessor
//   SPLIT            how many blocks share the depth of a tile
//   USES_TMA         the feed is tiled_tma.cuh
//   EARLY_WEIGHTS    weights can be fetched while the kernel before this one still runs
//   LINE_TAPS        the taps along a line of the image that share a slice of x, or 1. They have
//                    LINE_DILATION and LINE_PADDING, and a line has line_width() pixels.
// and these macros:
//   FEED, MULTIPLIER  the names of the two files to use
//   TENSOR_CORES      with tiled_mma.cuh, and SPLITS_FLOATS if it is to be as accurate as float32
//   GROUPED           for a grouped matmul, with what row_groups.cuh needs
//   DEPTH_MAJOR       if its weights have their columns innermost
//   DECODES           if the weights are quantized
#pragma once

// Each of these three uses those before it.
#include FEED
#include MULTIPLIER
#include "tiled_epilogue.cuh"

static_assert(DIRECT || !PERSISTS, "staged sums take the place of the next tile's operands");

KERNEL(RESIDENT) {
  a.control.release_if(kAtEntry);
  Feed feed(a);
  if (kIsGrouped) a.control.wait();  // An earlier kernel writes the offsets.
  Index block = blockIdx.x;
  Place place;
  if (!place.find(a, block)) return a.control.finish();
  feed.fill(place);
  if (PERSISTS) feed.wait_for_stage();  // For each later tile, the one before it waits.

#pragma unroll 1
  do {
    constexpr bool kHasSpareRegisters = TILE_M * TILE_N <= 32 * THREADS;
    Ending ending;
    if (kHasSpareRegisters) ending.load(a, place);
    if (!PERSISTS) feed.wait_for_stage();
    Multiplier multiplier;
    multiplier.run(a, place, feed);
    if (!kHasSpareRegisters) ending.load(a, place);
    ending.finish(a, place, multiplier);
  } while (PERSISTS && place.find(a, block += gridDim.x));
  a.control.finish();
}
