#include "base/parallel.h"
#include "runtime/state.h"

namespace kiln::runtime {
namespace {

Port public_port(const kiln::Port& port, std::string name) {
  Port result{std::move(name), port.dtype};
  for (Expr size : port.size ? kiln::Shape{*port.size} : port.shape) {
    const Range range = size.range();
    result.min.push_back(port.size ? range.min : std::max<int64_t>(range.min, 0));
    result.typical.push_back(size.hint());
    result.max.push_back(range.max >= kMaxSize ? -1 : range.max);
  }
  result.is_int = port.size.has_value();
  result.is_written = port.is_written;
  result.is_complex = port.is_complex;
  result.order = port.order;
  return result;
}

Options completed(Options options) {
  if (options.device < kAnyDevice) fail<InputError>("there is no device {}", options.device);
  if (options.weight_budget.value_or(0) < kAutomaticBudget)
    fail<InputError>("a weight budget of {} bytes is negative", *options.weight_budget);
  options.library_dirs = joined(options.library_dirs, library_folders());
  if (!options.cache_dir) options.cache_dir = default_cache_dir();
  if (options.cache_dir == "") options.cache_dir.reset();
  if (options.threads < 1) options.threads = hardware_threads();
  return options;
}

int choose_device(const Options& options, std::vector<std::string>& notes) {
  if (options.device != kAnyDevice) return options.device;
  try {
    Machine::gpu(0, options.library_dirs);
    return 0;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    notes.push_back(
        fmt::format("The engine runs on the CPU, which is slow, because {}", error.what()));
    return kHost;
  }
}

BuildOptions build_options(const std::shared_ptr<const EngineFile>& file, const Options& options,
                           int device) {
  const Manifest& manifest = file->manifest;
  BuildOptions build{.lower_precision = manifest.precision, .threads = options.threads};
  build.profiles = manifest.profiles;
  if (device == kHost) return build;
  cuda::Options& cuda = build.cuda.emplace();
  cuda.device = device;
  cuda.optimization_level = options.optimization_level.value_or(manifest.optimization_level);
  cuda.cache.folder = options.cache_dir;
  cuda.library_dirs = options.library_dirs;
  cuda.code = {file, &manifest.code};
  return build;
}

}  // namespace

void check_tensor(const Tensor& x, const kiln::Port& port, const char* role, int device) {
  validate(x, port.name);
  if (x.shape.size() != port.shape.size())
    fail<InputError>("{} '{}' has shape ({}), but the engine accepts {}", role, port.name,
                     fmt::join(x.shape, ", "), port.size ? "an int" : port.accepted_shape());
  if (x.on_gpu && (device == kHost || port.size))
    fail<InputError>("{} '{}' is on a GPU, but must be on the host", role, port.name);
  if (x.on_gpu && !is_dense(x, port.order))
    fail<InputError>("{} '{}' is on the GPU, where it must have the strides ({})", role, port.name,
                     fmt::join(strides_for(x.shape, port.order), ", "));
}

void check_weight(const Tensor& x, const kiln::Port& port, const std::string& name, int device) {
  check_tensor(x, {name, port.dtype, port.shape}, "weight", device);
  if (x.shape != Sizes()(port.shape))
    fail<InputError>("weight '{}' has shape ({}), but the engine accepts {}", name,
                     fmt::join(x.shape, ", "), port.accepted_shape());
}

Ports::Ports(const EngineFile& file) {
  const Signature& signature = file.signature;
  for (int64_t k = 0; const kiln::Port& port : signature.inputs)
    if (!contains(file.manifest.state, k++)) inputs.push_back(public_port(port, port.name));
  for (const kiln::Port& port : signature.outputs)
    outputs.push_back(public_port(port, file.manifest.outputs[outputs.size()]));
  for (const kiln::Port& port : signature.weights) weights.push_back(public_port(port, port.name));
}

Engine::State::State(std::shared_ptr<const EngineFile> opened, const Options& given)
    : file(std::move(opened)),
      ports(*file),
      stored(stored_ports(file->signature, file->manifest.state)),
      options(completed(given)),
      device(choose_device(options, notes)),
      machine(device == kHost ? Machine::host() : Machine::gpu(device, options.library_dirs)),
      refitted(stored.size()),
      dependents(file->refit_rules.dependents),
      engine(
          file->graph, [this](int64_t bytes) { return allocate(bytes); },
          build_options(file, options, device)) {
  file->require_unchanged();
  const auto weights = std::span(file->tensors).first(ports.weights.size());
  if (std::ranges::all_of(weights, &Source::address)) load(weights);
  for (size_t k = weights.size(); k < stored.size(); k++) {
    if (!file->tensors[k].address) continue;
    refitted[k] = empty_on_host(stored[k].dtype, Sizes()(stored[k].shape), stored[k].order);
    Machine::host().fetch(static_cast<Address>(refitted[k].data), file->tensors[k],
                          refitted[k].bytes(), nullptr);
  }
  file->require_unchanged();
}

Memory Engine::State::allocate(int64_t bytes) {
  if (options.allocate) return std::static_pointer_cast<std::byte>(options.allocate(bytes));
  Memory memory = machine.allocate(bytes);
  const std::scoped_lock lock(keeping);
  if (is_capturing) kept.push_back(memory);
  return memory;
}

Tensor Engine::State::on_host(const Tensor& x, const Ints& order, Stream stream) const {
  Tensor copy = empty_on_host(x.dtype, x.shape, order);
  if (x.on_gpu) {
    machine.copy(copy.data, x.data, x.bytes(), stream);
    machine.wait(stream);
  } else {
    copy_elements(copy, x);
  }
  return copy;
}

void Engine::State::load(std::span<const Source> sources, const std::function<void()>& overwrite) {
  if (options.weight_budget == kAutomaticBudget) options.weight_budget = engine.automatic_budget();
  engine.load({sources, false, options.weight_budget.value_or(kInfinite)}, nullptr, overwrite);
  is_loaded = true;
  has_lost_weights = false;
}

void Engine::State::require_tensors() {
  const std::scoped_lock lock(mutex);
  for (size_t k = is_loaded ? ports.weights.size() : 0; k < stored.size(); k++)
    if (!refitted[k].owner && !file->tensors[k].address)
      fail<InputError>("the engine was saved without weights, and still lacks '{}'. Refit it first",
                       stored[k].name);
}

Engine Engine::load(const std::string& path, const Options& options) {
  return Engine(std::make_shared<State>(EngineFile::open(path), options));
}

Engine Engine::from_bytes(std::string bytes, const Options& options) {
  const auto kept = std::make_shared<const std::string>(std::move(bytes));
  return Engine(std::make_shared<State>(EngineFile::from_bytes(*kept, kept), options));
}

int Engine::device() const { return state_->device; }
const std::vector<Port>& Engine::inputs() const { return state_->ports.inputs; }
const std::vector<Port>& Engine::outputs() const { return state_->ports.outputs; }
const std::vector<Port>& Engine::weights() const { return state_->ports.weights; }

std::vector<std::string> Engine::notes() const {
  std::vector<std::string> notes = state_->notes;
  if (std::string note = state_->engine.rebuild_note(); !note.empty()) notes.push_back(note);
  return notes;
}

void Engine::borrow(const std::vector<Tensor>& weights, Stream stream) {
  State& s = *state_;
  if (weights.size() != s.ports.weights.size())
    fail<InputError>("{} weights came, but the engine takes {}", weights.size(),
                     s.ports.weights.size());
  std::vector<Source> sources;
  for (const Tensor& x : weights) {
    const kiln::Port& port = s.stored[sources.size()];
    check_weight(x, port, port.name, s.device);
    if (x.dtype != port.dtype || !is_dense(x))
      fail<InputError>("weight '{}' must be a row-major {} tensor", port.name,
                       long_name(port.dtype));
    const bool is_aligned = reinterpret_cast<uintptr_t>(x.data) % kAlignment == 0;
    sources.push_back(
        {static_cast<Address>(x.data), x.on_gpu != (s.device != kHost) || !is_aligned});
  }
  const std::scoped_lock lock(s.mutex);
  if (s.options.weight_budget == kAutomaticBudget)
    s.options.weight_budget = s.engine.automatic_budget();
  s.engine.load({sources, true, s.options.weight_budget.value_or(kInfinite)}, stream);
  s.is_loaded = true;
  s.has_lost_weights = false;
}

const char* version() { return kVersion; }

}  // namespace kiln::runtime
