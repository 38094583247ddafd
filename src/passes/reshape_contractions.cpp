// Gives each matmul and conv the form in which it runs best. Those with almost nothing to sum
// become loops, which fuse with their neighbours.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kMaxUnrolledDepth = 4;
// From this many channels on, a conv reads its patches as well as a matmul reads a copy of them.
constexpr int64_t kManyChannels = 32;
constexpr int64_t kManyResults = 1 << 15;

// Finishes `sum`, which has the shape of the contraction c.
Value scaled_and_biased(Builder& b, Value c, Value sum) {
  if (Value scale = c->operand(Role::scale)) sum = b.mul(sum, scale);
  if (Value bias = c->operand(Role::bias)) sum = b.add(sum, bias);
  return b.narrow(sum, c->dtype);
}

Value as_matmul(Builder& b, Value c, Value rows, Value columns) {
  Node model = *c;
  model.op = Op::matmul;
  model.window = {};
  const Shape shape{1, rows->shape[1], columns->shape[1]};
  return contraction_like(b, model, shape,
                          {rows, columns, c->operand(Role::bias), c->operand(Role::scale)});
}

Value matmul(Builder& b, Value c) {
  Value x = c->operand(Role::x), w = c->operand(Role::w);
  const Shape& shape = c->shape;
  const Expr depth = x->shape[2];
  if (dequantizes(c)) return c;
  if (depth.constant() && *depth.constant() <= kMaxUnrolledDepth && c->dtype != DType::b8) {
    const Index i = axes_of(shape);
    Value sum = b.constant(0, compute_type(c->dtype), shape);
    for (int64_t k = 0; k < *depth.constant(); k++)
      sum = b.add(sum, b.mul(b.view(b.cast(x, sum->dtype), shape, {i[0], i[1], k}),
                             b.view(b.cast(w, sum->dtype), shape, {i[0], i[2], k})));
    return scaled_and_biased(b, c, sum);
  }
  // An empty batch may have no first matrix to share.
  const bool has_first =
      provably_le(1, shape[0]) || (w->op == Op::view && symbols_of(*w->in[0]).empty());
  if (shape[0] == 1 || varies_along(w, 0) || !has_first) return c;
  Value rows = b.reshape(x, {1, shape[0] * shape[1], depth});
  return b.reshape(as_matmul(b, c, rows, b.slice(w, 0, 0, 1)), shape);
}

Value is_gap(Builder& b, Value weights) {
  Value gap = b.constant(-0.0, weights->dtype);
  return b.map(Fn::eq, {b.map(Fn::bitcast, {weights}), b.map(Fn::bitcast, {gap})});
}

// Each result is a short sum over a window of one channel.
Value depthwise(Builder& b, Value c) {
  Value x = c->operand(Role::x), w = c->operand(Role::w);
  const Window& window = c->window;
  const int rank = c->rank();
  const Shape shape = joined(c->shape, Shape(w->shape.begin() + 1, w->shape.end() - 1));
  const Index i = axes_of(shape);
  Index source{i[0]}, tap{i[rank - 1]};
  for (int k = 0; k < rank - 2; k++) {
    source.push_back(i[1 + k] * window.stride[k] + i[rank + k] * window.dilation[k] -
                     window.padding[k]);
    tap.push_back(i[rank + k]);
  }
  source.push_back(i[rank - 1] / (w->shape[0] / window.groups));
  tap.emplace_back(0);
  const DType sum_type = compute_type(c->dtype);
  Value weights = b.view(b.cast(w, sum_type), shape, tap);
  Value product = b.mul(b.cast(b.pad(x, shape, source, 0), sum_type), weights);
  if (c->gaps)
    product = b.select(b.view(is_gap(b, b.cast(w, sum_type)), shape, tap), weights, product);
  Value sum = b.reduce(Fn::add, product, sequence(rank, std::ssize(shape)));
  return scaled_and_biased(b, c, b.reshape(sum, c->shape));
}

