// Brings the operands of anchors into the forms that kernels take, and marks them as stored.
#include "ir/depth_major.h"
#include "ir/packed_weights.h"
#include "ir/rewrite.h"
#include "passes/match.h"
#include "plan/planner.h"

namespace kiln::planning {
namespace {

// Below this many multiplications a padded copy costs more than aligned rows gain.
constexpr int64_t kWorthPadding = 1 << 22;

Node copy_of(Value x, Ints order = {}, std::string name = {}) {
  Node node;
  node.op = Op::copy;
  node.dtype = x->dtype;
  node.shape = x->shape;
  node.in = {x};
  node.axes = std::move(order);
  node.name = std::move(name);
  node.origin = x->origin;
  return node;
}

// [before, along, after]
Shape as_lines(const Shape& shape, int64_t axis) {
  const auto along = shape.begin() + axis;
  return {numel({shape.begin(), along}), *along, numel({along + 1, shape.end()})};
}

class Copier {
 public:
  Copier(const Graph& graph, bool live_weights)
      : from_weights_(depends_only_on_weights(graph)), live_weights_(live_weights) {}

  Value operator()(Rewriter& r, Value old) {
    r_ = &r;
    if (old->op == Op::reduce) return window_sum(old);
    if (!is_anchor(old->op)) return nullptr;
    Node node = *old;
    node.in = r[old->in];
    switch (old->op) {
      case Op::matmul:
        if (!takes_pitched_rows(node)) align_depth(node);
        return anchor(node, {1, 1});
      case Op::grouped_matmul:
        return reads_depth_major(node, live_weights_) ? depth_major(node) : anchor(node, {});
      case Op::conv:
        return conv(node);
      case Op::attention:
        return anchor(node, {2, 2, 2, 3, 3, 3});
      case Op::recurrence:
        return recurrence(node);
      case Op::scan:
      case Op::sort:
        node.shape = as_lines(node.shape, node.axes[0]);
        node.in = {r.reshape(node.in[0], as_lines(node.in[0]->shape, node.axes[0]))};
        node.axes = {1};
        return r.reshape(anchor(node, {0}), old->shape);
      case Op::call:
        return r.rebuild(node, mapped(node.in, [&](Value x) { return dense(x); }));
      case Op::loop:
      case Op::branch:
        return control(node);
      case Op::result:
        return nullptr;
      default:
        return anchor(node, {0});
    }
  }

 private:
  // `repeats` says how many leading axes of each operand may have a stride of 0.
  // In later operands none may.
  Value anchor(Node node, const std::vector<int>& repeats) {
    for (size_t k = 0; k < node.in.size(); k++)
      node.in[k] = stored(node.in[k], k < repeats.size() ? repeats[k] : 0);
    return r_->add_node(std::move(node));
  }

  Value stored(Value x, int repeats, const Ints& order = {}) {
    const Shape shape = passes::compact_shape(x, repeats);
    Value compact = r_->view(x, shape, axes_of(shape));
    Value& copy = copies_[{compact, order}];
    if (!copy) copy = r_->add_node(copy_of(compact, order));
    return r_->broadcast(copy, x->shape);
  }

  Value depth_major(Node x) {
    Value w = stored(r_->permute(x.operand(Role::w), {0, 2, 1}), 0);
    x.set_operand(Role::w, r_->permute(w, {0, 2, 1}));
    for (Role role : {Role::x, Role::offsets}) x.set_operand(role, stored(x.operand(role), 0));
    return r_->add_node(std::move(x));
  }

  Value dense(Value x) {
    Node node = copy_of(x);
    node.exact = true;
    Value& copy = dense_[x];
    return copy = copy ? copy : r_->add_node(std::move(node));
  }

  // A loop overwrites what it carries.
  Value control(Node x) {
    for (size_t k = 0; k < x.in.size(); k++) {
      if (k < x.bodies[0]->updates.size()) {
        x.in[k] = r_->add_node(copy_of(x.in[k], {}, "carried"));
      } else if (x.in[k]->op != Op::weight) {
        x.in[k] = dense(x.in[k]);
      }
    }
    return r_->add_node(std::move(x));
  }

  Value widened(Value x, Expr length) {
    Shape shape = x->shape;
    shape.back() = length;
    return r_->pad(x, shape, axes_of(shape), 0);
  }

