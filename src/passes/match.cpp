#include "passes/match.h"

namespace kiln::passes {

bool only_changes_storage(Value x, bool explicit_too) {
  if (x->op != Op::cast) return false;
  const DType from = x->in[0]->dtype;
  if (is_half(from)) return x->dtype == DType::f32;
  return from == DType::f32 && is_half(x->dtype) && (explicit_too || !x->exact);
}

Element look_through(Element e, bool explicit_too) {
  while (e.source->op == Op::view || only_changes_storage(e.source, explicit_too)) {
    if (e.source->op == Op::view) e.index = at(e.source->index, e.source->shape, e.index);
    e.source = e.source->in[0];
  }
  return e;
}

std::optional<Scalar> constant_of(Value x) {
  if (x->op == Op::constant) return x->value;
  if (x->op == Op::index && x->index[0].constant()) return *x->index[0].constant();
  return std::nullopt;
}

std::optional<Expr> expression_of(Value x) {
  if (x->op == Op::index) return x->index[0];
  if (x->op != Op::constant || x->dtype != DType::i64) return std::nullopt;
  const int64_t value = x->value.integer();
  return Range{-kMaxSize, kMaxSize}.contains(value) ? std::optional<Expr>(value) : std::nullopt;
}

bool depends_on(const Index& index, Expr variable) {
  return variable.atom() &&
         std::ranges::any_of(index, [&](Expr e) { return e.depends_on(variable); });
}

bool varies_along(Value x, int64_t axis) {
  if (x->shape[axis] == 1 || x->op == Op::constant) return false;
  if (x->op != Op::view && x->op != Op::index) return true;
  return depends_on(x->index, Expr::variable(static_cast<int>(axis), x->shape[axis]));
}

Shape compact_shape(Value x, int count) {
  Shape shape = x->shape;
  for (int k = 0; k < count; k++)
    if (!varies_along(x, k)) shape[k] = 1;
  return shape;
}

std::vector<bool> feeding(const Graph& graph, bool (*test)(Value)) {
  std::vector<bool> feeds(graph.nodes.size());
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    Value x = graph.nodes[id].get();
    if (sums_products(x)) continue;
    if ((!feeds[id] || x->quantizes()) && !test(x)) continue;
    for (Value v : x->in)
      if (is_float(v->dtype)) feeds[v->id] = true;
  }
  return feeds;
}

}  // namespace kiln::passes
