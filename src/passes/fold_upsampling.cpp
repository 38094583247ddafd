// After a nearest upsampling by a whole factor, neighbouring taps of a convolution read the same
// pixel, so their weights can be summed beforehand. Which taps coincide depends on the output's
// position modulo the factor, its "phase". Each phase is a convolution of the small image:
//
//   y[2q]     = w0 x[q - 1] + (w1 + w2) x[q]
//   y[2q + 1] = (w0 + w1) x[q] + w2 x[q + 1]
//
// In two dimensions that is 4 taps in place of 9, and the large image is never written. Each phase
// has its own padding, so it has no gaps and no spare results, and its epilogue stores straight
// into the interleaved result.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kMaxFactor = 4;
// With fewer pixels the time goes into reading filters, of which the phases have more.
constexpr int64_t kManyPixels = 1024;
// With fewer channels it goes into moving images, and a phase would write too short runs.
constexpr int64_t kManyChannels = 32;
// Each phase is a launch, so it has to save this many products for each multiprocessor.
constexpr int64_t kWorthALaunch = 1 << 23;

// One spatial axis of the convolution.
struct Axis {
  int64_t factor, taps, padding;

  // The pixel of the small image that a tap reads, relative to the output's own.
  int64_t offset(int64_t phase, int64_t tap) const {
    return (Expr(phase + tap - padding) / factor).hint();
  }
  int64_t folded_taps(int64_t phase) const {
    return offset(phase, taps - 1) - offset(phase, 0) + 1;
  }
};
using Axes = std::vector<Axis>;

// How often the conv's image repeats each pixel along an axis, if the result has whole phases too.
int64_t factor_along(Value conv, int axis) {
  Value image = conv->operand(Role::x);
  const Index source = look_through(whole(image), true).index;
  for (int64_t factor = kMaxFactor; factor > 1; factor--) {
    Index first = axes_of(image->shape);
    first[axis] = first[axis] / factor * factor;
    if (image->shape[axis] % factor == 0 && conv->shape[axis] % factor == 0 &&
        at(source, image->shape, first) == source)
      return factor;
  }
  return 1;
}

// The axes of a conv that gains from folding, or none.
Axes axes_to_fold(Value conv, const PassOptions& options) {
  Value w = conv->operand(Role::w);
  const Window& window = conv->window;
  const Ints ones(window.stride.size(), 1);
  if (conv->rank() > 4 || window.groups != 1 || window.stride != ones || window.dilation != ones ||
      conv->gaps || conv->sparse || !(is_half(w->dtype) || w->dtype == DType::f32) ||
      !symbols_of(*w).empty() || w->shape[0] % 8 != 0 ||
      std::min(w->shape[0].hint(), w->shape.back().hint()) < kManyChannels)
    return {};
  Axes axes;
  double phases = 1, taps = 1, folded = 1;  // The taps are those of all phases together.
  for (int k = 1; k < conv->rank() - 1; k++) {
    const Axis axis{factor_along(conv, k), w->shape[k].hint(), window.padding[k - 1]};
    if (axis.padding < 0) return {};
    int64_t sum = 0;
    for (int64_t phase = 0; phase < axis.factor; phase++) sum += axis.folded_taps(phase);
    phases *= static_cast<double>(axis.factor);
    taps *= static_cast<double>(axis.factor * axis.taps);
    folded *= static_cast<double>(sum);
    axes.push_back(axis);
  }
  const double results = static_cast<double>(numel(conv->shape).hint()) / phases;
  const double saved = results * static_cast<double>(w->shape.back().hint()) * (taps - folded);
  const bool gains = folded <= 0.7 * taps &&
                     results >= static_cast<double>(kManyPixels * w->shape[0].hint()) &&
                     saved >= phases * static_cast<double>(kWorthALaunch * options.parallelism);
  return gains ? axes : Axes();
}

// By node id: whether a contraction went into the value, so that it has rounding errors already.
std::vector<bool> follows_contraction(const Graph& graph) {
  std::vector<bool> follows(graph.nodes.size());
  for (const auto& node : graph.nodes)
    follows[node->id] = is_contraction(node.get()) ||
                        std::ranges::any_of(node->in, [&](Value v) { return follows[v->id]; });
  return follows;
}

