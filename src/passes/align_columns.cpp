// A row of 180 elements, or a head of 30, starts anywhere within a vector, and has to be copied
// before attention can take it. A large matmul makes the room itself, if its weights get columns of
// zeros after each such run. No result ever depends on what those columns give.
#include "ir/alignment.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kUnit = 8, kManyResults = 1 << 20;

// Gives each run of `length` along the axis zeros after it, until it has the length `room`.
Value spread(Builder& b, Value x, int axis, int64_t length, int64_t room) {
  if (!x) return nullptr;
  Shape runs = x->shape;
  runs[axis] = runs[axis] / length;
  runs.insert(runs.begin() + axis + 1, length);
  Shape wide = runs, result = x->shape;
  wide[axis + 1] = room;
  result[axis] = wide[axis] * wide[axis + 1];
  return b.reshape(b.pad(b.reshape(x, runs), wide, axes_of(wide), 0), result);
}

// Whether the node is a pad that only lengthens rows with zeros, to a multiple of kUnit.
bool fills_rows(Value x) {
  if (x->op != Op::pad || x->value != Scalar(0).to(x->dtype) || x->index != axes_of(x->shape))
    return false;
  Shape shape = x->in[0]->shape;
  shape.back() = ceil_div(shape.back(), Expr(kUnit)) * kUnit;
  return shape == x->shape;
}

// Whether each row of the view is one of its source's runs of `length` columns.
bool walks_runs(Value view, int64_t length) {
  if (view->op != Op::view || view->rank() == 0) return false;
  const Expr within = axes_of(view->shape).back();
  Index start = view->index;
  start.back() = start.back() - within;
  return within.atom() && !depends_on(start, within) && start.back() % length == 0;
}

class Aligner {
 public:
  explicit Aligner(const Graph& graph)
      : users_(users(graph)), from_weights_(depends_only_on_weights(graph)) {}

  Value operator()(Rewriter& r, Value old) {
    if (old->op == Op::pad) return without_copy(r, r.keep(old));
    if (!is_large_layer(old)) return nullptr;
    Value x = with_whole_heads(r, r.keep(old));
    const int64_t length = run_length(old);
    const bool is_worth_it = length % kUnit != 0 && 4 * round_up(length, kUnit) <= 5 * length;
    return is_worth_it && is_stored_as_it_is(old) ? with_room(r, x, length) : x;
  }

 private:
  bool is_large_layer(Value x) const {
    return x->op == Op::matmul && is_half(x->operand(Role::x)->dtype) && x->shape[0] == 1 &&
           !dequantizes(x) && !has_packing(x) && !x->sparse && !from_weights_[x->id] &&
           numel(x->shape).hint() >= kManyResults &&
           std::all_of(x->in.begin() + 1, x->in.end(),
                       [&](Value v) { return from_weights_[v->id]; });
  }

  // The size of a head if the result is only read by heads, and else that of a row.
  int64_t run_length(Value x) const {
    const int64_t columns = x->shape[2].hint();
    Value view = only_user(users_, x);
    const int64_t head = view && view->rank() ? view->shape.back().constant().value_or(0) : 0;
    return head > 0 && columns % head == 0 && walks_runs(view, head) ? head : columns;
  }

  // Whether a pad or a reduction reads x. Otherwise it may have an epilogue, which it would lose.
  bool is_stored_as_it_is(Value x) const {
    return std::ranges::any_of(users_[x->id], [&](Value user) {
      if (!user) return false;
      if (user->op == Op::view || only_changes_storage(user)) return is_stored_as_it_is(user);
      const bool is_square = user->is(Fn::mul) && user->in[0] == user->in[1];
      return user->op == Op::reduce || fills_rows(user) || (is_square && is_stored_as_it_is(user));
    });
  }

  // x w^T  ->  the columns that matter of x spread(w)^T
  Value with_room(Builder& b, Value x, int64_t length) {
    // A head gets the size that attention pads it to.
    const int64_t room = x->shape[2] == length ? aligned_length(length) : round_up(length, kUnit);
    auto part = [&](Role role, int axis) {
      return spread(b, x->operand(role), axis, length, room);
    };
    Value w = part(Role::w, 1);
    Value wide =
        contraction_like(b, *x, {1, x->shape[1], w->shape[1]},
                         {x->operand(Role::x), w, part(Role::bias, 0), part(Role::scale, 0)});
    if (room == round_up(length, kUnit)) lengths_[wide] = length;
    Index i = axes_of(x->shape);
    i[2] = i[2] / length * room + i[2] % length;
    return b.view(wide, x->shape, i);
  }

  // pad(runs of such a matmul)  ->  select(inside, the runs with their room, 0), as its epilogue.
  Value without_copy(Builder& b, Value pad) {
    if (!fills_rows(pad) || pad->in[0]->op != Op::view) return pad;
    Value view = pad->in[0];
    const auto length = lengths_.find(view->in[0]);
    if (length == lengths_.end() || view->shape.back() != length->second ||
        !walks_runs(view, round_up(length->second, kUnit)))
      return pad;
    const Index i = axes_of(pad->shape);
    Value inside = b.map(Fn::lt, {b.index(i.back(), pad->shape), b.index(length->second)});
    Value runs = b.view(view->in[0], pad->shape, at(view->index, view->shape, i));
    Value filled = b.select(inside, runs, b.constant(0, pad->dtype));
    filled_[filled] = length->second;
    return filled;
  }

  // Attention whose values were padded with zeros gives zeros there, or else NaN in the whole head.
  // So the matmul after it can read the heads with their padding, where they lie.
  Value with_whole_heads(Builder& b, Value matmul) const {
    Value view = matmul->operand(Role::x);
    if (view->op != Op::view || view->in[0]->op != Op::attention) return matmul;
    Value attention = view->in[0], values = attention->operand(Role::value);
    const int64_t head = padded_head(values), room = attention->shape[3].hint();
    const Index i = axes_of(view->shape);
    if (!head || view->shape[2] != attention->shape[1] * head || view->index[1] != i[2] / head ||
        view->index[3] != i[2] % head || depends_on({view->index[0], view->index[2]}, i[2]))
      return matmul;
    const Shape shape{1, view->shape[1], attention->shape[1] * room};
    const Expr k = axes_of(shape)[2];
    Node node = *matmul;
    node.set_operand(
        Role::x, b.view(attention, shape, {view->index[0], k / room, view->index[2], k % room}));
    node.set_operand(Role::w, spread(b, matmul->operand(Role::w), 2, head, room));
    return b.add_node(std::move(node));
  }

  // The size of a head before zeros were put after it, or 0.
  int64_t padded_head(Value x) const {
    if (fills_rows(x)) return x->in[0]->shape.back().constant().value_or(0);
    const auto length = filled_.find(x);
    return length == filled_.end() ? 0 : length->second;
  }

  std::vector<Values> users_;
  std::vector<bool> from_weights_;
  // In the new graph, the length of the runs of each matmul with room, and of each such `select`.
  std::unordered_map<Value, int64_t> lengths_, filled_;
};

}  // namespace

Graph align_columns(const Graph& graph, const PassOptions&) {
  Aligner aligner(graph);
  return rewrite(graph, std::ref(aligner));
}

}  // namespace kiln::passes
