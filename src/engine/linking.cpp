#include "engine/linking.h"

#include <ranges>

#include "engine/sharing.h"

namespace kiln {
namespace {

class Linker {
 public:
  void add(Plan& plan) {
    const size_t known = whole.buffers.size();
    const std::map<int, std::string> keys = keys_of_constants(plan);
    std::vector<int> numbers;
    for (const Buffer& buffer : plan.buffers) {
      int number = static_cast<int>(whole.buffers.size());
      const auto key = keys.find(static_cast<int>(numbers.size()));
      if (key != keys.end())
        if (const int first = by_key_.try_emplace(key->second, number).first->second; first < known)
          number = first;
      if (number >= known) whole.buffers.push_back(buffer);
      numbers.push_back(number);
    }
    for (auto* steps : {&plan.prepare, &plan.run})
      for (Step& step : *steps)
        for (Access& slot : step.slots) slot.buffer = numbers[slot.buffer];
    add_preparation(std::exchange(plan.prepare, {}), known);
    whole.run = joined(std::move(whole.run), plan.run);
  }

  Plan whole;

 private:
  static std::map<int, std::string> keys_of_constants(const Plan& plan) {
    std::vector<std::string> weights;
    std::map<int, std::string> keys;
    for (int k = 0; k < plan.buffers.size(); k++) {
      const int position = plan.buffers[k].position;
      if (plan.buffers[k].storage != Storage::weight) continue;
      weights.resize(std::max<size_t>(weights.size(), position + 1));
      keys[k] = weights[position] = fmt::format("weight {}", position);
    }
    keys.merge(keys_of_prepared(plan, weights));
    return keys;
  }

  // Keeps the steps that lead to a new constant. The buffers below `known` are filled already.
  void add_preparation(std::vector<Step> steps, size_t known) {
    std::vector<bool> is_needed = mapped(whole.buffers, std::mem_fn(&Buffer::is_constant));
    std::vector<Step> kept;
    for (Step& step : steps | std::views::reverse) {
      auto is_wanted = [&](Access x) {
        return x.writes && x.buffer >= known && is_needed[x.buffer];
      };
      if (std::ranges::none_of(step.slots, is_wanted)) continue;
      for (const Access& slot : step.slots) is_needed[slot.buffer] = true;
      step.overtakes = step.joins = false;
      kept.push_back(std::move(step));
    }
    std::ranges::move(kept | std::views::reverse, std::back_inserter(whole.prepare));
  }

  std::map<std::string, int> by_key_;
};

}  // namespace

Plan link_plans(std::span<Plan> plans) {
  if (plans.size() == 1) return plans[0];
  Linker linker;
  Ints ends{0};  // Of each plan's new buffers.
  for (Plan& plan : plans) {
    linker.add(plan);
    ends.push_back(std::ssize(linker.whole.buffers));
  }
  for (size_t p = 0; p < plans.size(); p++) {
    for (int64_t k = 0; Buffer& buffer : plans[p].buffers = linker.whole.buffers) {
      const bool is_port = buffer.storage == Storage::input || buffer.storage == Storage::output;
      if (is_port && (k < ends[p] || k >= ends[p + 1])) buffer = {};
      k++;
    }
  }
  plans[0].prepare = linker.whole.prepare;
  return std::move(linker.whole);
}

}  // namespace kiln
