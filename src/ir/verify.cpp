#include "ir/verify.h"

#include "ir/packed_weights.h"
#include "ir/text.h"

namespace kiln {
namespace {

bool are_distinct_axes(const Ints& axes, int rank) {
  return std::set(axes.begin(), axes.end()).size() == axes.size() &&
         std::ranges::all_of(axes, [&](int64_t axis) { return axis >= 0 && axis < rank; });
}

bool is_order(const Ints& order, int rank) {
  return order.empty() || (std::ssize(order) == rank && are_distinct_axes(order, rank));
}

bool is_combiner(Fn fn) { return fn == Fn::add || fn == Fn::mul || fn == Fn::min || fn == Fn::max; }

bool is_symbol(Expr e) { return e.atom() && e.atom()->kind == Atom::kSymbol; }
bool has_type_of(Value a, Value b) { return a->dtype == b->dtype && a->shape == b->shape; }
bool is_real(DType t) { return t == DType::f32 || t == DType::f64; }
bool holds_pairs(Value x) { return x->rank() > 0 && x->shape.back() == 2 && is_real(x->dtype); }

class NodeChecker {
 public:
  explicit NodeChecker(const Node& node) : n_(node), in_(node.in) {}

  void check() const {
    ensure(!contains(in_, nullptr), "an operand of {} is missing", name_of(n_.op));
    for (Expr size : n_.shape)
      expect(!size.has_variables() && size.range().max >= 0, "a size is invalid");
    for (Value x : in_)
      expect(x->bodies.empty() != (n_.op == Op::result), "only a result reads a loop or branch");
    expect(n_.bodies.size() == (n_.op == Op::loop     ? 1
                                : n_.op == Op::branch ? 2
                                                      : 0),
           "the number of bodies is wrong");
    const std::span<const Roles> forms = forms_of(n_.op);
    expect(forms.empty() ? n_.roles.size() == 0
                         : contains(forms, n_.roles) && n_.roles.size() == in_.size(),
           "the number of operands is wrong");
    expect((n_.op == Op::call) != bool(n_.calls<std::monostate>()), "only a call has a callee");
    expect((n_.op == Op::recurrence) == (n_.cell != Cell::none), "only a recurrence has a cell");
    switch (n_.op) {
      case Op::input:
        operands(0, 0);
        expect(is_order(n_.axes, n_.rank()), "the order is no permutation");
        if (!n_.index.empty()) index_over({}, 1);
        return;
      case Op::weight:
        operands(0, 0);
        expect(is_order(n_.axes, n_.rank()), "the order is no permutation");
        return expect(symbols_of(n_).empty(), "a weight's shape is static");
      case Op::constant:
        operands(0, 0);
        return expect(n_.value == n_.value.to(n_.dtype), "the value is not of the dtype");
      case Op::index:
        operands(0, 0);
        index_over(n_.shape, 1);
        return expect(n_.dtype == DType::i64, "an index is i64");
      case Op::map:
        return check_map();
      case Op::cast:
        return check_cast();
      case Op::view:
      case Op::pad:
        operands(1, 1);
        index_over(n_.shape, in_[0]->rank());
        return keeps_dtype();
      case Op::concat:
        return check_concat();
      case Op::gather:
        return check_positions(1, n_.shape);
      case Op::scatter:
        operands(2, SIZE_MAX);
        check_positions(2, n_.updates()->shape);
        expect(n_.fn == Fn::none || is_combiner(n_.fn), "the function does not combine");
        return expect(n_.shape == in_[0]->shape && n_.updates()->dtype == n_.dtype,
                      "base, updates and result disagree");
      case Op::reduce:
      case Op::scan:
        return check_reduction();
      case Op::matmul:
        return check_matmul();
      case Op::grouped_matmul:
        return check_grouped_matmul();
      case Op::conv:
        return check_conv();
      case Op::attention:
        return check_attention();
      case Op::recurrence:
        return check_recurrence();
      case Op::read:
        operands(1, 1);
        expect(in_[0]->rank() == 0 && is_integer(in_[0]->dtype), "it reads a 0-d integer");
        return expect(n_.index.size() == 1 && is_symbol(n_.index[0]), "it defines one symbol");
      case Op::seed:
        operands(0, 0);
        return expect(n_.dtype == DType::i64 && n_.rank() == 0, "a seed is a 0-d i64");
      case Op::sort:
        return check_sort();
      case Op::call:
        return check_call();
      case Op::loop:
        return check_loop();
      case Op::branch:
        return check_branch();
      case Op::result:
        return check_result();
      case Op::copy:
        operands(1, 1);
        expect(n_.shape == in_[0]->shape, "the shape changes");
        return keeps_dtype();
    }
  }

