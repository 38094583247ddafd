#include "plan/runs.h"

#include "plan/depthwise.h"
#include "plan/line_pair.h"
#include "plan/planner.h"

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

// How many of the first `steps` form a run: none if less than 2. `users` counts the steps that
// touch each buffer.
size_t length_of_run(std::span<const Step> steps, std::span<const Buffer> buffers,
                     const std::vector<int>& users) {
  const int image = steps.size() < 2 ? kNone : buffer_within_line_pair(steps[0], steps[1]);
  if (image != kNone && buffers[image].storage == Storage::arena && users[image] == 2) return 2;
  auto reduces = [](const Step& x) { return x.op == Op::map && !x.loops[0].inner.empty(); };
  if (steps.size() < 2 || !reduces(steps[steps[0].op == Op::matmul ? 1 : 0])) return 0;
  const Step run = as_one_step(steps.first(std::min<size_t>(steps.size(), 3)));
  const std::optional<Depthwise> found = match_depthwise(run.parts);
  // A kernel for the run does not write the images on either side of a matmul.
  auto is_private = [&](int slot) {
    const int buffer = run.slots[slot].buffer;
    return buffers[buffer].storage == Storage::arena && users[buffer] == 2;
  };
  if (!found || (found->expands() && !is_private(found->expanded_slot))) return 0;
  const bool keeps_last = !found->projection || is_private(found->tail.loop.code.back().slot);
  return found->steps() - !keeps_last;
}

}  // namespace

void offer_runs(std::vector<Step>& steps, std::span<const Buffer> buffers) {
  std::vector<int> users(buffers.size());
  for (const Step& step : steps)
    for (const Access& slot : step.slots) users[slot.buffer]++;
  // A step that shares a wave stays out of runs, so an offer takes nothing from the plan.
  auto is_alone = [&](size_t i) {
    return !steps[i].overtakes && (i + 1 == steps.size() || !steps[i + 1].overtakes);
  };
  for (size_t first = 0, end = 0; first < steps.size(); first++) {
    for (end = std::max(end, first); end < steps.size() && is_alone(end);) end++;
    const size_t length =
        length_of_run(std::span(steps).subspan(first, end - first), buffers, users);
    for (size_t k = 1; k < length; k++) steps[++first].joins = true;
  }
}

}  // namespace planning
}  // namespace kiln
