#include "plan/loop.h"

namespace kiln {

std::vector<int> Loop::dependencies(int i) const {
  const Instruction& user = code[i];
  std::vector<int> result = user.in;
  if (user.guard != kNone) result.push_back(user.guard);
  if (user.kind == Instruction::position || !user.expr.has_variables()) return result;
  for (int j = 0; j < i; j++) {
    const Instruction& other = code[j];
    if (other.kind == Instruction::position && other.expr.atom() &&
        user.expr.depends_on(other.expr))
      result.push_back(j);
  }
  return result;
}

void Loop::sweep() {
  std::vector<bool> live(code.size());
  for (int i = static_cast<int>(code.size()) - 1; i >= 0; i--) {
    if (code[i].kind == Instruction::store) live[i] = true;
    if (!live[i]) continue;
    for (int j : dependencies(i)) live[j] = true;
  }
  std::vector<int> moved_to(code.size());
  std::vector<Instruction> kept;
  for (size_t i = 0; i < code.size(); i++) {
    if (!live[i]) continue;
    moved_to[i] = static_cast<int>(kept.size());
    Instruction& now = kept.emplace_back(code[i]);
    for (int& operand : now.in) operand = moved_to[operand];
    if (now.guard != kNone) now.guard = moved_to[now.guard];
  }
  code = std::move(kept);
}

std::string Loop::text() const {
  constexpr const char* kKinds[] = {"constant", "index", "holds",  "load",   "position",
                                    "map",      "cast",  "reduce", "anchor", "store"};
  auto dimension = [](const Dimension& d) { return fmt::format("{} < {}", d.variable, d.extent); };
  std::string out = fmt::format("for {}", fmt::join(mapped(outer, dimension), ", "));
  if (!inner.empty()) out += fmt::format("; {}", fmt::join(mapped(inner, dimension), ", "));
  if (copies > 1) out += fmt::format("; {} copies of {} slots", copies, slots_per_copy);
  for (size_t i = 0; i < code.size(); i++) {
    const Instruction& x = code[i];
    out += fmt::format("\n  {} = {} {}", i, kKinds[x.kind], x.dtype);
    if (x.fn != Fn::none) out += fmt::format(" {}", name_of(x.fn));
    if (!x.in.empty()) out += fmt::format(" {}", x.in);
    if (x.kind == Instruction::constant) out += " " + x.value.text();
    if (x.slot != kNone) out += fmt::format(" @{}", x.slot);
    if (x.expr != 0) out += fmt::format(" ({})", x.expr);
    if (x.kind == Instruction::position) out += fmt::format(" < {}", x.extent);
    if (x.site) out += fmt::format(" site {}", x.site);
    if (x.guard != kNone) out += fmt::format(" if {}", x.guard);
    if (x.domain != kNone) out += fmt::format(" in {}", x.domain);
    if (x.over != kNone) out += fmt::format(" over {}", x.over);
    if (x.exact) out += " exact";
  }
  return out;
}

}  // namespace kiln
