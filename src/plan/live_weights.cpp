// Live weights may change between any two calls, so each call prepares them. That is mostly many
// small loops, such as one for each bias and batch norm, and a launch for each would cost more than
// the model does.
#include "plan/planner.h"

namespace kiln::planning {
namespace {

// A kernel's arguments hold 4 KB, and its distinct loops set the time that it takes to compile.
constexpr size_t kMaxSlots = 448, kMaxLoops = 16;

// By buffer: whether it is a weight, or has to be written anew with what comes from one.
std::vector<bool> varying_buffers(const Plan& plan) {
  std::vector<bool> varies =
      mapped(plan.buffers, [](const Buffer& b) { return b.storage == Storage::weight; });
  std::vector<const Step*> last_writer(plan.buffers.size(), plan.prepare.data());
  for (const Step& step : plan.prepare)
    for (const Access& slot : step.slots)
      if (slot.writes) last_writer[slot.buffer] = &step;
  // An earlier step may write another part of a buffer, so one sweep is not enough.
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (const Step& step : plan.prepare) {
      if (std::ranges::none_of(step.slots, [&](Access a) { return varies[a.buffer]; })) continue;
      for (const Access& slot : step.slots) {
        const bool is_overwritten = last_writer[slot.buffer] > &step;
        if ((slot.writes || is_overwritten) && !varies[slot.buffer])
          has_grown = varies[slot.buffer] = true;
      }
    }
  }
  return varies;
}

// Each step goes into the first wave after those that it depends on.
std::vector<std::vector<Step>> earliest_waves(std::vector<Step> steps, size_t buffers) {
  std::vector<std::vector<Step>> waves;
  WaveOrder order(buffers);
  for (Step& step : steps) {
    const int place = order.first_free_wave(step.slots);
    order.note(step.slots, place);
    if (place == waves.size()) waves.emplace_back();
    waves[place].push_back(std::move(step));
  }
  return waves;
}

// Joins the loops of one wave. Equal ones become copies of one loop, and so share their code.
std::vector<Step> batched(std::vector<Step> wave, std::span<const Buffer> buffers) {
  std::vector<Step> others, batches;
  std::map<std::pair<std::string, std::vector<bool>>, std::vector<Step>> kinds;
  for (Step& step : wave) {
    const auto constant =
        mapped(step.slots, [&](Access a) { return buffers[a.buffer].is_constant(); });
    (step.op == Op::map ? kinds[{step.text(), constant}] : others).push_back(std::move(step));
  }
  for (auto& [key, steps] : kinds) {
    for (Step& step : steps) {
      const size_t slots = step.slots.size();
      const bool fits = !batches.empty() && batches.back().slots.size() + slots <= kMaxSlots;
      // A copy could not report an index out of range as its own.
      if (fits && &step != steps.data() && step.indexing.empty()) {
        Loop& loop = batches.back().loops.back();
        loop.copies++;
        loop.slots_per_copy = static_cast<int>(slots);
        batches.back().slots = joined(std::move(batches.back().slots), step.slots);
        continue;
      }
      if (!fits || batches.back().loops.size() == kMaxLoops) batches.emplace_back();
      batches.back().append_loop_of(std::move(step));
    }
  }
  return joined(std::move(batches), others);
}

}  // namespace

void prepare_in_each_call(Plan& plan) {
  const std::vector<bool> varies = varying_buffers(plan);
  std::vector<Step> moved;
  for (Step& step : std::exchange(plan.prepare, {})) {
    const bool moves = std::ranges::any_of(step.slots, [&](Access a) { return varies[a.buffer]; });
    (moves ? moved : plan.prepare).push_back(std::move(step));
  }
  for (const Step& step : moved)
    for (const Access& slot : step.slots)
      if (Storage& storage = plan.buffers[slot.buffer].storage; storage != Storage::weight)
        storage = varies[slot.buffer] ? Storage::arena : Storage::prepared;

  std::vector<Step> first;
  for (std::vector<Step>& wave : earliest_waves(std::move(moved), plan.buffers.size())) {
    for (bool overtakes = false; Step& step : batched(std::move(wave), plan.buffers)) {
      step.prepares = true;
      step.overtakes = std::exchange(overtakes, true);
      first.push_back(std::move(step));
    }
  }
  plan.run = joined(std::move(first), plan.run);
}

}  // namespace kiln::planning
