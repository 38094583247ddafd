// softmax(q k^T * s + mask) v, spelled out, becomes the attention op. Every node on the way is
// followed at the element [b, h, q, k] of the weights, so views between them do not matter.
#include "passes/masks.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Stands in for float16's lowest number. A score that is added to it vanishes.
constexpr double kAbsorbing = -1e30;
// A fill above this is meant to compete with real scores. It is -10000 as bfloat16 holds it.
constexpr double kHighestFill = -9984;
// In float32, a fill below this absorbs a score by itself.
constexpr double kAbsorbsAlone = -1e12;
constexpr size_t kMaxLinks = 12;

// One map between the first matmul and the softmax.
struct Link {
  Element map;
  size_t side;  // The operand that the scores arrive in.
};

struct Match {
  Shape shape;  // [B, H, Q, K]
  Element product;
  std::vector<Link> links;      // From the softmax back.
  std::optional<Element> sink;  // One more score in each row's softmax, whose weight is dropped.
  bool rounds_to_half = false;
};

// What the links do to the scores: kept ? capped(score * factors) * scale + offset : offset.
struct Effect {
  double scale = 1;
  std::optional<double> inside_tanh;  // If set, capped(s) is tanh(s * this), and otherwise s.
  Values factors;  // Of whole rows of scores, such as a learned temperature for each head.
  Value offset = nullptr, kept = nullptr;
  bool causal = false;     // They also hide the keys after the query's position.
  bool absorbs = false;    // The offset has kAbsorbing for float16's lowest number.
  bool only_hides = true;  // The offset is 0 where scores are kept, and -inf elsewhere.
};

Element below(const Element& e, size_t k) { return look_through(operand(e, k), true); }

class Recognizer {
 public:
  Recognizer(const Graph& graph, const PassOptions& options)
      : options_(options), users_(users(graph)) {}

  Value operator()(Rewriter& r, Value old) {
    if (old->op != Op::matmul || old->operand(Role::bias) || !is_float(old->dtype)) return nullptr;
    std::optional<Match> found = match(old, old->shape[0]);
    if (!found) return nullptr;
    Value product = found->product.source;
    const DType dtype = old->operand(Role::x)->dtype;
    const DType runs_in = dtype == DType::f32 ? options_.lower_precision.value_or(dtype) : dtype;
    if (product->operand(Role::x)->dtype != dtype || old->dtype != dtype ||
        !is_fused(options_, runs_in, product->operand(Role::x)->shape[2], old->shape[2]))
      return nullptr;
    if (auto split = match(old, count_heads(*found))) found = std::move(split);
    return is_private(old, product) ? build(r, old, *found) : nullptr;
  }

 private:
  // The scores, if `e` is their softmax over the variable `key`.
  static std::optional<Element> softmax_of(const Element& e, Expr key) {
    Element terms, total;
    if (e.source->is(Fn::div)) {
      terms = below(e, 0);
      total = below(e, 1);
    } else if (e.source->is(Fn::mul)) {
      const size_t side = below(e, 1).source->is(Fn::exp);
      const Element inverse = below(e, 1 - side);
      if (!inverse.source->is(Fn::div) || !holds(inverse.source->in[0], 1)) return std::nullopt;
      terms = below(e, side);
      total = below(inverse, 1);
    } else {
      return std::nullopt;
    }
    if (!terms.source->is(Fn::exp) || !reduces(total, Fn::add, terms, key)) return std::nullopt;
    // Some models subtract the maximum themselves, before the softmax does.
    std::optional<Element> scores;
    for (Element shifted = below(terms, 0); is_less_its_maximum(shifted, key);)
      scores = shifted = below(shifted, 0);
    return scores;
  }

  static bool is_less_its_maximum(const Element& e, Expr key) {
    return e.source->is(Fn::sub) && reduces(below(e, 1), Fn::max, below(e, 0), key);
  }

