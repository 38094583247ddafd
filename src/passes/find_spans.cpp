// Tells attention which run of keys each query may see, so that its kernel skips the others. That
// makes sliding windows, packed sequences and padding cost only what they let through.
//
// Where a mask compares positions, the bounds are read off it, and it is never stored. What is left
// of a mask is searched on the device, once for all the layers that share it.
//
// A finite penalty hides a key only if no score makes up for it. Where that depends on the queries
// and keys, each layer bounds its scores on the device, and takes all keys if they may be too
// large.
#include "passes/masks.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// With fewer, a kernel has too few tiles to skip to pay for finding them.
constexpr int64_t kLeastQueries = 64, kLeastKeys = 512;
constexpr int kMaxNodesVisited = 32;

// The parts of the op's spans, as i32[B, H, Q, 1] or what broadcasts to that.
struct Spans {
  Value begin, end, needs_mask;
};

class Finder {
 public:
  Finder(Builder& b, const Shape& scores) : b_(b), scores_(scores), axes_(axes_of(scores)) {}

  Spans of_band(const Band& band, bool has_mask) {
    auto clamped = [&](Expr e) { return position(min(max(e, 0), scores_[3])); };
    return {clamped(band.begin), clamped(band.end), position(has_mask)};
  }

  // Keys with a penalty of at most `hiding` are hidden.
  Spans of_mask(Mask mask, double hiding) {
    Value x = without_repeats(mask.rest);
    if (x->dtype == DType::b8) return around(x, x);
    // A large finite penalty hides a key only if its row has a key without one.
    Value plain = map(Fn::eq, {b_.widen(x), b_.constant(0, compute_type(x->dtype))});
    Value hidden = map(Fn::le, {numbers_of(b_, x), b_.constant(hiding, DType::f32)});
    const Spans found = around(map(Fn::bit_not, {hidden}), plain);
    const Expr visible = mask.causal ? min(axes_[2] + 1, scores_[3]) : scores_[3];
    return only_if(map(Fn::lt, {first_of(plain), position(visible)}), found);
  }

  // Where the `condition` is false, the spans have all keys.
  Spans only_if(Value condition, const Spans& spans) {
    auto or_else = [&](Value v, Expr e) { return map(Fn::select, {condition, v, position(e)}); };
    return {or_else(spans.begin, 0), or_else(spans.end, scores_[3]), or_else(spans.needs_mask, 1)};
  }

  // For each batch: whether no two scores are so far apart as to make up for kLowestHalf. No
  // product of a query and a key exceeds that of their lengths.
  Value has_small_scores(Value attention) {
    auto longest = [&](Role role) {
      Value x = b_.widen(attention->operand(role));
      return map(Fn::sqrt, {b_.reduce(Fn::max, b_.reduce(Fn::add, b_.mul(x, x), {3}), {1, 2})});
    };
    const double limit = (-kLowestHalf - kNegligible) / 2 / std::abs(attention->value.real());
    Value bound = b_.mul(longest(Role::query), longest(Role::key));
    return map(Fn::lt, {bound, b_.constant(limit, bound->dtype)});
  }

  Spans within(const Spans& found, const Spans& band) {
    return {map(Fn::max, {found.begin, band.begin}), map(Fn::min, {found.end, band.end}),
            found.needs_mask};
  }

  Value side_by_side(const Spans& spans) {
    const Values parts{spans.begin, spans.end, spans.needs_mask};
    Shape shape;
    for (Value part : parts) shape = b_.broadcast_shapes(shape, part->shape);
    return b_.concat(mapped(parts, [&](Value part) { return b_.broadcast(part, shape); }), 3);
  }

 private:
  Value map(Fn fn, Values operands) { return simplified(b_, b_.map(fn, std::move(operands))); }

