// Gives a `sparse` contraction its weights in the form that sparse tensor cores take, beside the
// dense ones, so that the tuner can time both. Weights without the pattern are a fault at load.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// For each four weights [N, K / 4, 4], the positions [N, K / 4, 2] of two that hold all but zeros.
Value kept_positions(Builder& b, Value fours) {
  auto number = [&](int n) { return b.constant(n, DType::i64); };
  const Values used = mapped(Ints{0, 1, 2, 3}, [&](int64_t k) {
    return b.map(Fn::ne, {b.widen(b.slice(fours, 2, k, 1)), b.constant(0, DType::f32)});
  });
  Value first = b.select(used[0], number(0), b.select(used[1], number(1), number(2)));
  Value last = b.select(used[3], number(3), b.select(used[2], number(2), number(1)));
  Value count = number(0);
  for (Value flag : used) count = b.add(count, b.cast(flag, DType::i64));
  Value second = b.map(Fn::max, {last, b.add(first, number(1))});
  return b.concat({first, b.select(b.map(Fn::le, {count, number(2)}), second, number(-1))}, 2);
}

// The inverse of sparse_position, for the 16 positions of each word.
Value words_of(Builder& b, Value positions) {
  const Expr kept = positions->shape[1];
  const Shape shape{positions->shape[0] / 16, kept / 64, 8, 4, 2, 2, 8};
  const Index i = axes_of(shape);
  const Expr column = i[0] * 16 + i[5] * 8 + i[2], k = i[1] * 64 + i[4] * 32 + i[3] * 8 + i[6];
  Value bits = b.map(Fn::shl, {b.view(positions, shape, {column, k}),
                               b.index(sparse_position(column, k, kept).second, shape)});
  Value words = b.cast(b.reduce(Fn::add, bits, {5, 6}), DType::i32);
  return b.reshape(words, {numel(words->shape)});
}

}  // namespace

Graph pack_sparse(const Graph& graph, const PassOptions& options) {
  const std::vector<bool> from_weights = depends_only_on_weights(graph);
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (!is_contraction(old) || !old->sparse || !options.multiplies_sparse || has_packing(old))
      return nullptr;
    Value w = old->operand(Role::w);
    const Expr columns = old->shape.back(), depth = depth_of(old->op, w->shape);
    const bool has_form = old->op == Op::conv ? old->rank() <= 4 && old->window.groups == 1 &&
                                                    w->shape.back() % 64 == 0
                                              : old->shape[0] == 1;
    if (!has_form || !is_half(w->dtype) || !from_weights[w->id] || !has_sparse_form(columns, depth))
      return nullptr;
    Value c = r.keep(old), fours = r.reshape(r[w], {columns, depth / 4, 4});
    Value positions = kept_positions(r, fours);
    r.set_origin(std::make_shared<const Origin>(Origin{std::string(kAssumption),
                                                       old->origin ? old->origin->module : "",
                                                       "the 2:4 pattern of zeros"}));
    const Index i = axes_of(positions->shape);
    Value values = r.gather(fours, positions->shape, {i[0], i[1], 0}, {2}, {positions});
    r.set_origin(old->origin);
    const Shape kept{columns, depth / 2};
    return contraction_like(r, *c, c->shape,
                            {.x = c->operand(Role::x),
                             .w = c->operand(Role::w),
                             .bias = c->operand(Role::bias),
                             .scale = c->operand(Role::scale),
                             .sparse_values = r.reshape(values, kept),
                             .sparse_positions = words_of(r, r.reshape(positions, kept))});
  });
}

}  // namespace kiln::passes
