// A pixel shuffle takes the channels of each new pixel from every r²-th column of a contraction. If
// a convolution reads that image, the contraction's epilogue would store it one element at a time.
// With the filters in another order those columns are neighbours, and it stores whole vectors.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int kMaxPointwiseOps = 8;

// The element of a contraction that `e` is computed from, through views and pointwise ops.
std::optional<Element> contraction_below(Element e, int depth = 0) {
  e = look_through(std::move(e), true);
  if (is_contraction(e.source)) return e;
  if (e.source->op != Op::map || depth == kMaxPointwiseOps) return std::nullopt;
  for (size_t k = 0; k < e.source->in.size(); k++)
    if (auto found = contraction_below(operand(e, k), depth + 1)) return found;
  return std::nullopt;
}

// How many columns apart the image's channels lie in `e`, if they span all of its columns.
int64_t step_between_channels(Value image, const Element& e) {
  const Expr channel = axes_of(image->shape).back();
  const auto step = exact_quotient(e.source->shape.back(), image->shape.back());
  if (!channel.atom() || !step || !step->constant()) return 1;
  Index first = e.index;
  first.back() = first.back() - channel * *step;
  return depends_on(first, channel) ? 1 : step->hint();
}

// Moves column k * step + j to j * channels + k, and gives a view that undoes this.
Value reordered(Builder& b, Value c, int64_t step) {
  const Expr channels = c->shape.back() / step;
  Node node = *c;
  for (Role role : {Role::w, Role::bias, Role::scale}) {
    Value x = c->operand(role);
    if (!x) continue;
    Index i = axes_of(x->shape);
    Expr& column = i[role == Role::w && c->op == Op::matmul ? 1 : 0];
    column = column % channels * step + column / channels;
    node.set_operand(role, b.view(x, x->shape, i));
  }
  Index i = axes_of(c->shape);
  i.back() = i.back() % step * channels + i.back() / step;
  return b.view(b.add_node(std::move(node)), c->shape, i);
}

}  // namespace

Graph order_columns(const Graph& graph, const PassOptions&) {
  const std::vector<Values> users_of = users(graph);
  const std::vector<bool> from_weights = depends_only_on_weights(graph);
  auto can_reorder = [&](Value c) {
    return only_user(users_of, c) && c->window.groups == 1 && !has_packing(c) &&
           std::all_of(c->in.begin() + 1, c->in.end(),
                       [&](Value v) { return from_weights[v->id]; });
  };
  std::unordered_map<Value, int64_t> steps;
  for (const auto& node : graph.nodes) {
    if (node->op != Op::conv) continue;
    Value image = node->operand(Role::x);
    const std::optional<Element> below = contraction_below(whole(image));
    if (!below || !can_reorder(below->source)) continue;
    if (const int64_t step = step_between_channels(image, *below); step > 1)
      steps.emplace(below->source, step);
  }
  return rewrite(graph, [&](Rewriter& r, Value old) {
    const auto step = steps.find(old);
    return step == steps.end() ? nullptr : reordered(r, r.keep(old), step->second);
  });
}

}  // namespace kiln::passes