// Whether the windows lie side by side inside the image.
bool tiles_image(Value c) {
  const Window& window = c->window;
  for (size_t k = 0; k < window.stride.size(); k++) {
    const Expr taps = c->operand(Role::w)->shape[k + 1], count = c->shape[k + 1];
    if (window.padding[k] != 0 || (taps != 1 && window.dilation[k] != 1) ||
        (taps != window.stride[k] && count != 1) ||
        !provably_le(count * taps, c->operand(Role::x)->shape[k + 1]))
      return false;
  }
  return window.groups == 1;
}

// Each patch becomes a row. Channels come first in it, as they do in an image and in the weights.
Value patches(Builder& b, Value c) {
  Value x = c->operand(Role::x), w = c->operand(Role::w);
  const int rank = c->rank();
  const Shape pixels(c->shape.begin(), c->shape.end() - 1);
  w = b.permute(w, joined({0, rank - 1}, sequence(1, rank - 1)));
  const Shape patch(w->shape.begin() + 1, w->shape.end()), shape = joined(pixels, patch);
  const Index i = axes_of(shape);
  Index source{i[0]};
  for (int k = 1; k < rank - 1; k++) source.push_back(i[k] * patch[k] + i[rank - 1 + k]);
  source.push_back(i[rank - 1]);
  Value rows = b.reshape(b.view(x, shape, source), {1, numel(pixels), numel(patch)});
  Value columns = b.reshape(w, {1, w->shape[0], numel(patch)});
  return b.reshape(matmul(b, as_matmul(b, c, rows, columns)), c->shape);
}

// conv(x with a border of zeros)  ->  conv(x) with more padding
Value absorb_padding(Builder& b, Value c) {
  Value pad = c->operand(Role::x);
  if (pad->op != Op::pad || pad->value != Scalar(0).to(pad->dtype)) return c;
  Value x = pad->in[0];
  Node node = *c;
  Shape shape = pad->shape;
  Index inside = axes_of(shape);
  std::map<size_t, int> bordered;  // Axes of x, and the conv's that walk them.
  for (size_t j = 0; j < pad->index.size(); j++) {
    if (provably_within(pad->index[j], x->shape[j])) continue;
    for (int k = 1; k < c->rank() - 1 && !bordered.contains(j); k++) {
      const auto before = (axes_of(pad->shape)[k] - pad->index[j]).constant();
      auto walks = [&](Expr e) { return e.depends_on(inside[k]); };
      if (!before || *before < 0 || !provably_le(x->shape[j] + *before, shape[k]) ||
          !provably_le(1, x->shape[j]) || std::ranges::count_if(pad->index, walks) != 1)
        continue;
      bordered[j] = k;
      shape[k] = x->shape[j];
      node.window.padding[k - 1] += *before;
    }
    if (!bordered.contains(j)) return c;
  }
  Index index = pad->index;
  for (auto [j, k] : bordered) index[j] = axes_of(shape)[k];
  node.set_operand(Role::x, b.view(x, shape, index));
  return b.add_node(std::move(node));
}

// How many groups to join so that tensor cores get whole rows of 128 bytes, or at least of 32.
int64_t groups_to_join(Value c) {
  const int64_t groups = c->window.groups, size = byte_size(c->operand(Role::x)->dtype);
  const int64_t row = c->operand(Role::w)->shape.back().hint() * size;
  if (groups * row <= 256) return groups;
  for (int64_t count = 128 / row; count > 1; count--)
    if (groups % count == 0 && count * row % 32 == 0) return count;
  return 1;
}

// Narrow groups become fewer and wider ones, with gaps between them in the filters.
Value join_groups(Builder& b, Value c) {
  Value w = c->operand(Role::w);
  if (c->window.groups == 1 || !(is_half(w->dtype) || is_quantized(w->dtype) || c->tf32) ||
      !symbols_of(*w).empty() || numel(c->shape).hint() < kManyResults)
    return c;
  const int64_t count = groups_to_join(c);
  if (count == 1) return c;
  Shape shape = w->shape;
  shape.back() = shape.back() * count;
  Index i = axes_of(shape);
  i.back() = i.back() - i[0] / (shape[0] / c->window.groups) % count * w->shape.back();
  Node node = *c;
  node.window.groups /= count;
  // Integers are never NaN, so they need no gaps.
  node.gaps = is_float(w->dtype);
  node.set_operand(Role::w,
                   node.gaps && !c->gaps ? b.pad_with_gaps(w, shape, i) : b.pad(w, shape, i, -0.0));
  return b.add_node(std::move(node));
}

