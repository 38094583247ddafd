#include "passes/siblings.h"

#include "passes/passes.h"

namespace kiln::passes {
namespace {

int column_axis(Value contraction) { return contraction->op == Op::matmul ? 1 : 0; }

bool are_siblings(Value a, Value b) {
  auto without_columns = [](Value c) {
    Shape filter = c->operand(Role::w)->shape;
    filter[column_axis(c)] = 0;
    return joined(filter, Shape(c->shape.begin(), c->shape.end() - 1));
  };
  auto grouping = [](Value c) {
    Value scales = c->operand(Role::group_scales);
    return scales ? Shape{scales->shape[1], scales->shape[2]} : Shape{};
  };
  return a->op == b->op && a->operand(Role::w)->dtype == b->operand(Role::w)->dtype &&
         grouping(a) == grouping(b) && a->dtype == b->dtype &&
         static_cast<const Attributes&>(*a) == *b && without_columns(a) == without_columns(b);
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
    std::vector<size_t>& known = by_input[x->operand(Role::x)];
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
  auto per_column = [&](Role role, double neutral) -> Value {
    if (std::ranges::none_of(siblings, [&](Value c) { return c->operand(role); })) return nullptr;
    auto part = [&](Value c) {
      Value own = r.operand_of(c, role);
      return own ? own : r.constant(neutral, compute_type(c->dtype), {c->shape.back()});
    };
    return join(mapped(siblings, part), 0);
  };
  Value w =
      join(mapped(siblings, [&](Value c) { return r[c->operand(Role::w)]; }), column_axis(first));
  Shape shape = first->shape;
  shape.back() = w->shape[column_axis(first)];
  Value group_scales = per_column(Role::group_scales, 1);  // All siblings have them, or none.
  Value scale = per_column(Role::scale, 1), bias = per_column(Role::bias, -0.0);
  return contraction_like(r, *first, shape,
                          {r[first->operand(Role::x)], w, bias, scale, group_scales});
}

}  // namespace kiln::passes