  // The scores, if the weights `e` come from a softmax over them and a sink that follows them.
  static std::optional<Element> softmax_with_sink(const Element& e, Match& m) {
    const Expr key = axes_of(m.shape)[3], keys = m.shape[3];
    const int64_t last = e.source->rank() - 1;
    if (!key.atom() || last < 0 || e.index[last] != key || e.source->shape[last] != keys + 1)
      return std::nullopt;
    Element all = e;
    all.index[last] = Expr::variable(4, keys + 1);
    const auto both = softmax_of(all, all.index[last]);
    if (!both || both->source->op != Op::concat || both->source->in.size() != 2)
      return std::nullopt;
    const int64_t axis = both->source->axes[0];
    if (both->index[axis] != all.index[last] || both->source->in[0]->shape[axis] != keys ||
        both->source->shape[axis] != keys + 1)
      return std::nullopt;
    Element scores = operand(*both, 0), sink = operand(*both, 1);
    scores.index[axis] = key;
    sink.index[axis] = 0;
    if (depends_on(sink.index, key) || depends_on(sink.index, all.index[last])) return std::nullopt;
    m.sink = sink;
    return look_through(scores, true);
  }

  // Whether `result` is `fn` of `terms` over all values of `key`.
  static bool reduces(Element result, Fn fn, const Element& terms, Expr key) {
    Value x = result.source;
    if (x->op != Op::reduce || x->fn != fn || x->axes.size() != 1 || !key.atom() ||
        x->in[0]->shape[x->axes[0]] != key.atom()->a || depends_on(result.index, key))
      return false;
    result.index[x->axes[0]] = key;
    return below(result, 0) == terms;
  }

  // Follows the scores back to a matmul.
  static bool trace(const Element& e, Match& m, int& budget) {
    Value x = e.source;
    if (x->op == Op::matmul) {
      const Index i = axes_of(m.shape);
      m.product = e;
      return !x->operand(Role::bias) && e.index[2] == i[3] && !depends_on({e.index[0]}, i[2]) &&
             !depends_on({e.index[0], e.index[1]}, i[3]);
    }
    if (x->op != Op::map || m.links.size() == kMaxLinks || --budget < 0) return false;
    for (size_t side = 0; side < x->in.size(); side++) {
      if (!can_carry_scores(x, side)) continue;
      m.links.push_back({e, side});
      if (trace(below(e, side), m, budget)) return true;
      m.links.pop_back();
    }
    return false;
  }

  static bool can_carry_scores(Value x, size_t side) {
    if (x->is(Fn::select)) {
      const auto fill = side > 0 ? constant_of(x->in[3 - side]) : std::nullopt;
      return fill && fill->real() <= kHighestFill;
    }
    if (x->is(Fn::mul) || (x->is(Fn::div) && side == 0)) {
      const auto factor = constant_of(x->in[1 - side]);
      if (!factor) return x->is(Fn::mul) && !varies_along(x->in[1 - side], x->rank() - 1);
      return std::isnormal(factor->real()) && factor->real() > 0;
    }
    return x->is(Fn::add) || (x->is(Fn::sub) && side == 0) || x->is(Fn::tanh);
  }

  static std::optional<Match> match(Value result, Expr heads) {
    Value weights = result->operand(Role::x);
    Match m{{result->shape[0] / max(heads, 1), heads, weights->shape[1], weights->shape[2]}};
    if (m.shape[0] * heads != result->shape[0]) return std::nullopt;
    const Index i = axes_of(m.shape);
    const Element top = look_through({weights, {i[0] * heads + i[1], i[2], i[3]}}, true);
    auto scores = softmax_of(top, i[3]);
    if (!scores) scores = softmax_with_sink(top, m);
    int budget = 64;
    if (!scores || !trace(*scores, m, budget)) return std::nullopt;
    m.rounds_to_half = m.product.source->dtype == DType::f16;
    return m;
  }

  // The matmuls see batch and heads as one axis. Their operands show where it was joined.
  static Expr count_heads(const Match& m) {
    Value q = m.product.source->operand(Role::x);
    Index seen = look_through({q, {m.product.index[0], m.product.index[1], 0}}).index;
    for (const Link& link : m.links) seen = joined(seen, link.map.index);
    int next_id = 4;
    const Index digits = split_into_digits({axes_of(m.shape)[1]}, seen, next_id).of_variable[0];
    return digits.empty() ? 1 : digits.back().atom()->a;
  }

  // Whether everything computed from `product` is needed by `result` alone.
  bool is_private(Value result, Value product) const {
    std::unordered_set<Value> seen;
    for (Values open{product}; !open.empty();) {
      Value x = open.back();
      open.pop_back();
      for (Value user : users_[x->id]) {
        if (user == result && x == result->operand(Role::x)) continue;
        if (!user || user->id >= result->id) return false;
        if (seen.insert(user).second) open.push_back(user);
      }
    }
    return true;
  }

