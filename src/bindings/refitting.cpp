// The rules of a refit, for torch_kiln._tools.refit.
#include "engine/refitting.h"

#include <nanobind/stl/pair.h>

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

// Passes each call on to a Python object's method of the same name.
class PythonTensors final : public RefitTensors {
 public:
  explicit PythonTensors(nb::handle tensors) : tensors_(tensors) {}

  Ints slots_named(const std::string& name) override {
    return nb::cast<Ints>(tensors_.attr("slots_named")(name));
  }
  int64_t slot_of_coding(size_t coding) override {
    return nb::cast<int64_t>(tensors_.attr("slot_of_coding")(coding));
  }
  void check(const std::string& name, int64_t slot) override { tensors_.attr("check")(name, slot); }
  bool are_equal(const std::string& first, const std::string& second, int64_t slot) override {
    return nb::cast<bool>(tensors_.attr("are_equal")(first, second, slot));
  }
  uint64_t digest(const std::string& name, DType dtype) override {
    return nb::cast<uint64_t>(tensors_.attr("digest")(name, long_name(dtype)));
  }
  void quantize(const std::string& name, size_t coding) override {
    tensors_.attr("quantize")(name, coding);
  }

 private:
  nb::handle tensors_;
};

}  // namespace

void bind_refitting(nb::module_& m) {
  nb::class_<Coding>(m, "Coding")
      .def("encoder", &Coding::encoder)
      .def("encoder_key", &Coding::encoder_key)
      .def("factors", &Coding::factors)
      .def("parts", &Coding::parts);
  nb::class_<RefitRules>(m, "RefitRules")
      .def_static("parse", &RefitRules::parse, "text"_a)
      .def_ro("codings", &RefitRules::codings);

  m.def("resolve_names", &resolve_names, "given"_a, "known"_a);
  m.def(
      "plan_refit",
      [](const RefitRules& rules, const Strings& names, nb::handle tensors) {
        PythonTensors adapter(tensors);
        RefitPlan plan = plan_refit(rules, names, adapter);
        return std::pair(std::move(plan.writes), std::move(plan.digests));
      },
      "rules"_a, "names"_a, "tensors"_a,
      "`tensors` has the methods of RefitTensors. Gives the writes and the digests.");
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