// Hopper's kernels read a group's channels in whole rows, which must not run into the next group:
// 32 bytes along a line, and 128 where a window reaches too far for an input tile to be reused. So
// each group gets channels of zeros, in the image and in the filters. With a long window the copy
// of the image costs next to nothing.
Value fill_groups(Builder& b, Value c) {
  constexpr int64_t kLongWindow = 34;
  Value x = c->operand(Role::x), w = c->operand(Role::w);
  if (c->window.groups == 1 || !(is_half(w->dtype) || c->tf32) || c->rank() > 4 || c->sparse ||
      !symbols_of(*w).empty() || numel(c->shape).hint() < kManyResults)
    return c;
  const int64_t row_bytes = c->rank() == 3 ? 32 : 128;
  const int64_t channels = w->shape.back().hint(), unit = row_bytes / byte_size(w->dtype);
  const int64_t filled = ceil_div(channels, unit) * unit;
  auto is_long = [](Expr taps) { return taps.hint() >= kLongWindow; };
  if (filled == channels || filled > 2 * channels ||
      std::none_of(w->shape.begin() + 1, w->shape.end() - 1, is_long))
    return c;
  auto fill = [&](Value v, int64_t groups) {
    const Shape outer(v->shape.begin(), v->shape.end() - 1), wide = joined(outer, {groups, filled});
    Value padded = b.pad(b.reshape(v, joined(outer, {groups, channels})), wide, axes_of(wide), 0);
    return b.reshape(padded, joined(outer, {groups * filled}));
  };
  Node node = *c;
  node.set_operand(Role::x, fill(x, c->window.groups));
  node.set_operand(Role::w, fill(w, 1));
  return b.add_node(std::move(node));
}

Value conv(Builder& b, Value c) {
  const Shape& filter = c->operand(Role::w)->shape;
  if (numel(c->operand(Role::x)->shape) == 0 || numel(filter) == 0)
    return scaled_and_biased(b, c, b.constant(0, compute_type(c->dtype), c->shape));
  if (c->window.groups > 1 && filter.back() == 1) return depthwise(b, c);
  const bool pointwise = numel({filter.begin() + 1, filter.end() - 1}) == 1;
  if (!c->gaps && tiles_image(c) && (pointwise || provably_lt(filter.back(), kManyChannels)))
    return patches(b, c);
  return fill_groups(b, join_groups(b, absorb_padding(b, c)));
}

}  // namespace

Value contraction_like(Builder& b, const Node& model, Shape shape, ContractionOperands operands) {
  auto& [x, w, bias, scale, group_scales, sparse_values, sparse_positions] = operands;
  // Packed weights come only with a scale, and a scale only with a bias. These change no result.
  if ((group_scales || sparse_values) && !scale)
    scale = b.constant(1, compute_type(model.dtype), {shape.back()});
  if (scale && !bias) bias = b.constant(-0.0, scale->dtype, scale->shape);

  Node node = model;
  node.shape = std::move(shape);
  node.in = {};
  node.roles = {};
  node.set_operand(Role::x, x);
  node.set_operand(Role::w, w);
  node.set_operand(Role::bias, bias);
  node.set_operand(Role::scale, scale);
  node.set_operand(Role::group_scales, group_scales);
  node.set_operand(Role::sparse_values, sparse_values);
  node.set_operand(Role::sparse_positions, sparse_positions);
  return b.add_node(std::move(node));
}

Graph reshape_contractions(const Graph& graph, const PassOptions&) {
  return rewrite(graph, [](Rewriter& r, Value old) -> Value {
    if (!is_contraction(old)) return nullptr;
    return old->op == Op::conv ? conv(r, r.keep(old)) : matmul(r, r.keep(old));
  });
}

}  // namespace kiln::passes
