// Gives a loaded engine new weights. The rules are those of engine/refitting.h.
#include "base/digest.h"
#include "engine/checkpoints.h"
#include "runtime/state.h"

namespace kiln::runtime {
namespace {

std::string_view content_of(const Tensor& dense) {
  return {static_cast<const char*>(dense.data), static_cast<size_t>(dense.bytes())};
}

// Dense and on the host, where `x` must be too.
Tensor cast(const std::string& name, const Tensor& x, DType dtype) {
  require_castable(name, x.dtype, dtype);
  return made_dense(converted(x, dtype, fmt::format("weight '{}'", name)));
}

NamedTensors with_known_names(const NamedTensors& weights, const Manifest& manifest) {
  if (weights.empty()) fail<InputError>("a refit needs at least one weight");
  auto name_of = [](const auto& entry) { return entry.first; };
  const auto names = resolve_names(mapped(weights, name_of), mapped(manifest.names, name_of));
  NamedTensors renamed;
  for (size_t k = 0; const auto& [name, x] : weights) renamed[names[k++]] = x;
  return renamed;
}

// Gives the dependents as they are after a refit from `weights`.
std::vector<Dependent> checked(std::vector<Dependent> dependents, const NamedTensors& weights) {
  for (Dependent& each : dependents) {
    const auto weight = weights.find(each.weight);
    if (weight == weights.end()) continue;
    if (each.kind == Dependent::Kind::part) each.refuse();
    const uint64_t now = digest(content_of(cast(each.weight, weight->second, each.dtype)));
    if (std::exchange(each.digest, now) != now && !weights.contains(each.name)) each.refuse();
  }
  return dependents;
}

// Runs encoders on the host, so that a refit compiles no kernel.
class Encoders {
 public:
  explicit Encoders(int threads) : threads_(threads) {}

  // `inputs` are those of Coding::encoder, dense and aligned.
  std::vector<Tensor> run(const Coding& coding, const std::vector<Tensor>& inputs) {
    std::optional<kiln::Engine>& engine = engines_[coding.encoder_key()];
    if (!engine) {
      auto allocate = [](int64_t bytes) { return Machine::host().allocate(bytes); };
      engine.emplace(coding.encoder(), allocate, BuildOptions{.threads = threads_});
      engine->load({}, nullptr);
    }
    Ints sizes;
    for (const Tensor& x : inputs) sizes = joined(std::move(sizes), x.shape);
    const auto addresses = mapped(inputs, [](auto& x) { return static_cast<Address>(x.data); });
    const std::vector<kiln::Port>& ports = engine->signature().outputs;
    std::vector<Tensor> parts(ports.size());
    auto make_output = [&](int k, const Ints& shape, const Ints&) {
      parts[k] = empty_on_host(ports[k].dtype, shape);
      return static_cast<Address>(parts[k].data);
    };
    engine->run({sizes, addresses, nullptr, make_output});
    return parts;
  }

 private:
  int threads_;
  std::map<std::string, std::optional<kiln::Engine>> engines_;
};

// The values that the tensors of a file have after a refit.
class Draft {
 public:
  // `current` has those of earlier refits.
  Draft(const EngineFile& file, std::vector<Tensor> current, int threads)
      : tensors(std::move(current)),
        file_(file),
        ports_(stored_ports(file.signature, file.manifest.state)),
        given_as_(ports_.size()),
        encoders_(threads) {}

  // `x` is on the host and is not written again.
  void set(const std::string& name, const Tensor& x) {
    for (int64_t k : places_of(name)) {
      const kiln::Port& port = ports_[k];
      check_weight(x, port, name, kHost);
      const Tensor value = made_dense(cast(name, x, port.dtype), port.order);
      if (!given_as_[k].empty() && content_of(value) != content_of(tensors[k]))
        refuse_untying(given_as_[k], name);
      tensors[k] = value;
      given_as_[k] = name;
    }
  }

