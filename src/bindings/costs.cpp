// The cost models, for the tool that fits their rates.
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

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
                    int multiprocessors) {
  if (multiprocessors < 1)
    fail<InputError>("multiprocessors is {}, but must be positive", multiprocessors);
  cuda::Architecture architecture = cuda::Architecture::named(arch);
  PassOptions passes = cuda::pass_options(arch);
  passes.parallelism = architecture.multiprocessors = multiprocessors;
  new (self) cuda::Estimator(optimize_and_plan(graph, passes, {}), architecture);
}

}  // namespace

void bind_costs(nb::module_& m) {
  m.def("cost_rates", &cost_rates, "The value and unit of each rate of the cost models.");
  nb::class_<cuda::Estimator>(m, "Estimator")
      .def("__init__", &make_estimator, "graph"_a, "arch"_a, "multiprocessors"_a)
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
