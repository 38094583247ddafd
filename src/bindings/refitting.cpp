// The rules of a refit, for torch_kiln._tools.refit.
#include "engine/refitting.h"

#include "base/digest.h"
#include "bindings/bindings.h"
#include "bindings/building.h"
#include "engine/checkpoints.h"

// It only claims to be copyable.
template <>
struct nanobind::detail::is_copy_constructible<kiln::Graph> : std::false_type {};

namespace kiln::bindings {
namespace {

using namespace nb::literals;

DType dtype_named(const std::string& weight, const std::string& name) {
  for (DType type : kAllDTypes)
    if (name == long_name(type)) return type;
  fail<InputError>("weight '{}' has dtype {}, which Kiln does not take", weight, name);
}

}  // namespace

void bind_refitting(nb::module_& m) {
  nb::class_<Coding>(m, "Coding")
      .def("encoder", &Coding::encoder)
      .def("encoder_key", &Coding::encoder_key)
      .def("factors", &Coding::factors)
      .def("parts", &Coding::parts);
  nb::class_<Dependent>(m, "Dependent").def("refuse", &Dependent::refuse);
  nb::class_<RefitRules>(m, "RefitRules")
      .def_static("parse", &RefitRules::parse, "text"_a)
      .def_ro("codings", &RefitRules::codings)
      .def_ro("dependents", &RefitRules::dependents);

  m.def("resolve_names", &resolve_names, "given"_a, "known"_a);
  m.def("refuse_untying", &refuse_untying, "first"_a, "second"_a);
  m.def(
      "require_castable",
      [](const std::string& name, const std::string& given, const std::string& held) {
        require_castable(name, dtype_named(name, given), dtype_named(name, held));
      },
      "name"_a, "given"_a, "held"_a);
  m.def("indexing_weights", &indexing_weights, "graph"_a);
  m.def("checkpoint_files", &checkpoint_files, "path"_a);
  m.def(
      "digest",
      [](nb::handle tensor) {
        const auto* start = reinterpret_cast<const char*>(address_of(tensor));
        return digest({start, nb::cast<size_t>(tensor.attr("nbytes"))});
      },
      "tensor"_a, "Of the bytes of a contiguous tensor on the CPU.");
}

}  // namespace kiln::bindings
