// (x w^T) * s + t  ->  one contraction, where s and t come from weights and vary only by channel.
// This takes in batch norm, bias adds and layer scales, however they are spelled.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// A constant factor between this and its inverse is safe to fold: no real model overflows for it.
constexpr double kModerate = 65536;

// One `result fn other`, or `other fn result`.
struct Link {
  Value map;
  size_t side;                  // The operand that the result arrives in.
  std::optional<int> channels;  // The axis along which `other` varies.
};

struct Chain {
  Value contraction;
  std::vector<Link> links;
  Index index;          // Of the contraction's result, over the axes of the chain's end.
  bool is_bare = true;  // It has no bias so far, and no factors but constants.
};

class Folder {
 public:
  Folder(const Graph& graph, const PassOptions& options)
      : scales_weights_(!options.lower_precision && !options.live_weights),
        users_(users(graph)),
        from_weights_(depends_only_on_weights(graph)) {
    // Eager's roundings to 16 bits between the links would show in a sine.
    const std::vector<bool> angles = feeding(graph, takes_angle);
    for (const auto& node : graph.nodes)
      if (is_contraction(node.get()) && is_float(node->dtype) &&
          from_weights(node->operand(Role::w)) && node->shape.back().constant() &&
          !(is_half(node->dtype) && angles[node->id]))
        follow(node.get());
  }

  Value operator()(Rewriter& r, Value old) {
    const auto found = chains_.find(old);
    if (found == chains_.end()) return nullptr;
    const Chain& chain = found->second;
    Value c = chain.contraction;
    r.set_origin(c->origin);
    Value bias = r.operand_of(c, Role::bias);
    Value scale = r.operand_of(c, Role::scale);
    const Shape channels{c->shape.back()};
    Value ones = r.constant(1, compute_type(c->dtype), channels);
    auto apply = [&](Fn fn, Value a, Value b) { return simplified(r, r.map(fn, {a, b})); };
    for (const Link& link : chain.links) {
      Index index(link.map->rank());
      if (link.channels) index[*link.channels] = axes_of(channels)[0];
      Value other = r.view(r[link.map->in[1 - link.side]], channels, index);
      Fn fn = link.map->fn;
      if (fn == Fn::sub && link.side == 1) {
        scale = r.map(Fn::neg, {scale ? scale : ones});
        bias = bias ? r.sub(other, bias) : other;
      } else if (fn == Fn::add || fn == Fn::sub) {
        bias = bias ? apply(fn, bias, other) : fn == Fn::add ? other : r.map(Fn::neg, {other});
      } else {
        scale = apply(fn, scale ? scale : ones, other);
        if (bias) bias = apply(fn, bias, other);
      }
    }
    Value w = r[c->operand(Role::w)];
    // A scaled 16-bit weight would be rounded again, and could leave the range. Other factors may
    // be infinite or give a zero its sign, so they have to meet the sum rather than its terms.
    const bool is_positive = scale && constant_of(scale) && constant_of(scale)->real() > 0;
    if (is_positive && byte_size(w->dtype) >= 4 && scales_weights_) {
      const Expr channel = axes_of(w->shape)[c->op == Op::conv ? 0 : 1];
      w = apply(Fn::mul, w, r.view(std::exchange(scale, nullptr), w->shape, {channel}));
    }
    Node model = *c;
    model.dtype = old->dtype;
    Value group_scales = r.operand_of(c, Role::group_scales);
    Value result = contraction_like(r, model, c->shape,
                                    {r[c->operand(Role::x)], w, bias, scale, group_scales});
    return r.view(result, old->shape, chain.index);
  }

 private:
  bool from_weights(Value x) const {
    return x->op == Op::constant || from_weights_[(x->op == Op::view ? x->in[0] : x)->id];
  }

  void follow(Value contraction) {
    Chain chain{contraction, {}, axes_of(contraction->shape), !contraction->operand(Role::bias)};
    std::optional<std::pair<Value, Chain>> longest;
    for (Value x = contraction; only_user(users_, x); x = only_user(users_, x)) {
      Value next = only_user(users_, x);
      if (next->op == Op::view) {
        chain.index = at(chain.index, x->shape, next->index);
      } else if (const auto link = as_link(next, x, chain)) {
        chain.links.push_back(*link);
        chain.is_bare &= next->fn >= Fn::mul && constant_of(next->in[1 - link->side]);
      } else if (!only_changes_storage(next)) {
        break;
      }
      // The chain has to end in the result's dtype, unless that can be any.
      const bool narrows =
          is_quantized(contraction->operand(Role::x)->dtype) && is_half(next->dtype);
      if (next->dtype == contraction->dtype ? !chain.links.empty() : narrows)
        longest.emplace(next, chain);
    }
    if (longest) chains_.insert(std::move(*longest));
  }

  // (y + b) * s is not y * s + b * s if s is infinite, and passes cannot tell whether a weight is.
  // A factor that does not fold runs in the epilogue all the same.
  static bool can_scale(const Chain& chain, Value map, Value factor) {
    const auto value = constant_of(factor);
    if (is_quantized(chain.contraction->operand(Role::x)->dtype))
      return !value || std::isnormal(value->real());
    if (!value) return chain.is_bare && map->is(Fn::mul);
    const double size = chain.is_bare ? std::abs(value->real()) : value->real();
    return size >= 1 / kModerate && size <= kModerate;
  }

  std::optional<Link> as_link(Value map, Value result, const Chain& chain) const {
    if (map->op != Op::map || map->fn < Fn::add || map->fn > Fn::div) return std::nullopt;
    Link link{map, map->in[1] == result};
    Value other = map->in[1 - link.side];
    if (other == result || !from_weights(other) || (map->is(Fn::div) && link.side == 1))
      return std::nullopt;
    if (map->fn >= Fn::mul && !can_scale(chain, map, other)) return std::nullopt;
    const Index axes = axes_of(map->shape);
    for (int k = 0; k < map->rank(); k++) {
      if (!varies_along(other, k)) continue;
      if (axes[k] != chain.index.back() || map->shape[k] != chain.contraction->shape.back())
        return std::nullopt;
      link.channels = k;
    }
    return link;
  }

  bool scales_weights_;
  std::vector<Values> users_;
  std::vector<bool> from_weights_;
  std::unordered_map<Value, Chain> chains_;  // By their ends.
};

}  // namespace

Graph fold_affine(const Graph& graph, const PassOptions& options) {
  Folder folder(graph, options);
  return rewrite(graph, std::ref(folder));
}

}  // namespace kiln::passes
