#include "passes/masks.h"

#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Bounds the search, which follows every path through a graph that may share nodes.
constexpr int kMaxNodesVisited = 64;

// The value of `e`, if it depends on positions alone.
std::optional<Expr> expression_at(Element e) {
  e = look_through(e);
  const auto own = expression_of(e.source);
  return own ? std::optional(at(*own, e.source->shape, e.index)) : std::nullopt;
}

// If the b8 `e` compares positions: expressions that are all >= 0 just where it equals `wanted`.
std::vector<Expr> margins_of(Element e, bool wanted) {
  e = look_through(e);
  Value x = e.source;
  if (x->is(Fn::bit_not)) return margins_of(operand(e, 0), !wanted);
  if (x->is(Fn::select) && constant_of(x->in[1]) && constant_of(x->in[2]))
    return margins_of(operand(e, 0), holds(x->in[1], wanted));
  if (!x->is(Fn::lt) && !x->is(Fn::le)) return {};
  Element low = look_through(operand(e, !wanted));
  const bool is_distance = low.source->is(Fn::abs), is_strict = x->is(Fn::lt) == wanted;
  const auto least = expression_at(is_distance ? operand(low, 0) : low),
             most = expression_at(operand(e, wanted));
  if (!least || !most) return {};
  const Expr limit = *most - is_strict;
  return is_distance ? std::vector{limit - *least, limit + *least} : std::vector{limit - *least};
}

class Splitter {
 public:
  Splitter(Builder& b, const Shape& shape, double hiding, Band* band = nullptr)
      : b_(b), shape_(shape), axes_(axes_of(shape)), hiding_(hiding), band_(band) {}

  Mask run(Mask mask) {
    causal_ = mask.causal;
    if (mask.rest->dtype == DType::b8) {
      require(whole(mask.rest), true);
    } else {
      add(whole(mask.rest));
    }
    // Every query sees the first key, so such a penalty hides as surely as an infinite one.
    if (penalized_triangle_ && conditions_.empty() && addends_.empty()) return {nullptr, true};
    if (penalized_triangle_ || (!addends_.empty() && causal_ == mask.causal)) return mask;
    Value visible = combine(Fn::bit_and, conditions_);
    if (addends_.empty()) return {visible, causal_};
    Value sum = combine(Fn::add, mapped(addends_, [&](Value x) { return widened(x); }));
    if (visible) sum = map(Fn::select, {visible, sum, b_.constant(-INFINITY, sum->dtype)});
    return {simplified(b_, b_.narrow(sum, mask.rest->dtype)), causal_};
  }

 private:
  Value map(Fn fn, Values operands) { return simplified(b_, b_.map(fn, std::move(operands))); }
  Value widened(Value x) { return simplified(b_, b_.widen(x)); }
  Value value_of(const Element& e) { return b_.view(e.source, shape_, e.index); }
  Value combine(Fn fn, const Values& terms) {
    Value all = nullptr;
    for (Value term : terms) all = all ? map(fn, {all, term}) : term;
    return all;
  }

  // A key is visible only where `e` equals `wanted`.
  void require(Element e, bool wanted) {
    e = look_through(e);
    Value x = e.source;
    if (holds(x, wanted)) return;
    if (is_triangle(e, wanted)) {
      causal_ = true;
    } else if (band_ && narrow_band(margins_of(e, wanted))) {
      return;
    } else if (x->is(Fn::bit_not)) {
      require(operand(e, 0), !wanted);
    } else if (++visited_ < kMaxNodesVisited && x->is(wanted ? Fn::bit_and : Fn::bit_or)) {
      for (size_t k : {0, 1}) require(operand(e, k), wanted);
    } else if (visited_ < kMaxNodesVisited && x->is(Fn::select) && holds(x->in[2], !wanted)) {
      require(operand(e, 0), true);
      require(operand(e, 1), wanted);
    } else if (visited_ < kMaxNodesVisited && x->is(Fn::select) && holds(x->in[1], !wanted)) {
      require(operand(e, 0), false);
      require(operand(e, 2), wanted);
    } else {
      conditions_.push_back(wanted ? value_of(e) : map(Fn::bit_not, {value_of(e)}));
    }
  }

  // Whether `e` equals `wanted` just where key <= query.
  bool is_triangle(const Element& e, bool wanted) const {
    return margins_of(e, wanted) == std::vector{axes_[2] - axes_[3]};
  }

