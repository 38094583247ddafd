#include "bindings/bindings.h"
#include "kiln/error.h"

namespace nb = nanobind;

NB_MODULE(_core, m) {
  using namespace kiln;
  // Engines live in caches that the interpreter does not empty before it exits.
  nb::set_leak_warnings(false);
  const nb::exception<Error> error(m, "Error", PyExc_RuntimeError);
  // NOLINTBEGIN(bugprone-throw-keyword-missing,bugprone-unused-raii): these register the classes.
  nb::exception<InputError>(m, "InputError", nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  nb::exception<Unsupported>(m, "Unsupported", error);
  nb::exception<PlatformError>(m, "PlatformError", error);
  nb::exception<InternalError>(m, "InternalError", error);
  // NOLINTEND(bugprone-throw-keyword-missing,bugprone-unused-raii)
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const OutOfMemory& e) {
      PyErr_SetString(nb::module_::import_("torch").attr("OutOfMemoryError").ptr(), e.what());
    }
  });
  bindings::bind_graph(m);
  bindings::bind_lowering(m);
  bindings::bind_passes(m);
  bindings::bind_refitting(m);
  bindings::bind_files(m);
  bindings::bind_engine(m);
  bindings::bind_costs(m);
  bindings::bind_checksums(m);
  bindings::bind_process_groups();
}
