#include "plan/process_group.h"

namespace kiln {
namespace {

auto& provider() {
  static std::function<std::unique_ptr<ProcessGroup>(const std::string&)> find;
  return find;
}

}  // namespace

void provide_process_groups(std::function<std::unique_ptr<ProcessGroup>(const std::string&)> find) {
  provider() = std::move(find);
}

std::unique_ptr<ProcessGroup> process_group(const std::string& name) {
  if (!provider())
    fail<Unsupported>(
        "the engine holds collectives, which need torch.distributed. Run it from Python");
  return provider()(name);
}

}  // namespace kiln
