// The IR as Python sees it: a graph that it can print, parse, hand on, and ask what it accepts.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"
#include "engine/batching.h"
#include "engine/coverage.h"
#include "ir/programs.h"
#include "ir/rewrite.h"
#include "ir/text.h"

// A vector of unique_ptr claims to be copyable, and nanobind would believe it.
template <>
struct nanobind::detail::is_copy_constructible<kiln::Graph> : std::false_type {};

namespace kiln::bindings {

namespace nb = nanobind;
using namespace nb::literals;

namespace {

Graph without_sparsity(const Graph& program) {
  return rewrite(program, [](Rewriter& r, Value old) -> Value {
    if (!old->sparse) return nullptr;
    Node node = *old;
    node.sparse = false;
    return r.rebuild(node, r[old->in]);
  });
}

void bind_signature(nb::module_& m) {
  nb::class_<Port>(m, "Port", "An input or an output. An int has no axes.")
      .def_ro("name", &Port::name)
      .def_ro("is_written", &Port::is_written)
      .def_ro("is_complex", &Port::is_complex, "Then its last axis holds the two parts.")
      .def_prop_ro("is_int", [](const Port& p) { return p.size.has_value(); })
      .def_prop_ro("dtype", [](const Port& p) { return long_name(p.dtype); })
      .def_prop_ro(
          "min",
          [](const Port& p) { return mapped(p.shape, [](Expr e) { return e.range().min; }); })
      .def_prop_ro(
          "max",
          [](const Port& p) { return mapped(p.shape, [](Expr e) { return e.range().max; }); })
      .def("accepted_shape", &Port::accepted_shape);

  nb::class_<Signature>(m, "Signature")
      .def(nb::init<const Graph&>())
      .def_ro("inputs", &Signature::inputs, nb::rv_policy::copy)
      .def_ro("outputs", &Signature::outputs, nb::rv_policy::copy)
      .def_ro("weights", &Signature::weights, nb::rv_policy::copy)
      .def(
          "check",
          [](const Signature& signature, const Ints& sizes) {
            size_t count = 0;
            for (const Port& port : signature.inputs) count += port.size ? 1 : port.shape.size();
            ensure(sizes.size() == count, "{} sizes came for {} axes", sizes.size(), count);
            signature.choose(sizes);
          },
          "sizes"_a, "Takes each input's sizes, or its value if it is an int, one after another.");

  nb::class_<Coverage>(m, "Coverage", "See engine/coverage.h.")
      .def(nb::init<Shape>(), "declared"_a)
      .def(
          "add", [](Coverage& c, const Graph& program) { c.add(Signature(program)); }, "program"_a)
      .def("__copy__", [](const Coverage& c) { return c; })
      .def("give_up", &Coverage::give_up, "sizes"_a)
      .def("find_gap", &Coverage::find_gap, "round"_a);

  nb::class_<Batching>(m, "Batching", "See engine/batching.h.")
      .def_ro("obstacle", &Batching::obstacle)
      .def_ro("inputs", &Batching::inputs)
      .def_ro("outputs", &Batching::outputs);
  m.def("find_batching", &find_batching, "graph"_a);
}

}  // namespace

void bind_graph(nb::module_& m) {
  nb::class_<Graph>(m, "Graph", "A model in Kiln's IR, without its weights.")
      .def(
          "text", [](const Graph& graph, bool origins) { return print(graph, origins); },
          "origins"_a = true, "The text form, by default with the op and line behind each node.")
      .def("program_count", [](const Graph& graph) { return programs_of(graph).size(); })
      .def("with_program", &with_program, "program"_a, "arguments"_a, "See ir/programs.h.")
      .def("without_sparsity",
           [](const Graph& graph) { return map_programs(graph, without_sparsity); });
  m.def("parse", &parse, "text"_a, "Reads the text form of a graph.");
  bind_signature(m);
}

}  // namespace kiln::bindings