 private:
  void expect(bool holds, const char* rule) const {
    if (holds) return;
    std::string operands;
    for (Value x : in_) operands += "\n  " + print(*x);
    fail<InternalError>("invalid node: {}\n  {}{}{}", rule, print(n_), in_.empty() ? "" : "\nwhere",
                        operands);
  }

  void operands(size_t least, size_t most) const {
    expect(in_.size() >= least && in_.size() <= most, "the number of operands is wrong");
  }

  void keeps_dtype() const { expect(n_.dtype == in_[0]->dtype, "the dtype changes"); }

  void index_over(const Shape& shape, size_t entries) const {
    expect(n_.index.size() == entries, "the index has the wrong number of entries");
    Index axes = axes_of(shape);
    for (Expr e : n_.index)
      for (Expr leaf : e.leaves())
        expect(!leaf.has_variables() || contains(axes, leaf), "the index has a foreign variable");
  }

  void check_cast() const {
    operands(1, 1);
    expect(n_.shape == in_[0]->shape, "the shape changes");
    if (n_.fn == Fn::none)
      return expect(n_.exact || is_half(n_.dtype), "only a rounding to 16 bits may be dropped");
    expect(n_.quantizes() && in_[0]->dtype == DType::f32 &&
               (is_quantized(n_.dtype) || n_.dtype == DType::u8),
           "it quantizes float32 to i8, u8 or e4m3");
  }

  void check_map() const {
    Fn fn = n_.fn;
    expect(fn != Fn::none && !is_arg_reduction(fn), "the function is not pointwise");
    operands(arity(fn), arity(fn));
    DType type = in_.back()->dtype;
    for (size_t k = 0; k < in_.size(); ++k) {
      expect(in_[k]->shape == n_.shape, "the shapes differ");
      expect(in_[k]->dtype == (fn == Fn::select && k == 0 ? DType::b8 : type), "the dtypes differ");
    }
    const DType result = is_comparison(fn) ? DType::b8 : fn == Fn::bitcast ? same_bits(type) : type;
    expect(n_.dtype == result, "the result's dtype is wrong");
    expect(fn != Fn::bitcast || byte_size(type) >= 4, "a bitcast takes 32 or 64 bits");
    expect(fn == Fn::select || type == compute_type(type), "nothing computes in 16-bit floats");
    if (fn <= Fn::round || (fn >= Fn::pow && fn <= Fn::nextafter))
      expect(is_float(type), "the function takes floats");
    if (fn == Fn::bit_not || (fn >= Fn::bit_and && fn <= Fn::shr))
      expect(!is_float(type), "the function takes no floats");
  }

  void check_concat() const {
    operands(1, SIZE_MAX);
    expect(n_.axes.size() == 1 && are_distinct_axes(n_.axes, n_.rank()), "the axis is invalid");
    int64_t axis = n_.axes[0];
    Expr total = 0;
    for (Value part : in_) {
      expect(part->dtype == n_.dtype && part->rank() == n_.rank(), "the parts' types differ");
      for (int k = 0; k < n_.rank(); ++k)
        expect(k == axis || part->shape[k] == n_.shape[k], "the parts' shapes differ");
      total = total + part->shape[axis];
    }
    expect(total == n_.shape[axis], "the length is not that of the parts");
  }

  void check_positions(size_t first, const Shape& shape) const {
    operands(first + n_.axes.size(), first + n_.axes.size());
    keeps_dtype();
    index_over(shape, in_[0]->rank());
    expect(are_distinct_axes(n_.axes, in_[0]->rank()), "the axes are invalid");
    for (size_t k = first; k < in_.size(); ++k)
      expect(in_[k]->dtype == DType::i64 && in_[k]->shape == shape, "positions are ill-typed");
  }

