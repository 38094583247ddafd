// How the driver moves the made-up clock of clock.cpp.
#pragma once

namespace emulator {

void pass_time_of_kernel(unsigned blocks);
// Before a graph, which starts at any moment between two ticks.
void pass_idle_time();

}  // namespace emulator
