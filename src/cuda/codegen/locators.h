// Finds the elements of a contraction's operands, for kernels that load them without TMA.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

// How many elements of depth the operand has in one aligned run, of 16 bytes at most.
int64_t run_length(const Step& step, Role role);

// Defines x_at and w_at(a, batch, row, k): the address of an element, or null where it is padding.
// For the weights of a grouped matmul, the batch is the group.
void write_locators(Source& out);

}  // namespace kiln::cuda
