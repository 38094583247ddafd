// The GIL is released whenever the engine is entered: the engine holds locks while it allocates.
#include "engine/engine.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "bindings/bindings.h"
#include "bindings/building.h"
#include "bindings/live_weights.h"
#include "engine/file.h"
#include "engine/sharing.h"

namespace kiln::bindings {
namespace {

using namespace nb::literals;
using Profiles = decltype(BuildOptions::profiles);

nb::handle dict() { return reinterpret_cast<PyObject*>(&PyDict_Type); }

thread_local bool checks_calls = false;

class PythonEngine {
 public:
  PythonEngine(const Graph& graph, const std::string& target, int device, int optimization_level,
               const std::optional<std::string>& cache_dir, int64_t cache_bytes, bool cache_reads,
               bool cache_writes, const std::optional<std::string>& precision, bool oracle,
               const std::optional<std::string>& arch, const std::optional<Strings>& tactics,
               const Strings& library_dirs, bool host_memory, bool streams_weights,
               const std::shared_ptr<EngineFile>& code, const Profiles& profiles, bool live_weights)
      : device_(target == "cuda" && !host_memory ? std::optional(device) : std::nullopt) {
    if (target != "cuda" && target != "host")
      fail<InputError>("target is '{}', but must be 'cuda' or 'host'", target);
    const int threads = nb::cast<int>(nb::module_::import_("torch").attr("get_num_threads")());
    BuildOptions options{precision_named(precision), oracle, std::min(threads, hardware_threads())};
    options.profiles = profiles;
    options.live_weights = live_weights;
    options.has_caching_allocator = true;
    if (target == "cuda")
      options.cuda = {.device = device,
                      .optimization_level = optimization_level,
                      .cache = {cache_dir, cache_bytes, cache_reads, cache_writes},
                      .arch = arch,
                      .tactics = tactics,
                      .library_dirs = library_dirs};
    if (options.cuda && code)
      options.cuda->code = std::make_shared<const std::vector<cuda::Code>>(code->manifest.code);
    const Building building;
    engine_.emplace(graph, device_.allocator(), options);
    if (live_weights) live_.emplace(engine_->signature().weights);
    if (streams_weights && !live_weights) budget = engine_->automatic_budget();
  }

  void load(const nb::sequence& weights, bool borrow, const nb::object& overwrite) {
    const std::vector<Port>& ports = engine_->signature().weights;
    if (nb::len(weights) != ports.size())
      fail<InputError>("{} weights came, but the engine takes {}", nb::len(weights), ports.size());
    const Device host(std::nullopt);
    std::vector<Argument> arguments(ports.size());
    std::vector<Source> sources(ports.size());
    Weights given{sources, borrow, budget.value_or(kInfinite), steps_in_place(weights)};
    if (!keys_.empty()) given.place = std::bind_front(&PythonEngine::pooled, this);
    std::vector<bool> is_packed(ports.size()), is_in_place = is_packed, is_read = is_packed;
    for (const Packing& p : packings_.value_or(std::vector<Packing>())) {
      is_packed[p.weight] = true;
      is_in_place[p.weight] = given.packed.contains(p.step);
    }
    for (size_t b = 0; int64_t bytes : constant_bytes(engine_->plan()))
      if (const Buffer& buffer = engine_->plan().buffers[b++]; buffer.storage == Storage::weight)
        is_read[buffer.position] = bytes != kNone;
    auto accept = [&](size_t k) {
      return accept_weight(sources[k].is_remote ? host : device_, weights[k], ports[k]);
    };
    for (size_t k = 0; k < ports.size(); k++) {
      const nb::object weight = weights[k];
      if (nb::isinstance<EngineFile>(weight)) {
        sources[k] = nb::cast<const EngineFile&>(weight).tensors.at(k);
      } else if (!is_in_place[k]) {
        sources[k].is_remote = (budget || is_packed[k]) && !gpu_of(weight);
        sources[k].address = (arguments[k] = accept(k)).address;
      }
    }
    Stream stream = device_.current_stream();
    std::vector<Loaded> loaded;
    auto before_preparing = [&] {
      const nb::gil_scoped_acquire gil;
      if (!overwrite.is_none()) overwrite();
      for (size_t k = 0; k < ports.size(); k++) {
        const nb::object weight = weights[k];
        Loaded& kept = loaded.emplace_back();
        if (nb::isinstance<EngineFile>(weight)) continue;
        if (arguments[k].is_copy && !overwrite.is_none())
          arguments[k].tensor.attr("copy_")(accept(k).tensor);
        kept = {address_of(weight), version_of(weight), arguments[k].is_copy || budget};
        // Holding the memory also keeps a new tensor from taking its address unnoticed.
        if (borrow)
          kept.held = {weight.attr("detach")(), is_read[k] ? arguments[k].tensor : nb::object()};
      }
    };
    try {
      // Only the first load tunes. A later one must not be left half done.
      std::variant<std::monostate, Building, nb::gil_scoped_release> unlocked;
      loaded_ ? void(unlocked.emplace<2>()) : void(unlocked.emplace<1>());
      engine_->load(given, stream, before_preparing);
    } catch (...) {
      // It may have taken the new weights before it failed, so both stay alive.
      if (loaded_) loaded_ = joined(std::move(*loaded_), loaded);
      throw;
    }
    loaded_ = live_ ? std::vector<Loaded>() : std::move(loaded);
  }

