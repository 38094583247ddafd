#include "aten/lowering.h"

#include "aten/families.h"

namespace kiln::aten {
namespace {

Ints order_unless_row_major(const Meta& meta) {
  const Ints order = meta.order();
  const bool is_row_major = meta.is_dense_in(sequence(0, std::ssize(order)));
  return is_row_major || !meta.is_dense_in(order) ? Ints{} : order;
}

// A view with gaps is returned without them, but later ops still take their layout from its order.
Ints order_of_result(const Meta& meta) {
  for (size_t k = 0; k < meta.sizes.size(); k++)
    if (meta.sizes[k] > 1 && meta.strides[k] == 0) return {};
  const Ints order = meta.order();
  Ints long_axes = order;
  std::erase_if(long_axes, [&](int64_t axis) { return meta.sizes[axis] == 1; });
  return contains(meta.sizes, 0) || std::ranges::is_sorted(long_axes) ? Ints{} : order;
}

// A complex tensor as the real one that holds its parts along a last axis.
Meta as_pairs(Meta meta) {
  if (!std::exchange(meta.is_complex, false)) return meta;
  for (int64_t& stride : meta.strides) stride *= 2;
  meta.sizes.push_back(2);
  meta.strides.push_back(1);
  meta.offset *= 2;
  return meta;
}

Arg declared(const Tensor& tensor, const Meta& meta) {
  if (!meta.is_complex) return tensor;
  Complex z = pairs_as_complex(tensor);
  z.real.set_meta(meta);
  z.imag.set_meta(meta);
  return z;
}

// Calls `f` on each tensor in `x` and each of its axes whose size is symbolic, and was traced as 1.
void for_traced_ones(Arg& x, const std::function<void(Tensor&, int64_t axis)>& f) {
  if (auto* items = x.get<Args>())
    for (Arg& item : *items) for_traced_ones(item, f);
  auto* tensor = x.get<Tensor>();
  for (int64_t axis = 0; tensor && axis < std::ssize(tensor->meta().sizes); ++axis)
    if (tensor->meta().sizes[axis] == 1 && !tensor->shape()[axis].constant()) f(*tensor, axis);
}

// A rule takes a symbolic size to equal those that it meets. If the traced call belies that, the
// size was broadcast, and has to stay 1.
Arg apply(const Rule& rule, Call& c) {
  bool has_ones = false;
  for (Arg& x : c.args) for_traced_ones(x, [&](Tensor&, int64_t) { has_ones = true; });
  if (!has_ones) return rule(c);
  std::vector<Requirement>& all = c.builder().graph().requirements;
  const size_t earlier = all.size();
  auto fails = [&](const Requirement& r) {
    return c.context.traced.knows(r.margin) && c.context.traced(r.margin) < 0;
  };
  try {
    Arg result = rule(c);
    if (std::ranges::none_of(std::span(all).subspan(earlier), fails)) return result;
  } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the second try reports it.
  }
  all.resize(earlier);
  for (Arg& x : c.args)
    for_traced_ones(x, [&](Tensor& tensor, int64_t axis) {
      c.builder().require_equal(tensor.shape()[axis], 1, "a size that was broadcast stays 1");
      tensor = tensor.slice(axis, 0, 1);
    });
  return rule(c);
}

// An `out` argument without memory, which eager resizes. The graph goes on with the result.
bool is_blank(const Arg& target) {
  if (!target.is_tensor()) return false;
  const Storage& storage = target.tensor().storage();
  return is_empty(storage.value.shape()) && !storage.input;
}

void write(const Arg& target, const Arg& result) {
  if (const auto* z = target.get<Complex>()) {
    const auto* parts = result.get<Complex>();
    if (!parts) fail<Unsupported>("it writes a real result to a complex tensor");
    const Complex whole = make_complex(parts->real.read(), parts->imag.read());
    return write(complex_as_pairs(*z), complex_as_pairs(whole));
  }
  const Tensor& tensor = target.tensor();
  const Val value = result.val();
  if (value.rank() != tensor.rank() || is_empty(value.shape()) != is_empty(tensor.shape()))
    fail<Unsupported>("it resizes the tensor that it writes to");
  tensor.write(value.narrow(tensor.dtype()));
}

}  // namespace

