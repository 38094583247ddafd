// The order in which the blocks of kernels/wgmma_pipeline.cuh take their tiles, and how they share
// the last ones.
#pragma once

#include "cuda/tactics/wgmma_problem.h"

namespace kiln::cuda {

// For kernels/grid_tiles.cuh: the tiles in a band, counted down the rows or across the columns.
Expr band_of(const WgmmaProblem& problem, const WgmmaTile& tile, bool rows_first,
             const Architecture& gpu);

// Defines what kernels/last_wave.cuh asks for. Its exchange is the task's scratch memory.
void write_last_wave(Source& out, const WgmmaBlock& v);
int64_t exchange_bytes(const WgmmaBlock& v, const Architecture& gpu);
// Writes the zeros with which the exchange begins. It takes a block for each multiprocessor.
Kernel clearing_of_exchange(const Task& task);

}  // namespace kiln::cuda
