#include "plan/faults.h"

namespace kiln {
namespace {

std::string message_for(const Origin& origin) {
  auto after = [](const char* word, const std::string& text) {
    return text.empty() ? text : fmt::format(" {} {}", word, text);
  };
  if (origin.op == kAssumption)
    return fmt::format("the weights{} lack what the engine was built for: {}",
                       after("of", origin.module), origin.source);
  return fmt::format("an index was out of range in {}{}{}", origin.op, after("in", origin.module),
                     after("at", origin.source));
}

}  // namespace

std::map<uint32_t, std::string> fault_messages(std::span<const Step> steps) {
  std::map<uint32_t, std::string> messages;
  for (int i = 0; i < steps.size(); i++)
    for (int site = 0; const auto& origin : steps[i].indexing)
      messages.emplace(fault_code(i, site++),
                       message_for(origin ? *origin : Origin{"an indexing op"}));
  return messages;
}

void report_fault(FaultWord word, std::span<const Step> steps) {
  const uint32_t code = *word;
  if (code == 0) return;
  *word = 0;
  fail<InputError>("{}", fault_messages(steps).at(code));
}

}  // namespace kiln
