// How tiled.cuh lays out its shared memory. Like smem.h, this is for both the host and NVRTC.
#pragma once

#include "smem.h"

namespace kiln::smem {

// Stages with a slice of x and one of the weights. In the end, sums may take their place.
struct TiledStages {
  int rows, columns, slice_bytes, stages;
  int taps, halo;  // The taps that share a slice of x, and how many more pixels they read.
  int copies_of_sums, sum_bytes;
  bool has_barriers;  // For TMA: one for each stage.

  // The pixels that taps share are followed by 8 rows of zeros, which stand for the padding.
  constexpr int zeros_start() const { return rows + padded(halo, 8); }
  constexpr int x_rows() const { return taps > 1 ? zeros_start() + 8 : rows; }
  constexpr int w_rows() const { return taps * columns; }
  constexpr int x_bytes() const { return x_rows() * slice_bytes; }
  constexpr int stage_bytes() const { return x_bytes() + w_rows() * slice_bytes; }
  constexpr int sums_in_row() const { return columns + 4; }
  constexpr int barriers_start() const {
    return either(stages * stage_bytes(), copies_of_sums * rows * sums_in_row() * sum_bytes);
  }
  constexpr int bytes() const {
    return barriers_start() + (has_barriers ? stages * kBarrierBytes : 0);
  }
};

}  // namespace kiln::smem
