// Lets float32 contractions take 16-bit operands. Sums and all other arithmetic stay float32, and
// so do the graph's inputs and outputs. Passes cannot see values, so safety is judged by what a
// number is made from and used for.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kMinDepth = 8;  // Below this a matmul transforms coordinates, and gains nothing.

bool only_moves(Value x) { return x->op == Op::view || x->op == Op::pad || x->op == Op::concat; }

// The operands that a contraction or attention multiplies.
Values factors_of(Value x) {
  if (x->op == Op::recurrence) return {x->operand(Role::w)};
  if (x->op != Op::attention) return {x->operand(Role::x), x->operand(Role::w)};
  return {x->operand(Role::query), x->operand(Role::key), x->operand(Role::value)};
}

// Whether x needs its operand to a fixed number of decimal places, however large that operand is.
bool needs_all_digits(Value x) {
  if (x->op == Op::cast) return is_integer(x->dtype) && !x->quantizes();
  if (x->op == Op::call) return x->calls<Nms>();
  return takes_angle(x) || x->is(Fn::rem) ||
         (x->op == Op::map && x->fn >= Fn::floor && x->fn <= Fn::round);
}

bool is_any_of(Value x, std::initializer_list<Fn> fns) {
  return std::ranges::any_of(fns, [&](Fn fn) { return x->is(fn); });
}

// Its result is of the same order of magnitude as one of its operands.
bool keeps_magnitude(Value x) {
  return only_moves(x) || x->op == Op::cast || x->op == Op::reduce || x->op == Op::scan ||
         x->op == Op::gather ||
         is_any_of(x, {Fn::add, Fn::sub, Fn::neg, Fn::abs, Fn::min, Fn::max, Fn::select});
}

// A square or a higher power, unless it is an activation: Snake, or a squared ReLU.
bool is_energy(Value x) {
  if (!x->is(Fn::mul) && !x->is(Fn::pow)) return false;
  const Element base = look_through(whole(x->in[0]));
  if (is_any_of(base.source, {Fn::sin, Fn::cos, Fn::tanh, Fn::sigmoid, Fn::max})) return false;
  if (x->is(Fn::mul)) return base == look_through(whole(x->in[1]));
  return constant_of(x->in[1]) && constant_of(x->in[1])->real() > 1;
}

// By node id: Fourier transforms and energies, until a logarithm or a norm compresses them. They
// span more orders of magnitude than float16 has.
std::vector<bool> find_spectra(const Graph& graph, const std::vector<bool>& from_weights) {
  std::vector<bool> spectra(graph.nodes.size());
  auto is_spectrum = [&](Value v) -> bool { return spectra[v->id]; };
  auto normalizes = [&](Value v) {
    v = look_through(whole(v)).source;
    return is_any_of(v, {Fn::rsqrt, Fn::div}) && is_spectrum(v->in.back());
  };
  auto passes_on = [&](Value x) {
    if (x->is(Fn::mul)) return std::ranges::none_of(x->in, normalizes);
    if (x->is(Fn::div) || x->is(Fn::pow)) return !is_spectrum(x->in[1]);
    if (is_contraction(x) || x->op == Op::grouped_matmul)
      return !x->operand(Role::bias);  // A bank of filters.
    return keeps_magnitude(x) || x->is(Fn::sqrt);
  };
  for (const auto& node : graph.nodes) {
    Value x = node.get();
    if (!is_float(x->dtype) || from_weights[x->id]) continue;
    spectra[x->id] = x->calls<Fft>() || is_energy(x) ||
                     (std::ranges::any_of(x->in, is_spectrum) && passes_on(x));
  }
  return spectra;
}

// By node id: what a logarithm is taken of. Its small elements count as much as its large ones.
std::vector<bool> find_levels(const Graph& graph, const std::vector<bool>& spectra) {
  std::vector<bool> levels(graph.nodes.size());
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    Value x = graph.nodes[id].get();
    const bool passes_on =
        keeps_magnitude(x) || is_any_of(x, {Fn::mul, Fn::div, Fn::sqrt, Fn::pow}) || spectra[id];
    if (!is_any_of(x, {Fn::log, Fn::log2, Fn::log10, Fn::log1p}) && !(levels[id] && passes_on))
      continue;
    for (Value v : x->in)
      if (is_float(v->dtype)) levels[v->id] = true;
  }
  return levels;
}

// Counts, positions and exponentials may exceed the range of float16, until something scales them.
bool may_be_large(Value x, const std::vector<bool>& large) {
  if (x->op == Op::cast && is_integer(x->in[0]->dtype)) return byte_size(x->in[0]->dtype) > 1;
  if (x->op == Op::constant)
    return std::isfinite(x->value.real()) && std::abs(x->value.real()) > 6e4;
  if (is_any_of(x, {Fn::exp, Fn::exp2, Fn::sinh, Fn::cosh})) return true;
  const bool keeps_size = only_moves(x) || x->op == Op::cast || x->op == Op::scan ||
                          is_any_of(x, {Fn::add, Fn::sub, Fn::neg});
  return keeps_size && std::ranges::any_of(x->in, [&](Value v) { return large[v->id]; });
}

// By node id: values that 16-bit floats may lack the range for.
std::vector<bool> find_range_sensitive(const Graph& graph, const std::vector<bool>& spectra) {
  std::vector<bool> large(graph.nodes.size());
  for (const auto& node : graph.nodes) large[node->id] = may_be_large(node.get(), large);
  for (size_t id = 0; id < large.size(); id++) large[id] = large[id] || spectra[id];
  return large;
}

