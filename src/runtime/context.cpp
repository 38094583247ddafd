#include <random>

#include "engine/scratch.h"
#include "runtime/state.h"

namespace kiln::runtime {

struct Context::State {
  State(std::shared_ptr<Engine::State> engine, Stream stream)
      : e(std::move(engine)), stream(stream), on_gpu(e->device != kHost) {}

  // Work on one stream runs in order, so a block is free as soon as no tensor owns it.
  Tensor empty(DType dtype, const Ints& shape, const Ints& strides) {
    handover.before_use(e->machine, stream);
    Tensor x{dtype, shape, nullptr, on_gpu, strides};
    const int64_t bytes = x.bytes();
    Block* best = nullptr;
    for (Block& block : blocks)
      if (block.is_free() && block.bytes >= bytes && (!best || block.bytes < best->bytes))
        best = &block;
    if (!best || Engine::State::is_capturing) {
      if (!Engine::State::is_capturing) std::erase_if(blocks, std::mem_fn(&Block::is_free));
      const int64_t room = round_up(bytes + bytes / 8 + 1, 256);
      best = &blocks.emplace_back(Block{e->allocate(room), room});
    }
    best->needed_bytes = std::max(best->needed_bytes, bytes);
    x.data = best->memory.get();
    x.owner = best->memory;
    return x;
  }

  // Once for each call. A block that a tensor still owns is freed with that.
  void drop_oversized_blocks() {
    for (Block& block : blocks)
      if (block.demand.has_fallen(std::exchange(block.needed_bytes, 0), block.bytes)) {
        e->machine.wait(stream);
        block.memory.reset();
      }
    std::erase_if(blocks, [](const Block& block) { return !block.memory; });
  }

  // `x` itself, if the engine can read it where it is.
  Tensor reachable(const Tensor& x, const Ints& order) {
    const bool is_aligned = reinterpret_cast<uintptr_t>(x.data) % kAlignment == 0;
    if (x.on_gpu == on_gpu && is_aligned && is_dense(x, order)) return x;
    Tensor copy = empty(x.dtype, x.shape, strides_for(x.shape, order));
    const Tensor dense = made_dense(x, order);
    e->machine.copy(copy.data, dense.data, x.bytes(), stream);
    return copy;
  }

  void write_back(const Tensor& to, const Tensor& from, const Ints& order) const {
    if (to.on_gpu) return e->machine.copy(to.data, from.data, to.bytes(), stream);
    copy_elements(to, e->on_host(from, order, stream));
  }

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const OutputAllocator& allocate,
                          std::vector<kiln::StepTime>* profile);

  struct Block {
    Memory memory;
    int64_t bytes;
    int64_t needed_bytes = 0;  // Since the last call began.
    Demand demand = {};

    bool is_free() const { return memory.use_count() == 1; }
  };
  std::shared_ptr<Engine::State> e;
  Stream stream;
  bool on_gpu, is_checked = false;
  Handover handover;
  std::map<int64_t, Tensor> buffers;  // The model's state, by its position among the inputs.
  std::vector<Block> blocks;
  std::mt19937_64 seeds{std::random_device()()};
};

