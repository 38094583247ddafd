#include "plan/memory.h"

namespace kiln {

int64_t bytes_of(const Buffer& buffer, const Sizes& sizes) {
  return sizes(buffer.elements) * byte_size(buffer.dtype);
}

std::vector<Stage> stages_of(std::span<const Step> steps) {
  std::vector<Stage> stages(1);
  std::vector<int> open;  // The stages that end with a step whose partner is still to come.
  for (const Step& step : steps) {
    const int next = ++stages.back().end, current = static_cast<int>(stages.size()) - 1;
    if (step.op != Op::read) continue;
    using enum Step::Flow;
    if (step.flow == repeat) stages.back().jump = open.back() + 1;
    if (step.flow == otherwise || step.flow == end || step.flow == repeat) {
      stages[open.back()].jump = current + 1;
      open.pop_back();
    }
    if (step.flow == then || step.flow == otherwise || step.flow == loop) open.push_back(current);
    stages.push_back({next, next});
  }
  return stages;
}

Arena::Arena(std::span<const Step> steps, std::span<const Buffer> buffers)
    : steps_(steps), buffers_(buffers), blocks_(buffers.size()) {
  std::vector<int> loops;
  // The steps of a wave, or of a run, use their buffers all at once.
  auto goes_on = [&](int i) { return i < steps.size() && (steps[i].overtakes || steps[i].joins); };
  for (int i = 0, wave = 0, wave_end = 0; i < steps.size(); i++) {
    if (i == wave_end) {
      for (wave = wave_end++; goes_on(wave_end);) wave_end++;
    }
    for (const Access& slot : steps[i].slots) {
      if (buffers[slot.buffer].storage != Storage::arena) continue;
      Block& block = blocks_[slot.buffer];
      if (block.first == kNone) block.first = wave;
      block.last = wave_end - 1;
    }
    if (steps[i].op != Op::read) continue;
    if (steps[i].flow == Step::Flow::loop) loops.push_back(i);
    if (steps[i].flow != Step::Flow::repeat) continue;
    // A buffer from before the loop stays live to its end, since the next trip needs it again.
    for (Block& block : blocks_)
      if (block.first <= loops.back() && block.last >= loops.back()) block.last = i;
    loops.pop_back();
  }
}

void Arena::place(Stage stage, const Sizes& sizes) {
  constexpr int64_t kBlockAlignment = 256;
  std::vector<Block*> fresh, live;
  for (Block& block : blocks_)
    if (block.offset != kNone && block.last >= stage.begin) live.push_back(&block);
  for (const Step& step : steps_.subspan(stage.begin, stage.end - stage.begin)) {
    for (const Access& slot : step.slots) {
      Block& block = blocks_[slot.buffer];
      if (block.first == kNone || block.offset != kNone) continue;
      block.offset = 0;
      block.bytes = round_up(bytes_of(buffers_[slot.buffer], sizes), kBlockAlignment);
      fresh.push_back(&block);
    }
  }
  // For each period of a few steps, the placed blocks that are in use during it.
  constexpr int kPeriod = 16;
  std::vector<std::vector<const Block*>> in_use((stage.end - stage.begin) / kPeriod + 1);
  auto periods_of = [&](const Block* block) {
    const int first = (std::max(block->first, stage.begin) - stage.begin) / kPeriod;
    const int last = (std::min(block->last, stage.end) - stage.begin) / kPeriod;
    return std::span(in_use).subspan(first, last - first + 1);
  };
  auto occupy = [&](const Block* block) {
    for (auto& period : periods_of(block)) period.push_back(block);
  };
  std::ranges::for_each(live, occupy);
  std::ranges::stable_sort(fresh, std::greater<>(), &Block::bytes);
  std::vector<const Block*> others;
  for (Block* block : fresh) {
    others.clear();
    const auto periods = periods_of(block);
    for (const auto& period : periods) {
      // A block that began in an earlier one of these periods is listed already.
      for (const Block* other : period)
        if (other->last >= block->first && other->first <= block->last &&
            (&period == periods.data() || periods_of(other).data() == &period))
          others.push_back(other);
    }
    std::ranges::sort(others, {}, &Block::offset);
    for (const Block* other : others) {
      if (other->offset >= block->offset + block->bytes) break;
      block->offset = std::max(block->offset, other->offset + other->bytes);
    }
    occupy(block);
    bytes_ = std::max(bytes_, block->offset + block->bytes);
  }
}

}  // namespace kiln
