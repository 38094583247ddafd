// A step function turns a difference in the last place into a different answer, and so does the
// sine of a large angle. So whatever feeds one is computed just as eager computes it, back to the
// nearest contraction. Loops leave out every rounding to 16 bits that this pass does not mark.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

bool is_step_function(Value x) {
  if (x->in.empty() || !is_float(x->in[0]->dtype)) return false;
  if (x->op == Op::cast) return x->exact && (!is_float(x->dtype) || is_float8(x->dtype));
  if (x->op == Op::sort || x->calls<Nms>()) return true;
  if (x->op == Op::reduce) return is_arg_reduction(x->fn);
  return x->op == Op::map && (is_comparison(x->fn) || (x->fn >= Fn::floor && x->fn <= Fn::round) ||
                              x->fn == Fn::rem || x->fn == Fn::nextafter || x->fn == Fn::bitcast);
}

// An output with more than 16 bits shows the roundings since the nearest contraction.
std::vector<bool> shows_in_wide_output(const Graph& graph) {
  std::vector<bool> shown(graph.nodes.size());
  for (const Output& output : graph.outputs)
    shown[output.value->id] = is_float(output.value->dtype) && !is_half(output.value->dtype);
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    Value x = graph.nodes[id].get();
    if (!shown[id] || x->quantizes() || sums_products(x)) continue;
    for (Value v : x->in) shown[v->id] = true;
  }
  return shown;
}

}  // namespace

Graph mark_exact(const Graph& graph, const PassOptions&) {
  const std::vector<bool> decides =
      feeding(graph, [](Value x) { return is_step_function(x) || takes_angle(x); });
  const std::vector<bool> shown = shows_in_wide_output(graph);
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->quantizes()) return nullptr;
    const bool rounds = old->op == Op::map || old->op == Op::cast || is_contraction(old) ||
                        old->op == Op::grouped_matmul;
    if (!(decides[old->id] && rounds) && !(shown[old->id] && old->op == Op::cast)) return nullptr;
    Node node = *old;
    node.exact = true;
    return r.rebuild(node, r[old->in]);
  });
}

}  // namespace kiln::passes
