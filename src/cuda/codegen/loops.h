// Writes the kernel of a step that is made of loops.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

// How a loop's points are dealt to threads.
struct Mapping {
  // Whether neighbouring threads and lanes walk the inner dimensions, rather than the outer one.
  bool along_rows = false;
  int width = 1;             // Lanes, at most.
  int team = 1;              // Threads that share the inner dimensions of one outer vector.
  bool loads_early = false;  // Reads constants before the dependency wait.
};

// Each team must be a power of two or a multiple of 32, and divide `threads`. Registers are left
// for `resident` blocks.
LoopKernel write_loops(const Task& task, std::span<const Loop> loops,
                       std::span<const Mapping> mappings, int threads, int resident, bool wide);
// Defines `loop<number>(a, block)`, which includes the dependency wait. Gives how many bytes it
// takes at the start of shared memory.
int write_loop(Source& out, size_t number, const Loop& loop, const Mapping& mapping, int threads);
// The width that a mapping gives each dimension, outer ones first.
std::vector<int> widths_of(const Loop& loop, const Mapping& mapping);
Expr blocks_of(const Loop& loop, const Mapping& mapping, int threads);

}  // namespace kiln::cuda
