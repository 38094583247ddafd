#include "engine/staging.h"

namespace kiln {
namespace {

// Large enough that a copy runs at the link's full speed.
constexpr int64_t kChunkBytes = 32 << 20, kPlaceAlignment = 256;

class StreamingLauncher : public Launcher {
 public:
  StreamingLauncher(Machine& machine, std::vector<Chunk> chunks,
                    const std::function<std::unique_ptr<Launcher>(Stage)>& bind)
      : machine_(machine), chunks_(std::move(chunks)) {
    for (const Chunk& chunk : chunks_) {
      launchers_.push_back(bind(chunk.steps));
      inner_bytes_ = std::max(inner_bytes_, launchers_.back()->scratch_bytes());
      area_bytes_ = std::max(area_bytes_, chunk.bytes);
    }
  }

  int64_t scratch_bytes() const override { return 2 * area_bytes_ + inner_bytes_; }

  void launch(const Addresses& buffers, Address scratch, Stream stream) override {
    each_chunk(buffers, scratch, stream,
               [&](Launcher& inner, Address own) { inner.launch(addresses_, own, stream); });
  }

  std::vector<double> profile(const Addresses& buffers, Address scratch, Stream stream) override {
    std::vector<double> times;
    each_chunk(buffers, scratch, stream, [&](Launcher& inner, Address own) {
      times = joined(std::move(times), inner.profile(addresses_, own, stream));
    });
    return times;
  }

 private:
  void each_chunk(const Addresses& buffers, Address scratch, Stream stream,
                  const std::function<void(Launcher&, Address)>& run) {
    Stream side = machine_.side_of(stream);
    auto area = [&](size_t k) { return scratch + static_cast<int64_t>(k % 2) * area_bytes_; };
    auto bring = [&](size_t k) {
      for (const Chunk::Place& p : chunks_[k].places)
        machine_.copy(area(k) + p.offset, p.home.address, p.bytes, side);
    };
    addresses_ = buffers;
    machine_.order(side, stream);
    bring(0);
    for (size_t k = 0; k < chunks_.size(); k++) {
      const bool is_last = k + 1 == chunks_.size();
      // The next copy overwrites the area of the chunk before this one.
      if (!is_last) machine_.order(side, stream);
      machine_.order(stream, side);
      if (!is_last) bring(k + 1);
      for (const Chunk::Place& p : chunks_[k].places) addresses_[p.buffer] = area(k) + p.offset;
      run(*launchers_[k], scratch + 2 * area_bytes_);
    }
  }

  Machine& machine_;
  std::vector<Chunk> chunks_;
  std::vector<std::unique_ptr<Launcher>> launchers_;
  int64_t area_bytes_ = 0, inner_bytes_ = 0;
  Addresses addresses_;
};

}  // namespace

std::vector<Chunk> chunks_of(const Plan& plan, const std::vector<Step>& steps, Stage stage,
                             std::span<const Source> homes) {
  int64_t total = 0;
  for (size_t k = 0; k < homes.size(); k++)
    if (homes[k].address) total += bytes_of(plan.buffers[k], {});
  const int64_t limit = std::min(total / 8, kChunkBytes);

  auto extended = [&](Chunk chunk) {
    for (const Access& slot : steps[chunk.steps.end++].slots) {
      if (!homes[slot.buffer].address) continue;
      auto place = std::ranges::find(chunk.places, slot.buffer, &Chunk::Place::buffer);
      if (place == chunk.places.end()) {
        const int64_t bytes = bytes_of(plan.buffers[slot.buffer], {});
        place = chunk.places.insert(place, {slot.buffer, homes[slot.buffer], chunk.bytes, bytes});
        chunk.bytes += round_up(bytes, kPlaceAlignment);
      }
      place->is_written |= slot.writes;
    }
    return chunk;
  };
  std::vector<Chunk> chunks{{{stage.begin, stage.begin}}};
  for (int i = stage.begin; i < stage.end; i++) {
    Chunk longer = extended(chunks.back());
    if (const int64_t before = chunks.back().bytes;
        before > 0 && !steps[i].joins && longer.bytes > std::max(before, limit)) {
      chunks.push_back(extended({{i, i}}));
    } else {
      chunks.back() = std::move(longer);
    }
  }
  return chunks;
}

std::unique_ptr<Launcher> make_streaming_launcher(
    Machine& machine, std::vector<Chunk> chunks,
    const std::function<std::unique_ptr<Launcher>(Stage)>& bind) {
  return std::make_unique<StreamingLauncher>(machine, std::move(chunks), bind);
}

}  // namespace kiln
