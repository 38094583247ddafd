// The tensor maps of kernels/tiled_tma.cuh.
#pragma once

#include "cuda/tactics/tiled_variant.h"

namespace kiln::cuda {

// Whether TMA can fetch the step's operands at these sizes.
bool can_map_operands(const Task& task, const Sizes& sizes);
// Whether it can also fill this variant's stages.
bool can_map_tiles(const TiledProblem& p, const TiledVariant& v);

// Of x, and of the weights.
std::vector<Launch::Map> tiled_maps(const TiledProblem& p, const TiledVariant& v,
                                    const Sizes& sizes);

}  // namespace kiln::cuda