std::vector<Tensor> Context::State::run(const std::vector<Tensor>& inputs,
                                        const OutputAllocator& allocate,
                                        std::vector<kiln::StepTime>* profile) {
  const Signature& signature = e->engine.signature();
  if (inputs.size() != e->ports.inputs.size())
    fail<InputError>("{} inputs came, but the engine takes {}: {}", inputs.size(),
                     e->ports.inputs.size(),
                     fmt::join(mapped(e->ports.inputs, std::mem_fn(&Port::name)), ", "));
  std::vector<const Tensor*> given;
  Ints sizes;
  for (size_t next = 0; const kiln::Port& port : signature.inputs) {
    const auto buffer = buffers.find(std::ssize(given));
    const Tensor& x =
        *given.emplace_back(buffer == buffers.end() ? &inputs[next++] : &buffer->second);
    check_tensor(x, port, "input", e->device);
    if (x.dtype != port.dtype)
      fail<InputError>("input '{}' has dtype {}, but the engine accepts {}", port.name,
                       long_name(x.dtype), long_name(port.dtype));
    if (port.is_stride_sensitive && !is_dense(x, port.order))
      fail<InputError>("input '{}' must have the strides ({}), since the model writes to it",
                       port.name, fmt::join(strides_for(x.shape, port.order), ", "));
    sizes.insert(sizes.end(), x.shape.begin(), x.shape.end());
    if (port.size) std::memcpy(&sizes.emplace_back(), x.data, sizeof(int64_t));
  }
  signature.refuse_overlaps([&](int64_t k) {
    const auto* first = static_cast<Address>(given[k]->data);
    return Signature::Span(first, first + given[k]->bytes());
  });

  Engine::State::is_capturing = e->engine.is_capturing(stream);
  const std::shared_ptr<void> reset(nullptr, [](void*) { Engine::State::is_capturing = false; });
  handover.before_use(e->machine, stream);
  if (!Engine::State::is_capturing) drop_oversized_blocks();
  std::vector<Tensor> placed, outputs(signature.outputs.size());
  for (const kiln::Port& port : signature.inputs)
    placed.push_back(port.size ? Tensor() : reachable(*given[placed.size()], port.order));
  auto make_output = [&](int k, const Ints& shape, const Ints& strides) {
    const kiln::Port& port = signature.outputs[k];
    Tensor& y = outputs[k];
    if (port.size) {
      y = empty_on_host(DType::i64, {});
      *static_cast<int64_t*>(y.data) = shape[0];
    } else if (allocate) {
      y = {port.dtype, shape, nullptr, on_gpu, strides};
      y.data = allocate(k, y);
      if ((!y.data && y.bytes() > 0) || reinterpret_cast<uintptr_t>(y.data) % kAlignment != 0)
        fail<InputError>("the memory for output {} is missing or not aligned to 16 bytes", k);
    } else {
      y = empty(port.dtype, shape, strides);
    }
    return static_cast<Address>(y.data);
  };
  const auto addresses =
      mapped(placed, [](const Tensor& x) { return static_cast<Address>(x.data); });
  e->engine.run(
      {sizes, addresses, stream, std::ref(make_output), profile, seeds(), {}, is_checked});
  for (size_t k = 0; const kiln::Port& port : signature.inputs) {
    if (port.is_written && placed[k].data != given[k]->data)
      write_back(*given[k], placed[k], port.order);
    k++;
  }
  return outputs;
}

Context::Context(const Engine& engine, Stream stream)
    : state_(std::make_unique<State>(engine.state_, stream)) {
  Engine::State& e = *state_->e;
  e.require_tensors();
  for (int64_t position : e.file->manifest.state) {
    const kiln::Port& port = e.engine.signature().inputs[position];
    const Ints shape = Sizes()(port.shape);
    state_->buffers[position] = state_->empty(port.dtype, shape, strides_for(shape, port.order));
  }
  reset_state();
  const std::scoped_lock lock(e.mutex);
  e.users[stream]++;
}

Context::Context(Context&&) noexcept = default;

Context::~Context() {
  if (!state_) return;
  Engine::State& e = *state_->e;
  const std::scoped_lock lock(e.mutex);
  if (--e.users[state_->stream] > 0) return;
  e.users.erase(state_->stream);
  e.engine.forget(state_->stream);
}

std::vector<Tensor> Context::run(const std::vector<Tensor>& inputs,
                                 const OutputAllocator& allocate) {
  return state_->run(inputs, allocate, nullptr);
}

void Context::set_checked(bool is_checked) { state_->is_checked = is_checked; }

void Context::wait() {
  state_->handover.before_use(state_->e->machine, state_->stream);
  state_->e->engine.wait(state_->stream);
}

Tensor Context::to_device(const Tensor& tensor) {
  validate(tensor, "the tensor");
  if (tensor.on_gpu) return tensor;
  Tensor copy = state_->empty(tensor.dtype, tensor.shape, {});
  state_->e->machine.copy(copy.data, made_dense(tensor).data, tensor.bytes(), state_->stream);
  return copy;
}

Tensor Context::to_host(const Tensor& tensor) {
  validate(tensor, "the tensor");
  wait();
  if (!tensor.on_gpu) return made_dense(tensor);
  Ints order = sequence(0, std::ssize(tensor.strides));
  std::ranges::stable_sort(order, std::greater<>(), [&](int64_t k) { return tensor.strides[k]; });
  if (!state_->on_gpu || !is_dense(tensor, order))
    fail<InputError>("the tensor has gaps, or is on a GPU that the engine is not on");
  return made_dense(state_->e->on_host(tensor, order, state_->stream));
}

void Context::reset_state() {
  Engine::State& e = *state_->e;
  state_->handover.before_use(e.machine, state_->stream);
  const std::scoped_lock lock(e.mutex);
  for (size_t k = e.ports.weights.size(); int64_t position : e.file->manifest.state) {
    const Tensor& x = state_->buffers.at(position);
    e.machine.fetch(static_cast<Address>(x.data), e.source_of(e.refitted, k++), x.bytes(),
                    state_->stream);
  }
}

void Context::seed(uint64_t seed) { state_->seeds.seed(seed); }

std::vector<StepTime> Context::profile(const std::vector<Tensor>& inputs) {
  std::vector<kiln::StepTime> times;
  state_->run(inputs, {}, &times);
  return mapped(times, [](auto& t) { return StepTime{t.name, t.tactic, t.microseconds}; });
}

}  // namespace kiln::runtime