  bool refresh(const nb::sequence& weights) {
    bool are_same = loaded_ && nb::len(weights) == loaded_->size(), are_unchanged = are_same;
    for (size_t k = 0; are_same && k < loaded_->size(); k++) {
      const nb::object weight = weights[k];
      are_same = (*loaded_)[k].address == address_of(weight);
      are_unchanged = are_unchanged && (*loaded_)[k].version == version_of(weight);
    }
    if (!are_same && has_owner_) return false;
    if (!are_same || !are_unchanged) load(weights, true, nb::none());
    return true;
  }

  void share(nb::object pool) {
    if (loaded_) fail<InputError>("an engine can share its weights only before its first load");
    pool_ = std::move(pool);
    keys_ = keys_of_prepared(engine_->plan(),
                             mapped(engine_->signature().weights, std::mem_fn(&Port::name)));
  }

  Ints packed() {
    if (!packings_) {
      packings_ = budget ? std::vector<Packing>() : packings_of(engine_->plan());
      const std::vector<Port>& ports = engine_->signature().weights;
      std::set<int> complex;
      for (const Packing& p : *packings_)
        if (ports[p.weight].is_complex) complex.insert(p.step);
      std::erase_if(*packings_, [&](const Packing& p) { return complex.contains(p.step); });
    }
    return mapped(*packings_, [](const Packing& p) { return int64_t{p.weight}; });
  }

  std::vector<nb::object> views() {
    has_owner_ = true;
    if (!loaded_ || !views_.empty() || packed().empty()) return views_;
    return views_ = mapped(*packings_, [&](const Packing& p) {
             const Port& port = engine_->signature().weights[p.weight];
             const nb::handle bytes =
                 std::get_deleter<Allocation>(engine_->memory_of(p.buffer))->tensor;
             nb::object view = device_.empty(port.dtype, {0}, {1});
             view.attr("set_")(bytes.attr("untyped_storage")(), p.offset, p.shape, p.strides);
             try {
               return view.attr("view")(Sizes()(port.shape));
             } catch (const nb::python_error&) {
               while (nb::cast<size_t>(view.attr("ndim")) <= port.shape.size())
                 view = view.attr("unsqueeze")(0);
               return view;
             }
           });
  }

  nb::object run(const nb::args& inputs, std::vector<StepTime>* profile) {
    const Signature& signature = engine_->signature();
    const size_t live_count = live_ ? signature.weights.size() : 0;
    if (inputs.size() != signature.inputs.size() + live_count)
      fail<InputError>(
          "{} inputs came, but the engine takes {}: {}", inputs.size(), signature.inputs.size(),
          fmt::join(mapped(signature.inputs, [](const Port& p) { return p.name; }), ", "));
    Ints sizes;
    sizes.reserve(4 * inputs.size());
    std::vector<Argument> arguments;
    arguments.reserve(inputs.size());
    for (const Port& port : signature.inputs)
      arguments.push_back(device_.accept(inputs[arguments.size()], port, "input", sizes));
    signature.refuse_overlaps([&](int64_t k) { return arguments[k].span; });
    const Addresses addresses = mapped(arguments, [](const Argument& x) { return x.address; });

    const LiveWeights::Found weights =
        live_ ? live_->find(device_, inputs, arguments.size()) : LiveWeights::Found();

    nb::object outputs = nb::steal(PyTuple_New(std::ssize(signature.outputs)));
    auto make_output = [&](int k, const Ints& shape, const Ints& strides) {
      const nb::gil_scoped_acquire gil;
      const Port& port = signature.outputs[k];
      nb::object result =
          port.size ? nb::int_(shape[0]) : device_.empty(port.dtype, shape, strides);
      const nb::handle made = (port.is_complex ? as_complex(result) : result).release();
      PyTuple_SET_ITEM(outputs.ptr(), k, made.ptr());
      return port.size ? nullptr : address_of(made);
    };
    const Call call{sizes,
                    addresses,
                    device_.current_stream(),
                    std::ref(make_output),
                    profile,
                    signature.takes_seed ? device_.draw_seed() : 0,
                    weights.addresses,
                    checks_calls};
    {
      const nb::gil_scoped_release unlocked;
      engine_->run(call);
    }
    for (size_t k = 0; k < arguments.size(); k++)
      if (arguments[k].is_copy && signature.inputs[k].is_written)
        inputs[k].attr("detach")().attr("copy_")(
            signature.inputs[k].is_complex ? as_complex(arguments[k].tensor) : arguments[k].tensor);
    return outputs;
  }