  // Sets the codes and scales of the coding's weight, if that is among `weights`.
  void encode(const Coding& coding, const NamedTensors& weights) {
    std::vector<Tensor> inputs;
    std::string first;
    for (const std::string& name : joined({coding.weight}, coding.tied)) {
      const auto given = weights.find(name);
      if (given == weights.end()) continue;
      const kiln::Shape shape(coding.shape.begin(), coding.shape.end());
      check_weight(given->second, {name, coding.source, shape}, name, kHost);
      const Tensor value = cast(name, given->second, coding.source);
      if (inputs.empty()) {
        inputs.push_back(value);
        first = name;
      } else if (content_of(value) != content_of(inputs[0])) {
        refuse_untying(first, name);
      }
    }
    if (inputs.empty()) return;
    for (const std::string& name : coding.factors()) inputs.push_back(vector_named(name));
    if (!coding.means.empty()) {
      const Ints shape{std::ssize(coding.means) / coding.channels(), coding.channels()};
      const Tensor& means = inputs.emplace_back(empty_on_host(DType::f32, shape));
      std::memcpy(means.data, coding.means.data(), means.bytes());
    }
    const std::vector<Tensor> parts = encoders_.run(coding, inputs);
    for (size_t k = 0; const std::string& name : coding.parts()) set(name, parts[k++]);
  }

  std::vector<Tensor> tensors;

 private:
  const Ints& places_of(const std::string& name) const {
    const auto places = file_.manifest.names.find(name);
    if (places == file_.manifest.names.end())
      fail<InputError>("the engine's file has no tensor named '{}'", name);
    return places->second;
  }

  // The elements of a float32 tensor, which only the file may hold.
  Tensor vector_named(const std::string& name) {
    const Ints& places = places_of(name);
    if (places.empty() || ports_[places[0]].dtype != DType::f32 ||
        (!tensors[places[0]].owner && !file_.tensors[places[0]].address))
      fail<InputError>("the engine's file lacks the float32 values of '{}'", name);
    const int64_t k = places[0];
    if (!tensors[k].owner && !snapshot_) snapshot_ = file_.snapshot();
    const Tensor copy = empty_on_host(DType::f32, {Sizes()(numel(ports_[k].shape))});
    const void* from = tensors[k].owner ? tensors[k].data : snapshot_->tensors[k].address;
    std::memcpy(copy.data, from, copy.bytes());
    return copy;
  }

  const EngineFile& file_;
  std::vector<kiln::Port> ports_;
  std::vector<std::string> given_as_;  // By tensor, the name under which this refit has set it.
  Encoders encoders_;
  std::optional<EngineFile::Snapshot> snapshot_;
};

}  // namespace

void Engine::State::take(std::vector<Tensor> next) {
  const size_t count = ports.weights.size();
  std::optional<EngineFile::Snapshot> snapshot;
  auto sources_of = [&](const std::vector<Tensor>& given) {
    return mapped(sequence(0, count), [&](int64_t k) {
      if (given[k].owner) return Source{static_cast<Address>(given[k].data), true};
      if (!snapshot) snapshot = file->snapshot();
      return snapshot->tensors[k];
    });
  };
  auto is_there = [&](int64_t k) { return next[k].owner || file->tensors[k].address; };
  bool has_begun = false;
  try {
    if (std::ranges::all_of(sequence(0, count), is_there))
      load(sources_of(next), [&] { has_begun = true; });
  } catch (const Error&) {
    try {
      if (has_begun && is_loaded) load(sources_of(refitted));
    } catch (const Error&) {
      has_lost_weights = true;
    }
    throw;
  }
  refitted = std::move(next);
}

void Engine::refit(const NamedTensors& weights) {
  State& s = *state_;
  NamedTensors given = with_known_names(weights, s.file->manifest);
  for (auto& [name, x] : given) {
    check_tensor(x, {name, x.dtype, kiln::Shape(x.shape.size())}, "weight", s.device);
    x = s.on_host(x, {}, nullptr);
  }
  const std::scoped_lock lock(s.mutex);
  std::vector<Dependent> dependents = checked(s.dependents, given);
  Draft draft(*s.file, s.refitted, s.options.threads);
  for (const auto& [name, x] : given) draft.set(name, x);
  for (const Coding& coding : s.file->refit_rules.codings) draft.encode(coding, given);
  s.take(std::move(draft.tensors));
  s.dependents = std::move(dependents);
}

void Engine::refit(const std::string& path) {
  NamedTensors weights;
  for (const std::string& shard : checkpoint_files(path))
    for (const auto& [name, x] : read_tensors(shard))
      if (!weights.try_emplace(name, x).second)
        fail<InputError>("several files in '{}' hold '{}'. Name the one to use", path, name);
  refit(weights);
}

}  // namespace kiln::runtime
