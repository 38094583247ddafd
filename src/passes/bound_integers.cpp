// Positions that come from a sort, a top-k or an argmax lie in a known range. That decides many of
// the tests around their uses: the wrap of a negative index, the sign of a remainder, a clamp, or a
// mask for ids that are out of range.
#include "ir/value_bounds.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kMostRepeats = 64;  // The repeated axis must not outgrow 32-bit indices.

// The operand of a min or max that always wins, or null.
Value winner_of(ValueBounds& bounds, Value x) {
  if (!x->is(Fn::min) && !x->is(Fn::max)) return nullptr;
  const auto a = bounds.of(x->in[0]), b = bounds.of(x->in[1]);
  if (!a || !b || (a->max > b->min && b->max > a->min)) return nullptr;
  return x->in[(a->max <= b->min) == x->is(Fn::min) ? 0 : 1];
}

// y, if x casts y to a narrower type and back, and that changes nothing. Otherwise null.
Value before_round_trip(ValueBounds& bounds, Value x) {
  if (x->op != Op::cast || !bounds.is_harmless_cast(x->in[0])) return nullptr;
  return x->in[0]->in[0]->dtype == x->dtype ? x->in[0]->in[0] : nullptr;
}

// x[p / k]  ->  repeat_interleave(x, k)[p], for p >= 0. The division is then part of an address,
// where a tensor of quotients would take a step of its own.
Value without_division(Builder& b, ValueBounds& bounds, Value gather) {
  if (gather->op != Op::gather || gather->axes.size() != 1) return nullptr;
  const Element quotient = below_view(whole(gather->positions()[0]));
  if (!quotient.source->is(Fn::div)) return nullptr;
  Value dividend = quotient.source->in[0], table = gather->in[0];
  const auto range = bounds.of(dividend);
  const int64_t k = constant_of(quotient.source->in[1]).value_or(0).integer();
  if (!range || range->min < 0 || k < 1 || k > kMostRepeats) return nullptr;
  const int64_t axis = gather->axes[0];
  Shape shape = table->shape;
  shape[axis] = shape[axis] * k;
  Index index = axes_of(shape);
  index[axis] = index[axis] / k;
  return b.gather(b.view(table, shape, index), gather->shape, gather->index, gather->axes,
                  {b.view(dividend, gather->shape, quotient.index)});
}

}  // namespace

Graph bound_integers(const Graph& graph, const PassOptions&) {
  ValueBounds bounds;
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    Value x = simplified(r, r.keep(old));
    if (Value direct = without_division(r, bounds, x)) return direct;
    const auto range = is_float(x->dtype) ? std::nullopt : bounds.of(x);
    if (!range) return x;
    if (x->op == Op::map && range->min == range->max)
      return r.constant(range->min, x->dtype, x->shape);
    Value same = x->op == Op::map ? winner_of(bounds, x) : before_round_trip(bounds, x);
    return same ? same : x;
  });
}

}  // namespace kiln::passes
