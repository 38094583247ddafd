// A mixture of experts sorts its rows by expert, and later puts them back. Some of what it sorts
// along with them never needed to move. For the order p of a sort, and its inverse q:
//   f(y, x[p])[q]  ->  f(y[q], x)     for a pointwise f
//   sum(f(x[p]))   ->  sum(f(x))      for integers
//   argsort(p)     ->  q, which is a scatter
#include "aten/val.h"
#include "passes/passes.h"
#include "passes/permutations.h"

namespace kiln::passes {
namespace {

constexpr int kMostNodes = 128;  // That are searched for a sorted operand, and so made again.

// Reads tensors of one shape with one axis put back into the order from before a sort.
class Unsorter {
 public:
  // With no `order`, that of the first sorted operand that it meets.
  Unsorter(Builder& b, const Shape& shape, int64_t axis, Value order = nullptr)
      : b_(b), shape_(shape), axis_(axis), along_(axes_of(shape)[axis]), order_(order) {}

  // x[q], or null if no operand of x was sorted. Other operands that vary along the axis are
  // gathered at `inverse`. If that is null, there may be none.
  Value unsorted(Value x, Value inverse) {
    inverse_ = inverse;
    Value result = along_.atom() ? without_gather(whole(x)) : nullptr;
    return lacks_inverse_ ? nullptr : result;
  }

 private:
  Value without_gather(Element e) {
    e = below_view(e);
    if (!depends_on(e.index, along_) || ++visited_ > kMostNodes) return nullptr;
    if (e.source->op == Op::gather) return table_of(e);
    if (e.source->op != Op::map && e.source->op != Op::cast) return nullptr;
    Values in;
    for (size_t k = 0; k < e.source->in.size(); k++) in.push_back(without_gather(operand(e, k)));
    if (std::ranges::all_of(in, std::logical_not())) return nullptr;
    for (size_t k = 0; k < in.size(); k++)
      if (!in[k]) in[k] = gathered(b_.view(e.source->in[k], shape_, e.index));
    Node node = *e.source;
    node.shape = shape_;
    return simplified(b_, b_.rebuild(node, in));
  }

  // x, if the gather is x[p].
  Value table_of(const Element& e) {
    Value gather = e.source, table = gather->in[0];
    if (gather->axes.size() != 1) return nullptr;
    const Element position = below_view(operand(e, 1));
    Index index = at(gather->index, gather->shape, e.index);
    if (!is_sorted_order(position.source) || position.index[0] != along_ ||
        (order_ && position.source != order_) || depends_on(index, along_))
      return nullptr;
    const Expr length = position.source->shape[0];
    if (shape_[axis_] != length || table->shape[gather->axes[0]] != length) return nullptr;
    order_ = position.source;
    index[gather->axes[0]] = along_;
    return b_.view(table, shape_, index);
  }

  Value gathered(Value x) {
    if (!varies_along(x, axis_)) return x;
    lacks_inverse_ |= !inverse_;
    return inverse_ ? b_.gather(x, shape_, axes_of(shape_), {axis_}, {inverse_}) : x;
  }

  Builder& b_;
  const Shape& shape_;
  int64_t axis_;
  Expr along_;
  Value order_, inverse_ = nullptr;
  int visited_ = 0;
  bool lacks_inverse_ = false;
};

Value put_back(Builder& b, Value gather) {
  Value table = gather->in[0];
  if (gather->axes.size() != 1 || table->shape != gather->shape) return nullptr;
  const int64_t axis = gather->axes[0];
  const Index axes = axes_of(gather->shape);
  const Element position = below_view(whole(gather->positions()[0]));
  Value order = order_undone_by(position.source);
  if (!order || position.index[0] != axes[axis] || gather->index != aten::replaced(axes, axis, 0))
    return nullptr;
  return Unsorter(b, gather->shape, axis, order).unsorted(table, gather->positions()[0]);
}

Value summed_unsorted(Builder& b, Value sum) {
  if (sum->fn != Fn::add || !is_integer(sum->dtype) || sum->axes.size() != 1) return nullptr;
  Value terms = Unsorter(b, sum->in[0]->shape, sum->axes[0]).unsorted(sum->in[0], nullptr);
  return terms ? b.rebuild(*sum, {terms}) : nullptr;
}

Value inverse_by_scatter(Builder& b, Value sort) {
  if (!is_sorted_order(sort) || sort->fn != Fn::min || !is_sorted_order(sort->in[0]))
    return nullptr;
  const Shape& shape = sort->shape;
  return b.scatter(b.constant(0, DType::i64, shape), b.index(axes_of(shape)[0], shape), {0}, {0},
                   {sort->in[0]});
}

}  // namespace

Graph undo_permutations(const Graph& graph, const PassOptions&) {
  return rewrite(graph, [](Rewriter& r, Value old) -> Value {
    Value x = r.keep(old);
    Value simpler = x->op == Op::gather   ? put_back(r, x)
                    : x->op == Op::reduce ? summed_unsorted(r, x)
                    : x->op == Op::sort   ? inverse_by_scatter(r, x)
                                          : nullptr;
    return simpler ? simpler : x;
  });
}

}  // namespace kiln::passes
