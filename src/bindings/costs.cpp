// The descriptions of GPUs, and the cost models for the tool that fits their rates.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "cuda/estimator.h"
#include "engine/engine.h"

namespace kiln::bindings {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

std::map<std::string, std::pair<double, std::string>> cost_rates() {
  const cuda::Rates usual;
  std::map<std::string, std::pair<double, std::string>> all;
  for (const cuda::NamedRate& rate : cuda::named_rates())
    all[rate.name] = {usual.*rate.member, rate.unit};
  return all;
}

void make_estimator(cuda::Estimator* self, const Graph& graph, const std::string& arch,
                    int multiprocessors, std::optional<int64_t> bandwidth) {
  if (multiprocessors < 1)
    fail<InputError>("multiprocessors is {}, but must be positive", multiprocessors);
  if (bandwidth && *bandwidth < 1)
    fail<InputError>("bandwidth is {}, but must be positive", *bandwidth);
  cuda::Architecture architecture = cuda::Architecture::named(arch);
  architecture.multiprocessors = multiprocessors;
  if (bandwidth) architecture.bandwidth = *bandwidth;
  architecture = architecture.on(architecture);
  new (self)
      cuda::Estimator(optimize_and_plan(graph, cuda::pass_options(architecture), {}), architecture);
}

void make_estimator_at_hand(cuda::Estimator* self, const Graph& graph, const std::string& arch,
                            const std::vector<std::string>& library_dirs) {
  cuda::driver(library_dirs);
  const cuda::Architecture gpu = cuda::Device::get(0).hardware().standing_in_for(arch);
  new (self) cuda::Estimator(optimize_and_plan(graph, cuda::pass_options(gpu), {}), gpu);
}

nb::dict as_dict(const cuda::Architecture& gpu) {
  nb::dict figures;
  figures["arch"] = gpu.name();
  figures["features"] = gpu.features();
  figures["multiprocessors"] = gpu.multiprocessors;
  figures["threads"] = gpu.threads;
  figures["shared_bytes"] = gpu.shared_bytes;
  figures["l2_bytes"] = gpu.l2_bytes;
  figures["bandwidth"] = gpu.bandwidth;
  figures["clock"] = gpu.clock;
  figures["tensor_rate"] = gpu.tensor_rate;
  return figures;
}

nb::dict describe_gpu(int device, const std::vector<std::string>& library_dirs) {
  cuda::driver(library_dirs);
  return as_dict(cuda::Device::get(device).architecture());
}

}  // namespace

void bind_costs(nb::module_& m) {
  m.def("cost_rates", &cost_rates, "The value and unit of each rate of the cost models.");
  m.def(
      "targets", [] { return mapped(cuda::Architecture::known(), as_dict); },
      "The description of a typical GPU of each architecture that can be a target.");
  m.def("describe_gpu", &describe_gpu, "device"_a, "library_dirs"_a,
        "The description that engines on this device are built for.");
  m.def(
      "driver_version",
      [](const std::vector<std::string>& folders) { return cuda::driver(folders).version(); },
      "library_dirs"_a, "The newest CUDA that the driver supports: 12030 for 12.3.");
  nb::class_<cuda::Estimator>(m, "Estimator")
      .def("__init__", &make_estimator, "graph"_a, "arch"_a, "multiprocessors"_a,
           "bandwidth"_a = nb::none())
      .def("__init__", &make_estimator_at_hand, "graph"_a, "arch"_a, "library_dirs"_a,
           "For the first GPU, standing in for `arch`.")
      .def("steps", &cuda::Estimator::steps)
      .def(
          "estimates",
          [](const cuda::Estimator& self, int step, const std::map<std::string, double>& rates) {
            return self.estimates(step, cuda::rates_with(rates));
          },
          "step"_a, "rates"_a, nb::call_guard<nb::gil_scoped_release>(),
          "The microseconds of each of a step's tactics, with these rates in place of the usual.");
}

}  // namespace kiln::bindings
