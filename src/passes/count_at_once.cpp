// The running sum of a histogram counts the elements up to each bin:
//   cumsum(sum(x == bin))  ->  sum(0 <= x <= bin)
// That is one loop, where the scan would be a launch of its own. A mixture of experts finds the
// offsets of its groups this way.
#include "aten/val.h"
#include "ir/value_bounds.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// The element that `e` comes from, below any views, and casts that keep their values.
Element below_exact_casts(ValueBounds& bounds, Element e) {
  for (e = below_view(e); bounds.is_harmless_cast(e.source);) e = below_view(operand(e, 0));
  return e;
}

Value counted_at_once(Builder& b, ValueBounds& bounds, Value scan) {
  const Expr along = axes_of(scan->shape)[scan->axes[0]];
  const Element counts = below_exact_casts(bounds, whole(scan->in[0]));
  Value sum = counts.source;
  if (sum->op != Op::reduce || sum->fn != Fn::add || !bounds.of(sum) || !along.atom())
    return nullptr;
  // The scan has to walk one axis of the histogram, from its first bin on.
  const auto axis = std::ranges::find(counts.index, along) - counts.index.begin();
  if (axis == sum->rank() || depends_on(aten::without(counts.index, {axis}), along)) return nullptr;

  const Shape& shape = sum->in[0]->shape;
  const Element hit = below_exact_casts(bounds, whole(sum->in[0]));
  if (!hit.source->is(Fn::eq)) return nullptr;
  for (size_t side : {0, 1}) {
    Value bin = b.view(hit.source->in[side], shape, hit.index);
    Value x = b.view(hit.source->in[1 - side], shape, hit.index);
    if (expression_of(bin) != axes_of(shape)[axis] || varies_along(x, axis)) continue;
    Value is_counted = b.map(Fn::le, {x, bin});
    if (const auto range = bounds.of(x); !range || range->min < 0)
      is_counted = b.map(Fn::bit_and, {b.map(Fn::le, {b.constant(0, DType::i64), x}), is_counted});
    Value total = b.rebuild(*sum, {b.cast(is_counted, sum->dtype)});
    return b.cast(b.view(total, scan->shape, counts.index), scan->dtype);
  }
  return nullptr;
}

}  // namespace

Graph count_at_once(const Graph& graph, const PassOptions&) {
  ValueBounds bounds;
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    Value x = old->op == Op::scan && old->fn == Fn::add ? r.keep(old) : nullptr;
    return x && x->op == Op::scan && is_integer(x->dtype) ? counted_at_once(r, bounds, x) : x;
  });
}

}  // namespace kiln::passes
