#include "ir/rewrite.h"

#include "ir/text.h"

namespace kiln {

Value Rewriter::operator[](Value old) {
  if (made_[old->id]) return made_[old->id];
  std::shared_ptr<const Origin> outer = origin();
  set_origin(old->origin);
  Value made = old->op == Op::input || old->op == Op::weight ? nullptr : rule_(*this, old);
  if (!made) made = keep(old);
  if (made->dtype != old->dtype || made->shape != old->shape)
    fail<InternalError>("a rewrite changed the type of\n  {}\nto\n  {}", print(*old), print(*made));
  set_origin(outer);
  return made_[old->id] = made;
}

Values Rewriter::operator[](const Values& old) {
  return mapped(old, [this](Value x) { return (*this)[x]; });
}

Graph rewrite(const Graph& graph, const Rule& rule) {
  Rewriter r(graph, rule);
  Graph& result = r.graph();
  result.requirements = graph.requirements;
  r[graph.inputs];
  r[graph.weights];
  for (const auto& node : graph.nodes) r[node.get()];
  for (Output output : graph.outputs) {
    output.value = output.is_size ? r.keep(output.value) : r[output.value];
    result.outputs.push_back(output);
  }
  for (auto [input, value] : graph.updates) result.updates.push_back({r[input], r[value]});
  result.stride_sensitive = r[graph.stride_sensitive];
  result.complex = r[graph.complex];
  return r.finish();
}

std::vector<Values> users(const Graph& graph) {
  std::vector<Values> result(graph.nodes.size());
  auto add = [&](Value x, Value user) {
    Values& list = result[x->id];
    if (list.empty() || list.back() != user) list.push_back(user);
  };
  for (const auto& node : graph.nodes)
    for (Value x : node->in) add(x, node.get());
  for (const Output& output : graph.outputs) add(output.value, nullptr);
  for (const Update& update : graph.updates) add(update.value, nullptr);
  return result;
}

std::vector<bool> depends_only_on_weights(const Graph& graph) {
  std::vector<bool> result(graph.nodes.size());
  for (const auto& node : graph.nodes)
    result[node->id] = node->op != Op::input && node->op != Op::seed && node->bodies.empty() &&
                       !is_collective(*node) && symbols_of(*node).empty() &&
                       std::ranges::all_of(node->in, [&](Value x) { return result[x->id]; });
  return result;
}

}  // namespace kiln
