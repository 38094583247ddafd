// How recurrence.cuh divides its work and its shared memory. Like smem.h, this is compiled by both
// the host and NVRTC.
//
// A team of blocks takes one direction and some rows of the batch through all steps. Each block has
// the weights of all gates of some units, and needs the last outputs of all units. Their product is
// cut into tiles of 16 gates and chunks of 64 bytes of depth. A piece is 16 bytes of a row.
#pragma once

#include "smem.h"

namespace kiln::smem {

// How the blocks of a team hand each other their outputs.
enum class Exchange {
  block,    // There is only one.
  cluster,  // They write into each other's shared memory.
  grid,     // Through global memory.
};

struct Recurrence {
  static constexpr int kWarps = 8, kThreads = 32 * kWarps;
  static constexpr int kPieceBytes = 16, kChunkBytes = 64, kTileBytes = 16 * kChunkBytes;

  Exchange exchange;
  int gates, element_bytes;  // Of a unit; of a weight.
  int blocks, units;         // Of a team; of a block, in whole pieces.
  int rows;                  // Of a team.
  int splits;                // So many warps share the depth of a tile.
  int held_chunks;  // So many of a warp's chunks are in registers, and the rest in shared memory.

  constexpr int units_in_piece() const { return kPieceBytes / element_bytes; }
  constexpr int pieces() const { return blocks * units / units_in_piece(); }  // Of a row.
  constexpr int warp_chunks() const { return padded(pieces(), 4 * splits) / (4 * splits); }
  constexpr int warp_tiles() const {
    const int unit = 16 * kWarps / splits;
    return padded(gates * units, unit) / unit;
  }
  constexpr int thread_cells() const { return padded(rows * units, kThreads) / kThreads; }

  // The outputs of a step lie chunk by chunk, and in a chunk row by row.
  constexpr int output_bytes() const { return splits * warp_chunks() * rows * kChunkBytes; }
  // Of outputs, and of sums. In a cluster one step's may come while the last one's are read.
  constexpr int buffers() const { return exchange == Exchange::cluster ? 2 : 1; }
  // In a grid, a thread waits for so many pieces at a time.
  constexpr int polled_pieces() const {
    const int all = padded(output_bytes() / kPieceBytes, kThreads) / kThreads;
    return all < 8 ? all : 8;
  }
  // Each split has a row of sums for each row. The pitch spreads a warp's stores over the banks.
  constexpr int sums_in_row() const { return warp_tiles() * 16 * kWarps / splits + 4; }
  constexpr int sum_bytes() const { return splits * rows * sums_in_row() * 4; }

  // Outputs, sums, weights, and a barrier for each buffer of outputs.
  constexpr int sums_start() const { return buffers() * output_bytes(); }
  constexpr int weights_start() const { return sums_start() + buffers() * sum_bytes(); }
  constexpr int barriers_start() const {
    return weights_start() + kWarps * warp_tiles() * (warp_chunks() - held_chunks) * kTileBytes;
  }
  constexpr int bytes() const { return barriers_start() + buffers() * kBarrierBytes; }
};

}  // namespace kiln::smem
