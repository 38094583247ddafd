// What the passes ask of a value, whichever way the model spelled its views and roundings.
#pragma once

#include "ir/packed_weights.h"
#include "ir/rewrite.h"

namespace kiln::passes {

// source[index], for each point of some space that the caller knows.
struct Element {
  Value source;
  Index index;
  bool operator==(const Element&) const = default;
};

inline Element whole(Value x) { return {x, axes_of(x->shape)}; }
// Operand k of a map or cast, at the same element.
inline Element operand(const Element& e, size_t k) { return {e.source->in[k], e.index}; }

// The element that `e` shows, if it is of a view. A view's operand is never a view.
inline Element below_view(const Element& e) {
  if (e.source->op != Op::view) return e;
  return {e.source->in[0], at(e.source->index, e.source->shape, e.index)};
}

// A cast between a 16-bit float and float32. Without `explicit_too`, not one that must round.
bool only_changes_storage(Value x, bool explicit_too = false);
// The element that `e` comes from, below any views and changes of storage.
Element look_through(Element e, bool explicit_too = false);

// The number that x holds everywhere.
std::optional<Scalar> constant_of(Value x);
inline bool holds(Value x, double number) {
  const auto value = constant_of(x);
  return value && value->real() == number;
}
// An i64 value as an expression over its axes.
std::optional<Expr> expression_of(Value x);

bool depends_on(const Index& index, Expr variable);
// False if x is known to repeat along the axis.
bool varies_along(Value x, int64_t axis);
// x's shape, with 1 for each of the first `count` axes along which x only repeats.
Shape compact_shape(Value x, int count);

inline bool is_contraction(Value x) { return x->op == Op::matmul || x->op == Op::conv; }
// Whether x is any of the ops that sum products. Passes rewrite only the forms that they know, so a
// grouped matmul is not `is_contraction`.
inline bool sums_products(Value x) {
  return is_contraction(x) || x->op == Op::grouped_matmul || x->op == Op::attention ||
         x->op == Op::recurrence;
}
// Whether a matmul has quantized weights, which it converts to the dtype of x as it reads them.
inline bool dequantizes(Value c) {
  return c->operand(Role::x)->dtype != c->operand(Role::w)->dtype;
}
// Whether a matmul or conv has the operands of ir/packed_weights.h.
inline bool has_packing(Value c) {
  return c->operand(Role::group_scales) || c->operand(Role::sparse_values);
}

inline bool takes_angle(Value x) {
  return x->op == Op::map && x->fn >= Fn::sin && x->fn <= Fn::tan;
}
// By node id: whether a node for which `test` holds reads the value, or floats that are computed
// from it without a contraction or a quantization.
std::vector<bool> feeding(const Graph& graph, bool (*test)(Value));

// The one node that reads x, or null.
inline Value only_user(const std::vector<Values>& users, Value x) {
  return users[x->id].size() == 1 ? users[x->id][0] : nullptr;
}

}  // namespace kiln::passes