  void check_reduction() const {
    operands(1, 1);
    bool reduces = n_.op == Op::reduce, gives_position = reduces && is_arg_reduction(n_.fn);
    expect(is_combiner(n_.fn) || gives_position, "the function does not combine");
    expect(are_distinct_axes(n_.axes, in_[0]->rank()) && (reduces || n_.axes.size() == 1),
           "the axes are invalid");
    Shape shape = in_[0]->shape;
    for (int64_t axis : n_.axes)
      if (reduces) shape[axis] = 1;
    expect(n_.shape == shape, "the result's shape is wrong");
    expect(n_.dtype == (gives_position ? DType::i64 : in_[0]->dtype),
           "the result's dtype is wrong");
    expect(in_[0]->dtype == compute_type(in_[0]->dtype), "nothing computes in 16-bit floats");
  }

  void check_contraction(int rank) const {
    Value x = n_.operand(Role::x), w = n_.operand(Role::w);
    expect(!n_.gaps || (n_.op == Op::conv && is_float(w->dtype)),
           "only the float filters of a conv have gaps");
    expect(rank >= 3 && n_.rank() == rank && x->rank() == rank && w->rank() == rank,
           "the ranks are wrong");
    const DType type = x->dtype, sum = compute_type(n_.dtype);
    expect(is_quantized(type)
               ? !is_float8(n_.dtype) && (sum == DType::f32 ||
                                          (type == DType::i8 && (sum == type || sum == DType::i32)))
               : !is_float8(type) && (n_.dtype == type || n_.dtype == compute_type(type)),
           "the result's dtype is wrong");
    for (Value by_column : {n_.operand(Role::bias), n_.operand(Role::scale)})
      expect(!by_column || (by_column->dtype == sum && by_column->shape == Shape{n_.shape.back()}),
             "the bias or scale is ill-typed");
    if (w->dtype != type) check_quantized_weights(x, w);
    if (n_.operand(Role::group_scales)) check_group_scales(x, w, n_.shape[2]);
    if (n_.operand(Role::sparse_values)) check_sparse_form(x, w);
  }

  void check_quantized_weights(Value x, Value w) const {
    expect(n_.op == Op::matmul && (is_half(x->dtype) || x->dtype == DType::f32) && !n_.sparse &&
               (is_quantized(w->dtype) || w->dtype == DType::u8),
           "the dtypes differ");
    expect(n_.shape[0] == 1 && numel(w->shape).constant().value_or(0) > 0,
           "quantized weights are one matrix of a fixed size");
  }

  void check_group_scales(Value x, Value w, Expr columns) const {
    Value scales = n_.operand(Role::group_scales);
    const Shape& shape = scales->shape;
    expect(w->dtype != x->dtype, "only quantized weights have group scales");
    expect(scales->dtype == x->dtype && shape.size() == 3 && shape[0] == columns &&
               shape[1].constant().value_or(0) > 0 && x->shape[2] % shape[1] == 0 &&
               (shape[2] == 1 || shape[2] == 2),
           "the groups are ill-typed");
  }

  void check_sparse_form(Value x, Value w) const {
    Value values = n_.operand(Role::sparse_values), positions = n_.operand(Role::sparse_positions);
    const Expr columns = n_.shape.back(), depth = depth_of(n_.op, w->shape);
    expect(n_.sparse && is_half(x->dtype) && has_sparse_form(columns, depth) &&
               n_.window.groups == 1 && (n_.op == Op::conv || n_.shape[0] == 1) &&
               values->dtype == x->dtype && values->shape == Shape{columns, depth / 2} &&
               positions->dtype == DType::i32 && positions->shape == Shape{columns * depth / 32},
           "the sparse form is ill-typed");
  }

  void check_matmul() const {
    check_contraction(3);
    Value x = n_.operand(Role::x), w = n_.operand(Role::w);
    expect(x->shape[0] == w->shape[0] &&
               x->shape[2] == w->shape[2] * weights_per_element(x->dtype, w->dtype) &&
               n_.shape == Shape{x->shape[0], x->shape[1], w->shape[1]},
           "the shapes differ");
  }