const Rules& rules() {
  static const Rules all = [] {
    Rules table;
    for (auto add_family :
         {add_activations, add_attention,   add_collectives,  add_convolutions, add_creation,
          add_fourier,     add_indexing,    add_linalg,       add_matmuls,      add_memory,
          add_norms,       add_numbers,     add_pointwise,    add_pooling,      add_quantization,
          add_random,      add_rearranging, add_recurrent,    add_reductions,   add_resizing,
          add_sorting,     add_special,     add_user_kernels, add_views,        add_vision})
      add_family(table);
    return table;
  }();
  return all;
}

bool has_rule(const std::string& op) { return rules().find(op) || complex_rules().find(op); }

Lowering::Lowering(Options options) { context_.options = options; }

Arg Lowering::input(const std::string& name, const Meta& meta, const Shape& shape) {
  Builder& b = context_.builder;
  const Meta stored = as_pairs(meta);
  const Value node = b.input(name, meta.dtype, meta.is_complex ? joined(shape, {2}) : shape,
                             order_unless_row_major(stored));
  if (meta.is_complex) b.graph().complex.push_back(node);
  Tensor& tensor = inputs_.emplace_back(Val(b, node));
  tensor.set_meta(stored);
  tensor.storage().input = node;
  return declared(tensor, meta);
}

Arg Lowering::weight(const std::string& name, const Meta& meta, bool as_it_lies) {
  Builder& b = context_.builder;
  const Meta stored = as_pairs(meta);
  const Shape shape(stored.sizes.begin(), stored.sizes.end());
  const Ints order = as_it_lies ? order_unless_row_major(stored) : Ints{};
  Tensor tensor(Val(b, b.weight(name, meta.dtype, shape, order)));
  if (meta.is_complex) b.graph().complex.push_back(tensor.read().node());
  tensor.set_meta(stored);
  return declared(tensor, meta);
}

Arg Lowering::size_input(const std::string& name, Expr size) {
  context_.builder.size_input(name, size);
  return size;
}

void Lowering::set_origin(Origin origin) {
  context_.builder.set_origin(std::make_shared<const Origin>(std::move(origin)));
}

Arg Lowering::call(const std::string& op, std::vector<std::string> names, Args args,
                   const std::vector<std::string>& targets, std::vector<Meta> expected) {
  Call c{context_, op, std::move(names), std::move(args), std::move(expected)};
  const bool is_complex = involves_complex(c);
  const Rule* rule = (is_complex ? complex_rules() : rules()).find(op);
  if (!rule)
    fail<Unsupported>("{} of {} numbers has no lowering", op, is_complex ? "complex" : "real");
  if (involves_float8(c) && !takes_float8(op))
    fail<Unsupported>("{} of float8 has no lowering", op);
  try {
    Arg result = apply(*rule, c);
    if (targets.empty()) return check(std::move(result), c.expected);

    Args results = result.list();
    if (results.size() != targets.size()) fail<Unsupported>("not all its results are supported");
    for (size_t k = 0; k < targets.size(); ++k) {
      const Arg& target = c[targets[k]];
      if (targets[k] != c.names[0] && is_blank(target)) continue;
      write(target, results[k]);
      results[k] = target;
    }
    return check(result.is_list() ? Arg(results) : results[0], c.expected);
  } catch (const InputError& error) {
    // The sizes break a rule of ours, which eager does not have.
    throw Unsupported(error.what());
  }
}

Arg Lowering::control(Args args, const std::vector<Meta>& expected,
                      const std::function<Args(const Call&)>& rule) {
  try {
    return check(rule({context_, "", {}, std::move(args), expected}), expected);
  } catch (const InputError& error) {
    throw Unsupported(error.what());
  }
}

