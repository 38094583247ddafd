// The tensor maps through which Hopper's kernels copy their operands.
#pragma once

#include "cuda/kernels/smem.h"
#include "cuda/launch.h"
#include "plan/plan.h"

namespace kiln::cuda {

using smem::kSliceBytes;

// A view of an operand for TMA, innermost axis first. The rows of its boxes are swizzled.
struct TensorView {
  struct Axis {
    int64_t size = 1, stride = 0;  // In elements. A stride of 0 stands for a size of 1.
  };
  const Operand& operand;
  std::array<Axis, 4> axes;

  bool is_valid() const;
  // Whether an axis is broadcast, so that a kernel must keep its coordinate at 0.
  bool repeats() const;
  // Rows have 32, 64 or 128 bytes. A box takes every `step`th of them along the second axis.
  Launch::Map tiled(const Sizes& sizes, std::array<int, 3> box, int row_bytes = kSliceBytes,
                    int step = 1) const;
  // For a convolution over [image][y][x][channel], whose windows start between the corners.
  Launch::Map pixels(const Sizes& sizes, int count, std::array<int, 2> lower,
                     std::array<int, 2> upper, std::array<int, 2> stride) const;
};

// An operand of rank 4, as it lies.
TensorView image_view(const Operand& x, const Sizes& sizes);

}  // namespace kiln::cuda