  void check_grouped_matmul() const {
    Value x = n_.operand(Role::x), w = n_.operand(Role::w), offsets = n_.operand(Role::offsets);
    expect(x->rank() == 3 && w->rank() >= 3, "the ranks are wrong");
    Value scales = n_.operand(Role::group_scales);
    expect((is_half(x->dtype) || x->dtype == DType::f32) &&
               (scales ? is_quantized(w->dtype) || w->dtype == DType::u8 : w->dtype == x->dtype) &&
               (n_.dtype == x->dtype || n_.dtype == DType::f32) && offsets->dtype == DType::i32,
           "the dtypes are wrong");
    const Expr columns = numel({w->shape.begin() + 1, w->shape.end() - 1});
    expect(x->shape[0] == 1 &&
               x->shape[2] == w->shape.back() * weights_per_element(x->dtype, w->dtype) &&
               offsets->shape == Shape{w->shape[0]} && n_.shape == Shape{1, x->shape[1], columns},
           "the shapes differ");
    expect(provably_le(1, w->shape[0]) && provably_le(1, w->shape.back()),
           "there may be no group, or nothing to sum");
    expect(!n_.gaps && !n_.sparse && n_.window == Window(), "an attribute is of another op");
    if (!scales) return;
    check_group_scales(x, w, w->shape[0] * columns);
    expect(numel(w->shape).constant().value_or(0) > 0 && x->shape[2] / scales->shape[1] % 32 == 0,
           "quantized weights have a fixed size, and groups of 32 or more");
  }

  void check_conv() const {
    const Window& window = n_.window;
    size_t spatial = window.stride.size();
    check_contraction(spatial + 2);
    auto positive = [](const Ints& all) {
      return std::ranges::all_of(all, [](int64_t v) { return v > 0; });
    };
    expect(window.padding.size() == spatial && window.dilation.size() == spatial &&
               positive(window.stride) && positive(window.dilation) && window.groups > 0,
           "the window is invalid");
    const Shape &x = n_.operand(Role::x)->shape, &w = n_.operand(Role::w)->shape;
    expect(x.back() == w.back() * window.groups && n_.shape[0] == x[0] && n_.shape.back() == w[0],
           "the shapes differ");
  }

  void check_attention() const {
    for (Value x : in_) expect(x->rank() == 4, "the ranks are wrong");
    for (Role role : {Role::query, Role::key, Role::value})
      expect(is_float(n_.dtype) && !is_float8(n_.dtype) && n_.operand(role)->dtype == n_.dtype,
             "the dtypes differ");
    const Shape &q = n_.operand(Role::query)->shape, &k = n_.operand(Role::key)->shape,
                &v = n_.operand(Role::value)->shape;
    expect(k == Shape{q[0], v[1], v[2], q[3]} && v[0] == q[0] &&
               n_.shape == Shape{q[0], q[1], q[2], v[3]},
           "the shapes differ");
    if (q[1].constant() && k[1].constant())
      expect(q[1] % k[1] == 0, "the key heads do not divide the query heads");
    if (Value mask = n_.operand(Role::mask))
      expect(mask->shape == Shape{q[0], q[1], q[2], k[2]} &&
                 (!is_integer(mask->dtype) || mask->dtype == DType::i32),
             "the mask is ill-typed");
    if (Value spans = n_.operand(Role::spans))
      expect(spans->shape == Shape{q[0], q[1], q[2], 3} && spans->dtype == DType::i32,
             "the spans are ill-typed");
    if (Value sinks = n_.operand(Role::sinks))
      expect(sinks->shape == Shape{q[0], q[1], q[2], 1} && sinks->dtype == DType::f32,
             "the sinks are ill-typed");
    expect(n_.cap == 0 || (n_.cap > 0 && std::isnormal(static_cast<float>(n_.cap))),
           "the cap is not a positive number");
  }

  void check_recurrence() const {
    Value x = n_.operand(Role::x), w = n_.operand(Role::w), state = n_.operand(Role::state);
    expect(x->rank() == 4 && n_.rank() == 4, "the ranks are wrong");
    const DType type = n_.dtype;
    expect((is_half(type) || is_real(type)) && x->dtype == type && state->dtype == type &&
               (w->dtype == type || (type == DType::f32 && is_half(w->dtype))),
           "the dtypes are wrong");
    const Expr batch = n_.shape[1], directions = n_.shape[2], units = n_.shape[3];
    const Expr gates = units * gates_of(n_.cell), parts = n_.cell == Cell::lstm ? 2 : 1;
    expect(directions == 1 || directions == 2, "there are one or two directions");
    expect(x->shape == Shape{n_.shape[0] - parts + 1, batch, directions, gates} &&
               w->shape == Shape{directions, gates, units} &&
               state->shape == Shape{parts, batch, directions, units},
           "the shapes differ");
    expect(x->shape[0] != 0, "there is no step");
    if (Value bias = n_.operand(Role::bias))
      expect(n_.cell == Cell::gru && bias->dtype == compute_type(type) &&
                 bias->shape == Shape{directions, units},
             "the bias is ill-typed");
  }