  static bool adds(const Link& link) {
    return link.map.source->is(Fn::add) || link.map.source->is(Fn::sub);
  }
  static std::optional<double> fill_of(const Link& link) {
    Value x = link.map.source;
    if (!x->is(Fn::select)) return std::nullopt;
    return constant_of(x->in[3 - link.side])->real();
  }

  // Whether no later link or other key can give weight to the keys that link k fills.
  static bool hides_for_good(const Match& m, size_t k, const Mask& parts) {
    auto fills_finitely = [](const Link& link) { return fill_of(link) > -INFINITY; };
    const double fill = *fill_of(m.links[k]);
    if (fill == -INFINITY) return std::ranges::none_of(std::span(m.links).first(k), fills_finitely);
    // Under a triangle alone every query sees the first key, whose score lies above the lowest
    // number.
    auto masks = [](const Link& link) { return adds(link) || fill_of(link); };
    const double lowest = m.rounds_to_half ? kLowestHalf : kLowestWide;
    return fill <= lowest && !parts.rest && std::ranges::count_if(m.links, masks) == 1;
  }

  static std::optional<Effect> effect_of(Rewriter& r, const Match& m) {
    auto number = [&](double value) { return r.constant(value, DType::f32, m.shape); };
    auto map = [&](Fn fn, Values in) { return simplified(r, r.map(fn, std::move(in))); };
    Effect e{.offset = number(0), .kept = r.constant(true, DType::b8, m.shape)};
    for (size_t k = m.links.size(); k-- > 0;) {
      const Link& link = m.links[k];
      Value x = link.map.source;
      auto other = [&](size_t j) { return r.view(r[x->in[j]], m.shape, link.map.index); };
      if (x->is(Fn::tanh)) {
        if (e.inside_tanh || e.causal || !holds(e.offset, 0) || !holds(e.kept, 1))
          return std::nullopt;
        e.inside_tanh = std::exchange(e.scale, 1);
      } else if (const auto fill = fill_of(link)) {
        // Eager would round what later links add to such a fill.
        if (*fill > kAbsorbsAlone && k > 0) return std::nullopt;
        Value kept = link.side == 1 ? other(0) : map(Fn::bit_not, {other(0)});
        if (const Mask parts = split_mask(r, {kept}); hides_for_good(m, k, parts)) {
          e.causal |= parts.causal;
          kept = parts.rest;
        }
        if (!kept) continue;
        const bool is_lowest = e.absorbs && *fill == kLowestHalf;
        e.offset = map(Fn::select, {kept, e.offset, number(is_lowest ? kAbsorbing : *fill)});
        e.kept = map(Fn::bit_and, {e.kept, kept});
        e.only_hides &= *fill == -INFINITY;
      } else if (adds(link)) {
        Value given = other(1 - link.side), addend = m.rounds_to_half ? absorbing(r, given) : given;
        e.absorbs |= addend != given;
        e.offset = x->is(Fn::add) && holds(e.offset, 0) ? addend : map(x->fn, {e.offset, addend});
        e.only_hides = false;
      } else if (const auto factor = constant_of(x->in[1 - link.side])) {
        e.scale *= x->is(Fn::mul) ? factor->real() : 1 / factor->real();
        e.offset = map(x->fn, {e.offset, number(factor->real())});
      } else {
        e.factors.push_back(other(1 - link.side));
        if (e.causal || e.inside_tanh || !holds(e.offset, 0) || varies_along(e.factors.back(), 3))
          return std::nullopt;
      }
    }
    return !e.inside_tanh || std::isnormal(static_cast<float>(e.scale)) ? std::optional(e)
                                                                        : std::nullopt;
  }

  // The simplest mask that has the effect. Null if none is needed.
  static Value mask_for(Builder& b, const Effect& e) {
    if (holds(e.kept, 1)) return holds(e.offset, 0) ? nullptr : unwidened(b, e.offset);
    return e.only_hides ? e.kept : filling_mask(b, e.offset, e.kept);
  }

