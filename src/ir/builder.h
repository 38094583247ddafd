// Builds a graph. Equal nodes are made once, and chains of views become one view.
// Axes are never negative here. A call that makes an ill-typed node throws InternalError.
#pragma once

#include "ir/graph.h"

namespace kiln {

// The nodes that a Builder makes between `begin_body` and the end of a loop or branch.
struct Body {
  size_t first_node = 0, first_requirement = 0;
  Values initial;
  Values carried;             // What each of `initial` has become when a trip begins.
  Value iteration = nullptr;  // A 0-d i64 that counts the trips from 0.
};

// One side of a branch, with the values that it takes from outside.
struct Branch {
  std::shared_ptr<const Graph> graph;
  Values operands;
};

class Builder {
 public:
  Builder();
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;
  ~Builder();

  // Given to the nodes made from now on.
  void set_origin(std::shared_ptr<const Origin> origin) { origin_ = std::move(origin); }
  const std::shared_ptr<const Origin>& origin() const { return origin_; }
  Graph& graph() { return graph_; }
  // Hands over the graph, without the nodes that nothing needs.
  Graph finish();

  // The general form of all that follows.
  Value add_node(Node node);
  // A node like `model`, on other operands.
  Value rebuild(const Node& model, Values operands);

  Value input(const std::string& name, DType dtype, const Shape& shape, const Ints& order = {});
  Value size_input(const std::string& name, Expr size);
  Value weight(const std::string& name, DType dtype, const Shape& shape, const Ints& order = {});
  Value constant(Scalar value, DType dtype, const Shape& shape = {});
  // `e` is written over axes_of(shape).
  Value index(Expr e, const Shape& shape = {});
  // Makes `symbol`, which is new, the value of the 0-d integer tensor x.
  void read(Value x, Expr symbol);
  Value seed();

  // Throw InputError if the sizes differ by a constant that breaks the rule.
  void require_le(Expr a, Expr b, const std::string& reason);
  void require_equal(Expr a, Expr b, const std::string& reason);

  // Broadcasts the operands, which must have one dtype.
  Value map(Fn fn, Values operands);
  Value add(Value a, Value b) { return map(Fn::add, {a, b}); }
  Value sub(Value a, Value b) { return map(Fn::sub, {a, b}); }
  Value mul(Value a, Value b) { return map(Fn::mul, {a, b}); }
  Value div(Value a, Value b) { return map(Fn::div, {a, b}); }
  Value select(Value condition, Value a, Value b) { return map(Fn::select, {condition, a, b}); }

  // A conversion that the model asks for, or that promotion implies.
  Value cast(Value x, DType dtype);
  // To the compute type, and back. The rounding of `narrow` may be dropped.
  Value widen(Value x) { return cast(x, compute_type(x->dtype)); }
  Value narrow(Value x, DType dtype);
  Value quantize(Value x, DType dtype, bool exact);

  // `index` is written over axes_of(shape), and has one entry for each axis of x.
  Value view(Value x, const Shape& shape, const Index& index);
  Value pad(Value x, const Shape& shape, const Index& index, Scalar fill);
  Value reshape(Value x, const Shape& shape);
  Value permute(Value x, const Ints& order);
  // Aligns the last axes. Sizes that differ as expressions, and are not 1, are required equal.
  Value broadcast(Value x, const Shape& shape);
  Shape broadcast_shapes(const Shape& a, const Shape& b);
  Value slice(Value x, int64_t axis, Expr start, Expr length, Expr step = 1);
  Value concat(Values parts, int64_t axis);

  // Positions are i64, and are broadcast to `shape` (for a scatter, the shape of `updates`). The
  // entries of `index` for `axes` are ignored. Negative positions do not wrap.
  Value gather(Value x, const Shape& shape, Index index, const Ints& axes, const Values& positions);
  Value scatter(Value base, Value updates, Index index, const Ints& axes = {},
                const Values& positions = {}, Fn combine = Fn::none);

  // add, mul, min, max, argmin or argmax. On b8, max is `any` and min is `all`.
  // 16-bit floats are widened first, and the result is narrowed.
  Value reduce(Fn fn, Value x, const Ints& axes);
  Value scan(Fn fn, Value x, int64_t axis);
  // The positions of the first `count` elements in order.
  Value sort(Value x, int64_t axis, bool descending, Expr count);
  // Along the axis before the last, which holds the real and the imaginary part.
  Value fft(Value x);
  Value nms(Value boxes, double threshold);

  // These give the operands' dtype. `bias` and `mask` may be null; the mask is broadcast.
  Value matmul(Value a, Value b, Value bias, Rounding rounding);
  Value grouped_matmul(Value x, Value w, Value offsets, Rounding rounding);
  Value conv(Value x, Value w, Value bias, const Window& window, const Shape& result_spatial,
             Rounding rounding);
  // The `pad` of a conv's filters w whose fill is gaps. The conv has to be marked with `gaps`.
  Value pad_with_gaps(Value w, const Shape& shape, const Index& index);
  Value attention(Value q, Value k, Value v, Value mask, double scale, bool causal,
                  Rounding rounding);

  // A body may use any earlier value and symbol. Its reads and requirements are its own. Bodies
  // nest, and each is ended before the one around it. Types that do not fit throw InputError.
  Body begin_body(const Values& initial = {});
  // Gives the carried values after at most `count` trips. `condition` picks a carried 0-d b8, which
  // ends the loop if it is false before a trip.
  Values end_loop(const Body& body, Values next, std::optional<Expr> count,
                  std::optional<int> condition = std::nullopt);
  Branch end_branch(const Body& body, const Values& results);
  // The results of `yes` if the condition is not 0, and else those of `no`. Sizes that differ
  // become symbols. A result that is a 0-d index on both sides is one here.
  Values branch(Expr condition, const Branch& yes, const Branch& no);

 private:
  // Keeps these nodes from being taken for later ones that equal them.
  void forget_since(size_t first);
  // Brings `node` into its one form, or gives a simpler value that equals it.
  Value canonicalize(Node& node);

  struct Table;
  Graph graph_;
  std::unique_ptr<Table> table_;
  std::shared_ptr<const Origin> origin_;
};

}  // namespace kiln
