#include "cuda/assertion.h"

#include "base/digest.h"
#include "cuda/codegen/source.h"

namespace kiln::cuda {
namespace {

// The kernel's array of Messages. It ends with one whose code is 0.
std::string table_of(const std::map<uint32_t, std::string>& messages) {
  constexpr size_t kTextBytes = 1020;
  std::string table;
  auto append = [&](uint32_t code, std::string text) {
    append_number(table, code);
    text.resize(kTextBytes - 1);
    table += text + '\0';
  };
  for (const auto& [code, text] : messages) append(code, text);
  append(0, "an index was out of range");
  return table;
}

}  // namespace

std::optional<Assertion> Assertion::of(const Toolkit& toolkit, std::span<const Step> steps) {
  const std::map<uint32_t, std::string> messages = fault_messages(steps);
  if (messages.empty()) return std::nullopt;
  const Step nothing;
  const Task task{nothing, {}, toolkit.architecture};
  Source out(task, false);
  out.pointer(0, DType::u8);
  Assertion made;
  made.kernel_ = out.finish("common.cuh", "assertion.cuh", 1);
  toolkit.load(made.kernel_, toolkit.jit.compile(made.kernel_.source));
  if (toolkit.device) made.messages_ = toolkit.device->lasting_copy(table_of(messages));
  return made;
}

Launch Assertion::launch(FaultWord word) const {
  Launch launch(kernel_, {}, 1);
  launch.control.fault = word;
  return launch;
}

}  // namespace kiln::cuda
