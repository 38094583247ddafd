#include "engine/scratch.h"

namespace kiln {
namespace {

// How much a device keeps between calls when allocating is quick. Calls that need more last long
// enough to hide the microseconds that an allocation takes.
constexpr int64_t kMostKept = 64 << 20;

}  // namespace

bool Demand::has_fallen(int64_t needed_bytes, int64_t block_bytes) {
  constexpr int64_t kNegligible = 4 << 20;
  constexpr int kPatience = 64;
  const bool is_small = block_bytes > 4 * needed_bytes + kNegligible;
  small_calls_ = is_small ? small_calls_ + 1 : 0;
  return small_calls_ > kPatience;
}

std::shared_ptr<Scratch> Scratch::of(Machine& machine, StreamKey key) {
  struct OfMachine {
    std::map<StreamKey, std::weak_ptr<Scratch>> streams;
    std::atomic<int64_t> kept_bytes = 0;
  };
  static std::mutex mutex;
  static auto& all = *new std::map<Machine*, OfMachine>;
  const std::scoped_lock lock(mutex);
  auto& [streams, kept_bytes] = all[&machine];
  std::erase_if(streams, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Scratch> scratch = streams[key].lock();
  if (!scratch) scratch.reset(new Scratch(machine, key, kept_bytes));
  streams[key] = scratch;
  return scratch;
}

Scratch::~Scratch() { keep(nullptr, 0); }

void Scratch::keep(Memory memory, int64_t bytes) {
  kept_on_machine_ += bytes - std::exchange(kept_bytes_, bytes);
  kept_ = std::move(memory);
  demand_ = {};
}

// PyTorch's allocator takes all per-thread streams for one, so it does not order their frees.
Scratch::Lease::Lease(Scratch& scratch, const Allocator& allocate, bool is_caching)
    : lock_(scratch.mutex_),
      scratch_(scratch),
      allocate_(allocate),
      is_caching_(is_caching && scratch.key_.thread == 0) {
  scratch.handover_.before_use(scratch.machine_, scratch.key_.stream);
  const int64_t last_need = std::exchange(scratch.last_need_, 0);
  if (!is_caching_ && scratch.demand_.has_fallen(last_need, scratch.kept_bytes_)) scratch.release();
}

void Scratch::release() {
  if (kept_) machine_.wait(key_.stream);
  keep(nullptr, 0);
}

Address Scratch::Lease::reserve(int64_t bytes, int64_t live_bytes) {
  Scratch& s = scratch_;
  s.last_need_ = std::max(bytes, s.last_need_);
  if (bytes <= bytes_) return memory_.get();
  Memory larger = s.kept_;
  int64_t room = s.kept_bytes_;
  if (bytes > room) {
    // Sizes that creep up must not move it on every call.
    room = std::max(bytes, s.kept_bytes_ / 4 * 5);
    const bool keeps = !is_caching_ || s.kept_on_machine_ - s.kept_bytes_ + room <= kMostKept;
    larger.reset();
    if (keeps) is_caching_ ? s.keep(nullptr, 0) : s.release();
    larger = allocate_(room);
    if (keeps) s.keep(larger, room);
  }
  s.machine_.copy(larger.get(), memory_.get(), live_bytes, s.key_.stream);
  memory_ = std::move(larger);
  bytes_ = room;
  return memory_.get();
}

}  // namespace kiln
