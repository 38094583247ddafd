// Fills the scratch memory through which the blocks of recurrence.cuh exchange their outputs.
//
// The generator defines scratch, the sizes jobs and steps, and the PLACES of a step.
#pragma once

constexpr int kSharedBytes = 0;

KERNEL(1) {
  a.control.release_if(kAtEntry);
  a.control.wait();
  const i64 count = i64(jobs(a)) * steps(a) * PLACES;
  for (i64 k = i64(blockIdx.x) * THREADS + threadIdx.x; k < count; k += i64(gridDim.x) * THREADS)
    scratch(a)[k] = uint4{~0u, ~0u, ~0u, ~0u};
  a.control.finish();
}
