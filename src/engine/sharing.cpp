#include "engine/sharing.h"

#include "base/digest.h"

namespace kiln {

std::map<int, std::string> keys_of_prepared(const Plan& plan,
                                            std::span<const std::string> weight_names) {
  // What each buffer holds so far.
  std::vector<std::string> contents = mapped(plan.buffers, [&](const Buffer& buffer) {
    const bool is_weight = buffer.storage == Storage::weight;
    return fmt::format("{}[{}] {}", buffer.dtype, buffer.elements,
                       is_weight ? weight_names[buffer.position] : "");
  });
  std::set<int> changed;
  for (const Step& step : plan.prepare) {
    std::string work = step.text();
    for (const Access& slot : step.slots) work += contents[slot.buffer] + '\n';
    for (int k = 0; k < step.slots.size(); k++) {
      const Access& slot = step.slots[k];
      if (!slot.writes) continue;
      contents[slot.buffer] = fmt::format("{}@{}", hex_digest(work), k);
      auto reads_it = [&](const Access& x) { return x.reads && x.buffer == slot.buffer; };
      if (std::ranges::any_of(step.slots, reads_it)) changed.insert(slot.buffer);
    }
  }
  std::map<int, std::string> keys;
  for (int k = 0; k < plan.buffers.size(); k++)
    if (plan.buffers[k].storage == Storage::prepared && !changed.contains(k)) keys[k] = contents[k];
  return keys;
}

}  // namespace kiln
