// A short sort compares all pairs, in plain loops that fuse with the ops around it. Each element
// counts those that come before it, and each place looks for the element with its count.
#include "aten/val.h"
#include "passes/passes.h"
#include "passes/permutations.h"

namespace kiln::passes {
namespace {

using aten::inserted, aten::without;

constexpr int64_t kLongestCompared = 32;

bool is_short_sort(Value x) {
  return x && x->op == Op::sort && provably_le(x->in[0]->shape[x->axes[0]], kLongestCompared);
}

// The place of each element of x in the sorted order. The axis after the sorted one has size 1.
Value ranks_of(Builder& b, Value x, const Node& sort) {
  const int64_t axis = sort.axes[0];
  const Shape pairs = inserted(x->shape, axis + 1, x->shape[axis]);
  const Index i = axes_of(pairs);
  Value keys = x->dtype == DType::b8 ? b.cast(x, DType::u8) : b.widen(x);
  Value own = b.view(keys, pairs, without(i, {axis + 1}));
  Value other = b.view(keys, pairs, without(i, {axis}));
  auto is_not = [&](Value v) { return b.map(Fn::bit_not, {v}); };
  auto less = [&](Value p, Value q) {  // NaN is the largest.
    if (sort.fn == Fn::max) std::swap(p, q);
    if (!is_float(p->dtype)) return b.map(Fn::lt, {p, q});
    return b.map(Fn::bit_and, {is_not(b.map(Fn::le, {q, p})), b.map(Fn::eq, {p, p})});
  };
  Value is_earlier = b.map(Fn::lt, {b.index(i[axis + 1], pairs), b.index(i[axis], pairs)});
  Value precedes = b.select(is_earlier, is_not(less(own, other)), less(other, own));
  return b.reduce(Fn::add, b.cast(precedes, DType::i64), {axis + 1});
}

Value order_by_pairs(Builder& b, Value x, const Node& sort) {
  const int64_t axis = sort.axes[0];
  const Shape shape = inserted(x->shape, axis + 1, sort.shape[axis]);
  Value places = b.index(axes_of(shape)[axis + 1], shape);
  Value found = b.reduce(Fn::argmax, b.map(Fn::eq, {ranks_of(b, x, sort), places}), {axis});
  return b.view(found, sort.shape, inserted(axes_of(sort.shape), axis, 0));
}

}  // namespace

Graph expand_short_sorts(const Graph& graph, const PassOptions&) {
  return rewrite(graph, [](Rewriter& r, Value old) -> Value {
    if (is_short_sort(old)) return order_by_pairs(r, r[old->in[0]], *old);
    Value order = order_undone_by(old);  // The inverse of an order is the ranks.
    if (!is_short_sort(order)) return nullptr;
    return r.view(ranks_of(r, r[order->in[0]], *order), old->shape, {axes_of(old->shape)[0], 0});
  });
}

}  // namespace kiln::passes
