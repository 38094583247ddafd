#include "passes/masks.h"

#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Bounds the search, which follows every path through a graph that may share nodes.
constexpr int kMaxNodesVisited = 64;

class Splitter {
 public:
  Splitter(Builder& b, const Shape& shape) : b_(b), shape_(shape), axes_(axes_of(shape)) {}

  Mask run(Mask mask) {
    causal_ = mask.causal;
    if (mask.rest->dtype == DType::b8) {
      require(whole(mask.rest), true);
    } else {
      add(whole(mask.rest));
    }
    // Every query sees the first key, so a finite penalty hides as surely as an infinite one.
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
  bool is_triangle(Element e, bool wanted) const {
    e = look_through(e);
    Value x = e.source;
    if (x->is(Fn::bit_not)) return is_triangle(operand(e, 0), !wanted);
    if (x->is(Fn::select) && constant_of(x->in[1]) && constant_of(x->in[2]))
      return is_triangle(operand(e, 0), holds(x->in[1], wanted));
    if (!x->is(Fn::lt) && !x->is(Fn::le)) return false;
    const auto low = expression_of(x->in[0]), high = expression_of(x->in[1]);
    if (!low || !high) return false;
    const Expr margin = at(*high - *low - x->is(Fn::lt), x->shape, e.index);
    return (wanted ? margin : -1 - margin) == axes_[2] - axes_[3];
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
      } else if (penalty <= kLowestHalf && is_triangle(operand(e, 0), fill == 2)) {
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
  bool causal_ = false, penalized_triangle_ = false;
  Values conditions_, addends_;
  int visited_ = 0;
};

}  // namespace

Mask split_mask(Builder& b, Mask mask) {
  return mask.rest ? Splitter(b, mask.rest->shape).run(mask) : mask;
}

Value as_spelled(Builder& b, Value attention) {
  if (attention->op != Op::attention) return attention;  // It is empty.
  Node node = *attention;
  node.spelled = true;
  return b.add_node(std::move(node));
}

Value filling_mask(Builder& b, Value numbers, Value kept) {
  auto map = [&](Fn fn, Values in) { return simplified(b, b.map(fn, std::move(in))); };
  Value bits = map(Fn::bitcast, {numbers});
  return map(Fn::select, {kept, map(Fn::bit_and, {bits, b.constant(~1, DType::i32)}),
                          map(Fn::bit_or, {bits, b.constant(1, DType::i32)})});
}

Value masked(Builder& b, Value scores, Value mask, bool spelled) {
  if (mask->dtype == DType::b8) {
    Value hidden = b.constant(-INFINITY, scores->dtype);
    return b.select(mask, scores, spelled ? hidden : b.add(scores, hidden));
  }
  if (mask->dtype != DType::i32) return b.add(scores, b.cast(mask, scores->dtype));
  Value bits = b.map(Fn::bit_and, {mask, b.constant(~1, DType::i32)});
  Value numbers = b.cast(b.map(Fn::bitcast, {bits}), scores->dtype);
  return b.select(b.map(Fn::eq, {bits, mask}), b.add(scores, numbers), numbers);
}

}  // namespace kiln::passes