  nb::list profile(const nb::args& inputs) {
    std::vector<StepTime> times;
    run(inputs, &times);
    nb::list result;
    for (const StepTime& t : times)
      result.append(dict()("name"_a = t.name, "tactic"_a = t.tactic,
                           "microseconds"_a = t.microseconds, "flops"_a = t.flops,
                           "bytes"_a = t.bytes, "weight_bytes"_a = t.weight_bytes,
                           "scratch_bytes"_a = t.scratch_bytes));
    return result;
  }

  // The positions of the weights that a load copies or computes from.
  Ints prepared() const {
    std::set<int64_t> positions;
    for (const Step& step : engine_->plan().prepare)
      for (const Access& slot : step.slots)
        if (const Buffer& x = engine_->plan().buffers[slot.buffer]; x.storage == Storage::weight)
          positions.insert(x.position);
    for (size_t k = 0; loaded_ && k < loaded_->size(); k++)
      if ((*loaded_)[k].is_copy) positions.insert(static_cast<int64_t>(k));
    return {positions.begin(), positions.end()};
  }

  void wait() {
    Stream stream = device_.current_stream();
    const nb::gil_scoped_release unlocked;
    engine_->wait(stream);
  }

  Engine& engine() { return *engine_; }

  std::optional<int64_t> budget;  // Set if it streams its weights, which may then be on the CPU.

 private:
  struct Loaded {
    Address address = nullptr;
    int64_t version = 0;
    bool is_copy = false;
    std::vector<nb::object> held;
  };

  Memory pooled(int buffer, int64_t bytes) const {
    const auto key = keys_.find(buffer);
    if (key == keys_.end()) return device_.allocator()(bytes);
    const nb::gil_scoped_acquire gil;
    nb::object tensor = pool_.attr("get")(key->second);
    if (tensor.is_none()) {
      tensor = device_.empty(DType::u8, {std::max<int64_t>(bytes, 1)}, {1});
      pool_[key->second.c_str()] = tensor;
    }
    const Address address = address_of(tensor);
    return Memory(address, Allocation{tensor.release()});
  }

  // Those steps of `prepare` whose weights all come as the views of their own packed forms.
  std::set<int> steps_in_place(const nb::sequence& weights) const {
    std::set<int> steps, others;
    for (size_t k = 0; k < views_.size(); k++) {
      const Packing& p = (*packings_)[k];
      const nb::object weight = weights[p.weight];
      const bool is_view =
          weight.is(views_[k]) ||
          (weight.type().is(views_[k].type()) && address_of(weight) == address_of(views_[k]) &&
           weight.attr("is_set_to")(views_[k]).is(Py_True));
      (is_view ? steps : others).insert(p.step);
    }
    for (int step : others) steps.erase(step);
    return steps;
  }

