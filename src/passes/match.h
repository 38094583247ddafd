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

inline bool is_contraction(Value x) { return x->op == Op::matmul || x->op == Op::conv; }
// Of a matmul or conv. Null where it has none.
inline Value bias_of(Value x) { return x->in.size() > 2 ? x->in[2] : nullptr; }
inline Value scale_of(Value x) { return x->in.size() > 3 ? x->in[3] : nullptr; }
inline bool decodes(Value x) { return x->in[0]->dtype != x->in[1]->dtype; }
inline Value groups_of(Value x) {
  return decodes(x) && x->in.size() > kGroups ? x->in[kGroups] : nullptr;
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
