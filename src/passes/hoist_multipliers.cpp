// quantize(relu(a + b s) m)  ->  quantize(relu(a m + b (s m))). The multiplier of Kiln's own
// quantization is positive, and costs nothing once it has joined other factors from weights.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

bool is_from(Value x, std::string_view op) { return x->origin && x->origin->op.starts_with(op); }

class Hoister {
 public:
  explicit Hoister(const Graph& graph)
      : users_(users(graph)), from_weights_(depends_only_on_weights(graph)) {}

  Value operator()(Rewriter& r, Value old) const {
    if (!old->is(Fn::mul) || !is_multiplier(old)) return nullptr;
    return rounded(r, old->in[0], r[old->in[1]], clamps_at_zero(old));
  }

 private:
  bool from_weights(Value x) const {
    return x->op == Op::constant || from_weights_[(x->op == Op::view ? x->in[0] : x)->id];
  }

  bool is_multiplier(Value product) const {
    Value next = only_user(users_, product);
    if (next && next->is(Fn::add)) next = only_user(users_, next);
    return next && next->quantizes() && !next->exact && is_from(product, "kiln.quantize") &&
           from_weights(product->in[1]);
  }

  // Whether 0 gets the lowest quantized value, so that quantizing does the work of a relu.
  bool clamps_at_zero(Value product) const {
    Value shift = only_user(users_, product);
    return shift->is(Fn::add) && holds(shift->in[1], -128) &&
           only_user(users_, shift)->dtype == DType::i8;
  }

  // x, which is of the old graph and has float32 registers, times m.
  Value scaled(Rewriter& r, Value x, Value m, bool is_clamped) const {
    auto times = [&](Value v) { return simplified(r, r.mul(r.widen(v), m)); };
    Value own = x;
    while (only_changes_storage(own)) own = own->in[0];
    // A dequantization is repeated for each user anyway.
    const bool dequantizes = is_from(own, "kiln.dequantize");
    for (Value v = x; !dequantizes; v = v->in[0]) {
      if (!only_user(users_, v)) return times(r[x]);
      if (v == own) break;
    }
    if (own->op != Op::map || own->exact || from_weights(own)) return times(r[x]);
    Value a = own->in[0], b = own->in.back();
    if (own->fn == Fn::mul && from_weights(b)) return r.mul(r[a], times(r[b]));
    if (own->fn == Fn::max && holds(b, 0))
      return is_clamped ? rounded(r, a, m) : r.map(Fn::max, {rounded(r, a, m), r[b]});
    if (own->fn == Fn::add) return r.add(rounded(r, a, m), rounded(r, b, m));
    return times(r[x]);
  }

  // The same, still with the 16-bit type that x would be stored in.
  Value rounded(Rewriter& r, Value x, Value m, bool is_clamped = false) const {
    Value product = scaled(r, x, m, is_clamped);
    return only_changes_storage(x) ? r.widen(r.narrow(product, x->in[0]->dtype)) : product;
  }

  std::vector<Values> users_;
  std::vector<bool> from_weights_;
};

}  // namespace

Graph hoist_multipliers(const Graph& graph, const PassOptions&) {
  return rewrite(graph, Hoister(graph));
}

}  // namespace kiln::passes
