// Checks a memory plan. It works out lifetimes by itself, slowly and simply, and shares no logic
// with Arena, so that a mistake there is not made twice.
#pragma once

#include "plan/memory.h"

namespace kiln {

struct MemoryLayout {
  Ints offsets;  // By buffer: where it lies in the arena, or kNone.
  int64_t arena_bytes = 0;
};

// Throws InternalError unless, throughout this stage of `steps`:
//  - no two buffers of the arena that are live at once overlap;
//  - no step reads a buffer that another step of its wave writes;
//  - each buffer is aligned and lies within the arena, and each operand lies within its buffer.
void verify_memory(std::span<const Step> steps, std::span<const Buffer> buffers, Stage stage,
                   const Sizes& sizes, const MemoryLayout& layout);

// The same for a stage that `arena` has just placed, but only if KILN_VERIFY_MEMORY is set.
void verify_memory_if_asked(std::span<const Step> steps, std::span<const Buffer> buffers,
                            Stage stage, const Sizes& sizes, const Arena& arena);

}  // namespace kiln
