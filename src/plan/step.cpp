#include "plan/plan.h"

namespace kiln {

namespace {

std::string kind_of(const Step& step) {
  constexpr const char* kFlows[] = {"read", "if", "else", "end", "while", "repeat"};
  if (step.op == Op::read) return kFlows[static_cast<int>(step.flow)];
  if (step.op == Op::recurrence) return fmt::format("recurrence {}", name_of(step.cell));
  return step.op == Op::call ? title_of(step.callee) : name_of(step.op);
}

}  // namespace

bool Operand::has_aligned_rows() const {
  auto aligned = [&](Expr e) { return (e * byte_size(dtype)) % kAlignment == 0; };
  for (size_t axis = 0; axis + 1 < shape.size(); axis++)
    if (shape[axis] != 1 && !aligned(strides[axis])) return false;
  return aligned(offset) && (shape.empty() || shape.back() == 1 || strides.back() == 1);
}

const Operand& Step::operand(Role role) const {
  static const Operand kEmpty;
  const auto found = std::ranges::find(operands, role, &Operand::role);
  return found == operands.end() ? kEmpty : *found;
}

void Step::set_operand(Role role, Operand x) {
  std::erase_if(operands, [&](const Operand& old) { return old.role == role; });
  if (!x) return;
  x.role = role;
  const auto place = std::ranges::upper_bound(operands, role, {}, &Operand::role);
  operands.insert(place, std::move(x));
}

void Step::append_loop_of(Step other) {
  for (Instruction& x : other.loops[0].code) {
    if (x.slot != kNone) x.slot += static_cast<int>(slots.size());
    if (x.kind == Instruction::position) x.site += static_cast<int>(indexing.size());
  }
  indexing = joined(std::move(indexing), other.indexing);
  slots = joined(std::move(slots), other.slots);
  loops.push_back(std::move(other.loops[0]));
}

std::string Step::text() const {
  std::string out;
  for (const Step& part : parts) out += "part " + part.text();
  if (op != Op::map) {
    out = fmt::format("{} {}[{}] {} {}{}{}", kind_of(*this), dtype, fmt::join(shape, ", "),
                      name_of(fn), value_in_text(*this).text(), causal ? " causal" : "",
                      tf32 ? " tf32" : "");
    if (full_precision && operand(Role::x).dtype == DType::e4m3) out += " wide";
    if (spelled) out += " spelled";
    if (cap != 0) out += fmt::format(" cap {}", cap);
    for (auto [role, role_name] : kNamedRoles)
      if (operand(role)) out += fmt::format(" {}", role_name);
    if (gaps) out += " gaps";
    if (op == Op::conv)
      out += fmt::format(" stride {} padding {} dilation {} groups {}", window.stride,
                         window.padding, window.dilation, window.groups);
    if (!index.empty() && op == Op::call) out += fmt::format(" {} {}", index, text_of(callee));
    out += '\n';
  }
  for (const Operand& x : operands) {
    out += fmt::format("  @{} {}[{}] strides [{}] from {}\n", x.slot, x.dtype,
                       fmt::join(x.shape, ", "), fmt::join(x.strides, ", "), x.offset);
  }
  for (const Loop& loop : loops) out += loop.text() + "\n";
  return out;
}

std::string Step::title() const {
  if (!parts.empty())
    return fmt::format("{}", fmt::join(mapped(parts, std::mem_fn(&Step::title)), ", then "));
  auto describe = [](const Loop& loop) {
    const Shape extents = mapped(joined(loop.outer, loop.inner), std::mem_fn(&Dimension::extent));
    return fmt::format("{} {}", loop.copies > 1 ? fmt::format("{} loops", loop.copies) : "loop",
                       fmt::join(extents, "x"));
  };
  std::string what;
  if (op == Op::map) {
    what = fmt::format("{}", fmt::join(mapped(loops, describe), " + "));
  } else if (op == Op::read) {
    what = kind_of(*this);
  } else {
    what = fmt::format("{} {}", kind_of(*this), fmt::join(operands[0].shape, "x"));
    if (operands.size() > 1 && operands[1].role != Role::result)
      what += fmt::format(" by {}", fmt::join(operands[1].shape, "x"));
  }
  if (prepares) what = "prepare weights: " + what;
  if (!origin) return what;
  return fmt::format("{} ({}{}{})", what, origin->op, origin->module.empty() ? "" : " in ",
                     origin->module);
}

double Step::flops(const Sizes& sizes) const {
  auto count = [&](Expr e) { return static_cast<double>(sizes(e)); };
  if (op == Op::matmul || op == Op::grouped_matmul)
    return 2 * count(numel(shape)) * count(operand(Role::x).shape[2]);
  if (op == Op::recurrence) return 2 * count(numel(operand(Role::x).shape)) * count(shape[3]);
  if (op == Op::conv) {
    const Shape& filter = operand(Role::w).shape;
    return 2 * count(numel(shape)) * count(numel(Shape(filter.begin() + 1, filter.end())));
  }
  if (op != Op::attention) return 0;
  const Shape &q = operand(Role::query).shape, &v = operand(Role::value).shape;
  return (causal ? 1 : 2) * count(q[0] * q[1] * q[2]) * count(v[2]) * count(q[3] + v[3]);
}

Expr Step::work() const {
  if (op != Op::map) return numel(shape);
  Expr total = 0;
  for (const Step& part : parts) total = total + part.work();
  for (const Loop& loop : loops) total = total + loop.outer[0].extent;
  return total;
}

std::vector<Expr> Step::symbols() const {
  std::vector<Expr> found;
  auto visit = [&](Expr e) {
    for (Expr leaf : e.leaves())
      if (leaf.atom()->kind == Atom::kSymbol && !contains(found, leaf)) found.push_back(leaf);
  };
  for (const Step& part : parts) std::ranges::for_each(part.symbols(), visit);
  for (Expr size : op == Op::call ? joined(shape, index) : shape) visit(size);
  for (const Operand& x : operands) {
    for (Expr e : joined(x.shape, x.strides)) visit(e);
    visit(x.offset);
  }
  for (const Loop& loop : loops) {
    for (const Dimension& d : joined(loop.outer, loop.inner)) visit(d.extent);
    for (const Instruction& x : loop.code) {
      visit(x.expr);
      visit(x.extent);
    }
  }
  return found;
}

Sizes hinted_sizes(std::span<const Step> steps) {
  Sizes sizes;
  for (const Step& step : steps)
    for (Expr symbol : step.symbols())
      if (!sizes.knows(symbol)) sizes.bind(symbol, symbol.hint());
  return sizes;
}

}  // namespace kiln