  static int64_t unit(const Node& x) { return kAlignment / byte_size(x.operand(Role::x)->dtype); }

  static bool wants_padding(const Node& x) {
    const DType dtype = x.operand(Role::x)->dtype;
    const Shape& b = x.operand(Role::w)->shape;
    return (is_half(dtype) || dtype == DType::f32 || is_quantized(dtype)) &&
           dtype == x.operand(Role::w)->dtype && x.window.groups == 1 && b.back() % unit(x) != 0 &&
           (numel(x.shape) * depth_of(x.op, b)).hint() > kWorthPadding;
  }

  void align_depth(Node& x) {
    if (!wants_padding(x)) return;
    const Expr depth = ceil_div(x.operand(Role::x)->shape.back(), Expr(unit(x))) * unit(x);
    for (Role role : {Role::x, Role::w}) x.set_operand(role, widened(x.operand(role), depth));
  }

  Value conv(Node x) {
    const Shape shape = x.shape;
    if (x.rank() == 3) {
      auto with_height = [](const Shape& s) { return Shape{s[0], 1, s[1], s[2]}; };
      for (Role role : {Role::x, Role::w})
        x.set_operand(role, r_->reshape(x.operand(role), with_height(x.operand(role)->shape)));
      x.shape = with_height(shape);
      Window& w = x.window;
      w = {{1, w.stride[0]}, {0, w.padding[0]}, {1, w.dilation[0]}, w.groups};
    }
    if (is_stem(x)) return r_->reshape(stem(x), shape);
    const bool narrow = provably_le(x.operand(Role::x)->shape.back(), 16);
    if (x.rank() == 4 && narrow && wants_padding(x) && x.window.dilation[1] == 1) {
      fold_window(x);
    } else {
      align_depth(x);
    }
    // TMA reads a filter as one run, which a slice of its taps is not.
    if (Value w = x.operand(Role::w);
        w->op == Op::view && numel(w->shape) != numel(w->in[0]->shape))
      x.set_operand(Role::w, dense(w));
    return r_->reshape(anchor(x, {}), shape);
  }

  // Each row of the weights is aligned.
  Value recurrence(Node x) {
    Value w = x.operand(Role::w);
    const Expr run = kAlignment / byte_size(w->dtype);
    Value rows = stored(widened(w, ceil_div(w->shape[2], run) * run), 0);
    for (size_t k = 0; k < x.in.size(); k++)
      x.in[k] = x.roles[k] == Role::w ? r_->slice(rows, 2, 0, w->shape[2])
                                      : stored(x.in[k], x.in[k]->rank() - 1);
    return r_->add_node(std::move(x));
  }

  // Whether tensor cores can take its windows, gathered from an image of a few channels.
  static bool is_stem(const Node& x) {
    const Shape& filter = x.operand(Role::w)->shape;
    return x.rank() == 4 && x.window.groups == 1 &&
           (is_half(x.operand(Role::x)->dtype) || x.tf32) && provably_le(filter[3], 4) &&
           numel({filter.begin() + 1, filter.end()}).constant().value_or(kInfinite) <= 512;
  }

  // An input is read as it lies, even with its channels apart. Each filter gets an aligned row.
  Value stem(Node x) {
    const Shape filter = x.operand(Role::w)->shape;
    const Expr depth = numel({filter.begin() + 1, filter.end()});
    Value rows = r_->reshape(x.operand(Role::w), {filter[0], depth});
    rows = stored(widened(rows, ceil_div(depth, Expr(unit(x))) * unit(x)), 0);
    const Index i = axes_of(filter);
    const Expr k = flatten({i.begin() + 1, i.end()}, {filter.begin() + 1, filter.end()});
    x.set_operand(Role::w, r_->view(rows, filter, {i[0], k}));
    Value image = x.operand(Role::x);
    auto is_strided = [&](Expr e) {
      const auto affine = as_affine(e, axes_of(image->shape));
      return affine &&
             std::ranges::all_of(affine->strides, [](Expr s) { return provably_le(0, s); });
    };
    if (image->op != Op::view || image->in[0]->op != Op::input ||
        !std::ranges::all_of(image->index, is_strided))
      x.set_operand(Role::x, stored(image, 0));
    for (size_t k = 0; k < x.in.size(); k++)
      if (x.roles[k] != Role::x && x.roles[k] != Role::w) x.in[k] = stored(x.in[k], 0);
    return r_->add_node(std::move(x));
  }

