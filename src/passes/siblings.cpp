#include "passes/siblings.h"

#include "passes/passes.h"

namespace kiln::passes {
namespace {

int column_axis(Value contraction) { return contraction->op == Op::matmul ? 1 : 0; }

bool are_siblings(Value a, Value b) {
  auto without_columns = [](Value c) {
    Shape filter = c->in[1]->shape;
    filter[column_axis(c)] = 0;
    return joined(filter, Shape(c->shape.begin(), c->shape.end() - 1));
  };
  auto grouping = [](Value c) {
    return groups_of(c) ? Shape{groups_of(c)->shape[1], groups_of(c)->shape[2]} : Shape{};
  };
  return a->op == b->op && a->in[1]->dtype == b->in[1]->dtype && grouping(a) == grouping(b) &&
         a->dtype == b->dtype && static_cast<const Attributes&>(*a) == *b &&
         without_columns(a) == without_columns(b);
}

}  // namespace

std::vector<Values> sibling_families(const Graph& graph) {
  const std::vector<bool> from_weights = depends_only_on_weights(graph);
  std::vector<Values> families;
  std::unordered_map<Value, std::vector<size_t>> by_input;
  for (const auto& node : graph.nodes) {
    Value x = node.get();
    if (!is_contraction(x) || x->window.groups != 1 || from_weights[x->id] ||
        !std::all_of(x->in.begin() + 1, x->in.end(), [&](Value v) { return from_weights[v->id]; }))
      continue;
    std::vector<size_t>& known = by_input[x->in[0]];
    auto own =
        std::ranges::find_if(known, [&](size_t k) { return are_siblings(families[k][0], x); });
    if (own == known.end()) {
      own = known.insert(own, families.size());
      families.emplace_back();
    }
    families[*own].push_back(x);
  }
  return families;
}

Value side_by_side(Rewriter& r, const Values& siblings, const std::function<Expr(Expr)>& order) {
  Value first = siblings[0];
  auto join = [&](const Values& parts, int axis) {
    Value all = r.concat(parts, axis);
    Index index = axes_of(all->shape);
    if (order) index[axis] = order(index[axis]);
    return r.view(all, all->shape, index);
  };
  auto per_column = [&](Value (*get)(Value), double neutral) -> Value {
    if (std::ranges::none_of(siblings, get)) return nullptr;
    auto part = [&](Value c) {
      return get(c) ? r[get(c)] : r.constant(neutral, compute_type(c->dtype), {c->shape.back()});
    };
    return join(mapped(siblings, part), 0);
  };
  Value w = join(mapped(siblings, [&](Value c) { return r[c->in[1]]; }), column_axis(first));
  Shape shape = first->shape;
  shape.back() = w->shape[column_axis(first)];
  Values more;
  if (groups_of(first))
    more = {join(mapped(siblings, [&](Value c) { return r[groups_of(c)]; }), 0)};
  return contraction_like(r, *first, shape, r[first->in[0]], w, per_column(bias_of, -0.0),
                          per_column(scale_of, 1), more);
}

}  // namespace kiln::passes
