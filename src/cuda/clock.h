// The GPU's clock, by which steps are timed. On many GPUs it ticks only once a microsecond.
#pragma once

#include "cuda/catalog.h"

namespace kiln::cuda {

// The microseconds between two ticks. It runs a kernel and waits for it.
double clock_tick(const Toolkit& toolkit, CUstream stream);

// Whether a tick is too long to tell tactics apart by one reading.
inline bool is_coarse(double tick) { return tick > 0.2; }

// The time that these readings of one step stand for.
double typical_time(std::vector<double> readings, double tick);

}  // namespace kiln::cuda
