// Moves into the attention op what models do around it: scaling the queries, repeating each key
// head for a group of query heads, and building the causal mask.
#include "passes/masks.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Strips constant factors from x, and multiplies `scale` by them.
Value unscaled(Builder& b, Value x, double& scale) {
  const Element e = look_through(whole(x));
  Value product = e.source;
  if (!product->is(Fn::mul) && !product->is(Fn::div)) return x;
  const size_t side = product->is(Fn::mul) && constant_of(product->in[0]);
  const auto factor = constant_of(product->in[1 - side]);
  const Element inner = look_through(operand(e, side));
  if (!factor || !std::isnormal(factor->real()) || factor->real() < 0 ||
      inner.source->dtype != x->dtype)
    return x;
  scale *= product->is(Fn::mul) ? factor->real() : 1 / factor->real();
  return unscaled(b, b.view(inner.source, x->shape, inner.index), scale);
}

// Whether x's heads come in runs of `run` equal ones.
bool repeats_heads(Value x, int64_t run) {
  if (x->op != Op::view) return false;
  Index i = axes_of(x->shape);
  const Expr within = Expr::variable(5, run);
  i[1] = Expr::variable(4, x->shape[1] / run) * run + within;
  return !depends_on(at(x->index, x->shape, i), within);
}

void group_heads(Builder& b, Value& k, Value& v) {
  const int64_t heads = k->shape[1].constant().value_or(1);
  for (int64_t run = heads; run > 1; run--) {
    if (heads % run != 0 || !repeats_heads(k, run) || !repeats_heads(v, run)) continue;
    for (Value* x : {&k, &v}) *x = b.slice(*x, 1, 0, heads / run, run);
    return;
  }
}

// Where a model has joined the batch and the heads into one axis, they are parted again, so that
// the operands can be read where they lie. Gives the number of heads.
Expr count_heads(Value q, Value k) {
  const Expr joined_axis = axes_of(q->shape)[1];
  if (q->shape[0] != 1 || q->shape[1] != k->shape[1] || !joined_axis.atom()) return q->shape[1];
  int next_id = 4;
  const Index index = joined(look_through(whole(q)).index, look_through(whole(k)).index);
  return split_into_digits({joined_axis}, index, next_id).of_variable[0].back().atom()->a;
}

}  // namespace

Graph tighten_attention(const Graph& graph, const PassOptions&) {
  return rewrite(graph, [](Rewriter& r, Value old) -> Value {
    if (old->op != Op::attention) return nullptr;
    double scale = old->value.real();
    Value q = unscaled(r, r[old->operand(Role::query)], scale),
          k = unscaled(r, r[old->operand(Role::key)], scale);
    Value v = r[old->operand(Role::value)];
    group_heads(r, k, v);
    Value given = r.operand_of(old, Role::mask);
    Extras extras{old->spelled, old->cap, r.operand_of(old, Role::spans),
                  r.operand_of(old, Role::sinks)};
    const Expr heads = count_heads(q, k);
    for (Value* x : {&q, &k, &v, &given, &extras.spans, &extras.sinks}) {
      if (*x && heads != old->shape[1])
        *x = r.reshape(
            *x, {*exact_quotient(old->shape[1], heads), heads, (*x)->shape[2], (*x)->shape[3]});
    }
    Mask mask{given, old->causal};
    // Spelled attention got its mask in its final form when it was recognized.
    if (!old->spelled && given && given->dtype != DType::i32) {
      Node scaled = *old;
      scaled.value = scale;
      mask = split_mask(r, mask, hiding_penalty(&scaled));
    }
    Value result = r.attention(q, k, v, mask.rest, scale, mask.causal, rounding_of(*old));
    return r.reshape(with_extras(r, result, extras), old->shape);
  });
}

}  // namespace kiln::passes
