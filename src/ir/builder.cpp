#include "ir/builder.h"

#include "ir/verify.h"

namespace kiln {
namespace {

Node make(Op op, DType dtype, Shape shape, Values in = {}, Attributes attributes = {}) {
  Node node;
  static_cast<Attributes&>(node) = std::move(attributes);
  node.op = op;
  node.dtype = dtype;
  node.shape = std::move(shape);
  node.in = std::move(in);
  return node;
}

Attributes with(Rounding rounding, DType operand, Attributes attributes) {
  attributes.tf32 = rounding.tf32 && operand == DType::f32;
  attributes.full_precision = rounding.full_precision && operand == DType::f32;
  attributes.sparse = rounding.sparse;
  return attributes;
}

// These stand for something of their own, however alike they look.
bool has_identity(const Node& x) {
  return x.op == Op::input || x.op == Op::weight || x.op == Op::read || x.op == Op::copy ||
         is_collective(x);
}

bool is_empty(const Shape& shape) { return contains(shape, Expr(0)); }

void check_axis(Value x, int64_t axis) {
  ensure(axis >= 0 && axis < x->rank(), "a tensor of rank {} has no axis {}", x->rank(), axis);
}

}  // namespace

struct Builder::Table {
  struct Hash {
    size_t operator()(Value node) const {
      size_t hash = static_cast<size_t>(node->op) * 256 + static_cast<size_t>(node->fn);
      for (Value x : node->in) hash = hash * 1000003 + x->id;
      for (Expr e : node->shape) hash = hash * 31 + e.hash();
      for (Expr e : node->index) hash = hash * 31 + e.hash();
      return hash + std::hash<double>{}(node->value.real());
    }
  };
  struct Equal {
    bool operator()(Value a, Value b) const {
      return a->op == b->op && a->dtype == b->dtype && a->in == b->in && a->roles == b->roles &&
             a->shape == b->shape && static_cast<const Attributes&>(*a) == *b;
    }
  };
  std::unordered_set<Value, Hash, Equal> nodes;
};

Builder::Builder() : table_(std::make_unique<Table>()) {}
Builder::~Builder() = default;

Graph Builder::finish() {
  std::vector<bool> live(graph_.nodes.size());
  std::unordered_set<Expr> symbols;
  for (Value x : joined(graph_.inputs, graph_.weights)) live[x->id] = true;
  for (const Output& output : graph_.outputs) live[output.value->id] = true;
  for (const Update& update : graph_.updates) live[update.value->id] = true;
  for (const Requirement& requirement : graph_.requirements)
    for (Expr symbol : requirement.margin.leaves()) symbols.insert(symbol);
  for (size_t id = live.size(); id-- > 0;) {
    const Node& node = *graph_.nodes[id];
    for (Expr symbol : symbols_defined_by(node))
      if (symbols.contains(symbol)) live[id] = true;
    if (is_collective(node)) live[id] = true;
    if (!live[id]) continue;
    for (Value x : node.in) live[x->id] = true;
    for (Expr symbol : symbols_of(node)) symbols.insert(symbol);
  }
  table_->nodes.clear();
  std::erase_if(graph_.nodes, [&](const auto& node) { return !live[node->id]; });
  for (size_t id = 0; id < graph_.nodes.size(); ++id) graph_.nodes[id]->id = static_cast<int>(id);
  return std::exchange(graph_, {});
}

void Builder::forget_since(size_t first) {
  for (const auto& node : std::span(graph_.nodes).subspan(first)) {
    const auto found = table_->nodes.find(node.get());
    if (found != table_->nodes.end() && *found == node.get()) table_->nodes.erase(found);
  }
}

Value Builder::add_node(Node node) {
  if (node.op == Op::constant || node.op == Op::pad) node.value = node.value.to(node.dtype);
  node.id = static_cast<int>(graph_.nodes.size());
  verify(node);
  if (!has_identity(node)) {
    if (Value simpler = canonicalize(node)) return simpler;
    if (auto found = table_->nodes.find(&node); found != table_->nodes.end()) return *found;
  }
  if (!node.origin) node.origin = origin_;
  Value made = graph_.nodes.emplace_back(std::make_unique<Node>(std::move(node))).get();
  if (made->op == Op::input) graph_.inputs.push_back(made);
  if (made->op == Op::weight) graph_.weights.push_back(made);
  if (!has_identity(*made)) table_->nodes.insert(made);
  return made;
}

Value Builder::canonicalize(Node& node) {
  if (node.op != Op::constant && is_empty(node.shape)) return constant(0, node.dtype, node.shape);
  Value x = node.in.empty() ? nullptr : node.in[0];
  switch (node.op) {
    case Op::index:
      // A 0-d index stays one: it may be an output that is a size.
      if (auto value = node.index[0].constant(); value && node.rank() > 0)
        return constant(*value, node.dtype, node.shape);
      break;
    case Op::cast:
      if (x->dtype == node.dtype) return x;
      break;
    case Op::view:
      for (int k = 0; k < x->rank(); ++k)
        if (x->shape[k] == 1) node.index[k] = 0;
      if (node.shape == x->shape && node.index == axes_of(node.shape)) return x;
      if (x->op == Op::constant) return constant(x->value, x->dtype, node.shape);
      if (x->op == Op::index || x->op == Op::view || x->op == Op::pad)
        return add_node(make(x->op, x->dtype, node.shape, x->in,
                             {.index = at(x->index, x->shape, node.index), .value = x->value}));
      break;
    case Op::pad:
      if (is_empty(x->shape) || (x->op == Op::constant && x->value == node.value))
        return constant(node.value, node.dtype, node.shape);
      if (std::ranges::equal(node.index, x->shape, provably_within))
        return view(x, node.shape, node.index);
      break;
    case Op::concat:
      std::erase_if(node.in, [](Value part) { return is_empty(part->shape); });
      if (node.in.size() == 1) return node.in[0];
      break;
    case Op::gather:
    case Op::scatter:
      for (int64_t axis : node.axes) node.index[axis] = 0;
      if (node.op == Op::gather && node.axes.empty()) return view(x, node.shape, node.index);
      if (node.op == Op::scatter && is_empty(node.updates()->shape)) return x;
      break;
    case Op::reduce:
    case Op::scan:
      std::ranges::sort(node.axes);
      std::erase_if(node.axes, [&](int64_t axis) { return x->shape[axis] == 1; });
      if (!node.axes.empty() && !is_empty(x->shape)) break;
      if (is_arg_reduction(node.fn)) return constant(0, node.dtype, node.shape);
      if (!node.axes.empty()) return constant(identity_of(node.fn, x->dtype), x->dtype, node.shape);
      // A sum starts from 0, so that of a single -0.0 is 0.
      return node.fn == Fn::add && is_float(x->dtype) ? add(x, constant(0, x->dtype)) : x;
    case Op::sort:
      if (x->shape[node.axes[0]] == 1) return constant(0, node.dtype, node.shape);
      break;
    default:
      break;
  }
  return nullptr;
}

Value Builder::rebuild(const Node& model, Values operands) {
  Node node = model;
  node.in = std::move(operands);
  return add_node(std::move(node));
}

Value Builder::input(const std::string& name, DType dtype, const Shape& shape, const Ints& order) {
  return add_node(make(Op::input, dtype, shape, {}, {.axes = order, .name = name}));
}

Value Builder::size_input(const std::string& name, Expr size) {
  return add_node(make(Op::input, DType::i64, {}, {}, {.index = {size}, .name = name}));
}

Value Builder::weight(const std::string& name, DType dtype, const Shape& shape, const Ints& order) {
  return add_node(make(Op::weight, dtype, shape, {}, {.axes = order, .name = name}));
}

Value Builder::constant(Scalar value, DType dtype, const Shape& shape) {
  return add_node(make(Op::constant, dtype, shape, {}, {.value = value}));
}

Value Builder::index(Expr e, const Shape& shape) {
  return add_node(make(Op::index, DType::i64, shape, {}, {.index = {e}}));
}

void Builder::read(Value x, Expr symbol) {
  add_node(make(Op::read, DType::i64, {}, {x}, {.index = {symbol}}));
}

Value Builder::seed() { return add_node(make(Op::seed, DType::i64, {})); }

void Builder::require_le(Expr a, Expr b, const std::string& reason) {
  if (provably_le(a, b)) return;
  Expr margin = b - a;
  if (margin.constant()) fail<InputError>("{}: {} exceeds {}", reason, a, b);
  const Requirement added{margin, reason};
  const auto known = std::ranges::find(graph_.requirements, margin, &Requirement::margin);
  if (known == graph_.requirements.end())
    graph_.requirements.push_back(added);
  else if (added.is_assumption() && !known->is_assumption())
    *known = added;  // The model may take another branch where its op would fail.
}

void Builder::require_equal(Expr a, Expr b, const std::string& reason) {
  require_le(a, b, reason);
  require_le(b, a, reason);
}

Value Builder::map(Fn fn, Values operands) {
  ensure(!operands.empty() && !contains(operands, nullptr), "{} lacks an operand", name_of(fn));
  Shape shape;
  for (Value x : operands) shape = broadcast_shapes(shape, x->shape);
  for (Value& x : operands) x = broadcast(x, shape);
  DType dtype = is_comparison(fn) ? DType::b8 : operands.back()->dtype;
  if (fn == Fn::bitcast) dtype = same_bits(dtype);
  return add_node(make(Op::map, dtype, shape, operands, {.fn = fn}));
}

Value Builder::cast(Value x, DType dtype) {
  if (x->dtype == dtype) return x;
  return add_node(make(Op::cast, dtype, x->shape, {x}, {.exact = true}));
}

Value Builder::narrow(Value x, DType dtype) {
  if (x->dtype != DType::f32 || !is_half(dtype)) return cast(x, dtype);
  return add_node(make(Op::cast, dtype, x->shape, {x}));
}

Value Builder::quantize(Value x, DType dtype, bool exact) {
  return add_node(make(Op::cast, dtype, x->shape, {x}, {.fn = Fn::round, .exact = exact}));
}

Value Builder::view(Value x, const Shape& shape, const Index& index) {
  return add_node(make(Op::view, x->dtype, shape, {x}, {.index = index}));
}

Value Builder::pad(Value x, const Shape& shape, const Index& index, Scalar fill) {
  return add_node(make(Op::pad, x->dtype, shape, {x}, {.index = index, .value = fill}));
}

Value Builder::reshape(Value x, const Shape& shape) {
  const Shape& from = x->shape;
  if (from == shape) return x;
  require_equal(numel(from), numel(shape), "a reshape keeps the number of elements");
  if (is_empty(from) || is_empty(shape)) return constant(0, x->dtype, shape);
  return view(x, shape, reshape_index(from, shape));
}

Value Builder::permute(Value x, const Ints& order) {
  ensure(std::ranges::is_permutation(order, sequence(0, x->rank())),
         "{} is no permutation of {} axes", order, x->rank());
  Shape shape = mapped(order, [&](int64_t axis) { return x->shape[axis]; });
  Index axes = axes_of(shape), index(shape.size());
  for (size_t k = 0; k < order.size(); ++k) index[order[k]] = axes[k];
  return view(x, shape, index);
}

Value Builder::broadcast(Value x, const Shape& shape) {
  if (x->shape == shape) return x;
  ensure(x->shape.size() <= shape.size(), "[{}] does not broadcast to [{}]",
         fmt::join(x->shape, ", "), fmt::join(shape, ", "));
  Index axes = axes_of(shape), index(axes.end() - x->rank(), axes.end());
  for (size_t k = 0, j = shape.size() - x->rank(); j < shape.size(); ++k, ++j)
    if (x->shape[k] != 1) require_equal(x->shape[k], shape[j], "sizes that meet must be equal");
  return view(x, shape, index);
}

Shape Builder::broadcast_shapes(const Shape& a, const Shape& b) {
  Shape result = joined(Shape(std::max(a.size(), b.size()) - a.size(), 1), a);
  for (size_t k = 0, j = result.size() - b.size(); k < b.size(); ++k, ++j) {
    if (b[k] == 1) continue;
    if (result[j] != 1) require_equal(result[j], b[k], "sizes that meet must be equal");
    if (result[j] == 1 || b[k].constant()) result[j] = b[k];
  }
  return result;
}

Value Builder::slice(Value x, int64_t axis, Expr start, Expr length, Expr step) {
  check_axis(x, axis);
  Shape shape = x->shape;
  shape[axis] = length;
  Index index = axes_of(shape);
  index[axis] = start + index[axis] * step;
  return view(x, shape, index);
}

Value Builder::concat(Values parts, int64_t axis) {
  ensure(!parts.empty(), "a concat has no parts");
  Shape shape = parts[0]->shape;
  Expr total = 0;
  for (Value& part : parts) {
    check_axis(part, axis);
    check_axis(parts[0], axis);
    shape[axis] = part->shape[axis];
    total = total + shape[axis];
    part = broadcast(part, shape);
  }
  shape[axis] = total;
  return add_node(make(Op::concat, parts[0]->dtype, shape, parts, {.axes = {axis}}));
}

Value Builder::gather(Value x, const Shape& shape, Index index, const Ints& axes,
                      const Values& positions) {
  Values in{x};
  for (Value position : positions) in.push_back(broadcast(position, shape));
  for (int64_t axis : axes) index.at(axis) = 0;
  return add_node(make(Op::gather, x->dtype, shape, in, {.index = index, .axes = axes}));
}

Value Builder::scatter(Value base, Value updates, Index index, const Ints& axes,
                       const Values& positions, Fn combine) {
  Values in{base, updates};
  for (Value position : positions) in.push_back(broadcast(position, updates->shape));
  for (int64_t axis : axes) index.at(axis) = 0;
  return add_node(make(Op::scatter, base->dtype, base->shape, in,
                       {.fn = combine, .index = index, .axes = axes}));
}

Value Builder::reduce(Fn fn, Value x, const Ints& axes) {
  Shape shape = x->shape;
  for (int64_t axis : axes) {
    check_axis(x, axis);
    shape[axis] = 1;
  }
  DType dtype = is_arg_reduction(fn) ? DType::i64 : x->dtype;
  Node node = make(Op::reduce, compute_type(dtype), shape, {widen(x)}, {.fn = fn, .axes = axes});
  return narrow(add_node(std::move(node)), dtype);
}

Value Builder::scan(Fn fn, Value x, int64_t axis) {
  Value wide = widen(x);
  return narrow(add_node(make(Op::scan, wide->dtype, x->shape, {wide}, {.fn = fn, .axes = {axis}})),
                x->dtype);
}

Value Builder::sort(Value x, int64_t axis, bool descending, Expr count) {
  check_axis(x, axis);
  require_le(count, x->shape[axis], "no more elements are picked than there are");
  Shape shape = x->shape;
  shape[axis] = count;
  return add_node(make(Op::sort, DType::i64, shape, {x},
                       {.fn = descending ? Fn::max : Fn::min, .axes = {axis}}));
}

Value Builder::fft(Value x) {
  check_axis(x, 1);
  const auto along = x->shape.end() - 2;
  const Shape lines{numel({x->shape.begin(), along}), along[0], along[1]};
  Node node = make(Op::call, x->dtype, lines, {reshape(x, lines)}, {.callee = Fft()});
  return reshape(add_node(std::move(node)), x->shape);
}

Value Builder::nms(Value boxes, double threshold) {
  check_axis(boxes, 0);
  return add_node(
      make(Op::call, DType::b8, {boxes->shape[0]}, {boxes}, {.value = threshold, .callee = Nms()}));
}

Value Builder::matmul(Value a, Value b, Value bias, Rounding rounding) {
  ensure(a->rank() == 3 && b->rank() == 3, "a matmul takes operands of rank 3");
  Shape shared = broadcast_shapes({a->shape[0], a->shape[2]}, {b->shape[0], b->shape[2]});
  Shape shape{shared[0], a->shape[1], b->shape[1]};
  Node node = make(Op::matmul, a->dtype, shape, {}, with(rounding, a->dtype, {}));
  node.set_operand(Role::x, broadcast(a, {shape[0], shape[1], shared[1]}));
  node.set_operand(Role::w, broadcast(b, {shape[0], shape[2], shared[1]}));
  if (bias) node.set_operand(Role::bias, broadcast(widen(bias), {shape[2]}));
  return add_node(std::move(node));
}

Value Builder::grouped_matmul(Value x, Value w, Value offsets, Rounding rounding) {
  ensure(x->rank() == 3 && w->rank() >= 3, "a grouped matmul takes operands of rank 3");
  const Shape shape{1, x->shape[1], numel({w->shape.begin() + 1, w->shape.end() - 1})};
  Node node = make(Op::grouped_matmul, x->dtype, shape, {}, with(rounding, x->dtype, {}));
  node.set_operand(Role::x, broadcast(x, {1, shape[1], w->shape.back()}));
  node.set_operand(Role::w, w);
  node.set_operand(Role::offsets, broadcast(offsets, {w->shape[0]}));
  return add_node(std::move(node));
}

Value Builder::conv(Value x, Value w, Value bias, const Window& window, const Shape& result_spatial,
                    Rounding rounding) {
  ensure(x->rank() >= 3 && w->rank() >= 3, "a conv takes operands of rank 3 or more");
  Shape source = x->shape;
  source.back() = w->shape.back() * window.groups;
  Shape shape = joined(joined({source[0]}, result_spatial), {w->shape[0]});
  Node node = make(Op::conv, x->dtype, shape, {}, with(rounding, x->dtype, {.window = window}));
  node.set_operand(Role::x, broadcast(x, source));
  node.set_operand(Role::w, w);
  if (bias) node.set_operand(Role::bias, broadcast(widen(bias), {w->shape[0]}));
  return add_node(std::move(node));
}

Value Builder::pad_with_gaps(Value w, const Shape& shape, const Index& index) {
  // Adding 0 turns a weight of -0.0, which would pass for a gap, into 0.
  const DType wide = w->dtype == DType::f64 ? DType::f64 : DType::f32;
  return pad(narrow(add(cast(w, wide), constant(0, wide)), w->dtype), shape, index, -0.0);
}

Value Builder::attention(Value q, Value k, Value v, Value mask, double scale, bool causal,
                         Rounding rounding) {
  ensure(q->rank() == 4 && k->rank() == 4 && v->rank() == 4, "attention takes operands of rank 4");
  const Shape& s = q->shape;
  Expr heads = k->shape[1], keys = k->shape[2], width = v->shape[3];
  Node node = make(Op::attention, q->dtype, {s[0], s[1], s[2], width}, {},
                   with(rounding, q->dtype, {.value = scale, .causal = causal}));
  node.set_operand(Role::query, q);
  node.set_operand(Role::key, broadcast(k, {s[0], heads, keys, s[3]}));
  node.set_operand(Role::value, broadcast(v, {s[0], heads, keys, width}));
  if (mask) node.set_operand(Role::mask, broadcast(mask, {s[0], s[1], s[2], keys}));
  return add_node(std::move(node));
}

}  // namespace kiln
