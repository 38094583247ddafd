// A small step costs its latency, not its work. So each is moved up to run beside an earlier one
// that it does not depend on, and small loops that meet share a kernel.
#include "plan/planner.h"

namespace kiln::planning {
namespace {

constexpr size_t kMaxSteps = 4, kMaxLoops = 4, kMaxSlots = 32;
// A recommender has dozens of tables. Each lookup takes a slot for its ids, table and result.
constexpr size_t kMaxLookups = 32, kMaxSlotsOfLookups = 160;

// Large loops are better tuned apart.
bool is_small_loop(const Step& step) {
  constexpr int64_t kMaxPoints = 1 << 21, kMaxRow = 4096, kCostOfInnerPoint = 4;
  int64_t points = 0;
  for (const Loop& loop : step.loops) {
    int64_t row = 0;
    for (const Dimension& d : loop.inner) row = std::max(row, d.extent.hint());
    if (row > kMaxRow) return false;
    points += loop.outer[0].extent.hint() * std::max<int64_t>(row * kCostOfInnerPoint, 1);
  }
  return step.op == Op::map && points <= kMaxPoints;
}

// Whether each loop of the step reduces rows that it gathers, as an embedding bag does.
bool is_lookup(const Step& step) {
  auto gathers_terms = [](const Instruction& x) {
    return x.kind == Instruction::position && x.domain != kNone;
  };
  auto looks_up = [&](const Loop& loop) {
    return std::ranges::any_of(loop.code, gathers_terms) &&
           std::ranges::all_of(loop.code, [](const Instruction& x) {
             return x.kind != Instruction::store || x.domain == kNone;
           });
  };
  return step.op == Op::map && std::ranges::all_of(step.loops, looks_up);
}

// Lookups are alike enough to be tuned together, whatever their size.
bool can_share_a_kernel(const Step& host, const Step& step) {
  const size_t loops = host.loops.size() + 1, slots = host.slots.size() + step.slots.size();
  // Loops that share a kernel get at most 256 threads for a row, which is too few for a long one.
  auto has_short_rows = [](const Step& x) { return x.loops[0].inner[0].extent.hint() <= 1024; };
  if (is_lookup(host) && is_lookup(step) && has_short_rows(host) && has_short_rows(step))
    return loops <= kMaxLookups && slots <= kMaxSlotsOfLookups;
  return is_small_loop(host) && is_small_loop(step) && loops <= kMaxLoops && slots <= kMaxSlots;
}

// Over how many waves a step may move. Its results take up memory from there on.
int reach_of(const Step& step) {
  int64_t bytes = step.loops.empty() ? numel(step.shape).hint() * byte_size(step.dtype) : 0;
  for (const Loop& loop : step.loops) {
    const int64_t points = numel(mapped(loop.outer, std::mem_fn(&Dimension::extent))).hint();
    for (const Instruction& x : loop.code)
      if (x.kind == Instruction::store)
        bytes += points * byte_size(x.dtype) *
                 (x.domain == kNone ? 1 : loop.inner[x.domain].extent.hint());
  }
  return bytes <= 1 << 20 ? 64 : bytes <= 16 << 20 ? 12 : 0;
}

bool join(std::vector<Step>& wave, Step& step) {
  for (Step& other : wave) {
    if (!can_share_a_kernel(other, step)) continue;
    other.append_loop_of(std::move(step));
    return true;
  }
  if (wave.size() == kMaxSteps) return false;
  wave.emplace_back(std::move(step)).overtakes = true;
  return true;
}

}  // namespace

int WaveOrder::first_free_wave(std::span<const Access> slots) const {
  int wave = 0;
  for (const auto& [buffer, reads, writes] : slots) {
    if (reads) wave = std::max(wave, after_writes_[buffer]);
    if (writes) wave = std::max(wave, after_reads_[buffer]);
  }
  return wave;
}

void WaveOrder::note(std::span<const Access> slots, int wave) {
  for (const auto& [buffer, reads, writes] : slots) {
    if (reads) after_reads_[buffer] = std::max(after_reads_[buffer], wave + 1);
    if (writes) after_writes_[buffer] = std::max(after_writes_[buffer], wave + 1);
  }
}

void form_waves(std::vector<Step>& steps, size_t buffers) {
  std::vector<std::vector<Step>> waves;
  WaveOrder order(buffers);
  int after_fence = 0;
  for (Step& step : steps) {
    const std::vector<Access> slots = step.slots;
    const int end = static_cast<int>(waves.size());
    const bool is_fence = needs_host(step.op) || is_collective(step);
    int place = is_fence ? end : std::max(after_fence, end - reach_of(step));
    place = std::max(place, order.first_free_wave(slots));
    while (place < end && !join(waves[place], step)) place++;
    if (place == end) waves.emplace_back().push_back(std::move(step));
    if (is_fence) after_fence = end + 1;
    order.note(slots, place);
  }
  steps.clear();
  for (std::vector<Step>& wave : waves) std::ranges::move(wave, std::back_inserter(steps));
}

}  // namespace kiln::planning