  void check_sort() const {
    operands(1, 1);
    expect(n_.axes.size() == 1 && are_distinct_axes(n_.axes, in_[0]->rank()) &&
               n_.rank() == in_[0]->rank(),
           "the axis is invalid");
    Shape shape = n_.shape;
    const Expr count = std::exchange(shape[n_.axes[0]], in_[0]->shape[n_.axes[0]]);
    expect(
        shape == in_[0]->shape && !provably_lt(shape[n_.axes[0]], count) && n_.dtype == DType::i64,
        "the result's type is wrong");
    expect(n_.fn == Fn::min || n_.fn == Fn::max, "the order is by min or max");
  }

  void check_user_kernel() const {
    index_over({}, n_.index.size());
    expect(UserLaunch<Expr>::is_complete(n_.index), "the launch is incomplete");
    const UserLaunch launch(n_.index);
    for (const auto& parameter : launch.parameters)
      expect(provably_le(parameter.tensor, std::ssize(in_)), "a parameter is of no operand");
    expect(n_.rank() == 1 && std::ranges::all_of(in_, [](Value x) { return x->rank() == 1; }),
           "the tensors are not flat");
    expect(
        !n_.calls<UserKernel>()->starts_from_last || (!in_.empty() && has_type_of(in_.back(), &n_)),
        "the initial value is not like the result");
  }

  void check_call() const {
    if (is_user_kernel(n_)) return check_user_kernel();
    operands(1, 1);
    Value x = in_[0];
    if (is_collective(n_))
      return expect(x->rank() == 1 && n_.rank() == 1 && x->dtype == n_.dtype,
                    "the tensors are not flat");
    if (n_.calls<Fft>())
      return expect(x->rank() == 3 && holds_pairs(x) && has_type_of(x, &n_), "the types are wrong");
    expect(n_.rank() == 1 && n_.dtype == DType::b8 && x->shape == Shape{n_.shape[0], 4} &&
               is_real(x->dtype),
           "the types are wrong");
  }

  void check_bodies() const {
    Values parameters;
    for (const auto& body : n_.bodies)
      parameters = joined(joined(parameters, body->inputs), body->weights);
    operands(parameters.size(), parameters.size());
    for (size_t k = 0; k < in_.size(); ++k) {
      Value inside = parameters[k];
      const bool lies_alike = inside->op == Op::input
                                  ? inside->axes.empty()
                                  : in_[k]->op == Op::weight && in_[k]->axes == inside->axes;
      expect(has_type_of(in_[k], inside) && inside->index.empty() && lies_alike,
             "an operand does not fit its body");
    }
    for (const auto& body : n_.bodies)
      for (const auto& node : body->nodes)
        expect(node->op != Op::seed && !is_collective(*node),
               "a body draws a seed or holds a collective");
    expect(n_.rank() == 0, "it has no shape");
    index_over({}, n_.index.size());
  }

  void check_loop() const {
    check_bodies();
    const Graph& body = *n_.bodies[0];
    expect(body.outputs.empty(), "a loop's body has only updates");
    for (size_t k = 0; k < body.updates.size(); ++k)
      expect(k < body.inputs.size() && body.updates[k].input == body.inputs[k],
             "the carried values come first");
    expect(n_.index.size() <= 1 && n_.axes.size() <= 1 && n_.index.size() + n_.axes.size() > 0 &&
               are_distinct_axes(n_.axes, static_cast<int>(body.updates.size())),
           "it has a count, a condition or both");
    for (int64_t k : n_.axes)
      expect(in_[k]->dtype == DType::b8 && in_[k]->rank() == 0, "the condition is a 0-d b8");
  }

