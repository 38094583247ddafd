#include "cuda/clock.h"

#include "cuda/codegen/source.h"

namespace kiln::cuda {

double clock_tick(const Toolkit& toolkit, CUstream stream) {
  const Step nothing;
  const Task task{nothing, {}, toolkit.architecture};
  Kernel kernel = Source(task, false).finish("common.cuh", "clock.cuh", 32);
  toolkit.load(kernel, toolkit.jit.compile(kernel.source));

  // The kernel's answer comes back as a fault's code does.
  static std::mutex mutex;
  static std::map<Device*, FaultWord> words;
  const std::scoped_lock lock(mutex);
  FaultWord& nanoseconds = words[toolkit.device];
  if (!nanoseconds) nanoseconds = toolkit.device->new_fault_word();
  *nanoseconds = 0;
  Launch launch(kernel, {}, 1);
  launch.control.fault = nanoseconds;
  launch.place({});
  launch.enqueue(stream, false);
  KILN_CU(cuStreamSynchronize, stream);
  return *nanoseconds / 1000.0;
}

// A coarse clock rounds a time up or down to a whole tick, each as often as makes the mean right.
// So the readings beside the median are averaged. Those further off were disturbed.
double typical_time(std::vector<double> readings, double tick) {
  std::ranges::sort(readings);
  const double median = readings[(readings.size() - 1) / 2];
  if (!is_coarse(tick)) return median;
  std::erase_if(readings, [&](double each) { return std::abs(each - median) > 1.5 * tick; });
  return std::reduce(readings.begin(), readings.end()) / static_cast<double>(readings.size());
}

}  // namespace kiln::cuda