// By node id: floats that feed an op which needs all their digits, back to the nearest contraction.
std::vector<bool> find_digit_sensitive(const Graph& graph) {
  std::vector<bool> precise(graph.nodes.size());
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    Value x = graph.nodes[id].get();
    if (sums_products(x) || !(precise[id] || needs_all_digits(x))) continue;
    for (Value v : x->in)
      if (is_float(v->dtype)) precise[v->id] = true;
  }
  return precise;
}

// By node id: values that are output or go to a `full_precision` contraction, as they are.
std::vector<bool> find_float32_results(const Graph& graph) {
  std::vector<bool> kept(graph.nodes.size());
  for (const Output& output : graph.outputs) kept[output.value->id] = true;
  for (const Update& update : graph.updates) kept[update.value->id] = true;
  for (size_t id = graph.nodes.size(); id-- > 0;) {
    Value x = graph.nodes[id].get();
    if (sums_products(x) && x->full_precision)
      for (Value v : factors_of(x)) kept[v->id] = true;
    if (only_moves(x) && kept[id])
      for (Value v : x->in) kept[v->id] = true;
  }
  return kept;
}

bool gains_from_lowering(Value x) {
  return x->dtype == DType::f32 && !is_half(factors_of(x)[0]->dtype) &&
         (x->op != Op::matmul || !provably_lt(x->operand(Role::x)->shape[2], kMinDepth));
}

class Lowerer {
 public:
  Lowerer(const Graph& graph, DType half)
      : half_(half),
        lowered_(graph.nodes.size()),
        stored_narrow_(graph.nodes.size()),
        stays_float32_(find_float32_results(graph)) {
    const std::vector<bool> from_weights = depends_only_on_weights(graph);
    const std::vector<bool> spectra = find_spectra(graph, from_weights);
    const std::vector<bool> levels = find_levels(graph, spectra);
    const std::vector<bool> needs_range = find_range_sensitive(graph, spectra);
    const std::vector<bool> needs_digits = find_digit_sensitive(graph);
    auto is_left_alone = [&](size_t id) {
      return from_weights[id] || needs_digits[id] || levels[id];
    };

    for (const auto& node : graph.nodes) {
      Value x = node.get();
      lowered_[x->id] =
          sums_products(x) && gains_from_lowering(x) && !x->full_precision &&
          !is_left_alone(x->id) &&
          std::ranges::none_of(factors_of(x), [&](Value v) { return needs_range[v->id]; });
    }
    for (size_t id = graph.nodes.size(); id-- > 0;) narrow_operands(graph.nodes[id].get());
    for (size_t id = 0; id < graph.nodes.size(); id++)
      if (stays_float32_[id] || is_left_alone(id)) stored_narrow_[id] = false;
  }

  Value operator()(Rewriter& r, Value old) {
    if (lowered_[old->id]) {
      Node node = *old;
      node.tf32 = false;
      node.in = r[old->in];
      if (old->op == Op::recurrence) {  // Its state stays float32.
        node.set_operand(Role::w, narrowed(r, node.operand(Role::w)));
        return r.add_node(std::move(node));
      }
      for (Role role :
           {Role::x, Role::w, Role::group_scales, Role::query, Role::key, Role::value}) {
        Value factor = node.operand(role);
        if (factor && factor->dtype == DType::f32) node.set_operand(role, narrowed(r, factor));
      }
      // A product of two activations has no bound that training would have kept it under.
      const bool scores = old->op == Op::matmul && old->shape[0] != 1 && !stored_narrow_[old->id];
      if (old->op == Op::attention || !(stays_float32_[old->id] || scores)) node.dtype = half_;
      return r.widen(r.add_node(std::move(node)));
    }
    // What a contraction takes in 16 bits is stored only so, for its other users too.
    if (stored_narrow_[old->id] && old->op == Op::map) return r.widen(r.narrow(r.keep(old), half_));
    return nullptr;
  }

 private:
  // Rounding commutes with ops that only pick elements, so it moves up through them.
  void narrow_operands(Value x) {
    if (lowered_[x->id])
      for (Value v : factors_of(x))
        if (v->dtype == DType::f32) stored_narrow_[v->id] = true;
    const bool picks = only_moves(x) || (x->op == Op::reduce && x->fn == Fn::max);
    if (picks && stored_narrow_[x->id])
      for (Value v : x->in) stored_narrow_[v->id] = true;
  }

  Value narrowed(Builder& b, Value x) {
    if (!only_moves(x)) return simplified(b, b.narrow(x, half_));
    Value& known = narrowed_[x];
    if (known) return known;
    Node node = *x;
    node.dtype = half_;
    return known = b.rebuild(node, mapped(x->in, [&](Value v) { return narrowed(b, v); }));
  }

  DType half_;
  // The vectors are by node id.
  std::vector<bool> lowered_;        // A contraction or attention that gets 16-bit operands.
  std::vector<bool> stored_narrow_;  // A value that is stored in 16 bits.
  std::vector<bool> stays_float32_;
  std::unordered_map<Value, Value> narrowed_;
};

}  // namespace

Graph lower_precision(const Graph& graph, const PassOptions& options) {
  Lowerer lowerer(graph, *options.lower_precision);
  return rewrite(graph, std::ref(lowerer));
}

}  // namespace kiln::passes
