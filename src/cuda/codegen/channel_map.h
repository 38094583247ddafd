#pragma once

#include "cuda/codegen/source.h"
#include "plan/convolution_runs.h"

namespace kiln::cuda {

// Defines `name(a, image, vector)`, which loads what the map needs for `width` channels. It gives a
// function of `(const f32* x, f32* y)` that maps those channels of one pixel.
void write_channel_map(Source& out, std::string_view name, const ChannelMap& map, int width);

// About how many cycles a warp that is alone takes for an element in each lane.
double cycles_of(const ChannelMap& map);

}  // namespace kiln::cuda
