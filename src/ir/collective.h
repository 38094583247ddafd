// A `call` that all ranks of a process group make together, from a flat operand to a flat result.
// Its name is that of a Collective. None is merged, dropped, moved past another, or run at load.
#pragma once

#include "ir/graph.h"

namespace kiln {

constexpr std::string_view kCollective = "collective ";

// For a node or a step.
bool is_collective(const auto& x) { return x.op == Op::call && x.name.starts_with(kCollective); }

struct Collective {
  std::string kind;       // all_gather, all_reduce or reduce_scatter
  std::string reduction;  // sum, product, max, min or avg. That of all_gather means nothing.
  std::string group;      // As torch.distributed names it.

  std::string name() const {
    return fmt::format("{}{} {} {}", kCollective, kind, reduction, group);
  }

  static std::optional<Collective> of(std::string_view name) {
    for (const char* kind : {"all_gather", "all_reduce", "reduce_scatter"})
      for (const char* reduction : {"sum", "product", "max", "min", "avg"})
        if (const std::string start = Collective{kind, reduction}.name(); name.starts_with(start))
          return Collective{kind, reduction, std::string(name.substr(start.size()))};
    return std::nullopt;
  }
};

}  // namespace kiln