  Device device_;
  std::optional<std::vector<Loaded>> loaded_;
  std::optional<std::vector<Packing>> packings_;
  std::vector<nb::object> views_;  // Of each of those, once they have been asked for.
  bool has_owner_ = false;
  nb::object pool_;
  std::map<int, std::string> keys_;  // In the pool, by buffer.
  std::optional<LiveWeights> live_;
  std::optional<Engine> engine_;
};

nb::list compile_for(const Graph& graph, const std::string& arch, const Strings& library_dirs,
                     const std::optional<std::string>& precision,
                     const std::optional<Strings>& tactics, int candidates,
                     const std::optional<std::string>& cache_dir) {
  const cuda::Options options{
      .cache = {cache_dir}, .arch = arch, .tactics = tactics, .library_dirs = library_dirs};
  std::vector<cuda::KernelReport> reports;
  {
    const Building building;
    const Plan plan =
        optimize_and_plan(graph, cuda::pass_options(arch), {precision_named(precision)});
    reports = cuda::compile_offline(plan, options, candidates);
  }
  nb::list result;
  for (const cuda::KernelReport& r : reports) {
    result.append(dict()("name"_a = r.name, "shared_bytes"_a = r.shared_bytes,
                         "source"_a = r.source,
                         "cubin"_a = nb::bytes(r.cubin.data(), r.cubin.size())));
  }
  return result;
}

}  // namespace

void bind_engine(nb::module_& m) {
  nb::class_<PythonEngine>(m, "Engine", nb::is_weak_referenceable())
      .def(
          nb::init<const Graph&, const std::string&, int, int, const std::optional<std::string>&,
                   int64_t, bool, bool, const std::optional<std::string>&, bool,
                   const std::optional<std::string>&, const std::optional<Strings>&, const Strings&,
                   bool, bool, const std::shared_ptr<EngineFile>&, const Profiles&, bool>(),
          "graph"_a, nb::kw_only(), "target"_a = "host", "device"_a = 0, "optimization_level"_a = 3,
          "cache_dir"_a = nb::none(), "cache_bytes"_a = CacheOptions().max_bytes,
          "cache_reads"_a = true, "cache_writes"_a = true, "precision"_a = nb::none(),
          "oracle"_a = false, "arch"_a = nb::none(), "tactics"_a = nb::none(),
          "library_dirs"_a = Strings(), "host_memory"_a = false, "streams_weights"_a = false,
          "code"_a = nb::none(), "profiles"_a = Profiles(), "live_weights"_a = false,
          "With `host_memory` the cuda target takes CPU tensors, as an emulated driver needs. With "
          "`live_weights` each call brings the weights after its inputs, and one load is enough.")
      .def(
          "load", &PythonEngine::load, "weights"_a, "borrow"_a = false, "overwrite"_a = nb::none(),
          "`overwrite` is called when nothing but a wrong weight can fail, and no call is running.")
      .def_rw("budget", &PythonEngine::budget, "Takes effect at the next load.")
      .def("weight_bytes", [](PythonEngine& e) { return e.engine().weight_bytes(); })
      .def(
          "automatic_budget", [](PythonEngine& e) { return e.engine().automatic_budget(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def(
          "code", [](PythonEngine& e) { return e.engine().code(); },
          nb::call_guard<nb::gil_scoped_release>())
      .def("rebuild_note", [](PythonEngine& e) { return e.engine().rebuild_note(); })
      .def("refresh", &PythonEngine::refresh, "weights"_a,
           "Borrows `weights` again if PyTorch has recorded a change to any. Once a module has "
           "taken the `views`, it gives False for other tensors than those of the last load.")
      .def("share", &PythonEngine::share, "pool"_a,
           "Keeps prepared weights in a mapping that other engines use too. They must be on the "
           "same device, and be given the same values under the same names.")
      .def("packed", &PythonEngine::packed, "The weights that loading only rearranges.")
      .def("views", &PythonEngine::views, "Once it is loaded, each of those within its new form.")
      .def("weight_shapes",
           [](PythonEngine& e) {
             return mapped(e.engine().signature().weights, [](const Port& port) {
               return Sizes()(Shape(port.shape.begin(), port.shape.end() - port.is_complex));
             });
           })
      .def("__call__",
           [](PythonEngine& e, const nb::args& inputs) { return e.run(inputs, nullptr); })
      .def("profile", &PythonEngine::profile)
      .def("check", &PythonEngine::wait, "Waits for the calls on the current stream.")
      .def("prepared", &PythonEngine::prepared,
           "The weights of which the last load made something, so that calls miss writes to them.")
      .def("describe", [](PythonEngine& e) { return e.engine().describe(); })
      .def("listing", [](PythonEngine& e) { return e.engine().listing(); });
  m.def(
      "check_calls", [](bool checks) { return std::exchange(checks_calls, checks); },
      "Sets whether this thread's calls are checked, and gives what held before.");
  m.def("compile_for", &compile_for, "graph"_a, "arch"_a, "library_dirs"_a, nb::kw_only(),
        "precision"_a = nb::none(), "tactics"_a = nb::none(), "candidates"_a = 1,
        "cache_dir"_a = nb::none(),
        "Compiles the best `candidates` kernels of each step for a GPU that need not be there.");
  m.def(
      "tactics_for",
      [](const Graph& graph, const std::optional<std::string>& arch, const Strings& library_dirs) {
        return list_tactics(graph, {.arch = arch, .library_dirs = library_dirs});
      },
      "graph"_a, "arch"_a.none(), "library_dirs"_a,
      "The name and estimated microseconds of each step's tactics, best first. Without `arch` they "
      "are those of the first GPU.");
}

}  // namespace kiln::bindings
