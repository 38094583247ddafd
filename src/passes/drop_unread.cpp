// A classifier reads one token of its last layer, and a language model the last. What is computed
// only for the other tokens is left out, back to where all of them are needed.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kMinPeriod = 4;

// The elements whose index along `axis`, divided by `run`, is `position` modulo `period`.
struct Part {
  int64_t axis;
  Expr run, period, position;
  bool operator==(const Part&) const = default;

  Shape shape_in(Shape shape) const {
    shape[axis] = *exact_quotient(shape[axis], period);
    return shape;
  }
  // From an index into the part to one into the whole, and back. `at` is the position.
  Index outward(Index i, Expr at) const {
    i[axis] = (i[axis] / run * period + at) * run + i[axis] % run;
    return i;
  }
  Index inward(Index i) const {
    i[axis] = i[axis] / (run * period) * run + i[axis] % run;
    return i;
  }
};

// Which element of operand k the element `i` of x takes. Axes that it sums over are new variables.
std::optional<Index> element_of(Value x, size_t k, Index i) {
  const Index all = axes_of(x->in[k]->shape, 20);
  if (x->op == Op::map || x->op == Op::cast) return i;
  if (x->op == Op::view) return at(x->index, x->shape, i);
  if (x->op == Op::reduce) {
    for (int64_t axis : x->axes) i[axis] = all[axis];
    return i;
  }
  // These have a row for each row of the result.
  if ((x->op == Op::matmul || x->op == Op::attention) &&
      contains(std::array{Role::x, Role::query, Role::mask, Role::spans, Role::sinks},
               x->roles[k])) {
    i.back() = all.back();
    return i;
  }
  return std::nullopt;
}

bool can_compute(Value x, const Part& part) {
  if (x->op == Op::matmul) return part.axis == 1;
  if (x->op == Op::attention) return part.axis == 2 && !x->causal;
  return x->op == Op::map || x->op == Op::cast || x->op == Op::view || x->op == Op::reduce;
}

// The part of operand k that a part of x needs.
std::optional<Part> needed_of(Value x, size_t k, const Part& part) {
  const Expr t = Expr::variable(19, part.period);
  const auto element = element_of(x, k, part.outward(axes_of(part.shape_in(x->shape)), t));
  for (int64_t axis = 0; element && axis < std::ssize(*element); axis++) {
    const auto affine = as_affine((*element)[axis], {t});
    if (!affine || affine->strides[0].hint() < 1) continue;
    const Expr run = affine->strides[0];
    if (exact_quotient(x->in[k]->shape[axis], run * part.period) &&
        (*element)[axis] / run % part.period == t)
      return Part{axis, run, part.period, part.position};
  }
  return std::nullopt;
}

// The part of its source that a view reads, if it takes one entry of a long enough axis.
std::optional<Part> picked_by(Value view) {
  const Shape& shape = view->in[0]->shape;
  for (int64_t axis = 0; axis < std::ssize(shape); axis++) {
    const Expr i = view->index[axis];
    if (!i.has_variables() && shape[axis].hint() >= kMinPeriod && provably_within(i, shape[axis]))
      return Part{axis, 1, shape[axis], i};
  }
  return std::nullopt;
}

// By node id: the one part that all its readers need, if there is one and it can be computed alone.
std::vector<std::optional<Part>> needed_parts(const Graph& graph) {
  std::vector<std::optional<Part>> parts(graph.nodes.size());
  std::vector<bool> is_read = depends_only_on_weights(graph);
  auto need = [&](Value x, const std::optional<Part>& part) {
    parts[x->id] = !is_read[x->id] || parts[x->id] == part ? part : std::nullopt;
    is_read[x->id] = true;
  };
  for (const Output& output : graph.outputs) need(output.value, {});
  for (const Update& update : graph.updates) need(update.value, {});
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    Value x = graph.nodes[id].get();
    std::optional<Part>& part = parts[id];
    if (part && !can_compute(x, *part)) part.reset();
    for (size_t k = 0; k < x->in.size(); k++)
      need(x->in[k], part                ? needed_of(x, k, *part)
                     : x->op == Op::view ? picked_by(x)
                                         : std::nullopt);
  }
  return parts;
}

}  // namespace

Graph drop_unread(const Graph& graph, const PassOptions&) {
  const std::vector<std::optional<Part>> parts = needed_parts(graph);
  // A node becomes its part, repeated. Views of it then merge into views of the part.
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    const std::optional<Part>& part = parts[old->id];
    if (!part || old->op == Op::view) return nullptr;
    Node node = *old;
    node.shape = part->shape_in(old->shape);
    node.in = r[old->in];
    for (size_t k = 0; k < node.in.size(); k++) {
      if (!element_of(old, k, axes_of(old->shape))) continue;
      const Shape shape = part->shape_in(node.in[k]->shape);
      node.in[k] = r.view(node.in[k], shape, part->outward(axes_of(shape), part->position));
    }
    return r.view(r.add_node(std::move(node)), old->shape, part->inward(axes_of(old->shape)));
  });
}

}  // namespace kiln::passes
