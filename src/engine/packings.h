// Weights that `prepare` only rearranges, storing each element once. Each can be read and written
// in its prepared form as a strided view, so no other copy of it has to be kept.
#pragma once

#include "plan/plan.h"

namespace kiln {

struct Packing {
  int weight = kNone;  // Its position.
  int step = kNone;    // The step of `prepare` that writes it, and only packs weights.
  int buffer = kNone;
  // The view, counted in elements. Read in row-major order it gives the weight's elements, though
  // its shape may differ from the weight's.
  Ints shape, strides;
  int64_t offset = 0;
};

std::vector<Packing> packings_of(const Plan& plan);

}  // namespace kiln
