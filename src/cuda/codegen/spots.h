// Finds the elements of a contraction's operands as the sum of what their row and what their depth
// contribute, so that a kernel can work out the first before its main loop.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

// How many taps along a line of a convolution's image can share one fetch of its pixels, or 1.
// They can if a line of the result is as long as one of x, so that neighbouring rows of the result
// read neighbouring pixels all through the image.
int taps_along_line(const Step& step);

// The spatial axes along which a window may leave the image. If taps share their pixels, the last
// is not among them.
std::vector<size_t> padded_axes(const Step& step, bool shares_pixels);

// Defines the offsets and coordinates that kernels/tiled_fetch.cuh asks for, and LINE_TAPS,
// LINE_DILATION, LINE_PADDING and line_width().
void write_spots(Source& out, bool shares_pixels);

}  // namespace kiln::cuda
