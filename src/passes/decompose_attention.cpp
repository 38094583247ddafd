// Pads heads to a size that the target's kernel takes. Attention that it has no kernel for is
// spelled out: two matmuls around a softmax.
#include "passes/masks.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Above this size of head, a kernel beats matmuls only for many queries, and for scores that would
// take much memory.
constexpr int64_t kLargeHead = 256, kLeastQueries = 64, kLeastScores = 2048 * 2048;

bool is_faster_apart(Value x) {
  const Shape &q = x->operand(Role::query)->shape, &k = x->operand(Role::key)->shape;
  double most_scores = 1;
  for (Expr size : {q[0], q[1], q[2], k[2]}) most_scores *= static_cast<double>(size.range().max);
  return std::max(q[3].hint(), x->shape[3].hint()) > kLargeHead &&
         (q[2].hint() < kLeastQueries || most_scores < kLeastScores);
}

Value decomposed(Builder& b, Value x) {
  Value q = x->operand(Role::query), k = x->operand(Role::key), v = x->operand(Role::value);
  const DType sum_type = compute_type(x->dtype);
  const Shape shape{x->shape[0], x->shape[1], x->shape[2], k->shape[2]};
  auto number = [&](double value) { return b.constant(value, sum_type); };

  // The query heads that share a key head are more rows of one matmul.
  const Expr batch = shape[0] * k->shape[1], rows = shape[1] / k->shape[1] * shape[2];
  const Expr keys = shape[3], depth = q->shape[3];
  Node product = *b.matmul(b.reshape(q, {batch, rows, depth}), b.reshape(k, {batch, keys, depth}),
                           nullptr, rounding_of(*x));
  product.dtype = sum_type;
  Value scores = b.mul(b.reshape(b.add_node(product), shape), number(x->value.real()));

  if (x->cap != 0) scores = b.mul(b.map(Fn::tanh, {b.div(scores, number(x->cap))}), number(x->cap));
  if (Value mask = x->operand(Role::mask)) scores = masked(b, scores, mask, x->spelled);
  const Index i = axes_of(shape);
  Value key = b.index(i[3], shape);
  auto keep_if = [&](Fn fn, Value left, Value right) {
    scores = b.select(b.map(fn, {left, right}), scores, number(-INFINITY));
  };
  if (x->causal) keep_if(Fn::le, key, b.index(i[2], shape));
  if (Value spans = x->operand(Role::spans)) {
    keep_if(Fn::le, b.cast(b.slice(spans, 3, 0, 1), DType::i64), key);
    keep_if(Fn::lt, key, b.cast(b.slice(spans, 3, 1, 1), DType::i64));
  }
  if (Value sinks = x->operand(Role::sinks))
    scores = b.concat({scores, b.cast(sinks, sum_type)}, 3);
  // The floors matter only in a row that sees nothing. With both its weights are 0, and with the
  // first alone NaN.
  const double lowest = sum_type == DType::f64 ? std::numeric_limits<double>::lowest()
                                               : std::numeric_limits<float>::lowest();
  Value highest = b.map(Fn::max, {b.reduce(Fn::max, scores, {3}), number(lowest)});
  Value weights = b.map(Fn::exp, {b.sub(scores, highest)});
  Value total = b.reduce(Fn::add, weights, {3});
  if (!x->spelled) total = b.map(Fn::max, {total, number(1)});
  weights = b.narrow(b.mul(b.slice(weights, 3, 0, keys), b.div(number(1), total)), x->dtype);

  Value values = b.reshape(b.permute(v, {0, 1, 3, 2}), {batch, v->shape[3], keys});
  return b.reshape(
      b.matmul(b.reshape(weights, {batch, rows, keys}), values, nullptr, rounding_of(*x)),
      x->shape);
}

// A size of head that the kernel may have, and that both fit in.
int64_t common_head(Expr head, Expr value_head) {
  return round_up(std::max(head.hint(), value_head.hint()), 8);
}

// Zeros at the ends of the heads change no score, and only add columns to the result.
Value with_common_head(Builder& b, Value x) {
  Node node = *x;
  node.shape[3] = common_head(x->operand(Role::query)->shape[3], x->shape[3]);
  for (Role role : {Role::query, Role::key, Role::value}) {
    Value operand = x->operand(role);
    Shape shape = operand->shape;
    shape[3] = node.shape[3];
    node.set_operand(role, b.pad(operand, shape, axes_of(shape), 0));
  }
  return b.slice(b.add_node(std::move(node)), 3, 0, x->shape[3]);
}

}  // namespace

bool is_fused(const PassOptions& options, DType dtype, Expr head, Expr value_head) {
  const int64_t common = common_head(head, value_head);
  return options.fuses_attention && head.constant() && value_head.constant() &&
         options.fuses_attention(dtype, common, common);
}

Graph decompose_attention(const Graph& graph, const PassOptions& options) {
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->op != Op::attention || numel(old->shape) == 0) return nullptr;
    if (old->operand(Role::key)->shape[2] == 0) return r.constant(0, old->dtype, old->shape);
    const Expr head = old->operand(Role::query)->shape[3];
    const bool fused = is_fused(options, old->dtype, head, old->shape[3]) && !is_faster_apart(old);
    return fused ? with_common_head(r, r.keep(old)) : decomposed(r, r.keep(old));
  });
}

}  // namespace kiln::passes