  void check_branch() const {
    check_bodies();
    expect(!n_.index.empty() && std::ranges::all_of(symbols_defined_by(n_), is_symbol),
           "it has a condition, and then symbols");
    const size_t outputs = n_.bodies[0]->outputs.size(), sizes = n_.index.size() - 1;
    for (const auto& body : n_.bodies) {
      expect(body->updates.empty() && body->outputs.size() == outputs && outputs >= sizes,
             "the bodies' outputs differ");
      for (size_t k = 0; k < outputs; ++k)
        expect(body->outputs[k].is_size == (k >= outputs - sizes) && body->outputs[k].order.empty(),
               "the bodies give tensors, and then a size for each symbol");
    }
  }

  void check_result() const {
    operands(1, 1);
    const Node& control = *in_[0];
    for (const auto& body : control.bodies) {
      const size_t sizes = symbols_defined_by(control).size();
      const size_t tensors = body->updates.size() + body->outputs.size() - sizes;
      expect(n_.axes.size() == 1 && are_distinct_axes(n_.axes, static_cast<int>(tensors)),
             "there is no such result");
      Value x = control.op == Op::loop ? body->inputs[n_.axes[0]] : body->outputs[n_.axes[0]].value;
      Shape shape = n_.shape;
      for (size_t k = 0; k < sizes; ++k)
        std::ranges::replace(shape, control.index[k + 1],
                             body->outputs[tensors + k].value->index[0]);
      expect(n_.dtype == x->dtype && shape == x->shape,
             "the type is not that of the body's result");
    }
  }

  const Node& n_;
  const Values& in_;
};

}  // namespace

void verify(const Node& node) { NodeChecker(node).check(); }

void verify(const Graph& graph) {
  auto precedes = [&](Value x, size_t end) {
    return x && static_cast<size_t>(x->id) < end && graph.nodes[x->id].get() == x;
  };
  auto is_a = [&](Value x, Op op) { return precedes(x, graph.nodes.size()) && x->op == op; };

  std::map<std::string, Expr> symbols;
  std::unordered_set<Expr> used;
  size_t parameters = 0;
  for (size_t id = 0; id < graph.nodes.size(); ++id) {
    const Node& node = *graph.nodes[id];
    ensure(node.id == id, "node {} has the id {}", id, node.id);
    for (Value x : node.in) ensure(precedes(x, id), "%{} reads a value not defined before it", id);
    verify(node);
    for (Expr symbol : symbols_defined_by(node))
      ensure(!used.contains(symbol), "{} is used before %{} reads it", symbol, id);
    for (Expr symbol : symbols_of(node)) {
      used.insert(symbol);
      const std::string& name = symbol.atom()->name;
      ensure(symbols.try_emplace(name, symbol).first->second == symbol,
             "two symbols are named '{}'", name);
    }
    parameters += node.op == Op::input || node.op == Op::weight;
  }

  for (Value x : graph.inputs) ensure(is_a(x, Op::input), "a listed input is none");
  for (Value x : graph.stride_sensitive) ensure(is_a(x, Op::input), "a listed input is none");
  for (Value x : graph.weights) ensure(is_a(x, Op::weight), "a listed weight is none");
  for (Value x : graph.complex)
    ensure((is_a(x, Op::input) || is_a(x, Op::weight)) && holds_pairs(x),
           "a complex tensor is none");
  ensure(parameters == graph.inputs.size() + graph.weights.size(),
         "an input or weight is not listed once");
  for (const Output& output : graph.outputs) {
    ensure(precedes(output.value, graph.nodes.size()), "an output is not in the graph");
    ensure(is_order(output.order, output.value->rank()), "an output's order is no permutation");
    ensure(output.value->bodies.empty(), "an output is no tensor");
    ensure(!output.is_complex || holds_pairs(output.value), "a complex output holds no pairs");
    ensure(!output.is_size || (output.value->op == Op::index && output.value->rank() == 0),
           "a size output is no 0-d index");
  }
  for (auto [input, value] : graph.updates)
    ensure(is_a(input, Op::input) && precedes(value, graph.nodes.size()) &&
               input->dtype == value->dtype && input->shape == value->shape,
           "an update does not fit its input");
  for (const Requirement& requirement : graph.requirements)
    ensure(!requirement.margin.has_variables(), "a requirement has a variable");
}

}  // namespace kiln
