// The lowering as the Python walker drives it. Numbers, strings and lists cross as they are.
#include "aten/lowering.h"

#include <nanobind/operators.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/bindings.h"

template <>
struct nanobind::detail::is_copy_constructible<kiln::Graph> : std::false_type {};

namespace kiln::bindings {
namespace {

namespace nb = nanobind;
using namespace nb::literals;
using aten::Arg;
using aten::Lowering;
using aten::Meta;
using Strings = std::vector<std::string>;

Arg from_python(nb::handle x) {
  if (x.is_none()) return {};
  if (nb::isinstance<Arg>(x)) return nb::cast<Arg>(x);
  if (nb::isinstance<Expr>(x)) return nb::cast<Expr>(x);
  if (nb::isinstance<nb::bool_>(x)) return x.is(Py_True);
  if (nb::isinstance<nb::float_>(x)) return nb::cast<double>(x);
  if (nb::isinstance<nb::int_>(x)) {
    int64_t value = 0;
    if (!nb::try_cast(x, value)) fail<Unsupported>("an integer does not fit in 64 bits");
    return value;
  }
  if (PyComplex_Check(x.ptr()))
    return std::complex(PyComplex_RealAsDouble(x.ptr()), PyComplex_ImagAsDouble(x.ptr()));
  if (nb::isinstance<nb::list>(x) || nb::isinstance<nb::tuple>(x)) {
    Arg::List items;
    for (nb::handle item : x) items.push_back(from_python(item));
    return items;
  }
  // Strings, and dtypes, devices, layouts and memory formats by their names.
  const std::string text = nb::str(x).c_str();
  return text.starts_with("torch.") ? text.substr(6) : text;
}

nb::object to_python(const Arg& x) {
  if (!x) return nb::none();
  if (!x.is_list()) return nb::cast(x);
  nb::list items;
  for (const Arg& item : x.list()) items.append(to_python(item));
  return items;
}

Meta make_meta(const std::string& dtype, const Ints& sizes, const Ints& strides, int64_t offset,
               bool is_static, bool depends_on_data, bool is_cuda) {
  const bool is_complex = dtype == "complex64" || dtype == "complex128";
  const std::string part = !is_complex ? dtype : dtype == "complex64" ? "float32" : "float64";
  for (DType type : kAllDTypes)
    if (part == long_name(type))
      return {type, is_complex, sizes, strides, offset, is_static, depends_on_data, is_cuda};
  fail<Unsupported>("the dtype {} is not supported", dtype);
}

// `function` takes a list of operands, and gives a list of results.
aten::Subgraph subgraph(const nb::callable& function) {
  return
      [=](const aten::Args& operands) { return from_python(function(to_python(operands))).list(); };
}

void bind_control(nb::class_<Lowering>& lowering) {
  using Metas = const std::vector<Meta>&;
  using Function = const nb::callable&;
  lowering
      .def("cond",
           [](Lowering& self, nb::handle predicate, Function yes, Function no, Metas expected) {
             return to_python(self.control({}, expected, [&](const aten::Call& c) {
               return aten::cond(c, from_python(predicate), subgraph(yes), subgraph(no));
             }));
           })
      .def("while_loop",
           [](Lowering& self, nb::handle carried, Function holds, Function body, Metas expected) {
             return to_python(
                 self.control(from_python(carried).list(), expected, [&](const aten::Call& c) {
                   return aten::while_loop(c, subgraph(holds), subgraph(body));
                 }));
           })
      .def("scan", [](Lowering& self, nb::handle carried, nb::handle sequences, nb::handle blanks,
                      Function body, Metas expected) {
        return to_python(self.control({}, expected, [&](const aten::Call& c) {
          return aten::scan(c, from_python(carried).list(), from_python(sequences).list(),
                            from_python(blanks).list(), subgraph(body));
        }));
      });
}

// Python's a // b, for a divisor of either sign.
Expr floor_quotient(Expr a, Expr b) {
  if (provably_le(0, b)) return a / b;
  return a * min(max(b, -1), 1) / max(max(b, -b), 1);
}

void bind_sizes(nb::module_& m) {
  nb::class_<Expr>(m, "Size", "An integer expression over named symbols.")
      .def(nb::init<int64_t>())
      .def_static(
          "symbol",
          [](const std::string& name, std::optional<int64_t> low, std::optional<int64_t> high,
             int64_t hint) {
            return Expr::symbol(name, {low.value_or(-kMaxSize), high.value_or(kMaxSize)}, hint);
          },
          "name"_a, "low"_a.none(), "high"_a.none(), "hint"_a)
      .def("__add__", [](Expr a, Expr b) { return a + b; })
      .def("__sub__", [](Expr a, Expr b) { return a - b; })
      .def("__mul__", [](Expr a, Expr b) { return a * b; })
      .def("__floordiv__", floor_quotient)
      .def("__mod__", [](Expr a, Expr b) { return a - b * floor_quotient(a, b); })
      .def("min", [](Expr a, Expr b) { return min(a, b); })
      .def("max", [](Expr a, Expr b) { return max(a, b); })
      .def("__repr__", &Expr::text);
}

}  // namespace

void bind_lowering(nb::module_& m) {
  bind_sizes(m);
  nb::class_<Meta>(m, "Meta", "What eager made of a tensor when the graph was traced.")
      .def(nb::new_(&make_meta));
  nb::class_<Arg>(m, "Value", "A tensor or a number in the graph that is being lowered.")
      .def_prop_ro("is_written", [](const Arg& x) {
        const auto* z = x.get<aten::Complex>();
        return (z ? z->real : x.tensor()).storage().is_written;
      });

  nb::class_<Lowering> lowering(m, "Lowering", "Builds a graph from a sequence of ATen calls.");
  bind_control(lowering);
  lowering
      .def(
          "__init__",
          [](Lowering* self, bool tf32_matmul, bool tf32_conv, bool tf32_rnn,
             std::optional<int64_t> max_depth, bool saturates_e4m3) {
            new (self) Lowering({.tf32_matmul = tf32_matmul,
                                 .tf32_conv = tf32_conv,
                                 .tf32_rnn = tf32_rnn,
                                 .max_depth = max_depth.value_or(kMaxSize),
                                 .saturates_e4m3 = saturates_e4m3});
          },
          nb::kw_only(), "tf32_matmul"_a, "tf32_conv"_a, "tf32_rnn"_a = false,
          "max_depth"_a = nb::none(), "saturates_e4m3"_a = false)
      .def("set_wide", &Lowering::set_wide)
      .def("set_sparse", &Lowering::set_sparse)
      .def_static("has_rule", &aten::has_rule)
      .def("trace_at", &Lowering::trace_at)
      .def("input", &Lowering::input)
      .def("weight", &Lowering::weight)
      .def("size_input", &Lowering::size_input)
      .def("set_origin", [](Lowering& self, const std::string& op, const std::string& module,
                            const std::string& source) { self.set_origin({op, module, source}); })
      .def("call",
           [](Lowering& self, const std::string& op, const Strings& names, nb::handle args,
              const Strings& targets, const std::vector<Meta>& expected) {
             return to_python(self.call(op, names, from_python(args).list(), targets, expected));
           })
      .def(
          "check",
          [](const Lowering& self, nb::handle result, const std::vector<Meta>& expected) {
            return to_python(self.check(from_python(result), expected));
          },
          "result"_a.none(), "expected"_a)
      .def("require", &Lowering::require)
      .def("adopt_assumptions", &Lowering::adopt_assumptions)
      .def("require_traced_size",
           [](Lowering& self, nb::handle result, int axis, Expr traced) {
             self.require_traced_size(from_python(result), axis, traced);
           })
      .def(
          "output",
          [](Lowering& self, nb::handle result, bool with_eager_strides) {
            self.output(from_python(result), with_eager_strides);
          },
          "result"_a.none(), "with_eager_strides"_a)
      .def("finish", &Lowering::finish);
}

}  // namespace kiln::bindings