  // `e` as i32, with only the axes that it depends on.
  Value position(Expr e) {
    Shape shape = scores_;
    for (size_t k = 0; k < shape.size(); k++)
      if (!depends_on({e}, axes_[k])) shape[k] = 1;
    return b_.cast(b_.index(e, shape), DType::i32);
  }

  Value without_repeats(Value mask) {
    const Shape shape = compact_shape(mask, 3);
    return b_.view(mask, shape, axes_of(shape));
  }

  // The first key for which `holds` is true, or else the number of keys.
  Value first_of(Value holds) {
    Value keys = map(Fn::select, {holds, position(axes_[3]), position(scores_[3])});
    return b_.reduce(Fn::min, keys, {3});
  }

  // The span of the `shown` keys. The `plain` ones are those whose scores the mask leaves alone.
  Spans around(Value shown, Value plain) {
    Value begin = first_of(shown);
    Value ends = map(Fn::select, {shown, position(axes_[3] + 1), position(0)});
    Value end = b_.reduce(Fn::max, ends, {3});
    Value count = b_.reduce(Fn::add, b_.cast(plain, DType::i32), {3});
    return {begin, end, b_.cast(map(Fn::lt, {count, b_.sub(end, begin)}), DType::i32)};
  }

  Builder& b_;
  Shape scores_;
  Index axes_;
};

// Whether the mask is apt to hide many keys with a penalty above `hiding`, such as -1e9 or
// float16's lowest number. The bound on the scores takes a pass over the queries and keys, which
// only then pays.
bool has_mild_penalty(Value mask, double hiding) {
  if (hiding == kLowestHalf || !varies_along(mask, 2)) return false;
  Values open{mask};
  for (int visited = 0; visited < kMaxNodesVisited && visited < std::ssize(open); visited++) {
    Value x = open[visited];
    if (const auto number = constant_of(x)) {
      if (number->real() > hiding && number->real() <= kLowestHalf) return true;
    } else if (x->op == Op::map || x->op == Op::view || x->op == Op::cast) {
      if (x->dtype != DType::b8) open = joined(open, x->in);
    } else if (x->dtype == DType::f16) {
      return true;
    }
  }
  return false;
}

Value with_spans(Builder& b, Value x) {
  Mask mask{x->operand(Role::mask), x->causal};
  const Shape scores = mask.rest->shape;
  const Band all{0, scores[3]};
  Band band = all;
  if (mask.rest->dtype == DType::b8) mask = split_mask(b, mask, band);
  // A mask that differs between heads is a bias, and hides little.
  const bool searches = mask.rest && !varies_along(mask.rest, 1);
  if (band == all && !searches) return x;

  b.require_le(scores[3], std::numeric_limits<int32_t>::max(), "attention has under 2^31 keys");
  Finder finder(b, scores);
  Spans spans = finder.of_band(band, mask.rest);
  if (searches) {
    const bool is_mild = has_mild_penalty(mask.rest, hiding_penalty(x));
    Spans found = finder.of_mask(mask, is_mild ? kLowestHalf : hiding_penalty(x));
    if (is_mild) found = finder.only_if(finder.has_small_scores(x), found);
    spans = band == all ? found : finder.within(found, spans);
  }
  Extras extras = extras_of(x);
  extras.spans = finder.side_by_side(spans);
  Value plain = b.attention(x->operand(Role::query), x->operand(Role::key), x->operand(Role::value),
                            mask.rest, x->value.real(), mask.causal, rounding_of(*x));
  return with_extras(b, plain, extras);
}

}  // namespace

Graph find_spans(const Graph& graph, const PassOptions&) {
  return rewrite(graph, [](Rewriter& r, Value old) -> Value {
    if (old->op != Op::attention || !old->operand(Role::mask) || old->operand(Role::spans))
      return nullptr;
    const Shape& scores = old->operand(Role::mask)->shape;
    if (scores[2].hint() < kLeastQueries || scores[3].hint() < kLeastKeys) return nullptr;
    return with_spans(r, r.keep(old));
  });
}

}  // namespace kiln::passes
