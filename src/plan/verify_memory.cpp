#include "plan/verify_memory.h"

namespace kiln {
namespace {

// Steps first to last, both included.
struct Interval {
  int first = kNone, last = kNone;
  bool meets(Interval other) const { return first <= other.last && other.first <= last; }
};

std::vector<Interval> loops_in(std::span<const Step> steps) {
  std::vector<Interval> loops;
  std::vector<int> heads;
  for (int i = 0; i < steps.size(); i++) {
    if (steps[i].op != Op::read) continue;
    if (steps[i].flow == Step::Flow::loop) heads.push_back(i);
    if (steps[i].flow != Step::Flow::repeat) continue;
    loops.push_back({heads.back(), i});
    heads.pop_back();
  }
  return loops;
}

class MemoryChecker {
 public:
  MemoryChecker(std::span<const Step> steps, std::span<const Buffer> buffers, const Sizes& sizes,
                const MemoryLayout& layout)
      : steps_(steps), buffers_(buffers), sizes_(sizes), layout_(layout), loops_(loops_in(steps)) {
    for (int i = 0; i < steps.size(); i++)
      for (const Access& slot : steps[i].slots)
        if (buffers[slot.buffer].storage == Storage::arena) uses_[slot.buffer].push_back(i);
  }

  // It may also be a run, whose steps read each other's results.
  void check(Interval wave) const {
    for (int i = wave.first; i <= wave.last; i++) {
      check_placement(steps_[i]);
      check_operands(steps_[i]);
      for (int other = wave.first; other <= wave.last; other++)
        if (other != i && !steps_[wave.last].joins) check_independent(steps_[i], steps_[other]);
    }
    check_live_buffers(wave);
  }

 private:
  static void expect(bool holds, const Step& step, const char* what, int buffer) {
    if (!holds)
      fail<InternalError>("invalid memory plan: buffer {} {}, at {}", buffer, what, step.title());
  }

  int64_t end_of(int buffer) const {
    return layout_.offsets[buffer] + bytes_of(buffers_[buffer], sizes_);
  }

  void check_placement(const Step& step) const {
    for (const Access& slot : step.slots) {
      if (buffers_[slot.buffer].storage != Storage::arena) continue;
      const int64_t offset = layout_.offsets[slot.buffer];
      expect(offset >= 0, step, "has no place", slot.buffer);
      expect(offset % kAlignment == 0, step, "is not aligned", slot.buffer);
      expect(end_of(slot.buffer) <= layout_.arena_bytes, step, "ends beyond the arena",
             slot.buffer);
    }
  }

  void check_operands(const Step& step) const {
    for (const Operand& x : step.operands) {
      const Ints shape = sizes_(x.shape), strides = sizes_(x.strides);
      if (contains(shape, 0) || sizes_(step.work()) == 0) continue;
      int64_t lowest = sizes_(x.offset), highest = lowest;
      for (size_t axis = 0; axis < shape.size(); axis++)
        (strides[axis] < 0 ? lowest : highest) += (shape[axis] - 1) * strides[axis];
      const int buffer = step.slots[x.slot].buffer;
      expect(lowest >= 0 && highest < sizes_(buffers_[buffer].elements), step,
             "is smaller than an operand in it", buffer);
    }
  }

  // Two steps may both write a buffer: they fill different parts of a concat.
  static void check_independent(const Step& reader, const Step& writer) {
    for (const Access& read : reader.slots)
      for (const Access& write : writer.slots)
        expect(!(read.reads && write.writes && read.buffer == write.buffer), reader,
               "is read and written in one wave", read.buffer);
  }

  // A buffer is live from its first use to its last. One that comes from before a loop and is used
  // in it is live throughout the loop, since another trip may follow.
  bool is_live(const std::vector<int>& uses, Interval wave) const {
    if (wave.meets({uses.front(), uses.back()})) return true;
    return std::ranges::any_of(loops_, [&](Interval loop) {
      auto is_inside = [&](int use) { return loop.meets({use, use}); };
      return loop.meets(wave) && uses.front() <= loop.first && std::ranges::any_of(uses, is_inside);
    });
  }

  // A buffer without a place belongs to a stage that this call has skipped.
  void check_live_buffers(Interval wave) const {
    std::vector<int> live;
    for (const auto& [buffer, uses] : uses_) {
      const int64_t offset = layout_.offsets[buffer];
      if (offset != kNone && is_live(uses, wave) && end_of(buffer) > offset) live.push_back(buffer);
    }
    std::ranges::stable_sort(live, {}, [&](int buffer) { return layout_.offsets[buffer]; });
    for (size_t k = 1; k < live.size(); k++)
      if (end_of(live[k - 1]) > layout_.offsets[live[k]])
        fail<InternalError>("invalid memory plan: buffers {} and {} overlap, at {}", live[k - 1],
                            live[k], steps_[wave.first].title());
  }

  std::span<const Step> steps_;
  std::span<const Buffer> buffers_;
  const Sizes& sizes_;
  const MemoryLayout& layout_;
  std::vector<Interval> loops_;
  std::map<int, std::vector<int>> uses_;  // For each buffer of the arena, the steps that use it.
};

}  // namespace

void verify_memory(std::span<const Step> steps, std::span<const Buffer> buffers, Stage stage,
                   const Sizes& sizes, const MemoryLayout& layout) {
  const MemoryChecker checker(steps, buffers, sizes, layout);
  for (int first = stage.begin, last = first; first < stage.end; first = ++last) {
    while (last + 1 < stage.end && (steps[last + 1].overtakes || steps[last + 1].joins)) last++;
    checker.check({first, last});
  }
}

void verify_memory_if_asked(std::span<const Step> steps, std::span<const Buffer> buffers,
                            Stage stage, const Sizes& sizes, const Arena& arena) {
  if (!std::getenv("KILN_VERIFY_MEMORY")) return;
  MemoryLayout layout{.arena_bytes = arena.bytes()};
  for (int k = 0; k < buffers.size(); k++) layout.offsets.push_back(arena.offset(k));
  verify_memory(steps, buffers, stage, sizes, layout);
}

}  // namespace kiln