// Pointwise work on a conv's result, such as an activation. Done for each phase, it stays in the
// epilogues.
struct Tail {
  Value conv, end;
  // For each node from the conv to `end`, which of the conv's axes each of its own is.
  std::unordered_map<Value, Ints> orders;
};

// The order of x's axes if x can join the tail: a permutation, or a map with nothing but weights.
std::optional<Ints> order_in(const Tail& tail, Value x, const std::vector<bool>& from_weights) {
  if (x->op == Op::view) {
    const Shape& from = x->in[0]->shape;
    const Index own = axes_of(x->shape);
    if (x->shape.size() != from.size()) return std::nullopt;
    Ints order(from.size(), -1);
    for (size_t j = 0; j < from.size(); j++) {
      size_t k = 0;
      while (k < own.size() && (order[k] >= 0 || own[k] != x->index[j] || x->shape[k] != from[j]))
        k++;
      if (k == own.size()) return std::nullopt;
      order[k] = tail.orders.at(x->in[0])[j];
    }
    return order;
  }
  if (x->op != Op::map && x->op != Op::cast) return std::nullopt;
  std::optional<Ints> order;
  for (Value v : x->in) {
    if (const auto found = tail.orders.find(v); found != tail.orders.end()) {
      if (order && *order != found->second) return std::nullopt;
      order = found->second;
    } else if (v->op != Op::constant && !from_weights[look_through(whole(v)).source->id]) {
      return std::nullopt;
    }
  }
  return order;
}

// The tail ends at a value that is no wider than the conv's, and that all later work goes through.
Tail tail_of(Value conv, const std::vector<Values>& users, const std::vector<bool>& from_weights) {
  Tail tail{conv, conv, {{conv, sequence(0, conv->rank())}}};
  std::map<int, Value> waiting;  // The users of the tail so far, in the graph's order.
  for (Value last = conv; !contains(users[last->id], nullptr);) {
    for (Value user : users[last->id]) waiting[user->id] = user;
    if (waiting.empty()) break;
    last = waiting.extract(waiting.begin()).mapped();
    const std::optional<Ints> order = order_in(tail, last, from_weights);
    if (!order) break;
    tail.orders[last] = *order;
    if (waiting.empty() && byte_size(last->dtype) <= byte_size(conv->dtype)) tail.end = last;
  }
  return tail;
}

class Folder {
 public:
  Folder(Rewriter& r, const Tail& tail, const Axes& axes)
      : r_(r), tail_(tail), conv_(tail.conv), axes_(axes), shape_(small(conv_->shape)) {
    filters_ = r.widen(r[conv_->operand(Role::w)]);
    scale_ = r.operand_of(conv_, Role::scale);
    keep_sums_in_range();
  }

  // What replaces the tail's end.
  Value run() {
    return r_.permute(r_.reshape(interleaved({}), conv_->shape), tail_.orders.at(tail_.end));
  }

 private:
  Shape small(Shape shape) const {
    for (size_t k = 0; k < axes_.size(); k++) shape[k + 1] = shape[k + 1] / axes_[k].factor;
    return shape;
  }

  // Where the elements of one phase, which has this shape, lie in the large tensor.
  Index spread(const Shape& shape, const Ints& phase) const {
    Index index = axes_of(shape);
    for (size_t k = 0; k < axes_.size(); k++)
      index[k + 1] = index[k + 1] * axes_[k].factor + phase[k];
    return index;
  }

  // A filter whose sums could overflow is divided by a power of two, and its results multiplied.
  void keep_sums_in_range() {
    double terms = 1;
    for (const Axis& axis : axes_) terms *= axis.factor > 2 ? 4 : static_cast<double>(axis.factor);
    const double largest = conv_->operand(Role::w)->dtype == DType::f16 ? 0x1p15 : 0x1p127;
    auto number = [&](double value) { return r_.constant(value, DType::f32); };
    Value peak = r_.reduce(Fn::max, r_.map(Fn::abs, {filters_}), sequence(1, conv_->rank()));
    Value is_safe = r_.map(Fn::le, {peak, number(largest / terms)});
    filters_ = r_.mul(filters_, r_.select(is_safe, number(1), number(1 / terms)));
    Value factor = r_.reshape(r_.select(is_safe, number(1), number(terms)), {shape_.back()});
    scale_ = scale_ ? r_.mul(scale_, factor) : factor;
  }