  // Stores the window's rows beside the few channels. A whole window is then one run in memory, and
  // the convolution becomes a 1x1 over runs that overlap.
  void fold_window(Node& x) {
    const Window w = x.window;
    const Shape filter = x.operand(Role::w)->shape;
    const Expr channels = filter[3], used = filter[1] * channels;
    const Expr depth = ceil_div(used, Expr(unit(x))) * unit(x);

    Shape shape{x.shape[0], x.shape[1], (x.shape[2] - 1) * w.stride[1] + filter[2], used};
    Index i = axes_of(shape);
    const Expr row = i[1] * w.stride[0] + i[3] / channels * w.dilation[0] - w.padding[0];
    Value rows =
        r_->pad(x.operand(Role::x), shape, {i[0], row, i[2] - w.padding[1], i[3] % channels}, 0);
    rows = r_->add_node(copy_of(widened(rows, depth), {0, 1, 2, 3}));
    shape = {x.shape[0], x.shape[1], x.shape[2], filter[2] * depth};
    i = axes_of(shape);
    x.set_operand(Role::x, r_->view(rows, shape,
                                    {i[0], i[1], i[2] * w.stride[1] + i[3] / depth, i[3] % depth}));

    Value taps =
        r_->reshape(r_->permute(x.operand(Role::w), {0, 2, 1, 3}), {filter[0], filter[2], used});
    x.set_operand(Role::w, r_->reshape(widened(taps, depth), {filter[0], 1, 1, shape[3]}));
    x.window = {{1, 1}, {0, 0}, {1, 1}, 1};
  }

  // In a short sum of products, neighbouring threads take neighbouring results. A factor that comes
  // from weights is packed with the summed axes outermost, so that they read side by side.
  Value window_sum(Value sum) {
    Value product = sum->in[0];
    const Expr length = numel(mapped(sum->axes, [&](int64_t k) { return product->shape[k]; }));
    if (!product->is(Fn::mul) || from_weights_[sum->id]) return nullptr;
    if (!provably_le(length, sum->axes.size() > 1 ? 1024 : 32)) return nullptr;
    Ints order = sum->axes;
    for (int64_t k : sequence(0, sum->rank()))
      if (!contains(order, k)) order.push_back(k);
    auto packed = [&](Value old) {
      Value source = old, x = (*r_)[old];
      while (source->op == Op::view || source->op == Op::cast) source = source->in[0];
      if (!from_weights_[source->id] || source->op == Op::constant) return x;
      Value narrow = unwidened(x);
      return r_->cast(stored(narrow, narrow->rank(), order), x->dtype);
    };
    return r_->rebuild(*sum, {r_->rebuild(*product, mapped(product->in, packed))});
  }

  Value unwidened(Value x) {
    if (x->op == Op::view) return r_->view(unwidened(x->in[0]), x->shape, x->index);
    const bool widens = x->op == Op::cast && is_half(x->in[0]->dtype) && x->dtype == DType::f32;
    return widens ? x->in[0] : x;
  }

  Rewriter* r_ = nullptr;
  std::vector<bool> from_weights_;
  bool live_weights_;
  std::map<std::pair<Value, Ints>, Value> copies_;
  std::unordered_map<Value, Value> dense_;
};

}  // namespace

Graph insert_copies(const Graph& graph, bool live_weights) {
  Copier copier(graph, live_weights);
  Graph result = rewrite(graph, std::ref(copier));
  auto append = [&](Value x, const Ints& order, const char* name) -> Value {
    Node& node = *result.nodes.emplace_back(std::make_unique<Node>(copy_of(x, order, name)));
    node.id = static_cast<int>(result.nodes.size()) - 1;
    return &node;
  };
  for (Output& output : result.outputs)
    if (!output.is_size) output.value = append(output.value, output.order, "output");
  // Every new value is complete before any input is overwritten.
  for (const char* name : {"aside", "update"})
    for (Update& update : result.updates)
      update.value = append(update.value, update.input->axes, name);
  return result;
}

}  // namespace kiln::planning
