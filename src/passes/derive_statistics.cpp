// A norm over the pixels of a convolution's result makes that result be stored, read for the
// statistics, and then read and stored again. But a filter's mean is w . mean(patch), and its
// variance w^T cov(patch) w. If patches are short and filters many, as at the start of a speech
// model, those cost far less. They are known before the convolution runs, so the norm joins its
// epilogue.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Below this many results, the new steps cost more than the passes over memory that they save.
constexpr int64_t kManyResults = 1 << 24;

bool is_shallow_convolution(Value c) {
  if (c->op != Op::conv || !is_half(c->dtype) || c->operand(Role::x)->dtype != c->dtype ||
      c->window.groups > 1 || c->gaps || numel(c->shape).hint() < kManyResults)
    return false;
  const Shape& filters = c->operand(Role::w)->shape;
  const Expr depth = numel({filters.begin() + 1, filters.end()});
  // A term of the covariance costs about as much as the norm's passes over one result.
  return provably_le(2 * depth * depth, filters[0]) &&
         provably_le(1, numel({c->shape.begin() + 1, c->shape.end() - 1}));
}

// A sum of x, or of (x - centre)^2, over at least all pixels of a convolution's result x.
struct Statistic {
  Element x;
  Value centre = nullptr;
  Shape shape;  // Of the terms, with 1 in the place of the pixels.
};

std::optional<Statistic> as_statistic(Value sum) {
  if (sum->op != Op::reduce || sum->fn != Fn::add || sum->dtype != DType::f32) return std::nullopt;
  Value x = sum->in[0];
  Statistic found{.shape = x->shape};
  if (x->is(Fn::mul) && x->in[0] == x->in[1] && x->in[0]->is(Fn::sub)) {
    found.centre = x->in[0]->in[1];
    x = x->in[0]->in[0];
  }
  found.x = look_through(whole(x));
  const auto& [c, index] = found.x;
  if (!is_shallow_convolution(c)) return std::nullopt;
  const Index axes = axes_of(x->shape);
  for (int k = 1; k < c->rank() - 1; k++) {
    if (c->shape[k] == 1) continue;
    const int64_t axis = std::ranges::find(axes, index[k]) - axes.begin();
    auto walks = [&](Expr e) { return e.depends_on(index[k]); };
    if (!contains(sum->axes, axis) || x->shape[axis] != c->shape[k] ||
        std::ranges::count_if(index, walks) != 1 ||
        (found.centre && varies_along(found.centre, axis)))
      return std::nullopt;
    found.shape[axis] = 1;
  }
  return found;
}

// Of each image and filter, over `count` pixels.
struct Moments {
  Value mean, variance;
  Expr count;
};

// A filter may cancel nearly all of its input, as a high-pass does. So the sums are float64.
Moments moments_of(Builder& b, Value c) {
  Value x = b.widen(c->operand(Role::x)), w = c->operand(Role::w);
  const Shape pixels(c->shape.begin() + 1, c->shape.end() - 1),
      taps(w->shape.begin() + 1, w->shape.end());
  const Expr images = c->shape[0], filters = c->shape.back(), depth = numel(taps),
             count = numel(pixels);
  auto precise = [&](Value v) { return b.cast(v, DType::f64); };

  const Shape shape{images, depth, count};
  const Index i = axes_of(shape), tap = unflatten(i[1], taps), pixel = unflatten(i[2], pixels);
  Index source{i[0]};
  for (size_t k = 0; k < pixels.size(); k++)
    source.push_back(pixel[k] * c->window.stride[k] + tap[k] * c->window.dilation[k] -
                     c->window.padding[k]);
  source.push_back(tap.back());
  Value patches = b.pad(x, shape, source, 0);
  auto average = [&](Value terms) {
    return b.div(b.reduce(Fn::add, precise(terms), {3}), precise(b.index(count)));
  };
  // Products of 16-bit floats are exact in float32.
  Value down = b.reshape(patches, {images, depth, 1, count});
  Value across = b.reshape(patches, {images, 1, depth, count});
  Value means = average(down);
  Value covariance =
      b.sub(average(b.mul(down, across)), b.mul(means, b.permute(means, {0, 2, 1, 3})));

  Value weights = precise(b.permute(b.reshape(w, {filters, depth, 1, 1}), {2, 1, 3, 0}));
  Value pairs = b.mul(weights, b.permute(weights, {0, 2, 1, 3}));
  auto weighted = [&](Value factors, Value terms) {
    return b.reshape(b.reduce(Fn::add, b.mul(factors, terms), {1, 2}), {images, filters});
  };
  Value mean = weighted(weights, means);
  Value variance = b.map(Fn::max, {weighted(pairs, covariance), b.constant(0, DType::f64)});
  if (Value scale = c->operand(Role::scale)) {
    mean = b.mul(mean, precise(scale));
    variance = b.mul(variance, b.mul(precise(scale), precise(scale)));
  }
  if (Value bias = c->operand(Role::bias)) mean = b.add(mean, precise(bias));
  return {b.cast(mean, DType::f32), b.cast(variance, DType::f32), count};
}

// The statistics are those of the sums before they are rounded, so the norm must see these too.
// Otherwise it would magnify the rounding of a flat image.
Value unrounded(Rewriter& r, Value old) {
  Node node = *old;
  node.dtype = DType::f32;
  return r.rebuild(node, r[old->in]);
}

// Over the pixels, sum(x) is n mean, and sum((x - centre)^2) is n (variance + (mean - centre)^2).
Value derived(Rewriter& r, Value sum, const Statistic& s) {
  const Moments moments = moments_of(r, unrounded(r, s.x.source));
  auto spread = [&](Value v) { return r.view(v, s.shape, {s.x.index[0], s.x.index.back()}); };
  Value term = spread(moments.mean);
  if (s.centre) {
    Value apart = r.sub(term, r.view(r[s.centre], s.shape, axes_of(s.shape)));
    term = r.add(spread(moments.variance), r.mul(apart, apart));
  }
  return r.reduce(Fn::add, r.mul(term, r.cast(r.index(moments.count), DType::f32)), sum->axes);
}

}  // namespace

Graph derive_statistics(const Graph& graph, const PassOptions&) {
  std::unordered_set<Value> normalized;
  for (const auto& node : graph.nodes)
    if (const auto s = as_statistic(node.get()); s && s->centre) normalized.insert(s->x.source);
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (normalized.empty()) return nullptr;
    if (normalized.contains(old)) return r.narrow(unrounded(r, old), old->dtype);
    if (const auto s = as_statistic(old))
      return normalized.contains(s->x.source) ? derived(r, old, *s) : nullptr;
    if (!only_changes_storage(old) || old->dtype != DType::f32) return nullptr;
    const Element x = look_through(whole(old));
    return normalized.contains(x.source) ? r.view(unrounded(r, x.source), old->shape, x.index)
                                         : nullptr;
  });
}

}  // namespace kiln::passes
