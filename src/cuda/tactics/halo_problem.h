// A convolution as the kernels built on kernels/patch.cuh see it.
#pragma once

#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {

struct HaloProblem : Contraction {
  // One spatial axis of the window.
  struct Axis {
    int taps = 1, stride = 1, padding = 0, dilation = 1;
  };

  // Whether the step is a convolution of a form that the kernel takes.
  static bool suits(const Step& step);
  explicit HaloProblem(const Step& step);

  int passes() const { return planes.taps * pixels.taps / pass_taps; }
  int taps_in_pass() const { return lines.taps * pass_taps; }
  bool is_strided() const { return planes.stride * lines.stride * pixels.stride > 1; }
  // What the kernel multiplies of a pixel, in whole instructions.
  int channel_bytes() const;
  // The narrowest slice that holds those, or else the widest.
  int row_bytes() const;
  smem::Patch patch(const WgmmaTile& tile, int row_bytes) const;

  // After how many tiles the columns repeat.
  int64_t period(const WgmmaTile& tile, const Sizes& sizes) const;
  int64_t tiles(const WgmmaTile& tile, const Sizes& sizes) const;
  TensorView image(const Sizes& sizes) const;
  TensorView weights(const Sizes& sizes) const;
  bool fits(const Sizes& sizes) const;

  // Defines what kernels/patch.cuh asks for.
  void write(Source& out, const smem::Halo& layout) const;
  // Of the image and the weights. A box of the weights has these `columns` and `taps`.
  std::vector<Launch::Map> maps(const Sizes& sizes, const smem::Patch& patch, int columns,
                                int taps) const;

  const Step& step;
  const Operand &x, &w;
  Axis planes, lines, pixels;
  bool is_volume;  // It has three spatial axes.
  bool is_line;    // It has one, so that its tiles are runs of pixels.
  int channels;    // Of a group.
  int pass_taps;   // Along a line.
};

// Part of halo_tactics.
Tactics march_tactics(const Task& task, const std::shared_ptr<const HaloProblem>& problem,
                      const Sizes& sizes);

}  // namespace kiln::cuda
