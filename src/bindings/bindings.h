// The parts of the extension module `torch_kiln._core`.
#pragma once

#include <nanobind/nanobind.h>

namespace kiln::bindings {

void bind_graph(nanobind::module_& m);
void bind_lowering(nanobind::module_& m);
void bind_files(nanobind::module_& m);
void bind_checksums(nanobind::module_& m);
void bind_costs(nanobind::module_& m);
void bind_engine(nanobind::module_& m);
void bind_refitting(nanobind::module_& m);
void bind_passes(nanobind::module_& m);
void bind_process_groups();

}  // namespace kiln::bindings
