#include "engine/signature.h"

namespace kiln {
namespace {

Port port_of(Value x) {
  Port port{x->name, x->dtype, x->shape, x->axes};
  if (!x->index.empty()) port.size = x->index[0];
  return port;
}

Shape given_sizes(const Port& port) { return port.size ? Shape{*port.size} : port.shape; }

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

Signature::Signature(const Graph& graph)
    : inputs(mapped(graph.inputs, port_of)),
      weights(mapped(graph.weights, port_of)),
      requirements(graph.requirements) {
  for (size_t k = 0; k < inputs.size(); k++) {
    inputs[k].is_stride_sensitive = contains(graph.stride_sensitive, graph.inputs[k]);
    inputs[k].is_complex = contains(graph.complex, graph.inputs[k]);
    for (const Update& update : graph.updates)
      inputs[k].is_written |= update.input == graph.inputs[k];
  }
  for (size_t k = 0; k < weights.size(); k++)
    weights[k].is_complex = contains(graph.complex, graph.weights[k]);
  for (const auto& node : graph.nodes) takes_seed |= node->op == Op::seed;
  for (const Output& output : graph.outputs) {
    outputs.push_back({"", output.value->dtype, output.value->shape, output.order});
    outputs.back().is_complex = output.is_complex;
    if (output.is_size) outputs.back().size = output.value->index[0];
  }
}

Sizes Signature::solve(std::span<const int64_t> given) const {
  Shape expected;
  for (const Port& port : inputs) expected = joined(std::move(expected), given_sizes(port));
  Sizes sizes;
  for (size_t i = 0; i < expected.size(); i++)
    if (expected[i].atom()) solve_for(expected[i], given[i], sizes);
  for (bool progress = true; std::exchange(progress, false);)
    for (size_t i = 0; i < expected.size(); i++)
      progress |= solve_for(expected[i], given[i], sizes);

  for (const Port& port : inputs) {
    const Shape shape = given_sizes(port);
    const std::span<const int64_t> came = given.first(shape.size());
    given = given.subspan(shape.size());
    auto refuse = [&](const std::string& detail) {
      const std::string what = port.size ? fmt::format("is {}", came[0])
                                         : fmt::format("has shape ({})", fmt::join(came, ", "));
      fail<InputError>("input '{}' {}, but the engine accepts {}{}", port.name, what,
                       port.accepted_shape(), detail);
    };
    for (size_t axis = 0; axis < shape.size(); axis++) {
      if (!sizes.knows(shape[axis]))
        fail<Unsupported>("no input gives the sizes in {}, of input '{}'", shape[axis], port.name);
      if (!shape[axis].range().contains(came[axis])) refuse("");
      for (Expr symbol : shape[axis].leaves())
        if (!symbol.range().contains(sizes(symbol))) refuse("");
      if (sizes(shape[axis]) != came[axis])
        refuse(fmt::format(", and axis {} must be {} here, which is {}", axis, shape[axis],
                           sizes(shape[axis])));
    }
  }
  check(sizes);
  return sizes;
}

void Signature::check(const Sizes& sizes, const std::vector<Requirement>& others) const {
  for (const Requirement& r : others) {
    if (!sizes.knows(r.margin) || sizes(r.margin) >= 0) continue;
    auto describe = [&](Expr symbol) {
      std::string text = fmt::format("{} = {}", symbol, sizes(symbol));
      for (const Port& port : inputs) {
        if (port.size == symbol) return fmt::format("{} (input '{}')", text, port.name);
        const auto axis = std::ranges::find(port.shape, symbol) - port.shape.begin();
        if (axis < port.shape.size())
          return fmt::format("{} (axis {} of input '{}')", text, axis, port.name);
      }
      return text;
    };
    fail<InputError>("the engine does not accept {}: {} ({} >= 0 must hold)",
                     fmt::join(mapped(r.margin.leaves(), describe), ", "), r.reason, r.margin);
  }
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
