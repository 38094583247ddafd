#include "engine/engine.h"

#include "engine/context.h"
#include "engine/linking.h"
#include "engine/samples.h"
#include "host/backend.h"
#include "ir/programs.h"

namespace kiln {
namespace {

// Stands in for a stream on the host, where calls that overlap in time must not share scratch
// memory. Beyond 64 of them, they take turns.
class Lane {
 public:
  Lane() {
    uint64_t seen = busy_;
    do {
      bit_ = ~seen & (seen + 1);
    } while (!busy_.compare_exchange_weak(seen, seen | bit_));
  }
  ~Lane() { busy_ &= ~bit_; }
  Lane(const Lane&) = delete;
  Stream stream() const { return reinterpret_cast<Stream>(bit_); }

 private:
  static inline std::atomic<uint64_t> busy_ = 0;
  uint64_t bit_;
};

std::unique_ptr<Backend> make_backend(const BuildOptions& options) {
  return options.cuda ? cuda::make_backend(*options.cuda) : host::make_backend(options.threads);
}

const Signature& signature_of(const Signature* all, size_t program) {
  return all->programs.empty() ? *all : all->programs[program];
}

void merge(cuda::Code& code, cuda::Code more) {
  more.kernels.merge(code.kernels);
  more.tactics.merge(code.tactics);
  more.notes.merge(code.notes);
  more.toolkit = std::max(more.toolkit, code.toolkit);
  code = std::move(more);
}

}  // namespace

Plan optimize_and_plan(const Graph& graph, PassOptions passes, const BuildOptions& options) {
  const PlanOptions planning{.fuse = !options.oracle, .live_weights = options.live_weights};
  if (options.oracle) return make_plan(graph, planning);
  passes.lower_precision = options.lower_precision;
  passes.live_weights = options.live_weights;
  return make_plan(optimize(graph, passes), planning);
}

Plans plan_programs(const Graph& graph, const PassOptions& passes, const BuildOptions& options) {
  Plans plans;
  for (const Graph* program : programs_of(graph))
    plans.of_programs.push_back(optimize_and_plan(*program, passes, options));
  plans.whole = link_plans(plans.of_programs);
  return plans;
}

cuda::Code build_code(const Graph& graph, const BuildOptions& options) {
  const Plans plans = plan_programs(graph, cuda::pass_options(*options.cuda->arch), options);
  const Signature signature(graph);
  cuda::Code code;
  for (size_t k = 0; const Plan& plan : plans.of_programs) {
    const auto samples = sample_sizes(signature_of(&signature, k++), plan, options.profiles);
    merge(code, cuda::code_for(plan, samples, *options.cuda));
  }
  return code;
}

std::vector<cuda::TacticList> list_tactics(const Graph& graph, const cuda::Options& options) {
  const PassOptions passes = options.arch ? cuda::pass_options(*options.arch)
                                          : cuda::make_backend(options)->pass_options();
  return cuda::list_tactics(optimize_and_plan(graph, passes, {}), options);
}

Engine::Engine(const Graph& graph, Allocator allocator, const BuildOptions& options)
    : signature_(graph),
      is_on_host_(!options.cuda),
      has_caching_allocator_(options.has_caching_allocator),
      first_backend_(make_backend(options)),
      machine_(is_on_host_ ? Machine::host() : Machine::gpu(options.cuda->device, {})),
      plans_(plan_programs(graph, first_backend_->pass_options(), options)),
      allocate_(std::move(allocator)) {
  for (const Plan& plan : plans_.of_programs) {
    const Signature& signature = signature_of(&signature_, programs_.size());
    auto backend = first_backend_ ? std::move(first_backend_) : make_backend(options);
    backend->compile(plan, sample_sizes(signature, plan, options.profiles));
    programs_.push_back({signature, plan, std::move(backend), stages_of(plan.run)});
  }
}

Engine::~Engine() {
  // The weights' memory returns to the stream that it came from. Others may still be reading it.
  for (const auto& [key, context] : contexts_)
    if (key.stream != load_stream_ || key.thread || constants_.is_streamed()) wait_quietly(key);
  contexts_.clear();
  programs_.clear();
}

// The calls that were under way have no thread in a forked child, so they never end there.
void Engine::forget_calls() { renew(gate_, is_stopping_, loading_, pool_, contexts_); }

void Engine::wait_for(StreamKey key) {
  key.thread ? machine_.wait_for_all_streams() : machine_.wait_unless_capturing(key.stream);
}

void Engine::wait_quietly(StreamKey key) noexcept {
  try {
    wait_for(key);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that failed runs nothing.
  }
}

// A shared_mutex may let in readers for ever, so new calls wait at the gate.
std::unique_lock<std::shared_mutex> Engine::stop_calls() {
  const std::scoped_lock gate(gate_);
  is_stopping_ = true;
  std::unique_lock lock(loading_);
  is_stopping_ = false;
  return lock;
}

void Engine::load(const Weights& weights, Stream stream, const std::function<void()>& overwrite) {
  const auto lock = stop_calls();
  if (!load_fault_) load_fault_ = machine_.allocate_fault_word();
  Constants next(plan(), weights, constants_, machine_, allocate_);
  {
    const Program& first = programs_[0];
    Preparation preparation(first.plan, weights, next, *first.backend, load_fault_.get(),
                            allocate_);
    for (const auto& [other, context] : contexts_) wait_for(other);
    if (overwrite) overwrite();
    preparation.run(machine_, stream);
  }
  if (!next.lies_as(constants_))
    for (const auto& [other, context] : contexts_) context->reset();
  constants_ = std::move(next);
  report_fault(load_fault_.get(), plan().prepare);
  if (load_stream_) return;
  tune(stream);
  load_stream_ = stream;
}

// Streamed weights are timed as if they were resident, and one block stands in for all of them.
void Engine::tune(Stream stream) {
  const Ints bytes = constant_bytes(plan());
  int64_t largest = 0;
  for (size_t k = 0; k < bytes.size(); k++)
    if (constants_.homes[k].address) largest = std::max(largest, bytes[k]);
  const Memory stand_in = largest ? allocate_(largest) : nullptr;
  Addresses addresses = constants_.addresses;
  for (size_t k = 0; k < bytes.size(); k++)
    if (constants_.homes[k].address) addresses[k] = stand_in.get();
  for (const Program& program : programs_) program.backend->tune(addresses, allocate_, stream);
}

std::unique_ptr<Launcher> Engine::bind(const Program& program, Stage stage, const Sizes& sizes,
                                       Faults faults) const {
  const Plan& plan = program.plan;
  auto plain = [&](Stage part) { return program.backend->bind(plan.run, part, sizes, faults); };
  if (!constants_.is_streamed()) return plain(stage);
  return make_streaming_launcher(machine_, chunks_of(plan, plan.run, stage, constants_.homes),
                                 plain);
}

int64_t Engine::weight_bytes() const {
  int64_t sum = 0;
  for (int64_t bytes : constant_bytes(plan())) sum += std::max<int64_t>(bytes, 0);
  return sum;
}

int64_t Engine::automatic_budget() {
  const std::shared_lock lock(loading_);
  return std::min(weight_bytes(), (machine_.free_bytes() + constants_.resident_bytes) / 4 * 3);
}

std::optional<cuda::Code> Engine::code() {
  const auto lock = stop_calls();
  if (is_on_host_) return std::nullopt;
  cuda::Code code;
  for (const Program& program : programs_) merge(code, cuda::code_of(*program.backend));
  return code;
}

std::string Engine::rebuild_note() const {
  std::string note;
  for (const Program& program : programs_)
    if (!is_on_host_ && note.empty()) note = cuda::rebuild_note(*program.backend);
  return note;
}

Context& Engine::context_for(Stream stream) {
  const StreamKey key = StreamKey::of(machine_, stream);
  const std::scoped_lock lock(pool_);
  auto found = contexts_.find(key);
  if (found == contexts_.end())
    found = contexts_.emplace(key, std::make_unique<Context>(*this, key)).first;
  return *found->second;
}

void Engine::run(const Call& call) {
  if (is_stopping_) const std::scoped_lock gate(gate_);
  const std::shared_lock lock(loading_);
  if (!load_stream_) fail<InputError>("the engine has no weights yet: refit it before calling it");
  if (!is_on_host_) return context_for(call.stream).run(call);
  const Lane lane;
  context_for(lane.stream()).run(call);
}

void Engine::wait(Stream stream) {
  if (is_on_host_) return;  // The call itself has thrown.
  const std::shared_lock lock(loading_);
  context_for(stream).wait(stream);
}

void Engine::forget(Stream stream) noexcept {
  if (is_on_host_) return;
  wait_quietly({stream, machine_.is_per_thread(stream)});
  const auto lock = stop_calls();
  std::erase_if(contexts_, [&](const auto& entry) { return entry.first.stream == stream; });
}

std::string Engine::describe() const {
  std::string out;
  for (int k = 0; const Program& program : programs_) {
    if (programs_.size() > 1) out += fmt::format("program {}\n", k++);
    const Sizes sizes = hinted_sizes(program.plan.run);
    for (int i = 0; const Step& step : program.plan.run) {
      out += fmt::format("{:4} {}: {}\n", i, step.title(), program.backend->tactic_name(i, sizes));
      i++;
    }
  }
  return out + fmt::format("{} steps in each call, {} at load\n", programs_[0].plan.run.size(),
                           plan().prepare.size());
}

std::string Engine::listing() const {
  std::string out;
  for (const auto* steps : {&plan().prepare, &plan().run}) {
    for (const Step& step : *steps) {
      out += fmt::format("{} {} on buffers {}\n{}", steps == &plan().run ? "run" : "prepare",
                         step.title(), mapped(step.slots, [](Access a) { return a.buffer; }),
                         step.text());
    }
  }
  return out;
}

}  // namespace kiln
