#include "plan/runs.h"

#include "plan/depthwise.h"
#include "plan/image_norm.h"
#include "plan/line_pair.h"
#include "plan/planner.h"
#include "plan/row_norm.h"
#include "plan/summing_loop.h"

namespace kiln {

std::span<const Step> run_at(std::span<const Step> steps, size_t first) {
  size_t end = first + 1;
  while (end < steps.size() && steps[end].joins) end++;
  return steps.subspan(first, steps[first].joins || end == first + 1 ? 0 : end - first);
}

std::vector<Access> slots_of(std::span<const Step> steps) {
  std::vector<Access> slots;
  for (const Step& step : steps) {
    for (const Access& own : step.slots) {
      auto slot = std::ranges::find(slots, own.buffer, &Access::buffer);
      if (slot == slots.end()) slot = slots.insert(slot, own);
      slot->reads |= own.reads;
      slot->writes |= own.writes;
    }
  }
  return slots;
}

Step as_one_step(std::span<const Step> steps) {
  Step run;
  run.origin = steps[0].origin;
  run.slots = slots_of(steps);
  for (Step part : steps) {
    const std::vector<int> moved_to = mapped(part.slots, [&](const Access& own) {
      const auto slot = std::ranges::find(run.slots, own.buffer, &Access::buffer);
      return static_cast<int>(slot - run.slots.begin());
    });
    part.slots = run.slots;
    for (Operand& x : part.operands) x.slot = moved_to[x.slot];
    for (Loop& loop : part.loops)
      for (Instruction& x : loop.code)
        if (x.kind == Instruction::load || x.kind == Instruction::store) x.slot = moved_to[x.slot];
    run.parts.push_back(std::move(part));
  }
  return run;
}

namespace planning {
namespace {

// Each `offer` gives how many of the first `steps` form a run of its kind, or 0. `run` has them as
// its parts.
class RunFinder {
 public:
  RunFinder(Plan& plan, bool live_weights)
      : plan_(plan), live_weights_(live_weights), users_(plan.buffers.size()) {
    for (const Step& step : plan.run)
      for (const Access& slot : step.slots) users_[slot.buffer]++;
  }

  size_t offer(std::span<Step> steps) {
    if (steps.size() > 1 && is_line_pair(steps[0], steps[1])) return 2;
    auto reduces = [](const Step& x) {
      return x.prologue() || (x.op == Op::map && !x.loops[0].inner.empty());
    };
    if (steps.size() < 2 || !(reduces(steps[0]) || reduces(steps[1]))) return 0;
    steps = steps.first(std::min<size_t>(steps.size(), steps[1].prologue() ? 2 : 3));
    const Step run = as_one_step(steps);
    if (const size_t length = offer_depthwise(run); length > 1) return length;
    if (const size_t length = offer_image_norm(run, steps)) return length;
    if (const size_t length = offer_row_norm(run, steps)) return length;
    return match_summing_loop(run.parts) ? 2 : 0;
  }

 private:
  // Whether one step writes the buffer, and one other reads it.
  bool is_private(const Access& slot) const {
    return plan_.buffers[slot.buffer].storage == Storage::arena && users_[slot.buffer] == 2;
  }

  bool is_line_pair(const Step& first, const Step& second) const {
    const int between = buffer_within_line_pair(first, second);
    return between != kNone && is_private({between});
  }

  // A kernel for the run does not write the images on either side of a matmul.
  size_t offer_depthwise(const Step& run) const {
    const Step& step = run.parts[run.parts[0].op == Op::matmul ? 1 : 0];
    if (step.op != Op::map || step.loops[0].inner.empty()) return 0;
    const std::optional<Depthwise> found = match_depthwise(run.parts);
    if (!found || (found->expands() && !is_private(run.slots[found->expanded_slot]))) return 0;
    const bool keeps_last =
        !found->projection || is_private(run.slots[found->tail.loop.code.back().slot]);
    return found->steps() - !keeps_last;
  }

  // The run does not write the sums of chunks. Like PyTorch's norms, and unlike a plain sum, it
  // gives NaN as the mean of an infinity, so the mean must not be an output.
  size_t offer_image_norm(const Step& run, std::span<const Step> steps) const {
    if (!match_image_norm(run.parts)) return 0;
    for (const Access& slot : steps[1].slots)
      if (slot.writes && !is_private(slot)) return 0;
    for (const Access& slot : steps[2].slots)
      if (slot.writes && plan_.buffers[slot.buffer].storage != Storage::arena) return 0;
    return ImageNorm::kSteps;
  }

  size_t offer_row_norm(const Step& run, std::span<Step> steps) {
    const std::optional<RowNorm> norm = match_row_norm(run.parts);
    if (!norm) return 0;
    if (norm->needs_preparing()) {
      // For live weights, preparing would take longer than the norm does.
      const int buffer = static_cast<int>(plan_.buffers.size());
      Step step = preparation_of(*norm, run.parts.back(), buffer);
      auto varies = [&](Access x) { return x.reads && !plan_.buffers[x.buffer].is_constant(); };
      if (live_weights_ || std::ranges::any_of(step.slots, varies)) return 0;
      plan_.buffers.push_back({Storage::prepared, DType::f32, norm->prepared().size});
      plan_.prepare.push_back(std::move(step));
      steps.back().slots.push_back({buffer, true});
    }
    return steps.size();
  }

  Plan& plan_;
  bool live_weights_;
  std::vector<int> users_;  // By buffer: how many steps touch it.
};

}  // namespace

void offer_runs(Plan& plan, bool live_weights) {
  std::vector<Step>& steps = plan.run;
  RunFinder finder(plan, live_weights);
  // A step that shares a wave stays out of runs, so an offer takes nothing from the plan.
  auto is_alone = [&](size_t i) {
    return !steps[i].overtakes && (i + 1 == steps.size() || !steps[i + 1].overtakes);
  };
  for (size_t first = 0, end = 0; first < steps.size(); first++) {
    for (end = std::max(end, first); end < steps.size() && is_alone(end);) end++;
    const size_t length = finder.offer(std::span(steps).subspan(first, end - first));
    for (size_t k = 1; k < length; k++) steps[++first].joins = true;
  }
}

}  // namespace planning
}  // namespace kiln
