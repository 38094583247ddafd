// Matmuls of few rows spend most of their time waiting for each other, with memory idle. So each
// kernel pulls some weights of later ones into L2, once it has what it needs itself.
#pragma once

#include "cuda/card.h"
#include "cuda/launch.h"

namespace kiln::cuda {

// One of a chain of launches.
struct Link {
  Launch& launch;
  Address weights;  // The start of its `streamed` bytes.
};

// Sets each launch's `control.ahead`.
void plan_look_ahead(std::span<const Link> chain, const Card& gpu);

}  // namespace kiln::cuda