Arg Lowering::check(Arg result, const std::vector<Meta>& expected) const {
  std::span<const Meta> rest = expected;
  conform(result, rest);
  return result;
}

void Lowering::conform(Arg& result, std::span<const Meta>& expected) const {
  if (auto* items = result.get<Arg::List>()) {
    for (Arg& item : *items) conform(item, expected);
    return;
  }
  auto* z = result.get<Complex>();
  if (!z && !result.is_tensor()) return;
  if (expected.empty() || expected[0].is_complex != (z != nullptr))
    fail<Unsupported>("PyTorch gives another kind of result here");
  if (z && &z->real.storage() != &z->imag.storage()) {
    const Tensor real = z->real;
    *z = make_complex(real.read(), z->imag.read());
    for (Tensor* part : {&z->real, &z->imag}) part->succeed(real);
  }
  conform(z ? z->real : *result.get<Tensor>(), expected[0]);
  if (z) conform(z->imag, expected[0]);
  expected = expected.subspan(1);
}

void Lowering::conform(Tensor& tensor, const Meta& meta) const {
  if (tensor.dtype() != meta.dtype && tensor.dtype() == compute_type(meta.dtype))
    tensor = Tensor(tensor.read().narrow(meta.dtype));
  const Shape& shape = tensor.shape();
  bool fits = tensor.dtype() == meta.dtype && shape.size() == meta.sizes.size();
  for (size_t k = 0; fits && !meta.depends_on_data && k < shape.size(); ++k)
    fits = !context_.traced.knows(shape[k]) || context_.traced(shape[k]) == meta.sizes[k];
  if (!fits)
    fail<Unsupported>("PyTorch gives {} {} here, and Kiln's rule {} [{}]", long_name(meta.dtype),
                      meta.sizes, long_name(tensor.dtype()), fmt::join(shape, ", "));
  tensor.set_meta(meta);
}

void Lowering::require(Expr margin, const std::string& reason) {
  context_.builder.require_le(0, margin, reason);
}

void Lowering::require_traced_size(const Arg& result, int axis, Expr traced) {
  const auto* z = result.get<Complex>();
  if (!z && !result.is_tensor()) return;
  const Expr own = (z ? z->real : result.tensor()).shape().at(axis);
  if (own == traced) return;
  Expr margin = min(own - traced, traced - own);
  for (Expr symbol : (own - traced).leaves()) margin = max(margin, 1 - symbol);
  require(margin, fmt::format("the model was traced assuming that {} is {}", own, traced));
}

void Lowering::adopt_assumptions(Lowering& other) {
  for (const Requirement& r : other.context_.builder.graph().requirements)
    if (r.is_assumption() && context_.traced.knows(r.margin)) require(r.margin, r.reason);
}

void Lowering::output(const Arg& result, bool with_eager_strides) {
  Builder& b = context_.builder;
  Output output;
  if (result.get<Expr>() || result.get<int64_t>()) {
    output = {.value = b.index(result.size()), .is_size = true};
  } else if (const auto* z = result.get<Complex>()) {
    output.value = complex_as_pairs(*z).read().node();
    output.is_complex = true;
    if (with_eager_strides) output.order = order_of_result(as_pairs(z->real.meta()));
  } else if (result.is_tensor()) {
    output.value = result.val().node();
    if (with_eager_strides) output.order = order_of_result(result.tensor().meta());
  } else {
    fail<Unsupported>("an engine returns only tensors and ints");
  }
  b.graph().outputs.push_back(output);
}

Graph Lowering::finish() {
  Graph& graph = context_.builder.graph();
  for (const Tensor& tensor : inputs_) {
    const Storage& s = tensor.storage();
    const Value last = tensor.read().node();
    if (s.is_written) graph.updates.push_back({s.input, last});
    if (contains(graph.stride_sensitive, s.input) && !s.meta.is_dense_in(s.meta.order()))
      fail<Unsupported>("a write depends on the strides of '{}', which is not dense",
                        s.input->name);
  }
  return context_.builder.finish();
}

}  // namespace kiln::aten
