// Weights that `prepare` only rearranges, storing each element once. Each can be read and written
// in its prepared form as a strided view, so no other copy of it has to be kept.
#pragma once

#include "plan/plan.h"

namespace kiln {

struct Packing {
  int weight = kNone;  // Its position.
  int step = kNone;    // Of `prepare`. That does nothing but pack weights.
  int buffer = kNone;
  // The view, in elements. In row-major order it lists the weight's, though its shape may differ.
  Ints shape, strides;
  int64_t offset = 0;
};

std::vector<Packing> packings_of(const Plan& plan);

}  // namespace kiln
