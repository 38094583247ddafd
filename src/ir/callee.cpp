#include "ir/callee.h"

namespace kiln {

const char* name_of(Collective::Kind kind) {
  constexpr const char* kNames[] = {"all_gather", "all_reduce", "reduce_scatter"};
  static_assert(std::size(kNames) == static_cast<size_t>(Collective::Kind::reduce_scatter) + 1);
  return kNames[static_cast<int>(kind)];
}

const char* name_of(Collective::Reduction reduction) {
  constexpr const char* kNames[] = {"sum", "product", "max", "min", "avg"};
  static_assert(std::size(kNames) == static_cast<size_t>(Collective::Reduction::avg) + 1);
  return kNames[static_cast<int>(reduction)];
}

UserKernel UserKernel::from_code(std::string_view code) {
  const size_t end = code.find('\n');
  return {.title = std::string(code.substr(0, end)),
          .source = end == code.npos ? "" : std::string(code.substr(end + 1))};
}

std::string title_of(const Callee& callee) {
  struct Titles {
    std::string operator()(std::monostate) const { return ""; }
    std::string operator()(Fft) const { return "fft"; }
    std::string operator()(Nms) const { return "nms"; }
    std::string operator()(const Collective& c) const {
      return fmt::format("collective {} {} {}", name_of(c.kind), name_of(c.reduction), c.group);
    }
    std::string operator()(const UserKernel& kernel) const { return "kernel " + kernel.title; }
  };
  return std::visit(Titles(), callee);
}

std::string text_of(const Callee& callee) {
  const auto* kernel = std::get_if<UserKernel>(&callee);
  return kernel ? title_of(callee) + '\n' + kernel->source : title_of(callee);
}

}  // namespace kiln
