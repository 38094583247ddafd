#include "cuda/sequence.h"

#include <nvtx3/nvtx3.hpp>

#include "cuda/codegen/source.h"
#include "cuda/look_ahead.h"
#include "plan/runs.h"

namespace kiln::cuda {

Kernel make_marker(const Toolkit& toolkit) {
  const Step nothing;
  const Task task{nothing, {}, toolkit.architecture};
  Source out(task, false);
  out.line("KERNEL(1) {{ a.control.wait(); a.control.finish(); }}");
  Kernel kernel = out.finish("common.cuh", "", 32);
  toolkit.load(kernel, toolkit.jit.compile(kernel.source));
  return kernel;
}

Pattern::Pattern(const Task& task, const Built& built, const Sizes& sizes)
    : launches(built.tactic->launches(task, built.kernels, sizes)),
      scratch_bytes(round_up(built.tactic->scratch_bytes(task, sizes), 256)),
      moves(contains(task.roles, Task::kMoving)),
      parts(task.step.parts.size()) {}

void Sequence::add(const Step& step, const Pattern& pattern, Control control) {
  const size_t first = launches_.size();
  for (Launch launch : pattern.launches) {
    // The tuner's data is made up, and a user's kernel may take indices from it. Nor do other
    // ranks tune in step with this one.
    if (control.worst_case && launch.vendor && (is_user_kernel(step) || is_collective(step)))
      launch.vendor = [](const Addresses&, CUstream) {};
    launch.control.fault = control.fault;
    launch.control.fault_code += control.fault_code;  // In a run, from that of its first step.
    launch.control.worst_case = control.worst_case;
    if (launch.can_reverse)
      launch.control.backwards = launches_.empty() || !launches_.back().launch.control.backwards;
    append(std::move(launch), steps_.size());
  }
  ensure(launches_.size() > first, "a step launches nothing");
  // Kernels read their constants before they wait, so those must be complete when any starts.
  if (!last_step_ || (last_step_->prepares && !step.prepares)) launches_[first].overlaps = false;
  // Steps with no work are left out, and one of those may have begun the wave.
  const bool is_in_wave = last_step_ && last_step_ < &step &&
                          std::all_of(last_step_ + 1, &step + 1, std::mem_fn(&Step::overtakes));
  const bool overtakes = is_in_wave && launches_.size() == first + 1 &&
                         pattern.scratch_bytes == 0 && overtake_if_possible();
  const bool has_indexing = std::any_of(&step, &step + std::max<size_t>(pattern.parts, 1),
                                        [](const Step& x) { return !x.indexing.empty(); });
  last_wave_can_fault_ = has_indexing || (overtakes && last_wave_can_fault_);
  can_fault_ |= last_wave_can_fault_;
  has_collective_ |= is_collective(step);
  last_step_ = &step;
  const std::vector<Access> slots = pattern.parts ? slots_of({&step, pattern.parts}) : step.slots;
  steps_.push_back({mapped(slots, std::mem_fn(&Access::buffer)), Addresses(slots.size() + 1), first,
                    launches_.size(), pattern.moves, step.origin.get()});
  step_scratch_ = std::max(step_scratch_, pattern.scratch_bytes);
}

// A cooperative launch needs room for all its blocks at once, so it overlaps with no other.
void Sequence::append(Launch launch, size_t step) {
  const bool stands_apart =
      launch.is_cooperative || (!launches_.empty() && launches_.back().launch.is_cooperative);
  launches_.push_back({std::move(launch), step, overlaps_ && !stands_apart});
}

bool Sequence::overtake_if_possible() {
  Entry& entry = launches_.back();
  if (!entry.overlaps) return false;
  Launch& before = launches_[launches_.size() - 2].launch;
  if (entry.launch.vendor || before.vendor) return false;
  if (!before.control.overtakes && before.control.release == kAtEntry)
    before.control.release = kAfterWait;
  return entry.launch.control.overtakes = true;
}

void Sequence::assert_no_fault(const Assertion& assertion, FaultWord word) {
  if (!can_fault_) return;
  append(assertion.launch(word), steps_.size() - 1);
  // Beside the last steps, it adds nothing to the length of a call.
  if (!last_wave_can_fault_) overtake_if_possible();
  launches_.back().launch.place({assertion.messages()});
}

void Sequence::time_steps(const Kernel& marker) {
  std::vector<Entry> timed{{Launch(marker, {}, 1), 0}};
  if (!launches_.empty()) launches_[0].overlaps = overlaps_;
  for (size_t k = 0; Placement& step : steps_) {
    const size_t first = timed.size();
    std::move(launches_.data() + step.first, launches_.data() + step.end,
              std::back_inserter(timed));
    if (timed.back().launch.vendor) timed.push_back({Launch(marker, {}, 1), k, overlaps_});
    std::tie(step.first, step.end) = std::pair(first, timed.size());
    k++;
  }
  launches_ = std::move(timed);
  is_timed_ = true;
}

int64_t Sequence::scratch_bytes() const { return step_scratch_ + (is_timed_ ? stamp_bytes() : 0); }

bool Sequence::place(const Addresses& buffers, Address scratch) {
  const bool is_new = !std::exchange(is_placed_, true);
  ensure(is_new || scratch == scratch_, "the scratch memory of a launch has moved");
  scratch_ = scratch;
  if (is_new && is_timed_) {
    auto* stamp = reinterpret_cast<uint64_t*>(scratch + step_scratch_);
    launches_[0].launch.control.stamp = stamp;
    launches_[0].launch.place({});
    for (const Placement& step : steps_) launches_[step.end - 1].launch.control.stamp = ++stamp;
  }
  if (is_new && overlaps_) {
    std::vector<Link> chain;
    for (Entry& entry : launches_) {
      const auto [slot, offset, bytes] = entry.launch.streamed;
      const std::vector<int>& own = steps_[entry.step].buffers;
      chain.push_back({entry.launch, bytes ? buffers[own[slot]] + offset : nullptr});
    }
    plan_look_ahead(chain, device_.hardware());
  }
  bool any_moved = false;
  for (Placement& step : steps_) {
    if (!is_new && !step.moves) continue;
    bool moved = is_new;
    for (size_t k = 0; k < step.buffers.size(); k++)
      moved |= std::exchange(step.slots[k], buffers[step.buffers[k]]) != buffers[step.buffers[k]];
    step.slots.back() = scratch;
    any_moved |= moved;
    for (size_t k = step.first; moved && k < step.end; k++) {
      launches_[k].launch.place(step.slots);
      launches_[k].is_stale = !launches_[k].launch.vendor;
    }
  }
  return any_moved;
}

// Nsight's tools carry the ranges around a captured launch over to the graph's node.
namespace {

// Names a step's kernels for NVIDIA's profilers.
struct Ranges {
  explicit Ranges(const Origin* origin)
      : module(origin ? origin->module.c_str() : ""), op(origin ? origin->op.c_str() : "") {}
  nvtx3::scoped_range module, op;
};

}  // namespace

void Sequence::enqueue(Entry& entry, CUstream stream) {
  const Ranges ranges(steps_[entry.step].origin);
  entry.launch.enqueue(stream, entry.overlaps);
}

void Sequence::enqueue(CUstream stream) {
  for (Entry& entry : launches_) enqueue(entry, stream);
}

Recording::Outline Sequence::outline() const {
  return mapped(launches_, [](const Entry& entry) {
    const Launch& launch = entry.launch;
    return std::tuple(launch.kernel ? launch.kernel->function : nullptr, launch.cluster,
                      entry.overlaps);
  });
}

bool Sequence::adopt(SpareRecordings& spare) {
  if (!recording_ && (recording_ = spare.take(outline())))
    for (Entry& entry : launches_) entry.is_stale = true;
  return recording_ != nullptr;
}

void Sequence::capture() {
  auto made = std::make_unique<Recording>();
  made->outline = outline();
  auto enqueue_all = [&](CUstream stream) {
    for (Entry& entry : launches_) {
      enqueue(entry, stream);
      entry.is_stale = false;
      CUgraphNode& node = made->nodes.emplace_back();
      if (entry.launch.vendor) continue;
      const std::span<const CUgraphNode> last = driver().last_captured(stream);
      ensure(last.size() == 1, "a captured kernel left {} nodes to depend on", last.size());
      node = last[0];
    }
  };
  // A capture, and any thread that synchronizes the device meanwhile, make each other fail. But a
  // library's call can be had in no other way.
  if (std::ranges::any_of(launches_, [](const Entry& e) { return !e.launch.kernel; })) {
    made->graph = device_.capture(enqueue_all);
  } else {
    KILN_CU(cuGraphCreate, &made->graph, 0);
    for (CUgraphNode last = nullptr; Entry& entry : launches_) {
      const Ranges ranges(steps_[entry.step].origin);
      last = made->nodes.emplace_back(entry.launch.append_to(made->graph, last, entry.overlaps));
      entry.is_stale = false;
    }
  }
  const OutsideCapture outside;
  KILN_CU(cuGraphInstantiate, &made->instance, made->graph, 0);
  recording_ = std::move(made);
}

void Sequence::replay(CUstream stream) {
  if (launches_.empty() || has_collective_) return enqueue(stream);
  if (!recording_) capture();
  for (size_t k = 0; k < launches_.size(); k++) {
    if (launches_[k].is_stale)
      launches_[k].launch.update(recording_->instance, recording_->nodes[k]);
    launches_[k].is_stale = false;
  }
  KILN_CU(cuGraphLaunch, recording_->instance, stream);
}

std::vector<double> Sequence::measure(CUstream stream) {
  if (steps_.empty()) return {};
  const CUdeviceptr stamps = on_device(scratch_ + step_scratch_);
  std::vector<uint64_t> ends(steps_.size() + 1);
  KILN_CU(cuMemsetD8Async, stamps, 0, ends.size() * 8, stream);
  replay(stream);
  KILN_CU(cuMemcpyDtoHAsync, ends.data(), stamps, ends.size() * 8, stream);
  KILN_CU(cuStreamSynchronize, stream);
  std::vector<double> times;
  for (size_t k = 1; k < ends.size(); k++)
    times.push_back(static_cast<double>(static_cast<int64_t>(ends[k] - ends[k - 1])) / 1000);
  return times;
}

}  // namespace kiln::cuda
