// The runs that end with a convolution whose image need never be in memory.
#pragma once

#include "plan/plan.h"

namespace kiln {

// A pointwise function that treats all pixels of an image alike, as a norm's scale and shift and an
// activation do. It is a loop over images and channels. Its `anchor` is the function's argument,
// and its last instruction, a store that is not to be carried out, takes the result.
using ChannelMap = Loop;

// A loop that maps `source` to the image of the convolution after it.
struct MappedImage {
  Operand source;
  ChannelMap map;
};
std::optional<MappedImage> match_mapped_image(std::span<const Step> parts);

// Whether the step convolves a line with a stride of 1, has few enough channels for one block to
// hold all of them, and has no more filters than channels.
bool is_narrow_line(const Step& step);
// For two such convolutions in a row, what lies between their sums and the second one's image: the
// first one's scale, bias and epilogue.
std::optional<ChannelMap> match_line_pair(std::span<const Step> parts);

// If these two steps form one of those runs, the buffer that it leaves out. Otherwise kNone.
int image_left_out(const Step& first, const Step& second);

}  // namespace kiln
