// Gives a loaded engine new weights. engine/refitting.h decides what is written where.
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

// The slots are the positions of the file's tensors, and then one for each coding.
class FileTensors final : public RefitTensors {
 public:
  // `given` is on the host and is not written again. `refitted` has the values of earlier refits.
  FileTensors(const EngineFile& file, NamedTensors given, const std::vector<Tensor>& refitted,
              int threads)
      : file_(file),
        given_(std::move(given)),
        refitted_(refitted),
        ports_(stored_ports(file.signature, file.manifest.state)),
        encoders_(threads) {
    for (const Coding& coding : file.refit_rules.codings)
      ports_.push_back({coding.weight, coding.source, {coding.shape.begin(), coding.shape.end()}});
  }

  // The new value, in the slot's dtype and layout.
  Tensor value_for(const std::string& name, int64_t slot) const {
    return made_dense(cast(name, given_.at(name), ports_[slot].dtype), ports_[slot].order);
  }

  Ints slots_named(const std::string& name) override {
    const auto slots = file_.manifest.names.find(name);
    if (slots == file_.manifest.names.end())
      fail<InputError>("the engine's file has no tensor named '{}'", name);
    return slots->second;
  }

  int64_t slot_of_coding(size_t coding) override {
    return static_cast<int64_t>(file_.tensors.size() + coding);
  }

  void check(const std::string& name, int64_t slot) override {
    check_weight(given_.at(name), ports_[slot], name, kHost);
    require_castable(name, given_.at(name).dtype, ports_[slot].dtype);
  }

  bool are_equal(const std::string& first, const std::string& second, int64_t slot) override {
    const Tensor a = value_for(first, slot), b = value_for(second, slot);
    return content_of(a) == content_of(b);
  }

  uint64_t digest(const std::string& name, DType dtype) override {
    return kiln::digest(content_of(cast(name, given_.at(name), dtype)));
  }

  void quantize(const std::string& name, size_t position) override {
    const Coding& coding = file_.refit_rules.codings[position];
    std::vector<Tensor> inputs{value_for(name, slot_of_coding(position))};
    for (const std::string& factor : coding.factors()) inputs.push_back(vector_named(factor));
    if (!coding.means.empty()) {
      const Ints shape{std::ssize(coding.means) / coding.channels(), coding.channels()};
      const Tensor& means = inputs.emplace_back(empty_on_host(DType::f32, shape));
      std::memcpy(means.data, coding.means.data(), means.bytes());
    }
    const std::vector<Tensor> parts = encoders_.run(coding, inputs);
    for (size_t k = 0; const std::string& part : coding.parts()) given_[part] = parts[k++];
  }

 private:
  // The elements of a float32 tensor: from this refit, from an earlier one, or from the file.
  Tensor vector_named(const std::string& name) {
    const Ints slots = slots_named(name);
    const bool is_given = given_.contains(name);
    if (slots.empty() || ports_[slots[0]].dtype != DType::f32 ||
        !(is_given || refitted_[slots[0]].owner || file_.tensors[slots[0]].address))
      fail<InputError>("the engine's file lacks the float32 values of '{}'", name);
    const int64_t slot = slots[0];
    if (is_given) check(name, slot);
    const Tensor newer = is_given ? value_for(name, slot) : refitted_[slot];
    if (!newer.owner && !snapshot_) snapshot_ = file_.snapshot();
    const Tensor copy = empty_on_host(DType::f32, {Sizes()(numel(ports_[slot].shape))});
    std::memcpy(copy.data, newer.owner ? newer.data : snapshot_->tensors[slot].address,
                copy.bytes());
    return copy;
  }

  const EngineFile& file_;
  NamedTensors given_;
  const std::vector<Tensor>& refitted_;
  std::vector<kiln::Port> ports_;  // By slot.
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
  const auto names = mapped(given, [](const auto& entry) { return entry.first; });
  FileTensors tensors(*s.file, std::move(given), s.refitted, s.options.threads);
  const RefitPlan plan = plan_refit({s.file->refit_rules.codings, s.dependents}, names, tensors);
  std::vector<Tensor> next = s.refitted;
  for (const auto& [slot, name] : plan.writes) next[slot] = tensors.value_for(name, slot);
  s.take(std::move(next));
  for (size_t k = 0; k < plan.digests.size(); k++) s.dependents[k].digest = plan.digests[k];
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
