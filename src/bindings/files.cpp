// The .kiln file, and the settings and results of a build that it or a cache keeps.
#include <nanobind/stl/map.h>

#include <chrono>

#include "base/system.h"
#include "bindings/bindings.h"
#include "bindings/building.h"
#include "engine/engine.h"
#include "engine/file.h"
#include "ir/text.h"

// Its graph only claims to be copyable.
template <>
struct nanobind::detail::is_copy_constructible<kiln::EngineFile> : std::false_type {};
template <>
struct nanobind::detail::is_copy_constructible<kiln::Graph> : std::false_type {};

namespace kiln::bindings {
namespace {

using namespace nb::literals;

void poll_signals() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point last;
  if (Clock::now() - last < std::chrono::milliseconds(50)) return;
  const nb::gil_scoped_acquire gil;
  last = Clock::now();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Machine& machine_of(std::optional<int> gpu) {
  return gpu ? Machine::gpu(*gpu, {}) : Machine::host();
}

std::shared_ptr<EngineFile> open_file(const nb::bytes& path) {
  const std::string name(path.c_str(), path.size());
  const Building building;
  return EngineFile::open(name);
}

std::shared_ptr<EngineFile> file_in(const nb::bytes& content) {
  const std::string_view bytes(content.c_str(), content.size());
  const std::shared_ptr<PyObject> owner(content.inc_ref().ptr(), [](PyObject* object) {
    const nb::gil_scoped_acquire gil;
    Py_DECREF(object);
  });
  const Building building;
  return EngineFile::from_bytes(bytes, owner);
}

// Tensors that the file stores once come back as one.
nb::list read_tensors(const EngineFile& file, std::optional<int> for_weights,
                      std::optional<int> for_state, const Ints& skipped) {
  nb::list tensors;
  std::map<std::tuple<Address, DType, Ints>, nb::object> known;
  for (const Port& port : stored_ports(file.signature, file.manifest.state)) {
    if (contains(skipped, tensors.size())) {
      tensors.append(nb::none());
      continue;
    }
    const Source& source = file.tensors[tensors.size()];
    const bool is_weight = tensors.size() < file.signature.weights.size();
    const std::optional<int> gpu = is_weight ? for_weights : for_state;
    const Ints shape = Sizes()(port.shape);
    nb::object& tensor = known[{source.address, port.dtype, shape}];
    if (!tensor || !is_weight || !source.address) {
      const Device device(gpu);
      tensor = device.empty(port.dtype, shape, Sizes()(dense_strides(port.shape, port.order)));
      Address to = address_of(tensor);
      Stream stream = device.current_stream();
      if (!source.address) tensor.attr("zero_")();
      if (port.is_complex) tensor = as_complex(tensor);
      const Building building;
      allow_interrupt();
      if (source.address) machine_of(gpu).fetch(to, source, bytes_of(port), stream);
      machine_of(gpu).wait(stream);
    }
    tensors.append(tensor);
  }
  return tensors;
}

void write(const Manifest& manifest, const Graph& graph, const std::map<int, nb::object>& tensors,
           const nb::callable& sink) {
  Argument current;
  std::vector<Stored> stored;
  for (const Port& port : stored_ports(Signature(graph), manifest.state)) {
    const auto given = tensors.find(static_cast<int>(stored.size()));
    Stored& place = stored.emplace_back();
    if (given == tensors.end()) continue;
    const std::optional<int> gpu = gpu_of(given->second);
    auto fetch = [&current, gpu, port, tensor = nb::handle(given->second)] {
      const nb::gil_scoped_acquire gil;
      const Device device(gpu);
      current = {};
      current = accept_weight(device, tensor, port);
      machine_of(gpu).wait(device.current_stream());
      return current.address;
    };
    place = {&machine_of(gpu), address_of(given->second), bytes_of(port), fetch};
  }
  const Building building;
  write_engine_file(manifest, stored, [&](std::string_view block) {
    allow_interrupt();
    const nb::gil_scoped_acquire gil;
    sink(nb::bytes(block.data(), block.size()));
  });
}

}  // namespace

Building::Building() : interruptible_(poll_signals) {}

std::optional<DType> precision_named(const std::optional<std::string>& name) {
  for (DType type : {DType::f16, DType::bf16})
    if (name == long_name(type)) return type;
  if (name) fail<InputError>("precision is '{}', but must be 'float16' or 'bfloat16'", *name);
  return std::nullopt;
}

std::optional<int> gpu_of(nb::handle tensor) {
  if (!nb::getattr(tensor, "is_cuda", nb::none()).is(Py_True)) return std::nullopt;
  return nb::cast<int>(tensor.attr("get_device")());
}

Argument accept_weight(const Device& device, nb::handle given, const Port& port) {
  Ints sizes;
  const Ints shape = Sizes()(port.shape);
  const bool is_split = nb::hasattr(given, "ndim") &&
                        nb::cast<size_t>(given.attr("ndim")) > shape.size() &&
                        nb::cast<int64_t>(given.attr("numel")()) == Sizes()(numel(port.shape));
  const nb::object whole = is_split ? given.attr("reshape")(shape) : nb::borrow(given);
  Argument argument = device.accept(whole, port, "weight", sizes);
  argument.is_copy |= is_split;
  if (sizes != shape)
    fail<InputError>("weight '{}' has shape ({}), but the engine accepts {}", port.name,
                     fmt::join(sizes, ", "), port.accepted_shape());
  return argument;
}

void bind_files(nb::module_& m) {
  nb::class_<cuda::Code>(m, "Code", "An engine's kernels and tactics for one architecture.")
      .def_ro("arch", &cuda::Code::arch)
      .def_ro("notes", &cuda::Code::notes);
  m.def(
      "code_for",
      [](const EngineFile& file, const std::string& arch, const Strings& library_dirs,
         const std::optional<std::string>& cache_dir, int64_t bytes, bool reads, bool writes) {
        const Building building;
        const cuda::Options options{
            .cache = {cache_dir, bytes, reads, writes}, .arch = arch, .library_dirs = library_dirs};
        return build_code(file.graph, {.lower_precision = file.manifest.precision,
                                       .cuda = options,
                                       .profiles = file.manifest.profiles});
      },
      "file"_a, "arch"_a, "library_dirs"_a, "cache_dir"_a.none(), "cache_bytes"_a, "cache_reads"_a,
      "cache_writes"_a, "Chooses by estimates, and needs no GPU.");

  nb::class_<Manifest>(m, "Manifest")
      .def(
          "__init__",
          [](Manifest* self, const Graph& graph, const std::optional<std::string>& precision,
             int level) {
            new (self) Manifest{print_portable(graph),
                                precision_named(precision),
                                level,
                                {},
                                mapped(sequence(0, std::ssize(graph.outputs)),
                                       [](int64_t k) { return fmt::format("output{}", k); })};
          },
          "graph"_a, "precision"_a.none(), "optimization_level"_a)
      .def_rw("profiles", &Manifest::profiles)
      .def_rw("outputs", &Manifest::outputs)
      .def_rw("state", &Manifest::state)
      .def_rw("names", &Manifest::names)
      .def_rw("code", &Manifest::code, nb::rv_policy::copy)
      .def_rw("python", &Manifest::python)
      .def_rw("refit", &Manifest::refit)
      .def("write", &write, "graph"_a, "tensors"_a, "sink"_a,
           "`tensors` holds those to store, by position.");

  nb::class_<EngineFile>(m, "File")
      .def_static("open", &open_file, "path"_a)
      .def_static("from_bytes", &file_in, "content"_a)
      .def_ro("graph", &EngineFile::graph)
      .def("manifest",
           [](const EngineFile& file) {
             Manifest copy = file.manifest;
             copy.producer = Manifest().producer;
             return copy;
           })
      .def("require_unchanged", &EngineFile::require_unchanged)
      .def("missing",
           [](const EngineFile& file) {
             Ints positions = sequence(0, std::ssize(file.tensors));
             std::erase_if(positions,
                           [&](int64_t k) { return file.tensors[k].address != nullptr; });
             return positions;
           })
      .def("weight_count", [](const EngineFile& file) { return file.signature.weights.size(); })
      .def("tensors", &read_tensors, "gpu_of_weights"_a.none(), "gpu_of_state"_a.none(),
           "skipped"_a);

  m.def(
      "create_replacement",
      [](const nb::bytes& path, const nb::bytes& original) {
        return create_replacement(path.c_str(), original.c_str()).value();
      },
      "path"_a, "original"_a, "Gives the errno, or 0.");
  m.def("portable_source", &portable_source, "source"_a);
  m.def("library_folders", &library_folders, "package_dirs"_a);
  m.def("default_cache_dir", &default_cache_dir);
}

}  // namespace kiln::bindings