  // In float16, the lowest number absorbs a score that is added to it. In float32 it would not.
  static Value absorbing(Builder& b, Value addend) {
    const Element e = look_through(whole(addend));
    if (!e.source->is(Fn::select)) return addend;
    Values in = e.source->in;
    if (!holds(in[1], kLowestHalf) && !holds(in[2], kLowestHalf)) return addend;
    for (size_t k : {1, 2})
      in[k] = holds(in[k], kLowestHalf) ? b.constant(kAbsorbing, DType::f32)
                                        : simplified(b, b.widen(in[k]));
    return b.view(b.map(Fn::select, in), addend->shape, e.index);
  }

  // Whether q's rows are divided by their lengths, so that no element exceeds 1.
  static bool is_normalized(Value q) {
    const Element quotient = look_through(whole(q), true);
    if (!quotient.source->is(Fn::div)) return false;
    Element length = below(quotient, 1);
    if (length.source->is(Fn::max) || length.source->is(Fn::add)) length = below(length, 0);
    return length.source->is(Fn::sqrt) && below(length, 0).source->op == Op::reduce;
  }

  // The mask in 16 bits, if it came from them.
  static Value unwidened(Builder& b, Value mask) {
    const Element e = look_through(whole(mask));
    Value stored = mask->op == Op::view ? mask->in[0] : mask;
    if (!only_changes_storage(stored)) return mask;
    return b.view(b.narrow(e.source, stored->in[0]->dtype), mask->shape, e.index);
  }

  // A sink that equals the mask's fill has to stay equal to it, whatever became of the fill.
  static Value sinks_for(Rewriter& r, const Match& m, const Effect& e, Value mask) {
    auto map = [&](Fn fn, Values in) { return simplified(r, r.map(fn, std::move(in))); };
    auto number = [&](double value) { return r.constant(value, DType::f32); };
    const Shape shape{m.shape[0], m.shape[1], m.shape[2], 1};
    Value x = simplified(r, r.cast(r.view(r[m.sink->source], shape, m.sink->index), DType::f32));
    if (e.absorbs)
      x = map(Fn::select, {map(Fn::eq, {x, number(kLowestHalf)}), number(kAbsorbing), x});
    if (!mask || mask->dtype != DType::i32) return x;
    return map(Fn::bitcast,
               {map(Fn::bit_and, {map(Fn::bitcast, {x}), r.constant(~1, DType::i32)})});
  }

  static Value build(Rewriter& r, Value result, const Match& m) {
    const std::optional<Effect> effect = effect_of(r, m);
    if (!effect) return nullptr;
    Value product = m.product.source;
    // The factors go into the queries, where they must not overflow.
    if (!effect->factors.empty() && m.rounds_to_half && !is_normalized(product->operand(Role::x)))
      return nullptr;

    const Shape& s = m.shape;
    // An operand of the first matmul, with its rows along `axis` of the scores.
    auto factor = [&](Role role, int axis) {
      const Shape shape{s[0], s[1], s[axis], product->operand(Role::x)->shape[2]};
      const Index i = axes_of(shape), element = at(m.product.index, s, {i[0], i[1], i[2], i[2]});
      const Expr row = element[role == Role::x ? 1 : 2];
      return r.view(r.operand_of(product, role), shape, {element[0], row, i[3]});
    };
    Value v = r.reshape(r.permute(r[result->operand(Role::w)], {0, 2, 1}),
                        {s[0], s[1], s[3], result->shape[2]});
    Value q = factor(Role::x, 2);
    for (Value each : effect->factors) {
      if (!provably_le(1, s[3])) return nullptr;
      q = r.narrow(r.mul(r.widen(q), r.widen(r.slice(each, 3, 0, 1))), q->dtype);
    }
    const Rounding rounding{result->tf32, result->full_precision || product->full_precision};
    Value mask = mask_for(r, *effect);
    const double scale = effect->scale * effect->inside_tanh.value_or(1);
    Value fused = r.attention(q, factor(Role::w, 3), v, mask, scale, effect->causal, rounding);
    Extras extras{.spelled = true, .cap = effect->inside_tanh ? effect->scale : 0};
    if (m.sink) extras.sinks = sinks_for(r, m, *effect, mask);
    return r.reshape(with_extras(r, fused, extras), result->shape);
  }

  const PassOptions& options_;
  std::vector<Values> users_;
};

}  // namespace

Graph recognize_attention(const Graph& graph, const PassOptions& options) {
  Recognizer recognizer(graph, options);
  return rewrite(graph, std::ref(recognizer));
}

}  // namespace kiln::passes
