#include "engine/context.h"

#include <ranges>

#include "plan/verify_memory.h"

namespace kiln {
namespace {

// How many bindings are kept for the first stage, and for each later one. With live weights it is
// more, since all layers of a model may share one engine, each with its own weights.
constexpr size_t kMaxBindings = 64, kMaxLiveBindings = 256, kMaxLaterBindings = 16;
// A caching allocator gives a loop of calls a few addresses in turn.
constexpr size_t kMaxPlaces = 4;

// The bytes that the step reads or writes in a slot. Repeats count, so this can exceed the buffer.
double bytes_accessed(const Step& step, int slot, const Sizes& sizes) {
  double bytes = 0;
  auto count = [&](Expr e) { return static_cast<double>(sizes(e)); };
  for (const Operand& x : step.operands) {
    Shape read = x.shape;
    if (step.op == Op::grouped_matmul && x.role == Role::w)
      read[0] = min(read[0], step.shape[1]);  // No more groups than rows are read.
    if (x.slot == slot) bytes += count(numel(read)) * byte_size(x.dtype);
  }
  for (const Loop& loop : step.loops) {
    const double points = count(numel(mapped(loop.outer, std::mem_fn(&Dimension::extent))));
    for (const Instruction& x : loop.code)
      if (x.slot == slot && x.kind != Instruction::anchor)
        bytes += points * (x.domain == kNone ? 1 : count(loop.inner[x.domain].extent)) *
                 byte_size(x.dtype);
  }
  return bytes;
}

}  // namespace

Context::Context(Engine& engine, StreamKey key)
    : engine_(engine),
      checked_fault_(engine.machine_.allocate_fault_word()),
      scratch_(Scratch::of(engine.machine_, key)) {
  for (const Engine::Program& program : engine.programs_)
    tracks_.push_back({program, engine.machine_.allocate_fault_word(),
                       std::vector<Bindings>(program.stages.size())});
  track_ = tracks_.data();
}

void Context::reset() {
  for (Track& track : tracks_) std::ranges::fill(track.bindings, Bindings());
}

void Context::enter(Binding& b, const Step& step) const {
  if (step.flow == Step::Flow::read) {
    if (!step.index[0].range().contains(b.key.back()))
      fail<InputError>("{} gave {}, which is outside the range that the model allows", step.title(),
                       b.key.back());
    b.sizes.bind(step.index[0], b.key.back());
  }
  if (!step.requirements.empty() || !step.definitions.empty()) b.entered.push_back(&step);
  // An inner branch's sizes may give those of the one around it.
  for (const Step* head : b.entered | std::views::reverse)
    for (auto [symbol, size] : head->definitions)
      if (b.sizes.knows(size)) b.sizes.bind(symbol, b.sizes(size));
  for (const Step* head : b.entered) program().signature.check(b.sizes, head->requirements);
  program().signature.check(b.sizes);
}

void Context::begin(const Call& call, bool is_checked) {
  key_.assign(call.sizes.begin(), call.sizes.end());
  key_.push_back(is_checked_ = is_checked);
  for (Address weight : call.weights) key_.push_back(reinterpret_cast<intptr_t>(weight));
  auto has_served = [&](const Track& track) {
    return std::ranges::find(track.bindings[0], key_, &Binding::key) != track.bindings[0].end();
  };
  if (tracks_.size() == 1 || has_served(*track_)) return;
  const auto found = std::ranges::find_if(tracks_, has_served);
  track_ = found != tracks_.end() ? &*found : &tracks_[engine_.signature_.choose(call.sizes)];
}

Context::Binding Context::bind(const Call& call, size_t stage, const Binding* previous) const {
  const Plan& plan = program().plan;
  const Signature& signature = program().signature;
  Binding b{key_, previous ? previous->sizes : signature.solve(call.sizes),
            previous ? previous->arena : Arena(plan.run, plan.buffers)};
  const Stage steps = program().stages[stage];
  if (previous) {
    b.entered = previous->entered;
    enter(b, plan.run[steps.begin - 1]);
  }
  b.arena.place(steps, b.sizes);
  verify_memory_if_asked(plan.run, plan.buffers, steps, b.sizes, b.arena);
  b.faults = {(is_checked_ ? checked_fault_ : track_->fatal_fault).get(), !is_checked_};
  b.placed.push_back({nullptr, engine_.bind(program(), steps, b.sizes, b.faults)});
  b.addresses = engine_.constants_.addresses;

  std::vector<int> buffer_of_output(signature.outputs.size(), kNone);
  for (int k = 0; const Buffer& buffer : plan.buffers) {
    if (buffer.storage == Storage::input) b.inputs.emplace_back(k, buffer.position);
    if (buffer.storage == Storage::output) buffer_of_output[buffer.position] = k;
    if (buffer.storage == Storage::weight && !call.weights.empty())
      b.addresses[k] = call.weights[buffer.position];
    k++;
  }
  for (int k = 0; k < signature.outputs.size(); k++) {
    const Port& port = signature.outputs[k];
    const Shape shape = port.size ? Shape{*port.size} : port.shape;
    auto is_known = [&](const Sizes& sizes) {
      return std::ranges::all_of(shape, [&](Expr e) { return sizes.knows(e); });
    };
    if (!is_known(b.sizes) || (previous && is_known(previous->sizes))) continue;
    // Like PyTorch, strides count an empty axis as 1.
    const Shape spans = mapped(b.sizes(port.shape), [](int64_t n) { return Expr(n > 0 ? n : 1); });
    b.results.push_back(
        {k, buffer_of_output[k], b.sizes(shape), b.sizes(dense_strides(spans, port.order))});
  }
  return b;
}

std::shared_ptr<Context::Binding> Context::find(const Call& call, size_t stage,
                                                const Binding* previous) {
  Bindings& known = track_->bindings[stage];
  if (auto found = std::ranges::find(known, key_, &Binding::key); found != known.end()) {
    known.splice(known.begin(), known, found);
  } else {
    known.push_front(std::make_shared<Binding>(bind(call, stage, previous)));
    const size_t of_first = call.weights.empty() ? kMaxBindings : kMaxLiveBindings;
    if (known.size() > (stage == 0 ? of_first : kMaxLaterBindings)) known.pop_back();
  }
  return known.front();
}

void Context::place(Binding& b, Stage stage, Address base) const {
  std::list<Placed>& placed = b.placed;
  if (placed.front().base == base) return;
  if (auto found = std::ranges::find(placed, base, &Placed::base); found != placed.end()) {
    placed.splice(placed.begin(), placed, found);
  } else if (placed.front().base) {
    placed.push_front({base, engine_.bind(program(), stage, b.sizes, b.faults)});
    if (placed.size() > kMaxPlaces) placed.pop_back();
  } else {
    placed.front().base = base;
  }
  for (int k = 0; k < b.addresses.size(); k++)
    if (b.arena.offset(k) != kNone) b.addresses[k] = base + b.arena.offset(k);
}

void Context::launch(Binding& b, Stage stage, int64_t times, Address base, const Call& call,
                     Outputs& outputs) {
  place(b, stage, base);
  for (const Result& result : b.results) {
    // A size that a loop reads becomes known on every trip.
    auto is_it = [&](const auto& made) { return std::get<0>(made) == result.position; };
    if (stage.begin > 0 && std::ranges::any_of(outputs, is_it)) continue;
    outputs.emplace_back(result.position, result.buffer,
                         call.make_output(result.position, result.shape, result.strides));
  }
  for (auto [position, buffer, address] : outputs)
    if (buffer != kNone) b.addresses[buffer] = address;
  for (auto [buffer, position] : b.inputs)
    b.addresses[buffer] = position == kSeed ? seed_.get() : call.inputs[position];
  Address scratch = base + b.arena.bytes();
  if (!call.profile) return b.launcher().repeat(b.addresses, scratch, call.stream, times);
  while (times-- > 0) profile(b, stage, scratch, call);
}

void Context::profile(const Binding& b, Stage stage, Address scratch, const Call& call) const {
  const Plan& plan = program().plan;
  for (int i = stage.begin; double time : b.launcher().profile(b.addresses, scratch, call.stream)) {
    const Step& step = plan.run[i];
    StepTime& entry =
        call.profile->emplace_back(step.title(), program().backend->tactic_name(i++, b.sizes), time,
                                   step.flops(b.sizes), 0, b.bytes());
    for (int k = 0; k < step.slots.size(); k++) {
      const Buffer& buffer = plan.buffers[step.slots[k].buffer];
      const double bytes = std::min(static_cast<double>(bytes_of(buffer, b.sizes)),
                                    bytes_accessed(step, k, b.sizes));
      entry.bytes += bytes;
      if (buffer.is_constant()) entry.weight_bytes += bytes;
    }
  }
}

int64_t Context::scalar(const Binding& b, const Step& step, Stream stream) const {
  const Operand& x = step.operand(Role::x);
  const int bytes = byte_size(x.dtype), unused_bits = 64 - 8 * bytes;
  int64_t value = 0;
  const Address from = b.addresses[step.slots[x.slot].buffer] + b.sizes(x.offset) * bytes;
  engine_.machine_.copy(&value, from, bytes, stream);
  engine_.machine_.wait(stream);
  return x.dtype == DType::u8 ? value : value << unused_bits >> unused_bits;
}

void Context::set_seed(const Call& call) {
  // SplitMix64's last step, so that seeds that lie near each other share nothing.
  uint64_t bits = call.seed + 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  if (!seed_) seed_ = engine_.allocate_(kAlignment);
  engine_.machine_.set(seed_.get(), bits ^ bits >> 31, call.stream);
}

template <class Visit>
void Context::walk(Stream stream, Visit visit) {
  struct OpenLoop {
    const Step& head;
    std::shared_ptr<Binding> before;  // Each trip, and what follows the last, goes on from this.
    int64_t trips_left;
  };
  std::vector<OpenLoop> loops;
  std::shared_ptr<Binding> b;
  for (size_t s = 0;;) {
    const Stage& stage = program().stages[s];
    const bool is_whole_body = stage.jump == s;
    const bool runs_all_trips = is_whole_body && loops.back().head.operands.empty();
    b = visit(s, b.get(), 1 + (runs_all_trips ? std::exchange(loops.back().trips_left, 0) : 0));
    if (++s == program().stages.size()) return;

    const Step& step = program().plan.run[stage.end - 1];
    using enum Step::Flow;
    if (step.flow == read) key_.push_back(scalar(*b, step, stream));
    if (step.flow == otherwise || (step.flow == then && b->sizes(step.index[0]) == 0))
      s = stage.jump;
    if (step.flow == loop)
      loops.push_back({step, b, step.index.empty() ? INT64_MAX : b->sizes(step.index[0])});
    if (step.flow != loop && step.flow != repeat) continue;
    OpenLoop& open = loops.back();
    const bool goes_on =
        open.trips_left-- > 0 && (open.head.operands.empty() || scalar(*b, open.head, stream));
    if (goes_on == (step.flow == repeat)) s = stage.jump;
    b = open.before;
    key_ = b->key;
    if (!goes_on) loops.pop_back();
  }
}

void Context::run_stages(const Call& call, Scratch::Lease& scratch) {
  Outputs outputs;
  const std::shared_ptr<Binding> first = find(call, 0, nullptr);
  // Later stages are apt to need what they did the last time, and growing would move the memory.
  scratch.reserve(std::max(first->bytes(), std::exchange(first->peak_bytes, 0)), 0);
  walk(call.stream, [&](size_t s, const Binding* previous, int64_t times) {
    const int64_t live_bytes = previous ? previous->arena.bytes() : 0;
    std::shared_ptr<Binding> b = previous ? find(call, s, previous) : first;
    first->peak_bytes = std::max(first->peak_bytes, b->bytes());
    launch(*b, program().stages[s], times, scratch.reserve(b->bytes(), live_bytes), call, outputs);
    return b;
  });
}

// The sizes decide counted loops and branches on sizes, so the graph gets each trip and the side
// that is taken.
void Context::run_captured(const Call& call) {
  begin(call, false);  // A replay has nobody to wait for it.
  for (const Step& step : program().plan.run)
    if (step.op == Op::read && !step.operands.empty())
      fail<Unsupported>("this engine cannot be captured in a CUDA graph: {} needs the host",
                        step.title());
  if (program().signature.takes_seed)
    fail<Unsupported>(
        "this engine cannot be captured in a CUDA graph: each replay would draw the same random "
        "numbers");
  // The caller's graph outlives this call, so it gets bindings and memory of its own.
  std::vector<std::shared_ptr<Binding>> bindings(program().stages.size());
  int64_t bytes = 0;
  walk(call.stream, [&](size_t s, const Binding* previous, int64_t) {
    if (!bindings[s]) bindings[s] = std::make_shared<Binding>(bind(call, s, previous));
    bytes = std::max(bytes, bindings[s]->bytes());
    return bindings[s];
  });
  const Memory arena = engine_.allocate_(bytes);
  Outputs outputs;
  walk(call.stream, [&](size_t s, const Binding*, int64_t times) {
    launch(*bindings[s], program().stages[s], times, arena.get(), call, outputs);
    return bindings[s];
  });
}

// The word stays set, since the launch that is to fail for it may not have read it yet.
void Context::refuse_after_fatal_fault() const {
  for (const Track& track : tracks_)
    if (const uint32_t code = *FaultWord{track.fatal_fault.get()})
      fail<InputError>(
          "{}, in a call that was not checked. The GPU runs nothing more for this process, as "
          "after "
          "such a fault in PyTorch.\n  To recover from a bad index, ask for checked calls.",
          fault_messages(track.program.plan.run).at(code));
}

void Context::wait(Stream stream) const {
  try {
    engine_.machine_.wait_unless_capturing(stream);
  } catch (const PlatformError&) {
    refuse_after_fatal_fault();
    throw;
  }
}

void Context::run(const Call& call) {
  Scratch::Lease scratch(*scratch_, engine_.allocate_, engine_.has_caching_allocator_);
  refuse_after_fatal_fault();
  if (engine_.machine_.is_capturing(call.stream)) return run_captured(call);
  begin(call, call.is_checked || call.profile || engine_.is_on_host_);
  if (program().signature.takes_seed) set_seed(call);
  auto check = [&] {
    if (!is_checked_) return;
    wait(call.stream);
    report_fault(checked_fault_.get(), program().plan.run);
  };
  try {
    run_stages(call, scratch);
  } catch (...) {
    // A bad index is the first cause of whatever a later stage made of its result.
    refuse_after_fatal_fault();
    check();
    throw;
  }
  check();
}

}  // namespace kiln
