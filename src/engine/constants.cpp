#include "engine/constants.h"

#include "plan/verify_memory.h"

namespace kiln {
namespace {

// By buffer: whether it is streamed from the host. The largest buffers stay on the device, since
// the staging areas must be as large as the largest streamed one.
std::vector<bool> choose_streamed(const Plan& plan, Ints bytes, int64_t budget) {
  for (const Step& step : plan.run)
    if (step.op == Op::read)
      for (const Access& slot : step.slots) bytes[slot.buffer] = 0;
  Ints order = sequence(0, std::ssize(bytes));
  std::ranges::stable_sort(order, std::greater<>(), [&](int64_t k) { return bytes[k]; });
  std::vector<bool> streamed(bytes.size());
  for (int64_t k : order) {
    if (bytes[k] <= 0) break;
    streamed[k] = bytes[k] > budget;
    if (!streamed[k]) budget -= bytes[k];
  }
  return streamed;
}

}  // namespace

Ints constant_bytes(const Plan& plan) {
  Ints bytes(plan.buffers.size(), kNone);
  for (const Step& step : plan.run)
    for (const Access& slot : step.slots)
      if (const Buffer& buffer = plan.buffers[slot.buffer]; buffer.is_constant())
        bytes[slot.buffer] = bytes_of(buffer, {});
  return bytes;
}

Constants::Constants(const Plan& plan, const Weights& weights, const Constants& earlier,
                     Machine& machine, const Allocator& allocate)
    : addresses(plan.buffers.size()), homes(plan.buffers.size()), owned_(plan.buffers.size()) {
  const Ints bytes = constant_bytes(plan);
  const std::vector<bool> streamed = choose_streamed(plan, bytes, weights.budget);
  Ints offsets(bytes.size());
  int64_t pinned_bytes = 0;
  for (size_t k = 0; k < bytes.size(); k++) {
    const Buffer& buffer = plan.buffers[k];
    if (bytes[k] == kNone) continue;
    if (streamed[k]) {
      offsets[k] = std::exchange(pinned_bytes, pinned_bytes + round_up(bytes[k], 256));
      continue;
    }
    resident_bytes += bytes[k];
    if (buffer.storage == Storage::weight && weights.borrow &&
        !weights.sources[buffer.position].is_remote) {
      addresses[k] = weights.sources[buffer.position].address;
    } else {
      const bool had_one = !earlier.owned_.empty() && earlier.owned_[k];
      owned_[k] = had_one         ? earlier.owned_[k]
                  : weights.place ? weights.place(static_cast<int>(k), bytes[k])
                                  : allocate(bytes[k]);
      addresses[k] = owned_[k].get();
    }
  }
  if (pinned_bytes == 0) return;
  const bool is_same =
      streamed == mapped(earlier.homes, [](const Source& x) { return x.address != nullptr; });
  pinned_ = is_same ? earlier.pinned_ : machine.allocate_pinned(pinned_bytes);
  for (size_t k = 0; k < bytes.size(); k++)
    if (streamed[k]) homes[k] = {pinned_.get() + offsets[k], true};
}

Preparation::Preparation(const Plan& plan, const Weights& weights, const Constants& constants,
                         Backend& backend, FaultWord fault, const Allocator& allocate)
    : plan_(plan), weights_(weights), constants_(constants), arena_(plan.prepare, plan.buffers) {
  std::vector<Source> absent = constants.homes;
  for (size_t k = 0; k < plan.buffers.size(); k++) {
    const Buffer& buffer = plan.buffers[k];
    if (buffer.storage != Storage::weight || constants.addresses[k]) continue;
    const Source& source = weights.sources[buffer.position];
    absent[k] = source.is_remote ? source : Source();
  }
  const Stage all{0, static_cast<int>(plan.prepare.size())};
  arena_.place(all, {});
  verify_memory_if_asked(plan.prepare, plan.buffers, all, {}, arena_);
  for (int begin = 0, end = 0; end <= all.end; end++) {
    if (end < all.end && !weights.packed.contains(end)) continue;
    if (begin < end)
      chunks_ = joined(std::move(chunks_), chunks_of(plan, plan.prepare, {begin, end}, absent));
    begin = end + 1;
  }
  int64_t scratch_bytes = 0;
  for (const Chunk& chunk : chunks_) {
    launchers_.push_back(backend.bind(plan.prepare, chunk.steps, {}, {fault}));
    scratch_bytes = std::max(scratch_bytes, launchers_.back()->scratch_bytes());
    area_bytes_ = std::max(area_bytes_, chunk.bytes);
  }
  memory_ = allocate(arena_.bytes() + area_bytes_ + scratch_bytes);
}

void Preparation::run(Machine& machine, Stream stream) {
  Addresses addresses = constants_.addresses;
  for (int k = 0; k < plan_.buffers.size(); k++) {
    const Buffer& buffer = plan_.buffers[k];
    if (arena_.offset(k) != kNone) addresses[k] = memory_.get() + arena_.offset(k);
    if (buffer.storage != Storage::weight) continue;
    const Source& source = weights_.sources[buffer.position];
    if (Address own = constants_.owned_[k] ? addresses[k] : constants_.homes[k].address)
      machine.fetch(own, source, bytes_of(buffer, {}), stream);
    if (!addresses[k]) addresses[k] = source.address;
  }
  Address area = memory_.get() + arena_.bytes();
  std::set<int> written;
  for (size_t c = 0; c < chunks_.size(); c++) {
    for (const Chunk::Place& p : chunks_[c].places) {
      addresses[p.buffer] = area + p.offset;
      if (plan_.buffers[p.buffer].storage == Storage::weight || !written.insert(p.buffer).second)
        machine.fetch(area + p.offset, p.home, p.bytes, stream);
    }
    launchers_[c]->launch(addresses, area + area_bytes_, stream);
    for (const Chunk::Place& p : chunks_[c].places)
      if (p.is_written) machine.copy(p.home.address, area + p.offset, p.bytes, stream);
  }
  machine.wait(stream);
}

}  // namespace kiln
