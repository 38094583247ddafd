// Squeeze-and-excite scales each channel of each image, and a 1x1 convolution follows. Scaling a
// copy of its filters for each image instead saves a pass over the image.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Below this the pass over the image costs no more than a launch.
constexpr int64_t kManyElements = 1 << 20;
// A larger factor could take a filter out of a 16-bit range. A hard sigmoid's 6 * (1 / 6)
// exceeds 1.
constexpr double kLargestFactor = 1.0001;

// What no element of x exceeds in magnitude, as far as its last few ops show.
double bound_of(Value x, int depth = 4) {
  x = look_through(whole(x), true).source;
  if (const auto value = constant_of(x)) return std::abs(value->real());
  if (x->is(Fn::sigmoid) || x->is(Fn::tanh)) return 1;
  if (x->op != Op::map || x->in.size() != 2 || depth == 0 || !constant_of(x->in[1]))
    return INFINITY;
  const double number = std::abs(constant_of(x->in[1])->real());
  if (x->is(Fn::mul)) return bound_of(x->in[0], depth - 1) * number;
  if (x->is(Fn::div)) return bound_of(x->in[0], depth - 1) / number;
  Value inner = x->in[0];
  const bool clamps =
      (x->is(Fn::min) && inner->is(Fn::max)) || (x->is(Fn::max) && inner->is(Fn::min));
  return clamps ? std::max(number, bound_of(inner->in[1], 0)) : INFINITY;
}

bool is_pointwise(Value conv) {
  const Shape &x = conv->operand(Role::x)->shape, &w = conv->operand(Role::w)->shape;
  auto all_are = [](const Ints& numbers, int64_t n) {
    return std::ranges::count(numbers, n) == std::ssize(numbers);
  };
  return !conv->gaps && conv->window.groups == 1 && all_are(conv->window.stride, 1) &&
         all_are(conv->window.padding, 0) && numel(w) == w[0] * w.back() &&
         std::equal(x.begin(), x.end() - 1, conv->shape.begin());
}

}  // namespace

Graph scale_filters(const Graph& graph, const PassOptions&) {
  const std::vector<Values> users_of = users(graph);
  const std::vector<bool> from_weights = depends_only_on_weights(graph);
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->op != Op::conv || !is_pointwise(old) || is_quantized(old->operand(Role::x)->dtype))
      return nullptr;
    const Shape& image = old->operand(Role::x)->shape;
    const Expr pixels = numel({image.begin() + 1, image.end() - 1}), columns = old->shape.back();
    if (numel(image).hint() < kManyElements || pixels.hint() < 4 * columns.hint() ||
        !provably_le(1, pixels))
      return nullptr;
    const Element product = look_through(whole(old->operand(Role::x)));
    if (!product.source->is(Fn::mul)) return nullptr;
    for (Value x = product.source; x != old; x = only_user(users_of, x))
      if (!only_user(users_of, x)) return nullptr;

    auto factor = [&](size_t k) { return r.view(r[product.source->in[k]], image, product.index); };
    for (size_t k : {0, 1}) {
      auto varies = [&](int64_t axis) { return varies_along(factor(k), axis); };
      if (from_weights[look_through(operand(product, k)).source->id] || !varies(old->rank() - 1) ||
          !(bound_of(product.source->in[k]) <= kLargestFactor) ||
          std::ranges::any_of(sequence(1, old->rank() - 1), varies))
        continue;
      const DType dtype = old->operand(Role::x)->dtype;
      const Shape rows{image[0], pixels, image.back()};
      Value scales = r.slice(r.reshape(factor(k), rows), 1, 0, 1);
      Value w =
          r.mul(r.widen(r.reshape(r[old->operand(Role::w)], {1, columns, image.back()})), scales);
      Node node = *old;
      node.op = Op::matmul;
      node.window = {};
      node.shape = {image[0], pixels, columns};
      node.in = r[old->in];
      node.set_operand(Role::x, r.reshape(simplified(r, r.narrow(factor(1 - k), dtype)), rows));
      node.set_operand(Role::w, r.narrow(w, dtype));
      return r.reshape(r.add_node(std::move(node)), old->shape);
    }
    return nullptr;
  });
}

}  // namespace kiln::passes
