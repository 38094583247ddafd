#include "engine/signature.h"

#include "ir/programs.h"

namespace kiln {
namespace {

Port port_of(Value x) {
  Port port{x->name, x->dtype, x->shape, x->axes};
  if (!x->index.empty()) port.size = x->index[0];
  return port;
}

// Makes `port` stand for `other` too. Its sizes then tell only their ranges.
void widen(Port& port, const Port& other) {
  auto spanning = [](Expr own, Expr more) -> Expr {
    const Range a = own.range(), b = more.range();
    const Range both{std::min(a.min, b.min), std::max(a.max, b.max)};
    return both.min == both.max ? both.min : Expr::symbol("size", both, own.hint());
  };
  port.is_written |= other.is_written;
  port.is_stride_sensitive |= other.is_stride_sensitive;
  if (port.size) port.size = spanning(*port.size, *other.size);
  for (size_t k = 0; k < port.shape.size() && port.shape.size() == other.shape.size(); k++)
    port.shape[k] = spanning(port.shape[k], other.shape[k]);
}

[[noreturn]] void refuse(const Port& port, std::span<const int64_t> came,
                         const std::string& detail = "") {
  const std::string what = port.size ? fmt::format("is {}", came[0])
                                     : fmt::format("has shape ({})", fmt::join(came, ", "));
  fail<InputError>("input '{}' {}, but the engine accepts {}{}", port.name, what,
                   port.accepted_shape(), detail);
}

// Removes the sizes of `port` from the front of `given`, and checks their ranges.
std::span<const int64_t> take_sizes(const Port& port, std::span<const int64_t>& given) {
  const Shape shape = port.sizes();
  const std::span<const int64_t> came = given.first(shape.size());
  given = given.subspan(shape.size());
  for (size_t axis = 0; axis < shape.size(); axis++)
    if (!shape[axis].range().contains(came[axis])) refuse(port, came);
  return came;
}

std::string describe_range(Expr size) {
  const Range range = size.range();
  if (range.min == range.max) return fmt::to_string(range.min);
  if (range.min == -kInfinite && range.max >= kMaxSize) return "any";
  if (range.max >= kMaxSize) return fmt::format("{} or more", range.min);
  return fmt::format("{}..{}", range.min, range.max);
}

// Binds the one unknown symbol of `size`, if it lies under no quotient, minimum or maximum.
bool solve_for(Expr size, int64_t value, Sizes& sizes) {
  std::vector<Expr> unknown = size.leaves();
  std::erase_if(unknown, [&](Expr symbol) { return sizes.knows(symbol); });
  auto bends = [&](const Atom* part) {
    return part->kind != Atom::kSymbol && !sizes.knows(Expr(part));
  };
  if (unknown.size() != 1 || std::ranges::any_of(atoms_of(size), bends)) return false;
  auto at = [&](int64_t trial) {
    Sizes tried = sizes;
    tried.bind(unknown[0], trial);
    return tried(size);
  };
  const int64_t base = at(0), slope = at(1) - base;
  if (slope == 0) return false;
  sizes.bind(unknown[0], (value - base) / slope);
  return true;
}

}  // namespace

std::string Port::accepted_shape() const {
  if (size) return describe_range(*size);
  return fmt::format("({})", fmt::join(mapped(shape, describe_range), ", "));
}

Signature Signature::of_one_program(const Graph& graph) {
  Signature s;
  s.inputs = mapped(graph.inputs, port_of);
  s.weights = mapped(graph.weights, port_of);
  s.requirements = graph.requirements;
  for (size_t k = 0; Port& port : s.inputs) {
    const Value x = graph.inputs[k++];
    port.is_stride_sensitive = contains(graph.stride_sensitive, x);
    port.is_complex = contains(graph.complex, x);
    for (const Update& update : graph.updates) port.is_written |= update.input == x;
  }
  for (size_t k = 0; Port& port : s.weights)
    port.is_complex = contains(graph.complex, graph.weights[k++]);
  for (const auto& node : graph.nodes) s.takes_seed |= node->op == Op::seed;
  for (const Output& output : graph.outputs) {
    s.outputs.push_back({"", output.value->dtype, output.value->shape, output.order});
    s.outputs.back().is_complex = output.is_complex;
    if (output.is_size) s.outputs.back().size = output.value->index[0];
  }
  return s;
}

Signature::Signature(const Graph& graph) : Signature(of_one_program(graph)) {
  if (graph.later_programs.empty()) return;
  requirements.clear();
  for (const Graph* program : programs_of(graph)) {
    const Signature& one = programs.emplace_back(of_one_program(*program));
    for (size_t k = 0; k < inputs.size(); k++) widen(inputs[k], one.inputs[k]);
    for (size_t k = 0; k < outputs.size(); k++) widen(outputs[k], one.outputs[k]);
    takes_seed |= one.takes_seed;
  }
}

size_t Signature::choose(std::span<const int64_t> given) const {
  if (programs.empty()) return solve(given), 0;
  std::string shapes;
  for (auto rest = given; const Port& port : inputs)
    shapes += fmt::format("{}'{}' ({})", shapes.empty() ? "" : ", ", port.name,
                          fmt::join(take_sizes(port, rest), ", "));
  // The program whose branches the call takes can tell best why it fails.
  std::string refusal = fmt::format("the engine has no program for the sizes {}", shapes);
  int closest = 0;
  for (size_t k = 0; k < programs.size(); k++) {
    int closeness = 0;
    try {
      const Sizes sizes = programs[k].match(given);
      auto leads_elsewhere = [&](const Requirement& r) {
        return r.is_assumption() && sizes.knows(r.margin) && sizes(r.margin) < 0;
      };
      closeness = std::ranges::any_of(programs[k].requirements, leads_elsewhere) ? 1 : 2;
      programs[k].check(sizes);
      return k;
    } catch (const InputError& error) {
      if (closeness > closest) std::tie(closest, refusal) = std::pair(closeness, error.what());
    }
  }
  throw InputError(refusal);
}

Sizes Signature::solve(std::span<const int64_t> given) const {
  Sizes sizes = match(given);
  check(sizes);
  return sizes;
}

Sizes Signature::match(std::span<const int64_t> given) const {
  Shape expected;
  for (const Port& port : inputs) expected = joined(std::move(expected), port.sizes());
  Sizes sizes;
  for (size_t i = 0; i < expected.size(); i++)
    if (expected[i].atom()) solve_for(expected[i], given[i], sizes);
  for (bool progress = true; std::exchange(progress, false);)
    for (size_t i = 0; i < expected.size(); i++)
      progress |= solve_for(expected[i], given[i], sizes);

  for (const Port& port : inputs) {
    const Shape shape = port.sizes();
    const std::span<const int64_t> came = take_sizes(port, given);
    for (size_t axis = 0; axis < shape.size(); axis++) {
      if (!sizes.knows(shape[axis]))
        fail<Unsupported>("no input gives the sizes in {}, of input '{}'", shape[axis], port.name);
      for (Expr symbol : shape[axis].leaves())
        if (!symbol.range().contains(sizes(symbol))) refuse(port, came);
      if (sizes(shape[axis]) != came[axis])
        refuse(port, came,
               fmt::format(", and axis {} must be {} here, which is {}", axis,
                           in_terms_of_inputs(shape[axis]), sizes(shape[axis])));
    }
  }
  return sizes;
}

std::pair<const Port*, int64_t> Signature::place_of(Expr symbol) const {
  for (const Port& port : inputs) {
    if (port.size == symbol) return {&port, -1};
    const auto found = std::ranges::find(port.shape, symbol);
    if (found != port.shape.end()) return {&port, found - port.shape.begin()};
  }
  return {};
}

std::string Signature::in_terms_of_inputs(Expr size) const {
  Substitution names;
  for (Expr symbol : size.leaves()) {
    const auto [port, axis] = place_of(symbol);
    if (!port) continue;
    const std::string name = axis < 0 ? port->name : fmt::format("{}.shape[{}]", port->name, axis);
    names.emplace_back(symbol, Expr::symbol(name, symbol.range(), symbol.hint()));
  }
  std::string text = substitute(size, names).text();
  std::erase(text, '"');
  return text;
}

void Signature::check(const Sizes& sizes, const std::vector<Requirement>& others) const {
  for (const Requirement& r : others) {
    if (!sizes.knows(r.margin) || sizes(r.margin) >= 0) continue;
    std::vector<std::string> culprits;
    for (Expr symbol : r.margin.leaves()) {
      const auto [port, axis] = place_of(symbol);
      const int64_t value = sizes(symbol);
      if (port && axis >= 0)
        culprits.push_back(fmt::format("{} on axis {} of input '{}'", value, axis, port->name));
      else if (port)
        culprits.push_back(fmt::format("{} as input '{}'", value, port->name));
      else if (symbol.range().max > 1)  // Otherwise it is the truth of a condition.
        culprits.push_back(fmt::format("a computed size of {}", value));
    }
    if (culprits.empty()) culprits = {"these inputs"};
    fail<InputError>("the engine does not accept {}: {}", fmt::join(culprits, " with "), r.reason);
  }
}

std::vector<std::string> Signature::conditions() const {
  std::vector<std::string> lines;
  for (const Port& port : inputs)
    for (int64_t axis = 0; axis < std::ssize(port.shape); axis++)
      if (const Expr size = port.shape[axis];
          !size.constant() && place_of(size) != std::pair(&port, axis))
        lines.push_back(
            fmt::format("{}.shape[{}] == {}", port.name, axis, in_terms_of_inputs(size)));
  for (const Requirement& r : requirements) {
    auto is_given = [&](Expr symbol) { return place_of(symbol).first != nullptr; };
    if (r.is_assumption() && !contains(lines, r.reason))
      lines.push_back(r.reason);
    else if (!r.is_assumption() && std::ranges::all_of(r.margin.leaves(), is_given))
      lines.push_back(fmt::format("{} >= 0, so that {}", in_terms_of_inputs(r.margin), r.reason));
  }
  return lines;
}

void Signature::refuse_overlaps(const std::function<Span(int64_t)>& span_of) const {
  if (std::ranges::none_of(inputs, &Port::is_written)) return;
  Ints order = sequence(0, std::ssize(inputs));
  const std::vector<Span> spans = mapped(order, std::cref(span_of));
  std::erase_if(order, [&](int64_t k) { return spans[k].first == spans[k].second; });
  std::ranges::sort(order, {}, [&](int64_t k) { return spans[k].first; });
  auto end_of = [&](int64_t k) { return k < 0 ? nullptr : spans[k].second; };
  int64_t furthest = -1, furthest_written = -1;  // Of those that start earlier.
  for (int64_t k : order) {
    const bool is_written = inputs[k].is_written;
    const int64_t other = is_written ? furthest : furthest_written;
    if (end_of(other) > spans[k].first)
      fail<InputError>(
          "the model writes to input '{}', which shares memory with input '{}'. The "
          "engine was built for separate tensors: pass a clone.",
          inputs[is_written ? k : other].name, inputs[is_written ? other : k].name);
    if (end_of(k) > end_of(furthest)) furthest = k;
    if (is_written && end_of(k) > end_of(furthest_written)) furthest_written = k;
  }
}

}  // namespace kiln