  Value summed_filters(const Ints& phase) {
    Value w = filters_;
    for (size_t k = 0; k < axes_.size(); k++) {
      const Axis& axis = axes_[k];
      const auto along = static_cast<int64_t>(k) + 1;
      if (axis.factor == 1) continue;
      Values sums(axis.folded_taps(phase[k]));
      for (int64_t tap = 0; tap < axis.taps; tap++) {
        Value& sum = sums[axis.offset(phase[k], tap) - axis.offset(phase[k], 0)];
        Value weights = r_.slice(w, along, tap, 1);
        sum = sum ? r_.add(sum, weights) : weights;
      }
      w = r_.concat(sums, along);
    }
    return r_.narrow(w, conv_->operand(Role::w)->dtype);
  }

  Value convolved(const Ints& phase) {
    Node model = *conv_;
    for (size_t k = 0; k < axes_.size(); k++)
      model.window.padding[k] = -axes_[k].offset(phase[k], 0);
    Value large = r_[conv_->operand(Role::x)];
    const Shape shape = small(large->shape);
    Value image = r_.view(large, shape, spread(shape, Ints(axes_.size())));
    return contraction_like(
        r_, model, shape_,
        {image, summed_filters(phase), r_.operand_of(conv_, Role::bias), scale_});
  }

  // One phase of x, a node of the tail, with the conv's order of axes.
  Value phase_of(Value x, const Ints& phase, std::unordered_map<Value, Value>& made) {
    if (x == conv_ && !made.contains(x)) made[x] = convolved(phase);
    if (made.contains(x)) return made[x];
    if (x->op == Op::view) return phase_of(x->in[0], phase, made);
    const Index large = spread(shape_, phase);
    const Index own = mapped(tail_.orders.at(x), [&](int64_t axis) { return large[axis]; });
    Node node = *x;
    node.shape = shape_;
    const Values operands = mapped(x->in, [&](Value v) {
      return tail_.orders.contains(v) ? phase_of(v, phase, made) : r_.view(r_[v], shape_, own);
    });
    return made[x] = r_.rebuild(node, operands);
  }

  // All phases that start with `chosen`, as [N, H, phases of H, W, phases of W, C].
  Value interleaved(const Ints& chosen) {
    if (chosen.size() == axes_.size()) {
      Shape shape{shape_[0]};
      for (size_t k = 0; k < axes_.size(); k++) shape.insert(shape.end(), {shape_[k + 1], 1});
      std::unordered_map<Value, Value> made;
      return r_.reshape(phase_of(tail_.end, chosen, made), joined(shape, {shape_.back()}));
    }
    const Values parts = mapped(sequence(0, axes_[chosen.size()].factor), [&](int64_t phase) {
      return interleaved(joined(chosen, {phase}));
    });
    return r_.concat(parts, 2 * std::ssize(chosen) + 2);
  }

  Rewriter& r_;
  const Tail& tail_;
  Value conv_;
  const Axes& axes_;
  Shape shape_;  // Of one phase's result.
  Value filters_, scale_;
};

}  // namespace

Graph fold_upsampling(const Graph& graph, const PassOptions& options) {
  const std::vector<Values> users_of = users(graph);
  const std::vector<bool> from_weights = depends_only_on_weights(graph);
  const std::vector<bool> is_rounded = follows_contraction(graph);
  std::unordered_map<Value, std::pair<Tail, Axes>> folds;  // By the tail's end.
  for (const auto& node : graph.nodes) {
    Value conv = node.get();
    if (conv->op != Op::conv || !from_weights[conv->operand(Role::w)->id]) continue;
    // Rounding the summed weights errs about as much as rounding the image did. With an exact
    // image and a filter that cancels its mean, that would be far more than eager's error.
    if (is_half(conv->operand(Role::w)->dtype) && !is_rounded[conv->operand(Role::x)->id]) continue;
    if (Axes axes = axes_to_fold(conv, options); !axes.empty()) {
      const Tail tail = tail_of(conv, users_of, from_weights);
      folds[tail.end] = {tail, std::move(axes)};
    }
  }
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    const auto found = folds.find(old);
    if (found == folds.end()) return nullptr;
    const auto& [tail, axes] = found->second;
    r.set_origin(tail.conv->origin);
    return Folder(r, tail, axes).run();
  });
}

}  // namespace kiln::passes
