// Loops in which each thread takes several vectors, or several rows.
#pragma once

#include "plan/loop.h"

namespace kiln::cuda {

// The same loop with `count` of its points at each point. A thread then has more loads in flight,
// and loads only once what its vectors share, such as the factors of their channels.
std::optional<Loop> repeated(const Loop& loop, int count);

// The same with four points that read the same elements of large tensors: the heads of a token
// share its rotary angles, and neighbours in an upsampled image their sources. Empty unless that
// saves a good part of the loads.
std::optional<Loop> with_shared_loads(const Loop& loop);

// For a pointwise loop that reads a tensor in another order than it writes. Each point stands for
// 16 bytes that are neighbours in that tensor, so a thread with its lanes has a square, which it
// turns over in registers. The threads of a warp cover a patch, with whole sectors in both
// directions.
std::optional<Loop> transposed(const Loop& loop);

}  // namespace kiln::cuda
