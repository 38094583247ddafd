// The cost model of the kernels built on kernels/wgmma_block.cuh.
#pragma once

#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {

// What a step costs whatever its tiles.
struct Load {
  Load(const Task& task, const Sizes& sizes);
  const Rates& rates;
  double processors, weight_bytes, other_bytes;
  double epilogue;      // Cycles for each result.
  double decoding = 0;  // Cycles that a warp takes for 16 columns of a slice of x.
  double setup = 0;     // Microseconds before the first fetch.
  bool constant_weights, is_ragged;
};

// How a kernel goes through it.
struct Flow {
  int64_t tiles = 0, steps = 0;  // Steps are those of one block, for each of its tiles.
  double x_bytes = 0;            // In a step.
  double filled = 1;             // The part of the slices that is multiplied.
  bool keeps_weights = false, has_halo = false, gathers = false;
  int row_bytes = kSliceBytes;  // Of a slice of the weights.
};

// In microseconds, within a chain of our own kernels.
double estimate(const Load& load, const Flow& flow, const WgmmaBlock& v);

}  // namespace kiln::cuda
