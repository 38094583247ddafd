// How `quantize=` turns a weight into quantized values and scales.
//
// Every target gives the same bits: no result depends on the order of a float32 sum.
#pragma once

#include "aten/val.h"

namespace kiln::aten {

// `weight` is [outputs, channels, window...], and `dtype` is i8, e4m3 or u8. Gives the values, and
// a float32 scale for each output. In u8 each byte holds two 4-bit values, and each `group` of
// channels has a scale of the weight's dtype.
//
// `factors` [channels], if given, are what the layer's input was multiplied by. With `means`
// [groups, channels], the average input of a convolution, a third result is a shift for each
// output.
Vals encode_weight(Val weight, DType dtype, int64_t group, Val factors = {}, Val means = {});

}  // namespace kiln::aten
