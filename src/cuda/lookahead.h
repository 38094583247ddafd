// A chain of matmuls of few rows leaves memory idle while each waits for the one before it. So each
// pulls the weights of later ones into L2.
#pragma once

#include "cuda/launch.h"

namespace kiln::cuda {

struct Streamer {
  Launch* launch;
  Span weights;
};

// Sets `control.ahead` of the launches, which are given in their order.
void plan_lookahead(std::span<const Streamer> streamers);

}  // namespace kiln::cuda
