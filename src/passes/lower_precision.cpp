// Lets float32 contractions take 16-bit operands. Sums and all other arithmetic stay float32, and
// so do the graph's inputs and outputs. Passes cannot see values, so safety is judged by what a
// number is made from and used for.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

constexpr int64_t kMinDepth = 8;  // Below this a matmul transforms coordinates, and gains nothing.

bool only_moves(Value x) { return x->op == Op::view || x->op == Op::pad || x->op == Op::concat; }
bool is_heavy(Value x) { return is_contraction(x) || x->op == Op::attention; }

// Needs its operand to a fixed number of places, however large that is.
bool needs_all_digits(Value x) {
  if (x->op == Op::cast) return is_integer(x->dtype) && !x->quantizes();
  if (x->op == Op::call) return x->name == kNms;
  return x->op == Op::map && ((x->fn >= Fn::sin && x->fn <= Fn::tan) || x->fn == Fn::rem ||
                              (x->fn >= Fn::floor && x->fn <= Fn::round));
}

class Lowerer {
 public:
  Lowerer(const Graph& graph, DType half)
      : half_(half),
        lowered_(graph.nodes.size()),
        stored_narrow_(graph.nodes.size()),
        leaves_(graph.nodes.size()) {
    const std::vector<bool> from_weights = depends_only_on_weights(graph);
    std::vector<bool> large(graph.nodes.size()), precise(graph.nodes.size());
    for (const auto& node : graph.nodes) large[node->id] = may_be_large(node.get(), large);
    for (const Output& output : graph.outputs) leaves_[output.value->id] = true;
    for (const Update& update : graph.updates) leaves_[update.value->id] = true;
    for (size_t id = graph.nodes.size(); id-- > 0;) {
      Value x = graph.nodes[id].get();
      if (is_heavy(x)) {
        const auto operands = std::span(x->in).first(x->op == Op::attention ? 3 : 2);
        lowered_[id] = x->dtype == DType::f32 && !is_half(x->in[0]->dtype) && !x->wide &&
                       !from_weights[id] && !precise[id] &&
                       (x->op != Op::matmul || !provably_lt(x->in[0]->shape[2], kMinDepth)) &&
                       std::ranges::none_of(operands, [&](Value v) { return large[v->id]; });
        for (Value v : operands)
          if (lowered_[id] && v->dtype == DType::f32) stored_narrow_[v->id] = true;
        for (Value v : operands)
          if (x->wide) leaves_[v->id] = true;
        continue;
      }
      const bool picks = only_moves(x) || (x->op == Op::reduce && x->fn == Fn::max);
      for (Value v : x->in) {
        if (is_float(v->dtype) && (precise[id] || needs_all_digits(x))) precise[v->id] = true;
        if (picks && stored_narrow_[id]) stored_narrow_[v->id] = true;
        if (only_moves(x) && leaves_[id]) leaves_[v->id] = true;
      }
    }
    for (size_t id = 0; id < graph.nodes.size(); id++)
      if (leaves_[id] || precise[id] || from_weights[id]) stored_narrow_[id] = false;
  }

  Value operator()(Rewriter& r, Value old) {
    if (lowered_[old->id]) {
      Node node = *old;
      node.tf32 = false;
      node.in = r[old->in];
      for (size_t k = 0; k < node.in.size(); k++) {
        const bool is_factor = k < (old->op == Op::attention ? 3 : 2) || k == kGroups;
        if (is_factor && node.in[k]->dtype == DType::f32) node.in[k] = narrowed(r, node.in[k]);
      }
      // A product of two activations has no bound that training would have kept it under.
      const bool scores = old->op == Op::matmul && old->shape[0] != 1 && !stored_narrow_[old->id];
      if (old->op == Op::attention || !(leaves_[old->id] || scores)) node.dtype = half_;
      return r.widen(r.add_node(std::move(node)));
    }
    // What a contraction takes in 16 bits is stored only so, for its other users too.
    if (stored_narrow_[old->id] && old->op == Op::map) return r.widen(r.narrow(r.keep(old), half_));
    return nullptr;
  }

 private:
  // Counts, positions and exponentials, until something scales them.
  static bool may_be_large(Value x, const std::vector<bool>& large) {
    if (x->op == Op::cast && is_integer(x->in[0]->dtype)) return byte_size(x->in[0]->dtype) > 1;
    if (x->op == Op::constant)
      return std::isfinite(x->value.real()) && std::abs(x->value.real()) > 6e4;
    if (x->is(Fn::exp) || x->is(Fn::exp2) || x->is(Fn::sinh) || x->is(Fn::cosh)) return true;
    const bool keeps_size = only_moves(x) || x->op == Op::cast || x->op == Op::scan ||
                            x->is(Fn::add) || x->is(Fn::sub) || x->is(Fn::neg);
    return keeps_size && std::ranges::any_of(x->in, [&](Value v) { return large[v->id]; });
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
  std::vector<bool> lowered_, stored_narrow_,
      leaves_;  // By node id. A value that leaves is output, or goes to a `wide` contraction.
  std::unordered_map<Value, Value> narrowed_;
};

}  // namespace

Graph lower_precision(const Graph& graph, const PassOptions& options) {
  Lowerer lowerer(graph, *options.lower_precision);
  return rewrite(graph, std::ref(lowerer));
}

}  // namespace kiln::passes
