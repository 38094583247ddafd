// The generated code around the sums of kernels/depthwise.cuh, where a thread has two channels.
#pragma once

#include "cuda/codegen/source.h"
#include "plan/depthwise.h"

namespace kiln::cuda {

// Defines a struct with these members:
//   load(a, pair)          loads what depends only on the pair of channels
//   Point                  a place in each of the stage's dimensions, the last as a pair. Its own
//                          load(a) fetches the other vectors, so that those of many can be in
//                          flight.
//   apply(a, point, x, y)  takes two sums, and gives the stage's result if it has one. With
//   `stores`
//                          it also does the stage's stores.
void write_pair_stage(Source& out, std::string_view name, const Depthwise::Stage& stage,
                      bool stores);

}  // namespace kiln::cuda