  // Does nothing and gives false, unless each margin is a bound on the key.
  bool narrow_band(const std::vector<Expr>& margins) {
    Band band = *band_;
    const Expr key = axes_[3];
    for (Expr margin : margins) {
      if (!(margin - key).depends_on(key)) {
        band.begin = max(band.begin, key - margin);
      } else if (!(margin + key).depends_on(key)) {
        band.end = min(band.end, margin + key + 1);
      } else {
        return false;
      }
    }
    *band_ = band;
    return !margins.empty();
  }

  // `e` is added to the scores.
  void add(Element e) {
    const Element given = e;
    e = look_through(e);
    Value x = e.source;
    if (holds(x, 0)) return;
    if (++visited_ < kMaxNodesVisited && x->is(Fn::add)) {
      for (size_t k : {0, 1}) add(operand(e, k));
      return;
    }
    for (size_t fill : {1, 2}) {
      if (!x->is(Fn::select) || !constant_of(x->in[fill])) continue;
      const double penalty = constant_of(x->in[fill])->real();
      if (penalty == -INFINITY) {
        require(operand(e, 0), fill == 2);
      } else if (penalty <= hiding_ && is_triangle(operand(e, 0), fill == 2)) {
        penalized_triangle_ = true;
      } else {
        continue;
      }
      return add(operand(e, 3 - fill));
    }
    addends_.push_back(value_of(given));
  }

  Builder& b_;
  Shape shape_;
  Index axes_;
  double hiding_;
  Band* band_;
  bool causal_ = false, penalized_triangle_ = false;
  Values conditions_, addends_;
  int visited_ = 0;
};

}  // namespace

Mask split_mask(Builder& b, Mask mask, double hiding) {
  return mask.rest ? Splitter(b, mask.rest->shape, hiding).run(mask) : mask;
}

Mask split_mask(Builder& b, Mask mask, Band& band) {
  return Splitter(b, mask.rest->shape, -INFINITY, &band).run(mask);
}

double hiding_penalty(Value attention) {
  const Expr head = attention->operand(Role::query)->shape[3];
  double largest_score = attention->cap != 0 ? std::abs(attention->cap) : INFINITY;
  if (attention->dtype == DType::f16) {
    // The model's own scores were float16, so this is its lowest number.
    if (attention->spelled) return kLowestHalf;
    const double products = static_cast<double>(head.range().max) * kLowestHalf * kLowestHalf;
    largest_score = std::min(largest_score, products * std::abs(attention->value.real()));
  }
  return std::clamp(-2 * largest_score - kNegligible, kLowestWide, kLowestHalf);
}

Extras extras_of(Value attention) {
  return {attention->spelled, attention->cap, attention->operand(Role::spans),
          attention->operand(Role::sinks)};
}

Value with_extras(Builder& b, Value attention, const Extras& extras) {
  if (attention->op != Op::attention) return attention;  // It is empty.
  Node node = *attention;
  node.spelled = extras.spelled;
  node.cap = extras.cap;
  const Shape& s = node.shape;
  for (auto [role, x] : {std::pair{Role::spans, extras.spans}, {Role::sinks, extras.sinks}})
    if (x) node.set_operand(role, b.broadcast(x, {s[0], s[1], s[2], x->shape[3]}));
  return b.add_node(std::move(node));
}

Value filling_mask(Builder& b, Value numbers, Value kept) {
  auto map = [&](Fn fn, Values in) { return simplified(b, b.map(fn, std::move(in))); };
  Value bits = map(Fn::bitcast, {numbers});
  return map(Fn::select, {kept, map(Fn::bit_and, {bits, b.constant(~1, DType::i32)}),
                          map(Fn::bit_or, {bits, b.constant(1, DType::i32)})});
}

Value numbers_of(Builder& b, Value mask) {
  if (mask->dtype != DType::i32) return b.cast(mask, DType::f32);
  return b.map(Fn::bitcast, {b.map(Fn::bit_and, {mask, b.constant(~1, DType::i32)})});
}

Value masked(Builder& b, Value scores, Value mask, bool spelled) {
  if (mask->dtype == DType::b8) {
    Value hidden = b.constant(-INFINITY, scores->dtype);
    return b.select(mask, scores, spelled ? hidden : b.add(scores, hidden));
  }
  if (mask->dtype != DType::i32) return b.add(scores, b.cast(mask, scores->dtype));
  Value bits = b.map(Fn::bit_and, {mask, b.constant(~1, DType::i32)});
  Value numbers = b.cast(numbers_of(b, mask), scores->dtype);
  return b.select(b.map(Fn::eq, {bits, mask}), b.add(scores, numbers), numbers);
}

}  // namespace kiln::passes
