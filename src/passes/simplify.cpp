// Local rules that change no result. Models compute positions and masks with tensor arithmetic;
// these rules turn that back into index expressions, where ranges decide most comparisons.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Only functions that every target rounds alike. In double they round to float32 correctly.
template <class T>
std::optional<Scalar> evaluate(Fn fn, T a, T b) {
  constexpr bool kReal = std::is_floating_point_v<T>;
  using Wrapping = std::conditional_t<kReal, T, uint64_t>;
  const Wrapping x = a, y = b;
  switch (fn) {
      // clang-format off
    case Fn::add: return x + y;
    case Fn::sub: return x - y;
    case Fn::mul: return x * y;
    case Fn::neg: return -x;
    case Fn::eq: return a == b;
    case Fn::ne: return a != b;
    case Fn::lt: return a < b;
    case Fn::le: return a <= b;
    default: break;
      // clang-format on
  }
  if constexpr (kReal) {
    if (fn == Fn::div) return a / b;
    if (fn == Fn::sqrt) return std::sqrt(a);
  } else {
    if (fn == Fn::bit_and) return a & b;
    if (fn == Fn::bit_or) return a | b;
    if (fn == Fn::bit_xor) return a ^ b;
  }
  return std::nullopt;
}

// Whether a cast from `from` to `to` keeps every value.
bool is_lossless(DType from, DType to) {
  if (from == DType::b8) return true;
  if (is_float(from) != is_float(to) || to == DType::b8) return false;
  return byte_size(to) > byte_size(from);
}

// Integer tensors wrap and index expressions do not, so one replaces the other only if it is small.
bool is_moderate(Expr e) {
  const Range range = e.range();
  return range.min >= -2 * kMaxSize && range.max <= 2 * kMaxSize;
}

class Simplifier {
 public:
  explicit Simplifier(Builder& b) : b_(b) {}

  Value simple(Value x) {
    Value simpler = apply_rules(x);
    return simpler ? simpler : x;
  }

 private:
  Value apply_rules(Value x) {
    switch (x->op) {
      case Op::map:
        for (auto rule :
             {&Simplifier::fold_constants, &Simplifier::drop_identity,
              &Simplifier::index_arithmetic, &Simplifier::fold_choice, &Simplifier::shrink})
          if (Value simpler = (this->*rule)(x)) return simpler;
        return nullptr;
      case Op::cast:
        return cast(x);
      case Op::view:
        return part_of_concat(x);
      case Op::concat:
        return concat(x);
      case Op::gather:
        return gather(x);
      case Op::scatter:
        return scatter(x);
      case Op::reduce:
      case Op::scan:
        return reduce_constant(x);
      default:
        return nullptr;
    }
  }

  Value filled(Value like, Scalar value) { return b_.constant(value, like->dtype, like->shape); }
  Value view(Value x, const Shape& shape, const Index& index) {
    Value result = b_.view(x, shape, index);
    return result->op == Op::view ? simple(result) : result;
  }

  Value fold_constants(Value x) {
    const auto a = constant_of(x->in[0]), b = constant_of(x->in.back());
    if (!a || !b || x->fn == Fn::select) return nullptr;
    if (x->is(Fn::bit_not) && x->dtype == DType::b8) return filled(x, !a->integer());
    const auto result = a->is_real() ? evaluate(x->fn, a->real(), b->real())
                                     : evaluate(x->fn, a->integer(), b->integer());
    return result ? filled(x, *result) : nullptr;
  }

  Value drop_identity(Value x) {
    Value a = x->in[0], b = x->in.back();
    const bool logical = x->dtype == DType::b8;
    // The zero whose addition keeps the sign of a zero.
    auto adds_nothing = [&](Value v, double zero) {
      return constant_of(v) == Scalar(zero).to(x->dtype);
    };
    switch (x->fn) {
      case Fn::add:
        return adds_nothing(b, -0.0) ? a : adds_nothing(a, -0.0) ? b : nullptr;
      case Fn::sub:
        return adds_nothing(b, 0.0) ? a : nullptr;
      case Fn::mul:
        return holds(b, 1) ? a : holds(a, 1) ? b : nullptr;
      case Fn::div:
        return holds(b, 1) ? a : nullptr;
      case Fn::bit_and:
      case Fn::bit_or:
        if (a == b) return a;
        if (constant_of(a)) std::swap(a, b);
        if (!logical || !constant_of(b)) return nullptr;
        return holds(b, x->is(Fn::bit_and)) ? a : b;
      case Fn::neg:
      case Fn::bit_not:
        return a->is(x->fn) ? a->in[0] : nullptr;
      case Fn::select:
        if (constant_of(a)) return holds(a, 0) ? b : x->in[1];
        if (a->is(Fn::bit_not)) return simple(b_.select(a->in[0], b, x->in[1]));
        if (x->in[1] == b) return b;
        if (!logical || !constant_of(b) || !constant_of(x->in[1])) return nullptr;
        return holds(b, 0) ? a : simple(b_.map(Fn::bit_not, {a}));
      case Fn::eq:
      case Fn::ne:
        if (a->dtype != DType::b8 || !constant_of(b)) return nullptr;
        return holds(b, x->is(Fn::eq)) ? a : simple(b_.map(Fn::bit_not, {a}));
      default:
        return nullptr;
    }
  }

  // flag ? a : b, for two numbers. A mask has this form while a model converts and scales it.
  struct Choice {
    Value flag;
    Scalar yes, no;
  };

  std::optional<Choice> as_choice(Value x) {
    if (x->is(Fn::select) && constant_of(x->in[1]) && constant_of(x->in[2]))
      return Choice{x->in[0], *constant_of(x->in[1]), *constant_of(x->in[2])};
    if (x->op == Op::cast && x->in[0]->dtype == DType::b8) return Choice{x->in[0], 1, 0};
    if (x->op != Op::view && !(x->op == Op::cast && is_lossless(x->in[0]->dtype, x->dtype)))
      return std::nullopt;
    auto choice = as_choice(x->in[0]);
    if (choice && x->op == Op::view) choice->flag = b_.view(choice->flag, x->shape, x->index);
    return choice;
  }

  // f(flag ? a : b, c)  ->  flag ? f(a, c) : f(b, c), for numbers a, b and c.
  Value fold_choice(Value x) {
    const size_t side = constant_of(x->in[0]).has_value();
    if (x->is(Fn::select) || side == x->in.size() ||
        (!side && x->in.size() > 1 && !constant_of(x->in[1])))
      return nullptr;
    const auto choice = as_choice(x->in[side]);
    if (!choice) return nullptr;
    Values results;
    for (Scalar number : {choice->yes, choice->no}) {
      Values in = x->in;
      in[side] = filled(in[side], number);
      results.push_back(simple(b_.rebuild(*x, in)));
      if (!constant_of(results.back())) return nullptr;
    }
    return simple(b_.select(choice->flag, results[0], results[1]));
  }

  Value index_arithmetic(Value x) {
    const auto first = expression_of(x->in[0]), second = expression_of(x->in.back());
    if (!first || !second || !is_moderate(*first) || !is_moderate(*second)) return nullptr;
    const Expr a = *first, b = *second;
    auto decided = [&](bool yes, bool no) { return yes || no ? filled(x, yes) : nullptr; };
    auto differ = [&] { return provably_lt(a, b) || provably_lt(b, a); };
    auto magnitude = [](Expr e) { return std::max<double>(-e.range().min, e.range().max); };
    auto divides = [&] { return provably_le(0, a) && provably_le(1, b) && !b.has_variables(); };
    auto result = [&](Expr e) { return b_.index(e, x->shape); };
    switch (x->fn) {
        // clang-format off
      case Fn::add: return result(a + b);
      case Fn::sub: return result(a - b);
      case Fn::neg: return result(-a);
      case Fn::mul: return magnitude(a) * magnitude(b) < 0x1p60 ? result(a * b) : nullptr;
      case Fn::div: return divides() ? result(a / b) : nullptr;
      case Fn::rem: return divides() ? result(a % b) : nullptr;
      case Fn::min: return result(min(a, b));
      case Fn::max: return result(max(a, b));
      case Fn::lt: return decided(provably_lt(a, b), provably_le(b, a));
      case Fn::le: return decided(provably_le(a, b), provably_lt(b, a));
      case Fn::eq: return decided(a == b, differ());
      case Fn::ne: return decided(differ(), a == b);
      default: return nullptr;
        // clang-format on
    }
  }

  // f(broadcast(a), broadcast(b))  ->  broadcast(f(a, b))
  Value shrink(Value x) {
    const size_t first = x->op == Op::gather;  // Its table is not read at the node's own elements.
    const Values pointwise(x->in.begin() + static_cast<ptrdiff_t>(first), x->in.end());
    const Index axes = axes_of(x->shape);
    Shape shape = x->shape;
    for (int k = 0; k < x->rank(); k++)
      if (std::ranges::none_of(pointwise, [&](Value v) { return varies_along(v, k); }) &&
          !depends_on(x->index, axes[k]) && provably_le(1, shape[k]))
        shape[k] = 1;
    if (shape == x->shape) return nullptr;
    Node node = *x;
    node.shape = shape;
    for (size_t k = first; k < node.in.size(); k++)
      node.in[k] = view(node.in[k], shape, axes_of(shape));
    return b_.broadcast(simple(b_.add_node(std::move(node))), x->shape);
  }

  Value cast(Value x) {
    Value from = x->in[0];
    if (x->quantizes()) return shrink(x);
    if (const auto value = constant_of(from)) {
      // Targets differ in what an out-of-range float becomes as an integer, so that is not folded.
      const bool defined = !value->is_real() || !is_integer(x->dtype) ||
                           value->to(x->dtype).real() == std::trunc(value->real());
      return defined ? filled(x, *value) : nullptr;
    }
    Value inner = from->op == Op::view ? from->in[0] : from;
    if (inner->op == Op::cast && is_lossless(inner->in[0]->dtype, inner->dtype)) {
      Value original = inner->in[0];
      if (original->dtype == x->dtype)
        return inner == from ? original : view(original, x->shape, from->index);
    }
    // A select stays in the narrower type, in case it is stored.
    Value chosen = is_lossless(from->dtype, x->dtype) ? nullptr : fold_choice(x);
    return chosen ? chosen : shrink(x);
  }

  // A view that stays inside one part of a concat reads that part.
  Value part_of_concat(Value x) {
    Value source = x->in[0];
    if (source->op != Op::concat) return nullptr;
    const int64_t axis = source->axes[0];
    Index index = x->index;
    for (Value part : source->in) {
      if (provably_within(index[axis], part->shape[axis])) return view(part, x->shape, index);
      index[axis] = index[axis] - part->shape[axis];
    }
    return nullptr;
  }

  Value concat(Value x) {
    const int64_t axis = x->axes[0];
    Values parts;
    for (Value part : x->in) {
      const bool nested = part->op == Op::concat && part->axes == x->axes && part->in.size() <= 8;
      for (Value piece : nested ? part->in : Values{part}) {
        Value both = parts.empty() ? nullptr : rejoined(parts.back(), piece, axis);
        (both ? parts.back() : parts.emplace_back()) = both ? both : piece;
      }
    }
    const auto value = constant_of(parts[0]);
    if (value && std::ranges::all_of(parts, [&](Value v) { return constant_of(v) == value; }))
      return filled(x, *value);
    if (Value continued = continuation(x, parts)) return continued;
    if (Value rotated = rotation(x)) return rotated;
    return parts == x->in ? nullptr : b_.concat(parts, axis);
  }

  // Two slices that lie side by side in their source, as one.
  Value rejoined(Value a, Value b, int64_t axis) {
    if (a->op != Op::view || b->op != Op::view || a->in[0] != b->in[0]) return nullptr;
    return continuation(b_.concat({a, b}, axis), {a, b});
  }

  // If the index map of one part, carried on, gives all the others, it gives the concat.
  Value continuation(Value x, const Values& parts) {
    const int64_t axis = x->axes[0];
    auto element_of = [](Value part) {
      if (const auto e = expression_of(part)) return Element{nullptr, {*e}};
      return part->op == Op::view ? Element{part->in[0], part->index} : whole(part);
    };
    auto shifted = [&](const Shape& shape, Expr by) {
      Index index = axes_of(shape);
      index[axis] = index[axis] + by;
      return index;
    };
    Shape starts{0};
    for (Value part : parts) starts.push_back(starts.back() + part->shape[axis]);
    const size_t lead =
        std::ranges::max_element(parts, {}, [&](Value v) { return v->shape[axis].hint(); }) -
        parts.begin();
    const Element leader = element_of(parts[lead]);
    const Index all = at(leader.index, parts[lead]->shape, shifted(x->shape, -starts[lead]));
    for (size_t k = 0; k < parts.size(); k++) {
      const Element part = element_of(parts[k]);
      if (part.source != leader.source ||
          part.index != at(all, x->shape, shifted(parts[k]->shape, starts[k])))
        return nullptr;
    }
    return leader.source ? view(leader.source, x->shape, all) : b_.index(all[0], x->shape);
  }

  // concat(f(x[a]), g(x[b]))  ->  first ? f(y) : g(y), where y is one view of x. This is how rotary
  // embeddings swap halves. As a view, x is read once and under no condition.
  Value rotation(Value x) {
    if (x->in.size() != 2 || x->in[0]->shape != x->in[1]->shape) return nullptr;
    const int64_t axis = x->axes[0];
    const Shape& half = x->in[0]->shape;
    if (!half[axis].constant()) return nullptr;
    std::array<Values, 2> chains;
    std::array<Element, 2> reads;
    for (size_t k : {0, 1}) {
      Value part = x->in[k];
      for (; part->is(Fn::neg) || only_changes_storage(part, true); part = part->in[0])
        chains[k].insert(chains[k].begin(), part);
      if (part->op != Op::view) return nullptr;
      reads[k] = {part->in[0], part->index};
    }
    if (reads[0].source != reads[1].source) return nullptr;
    Index within = axes_of(x->shape);
    const Expr along = within[axis], which = along / half[axis];
    within[axis] = along % half[axis];
    Index index = at(reads[0].index, half, within);
    for (size_t k = 0; k < index.size(); k++) {
      const Expr shift = reads[1].index[k] - reads[0].index[k];
      if (shift.has_variables()) return nullptr;
      index[k] = index[k] + which * shift;
    }
    const Values halves = mapped(chains, [&](const Values& chain) {
      Value y = b_.view(reads[0].source, x->shape, index);
      for (Node node : mapped(chain, [](Value v) { return *v; })) {
        node.shape = x->shape;
        y = b_.rebuild(node, {y});
      }
      return y;
    });
    Value first = simple(b_.map(Fn::lt, {b_.index(along, x->shape), b_.index(half[axis])}));
    return simple(b_.select(first, halves[0], halves[1]));
  }

  // A position that is known, and in range, is an ordinary index.
  Value gather(Value x) {
    Value table = x->in[0];
    Index index = x->index;
    Ints axes;
    Values positions;
    for (size_t k = 0; k < x->axes.size(); k++) {
      const auto known = expression_of(x->positions()[k]);
      if (known && provably_within(*known, table->shape[x->axes[k]])) {
        index[x->axes[k]] = *known;
      } else {
        axes.push_back(x->axes[k]);
        positions.push_back(x->positions()[k]);
      }
    }
    return axes == x->axes ? shrink(x) : simple(b_.gather(table, x->shape, index, axes, positions));
  }

  Value scatter(Value x) {
    Value base = x->in[0], updates = x->updates();
    if (!x->axes.empty() || x->fn != Fn::none) return nullptr;
    // `x[1:] += y` ends by writing back what is there already.
    if (updates == b_.view(base, updates->shape, x->index)) return base;
    if (base->op == Op::scatter && base->axes.empty() && base->fn == Fn::none &&
        base->index == x->index && base->updates()->shape == updates->shape)
      return simple(b_.rebuild(*x, {base->in[0], updates}));
    Value pairs = interleave(x);
    return pairs ? pairs : replace_box(x);
  }

  // y[..., 0::2] = a; y[..., 1::2] = b  ->  y = stack(a, b), flattened. Nothing of y is left.
  Value interleave(Value x) {
    Value earlier = x->in[0];
    if (earlier->op != Op::scatter || !earlier->axes.empty() || earlier->fn != Fn::none ||
        x->rank() == 0)
      return nullptr;
    Shape half = x->shape;
    half.back() = half.back() / 2;
    auto writes = [&](Value scatter, int parity) {
      Index index = axes_of(half);
      index.back() = index.back() * 2 + parity;
      return scatter->updates()->shape == half && scatter->index == index;
    };
    Value even = earlier, odd = x;
    if (!writes(even, 0)) std::swap(even, odd);
    if (half.back() * 2 != x->shape.back() || !writes(even, 0) || !writes(odd, 1)) return nullptr;
    auto part = [&](Value scatter) { return b_.reshape(scatter->updates(), joined(half, {1})); };
    return b_.reshape(b_.concat({part(even), part(odd)}, x->rank()), x->shape);
  }

  // A write to a slice of a computed value becomes a select between the two, which can be fused. A
  // write to state, such as a KV cache, stays a scatter, since that runs in place.
  Value replace_box(Value x) {
    constexpr int64_t kFewElements = 4096;
    Value base = x->in[0], updates = x->updates();
    const int64_t count = numel(x->shape).hint();
    if (base->op == Op::input || base->op == Op::view || base->op == Op::scatter ||
        base->op == Op::result ||
        (count > kFewElements && 2 * numel(updates->shape).hint() < count))
      return nullptr;
    const Index to = axes_of(x->shape), from = axes_of(updates->shape);
    Index source(from.size());
    Value inside = b_.constant(true, DType::b8, x->shape);
    size_t walked = 0;
    for (size_t k = 0; k < to.size(); k++) {
      const size_t j =
          std::ranges::find_if(from, [&](Expr i) { return depends_on({x->index[k]}, i); }) -
          from.begin();
      const Expr offset = to[k] - x->index[k] + (j < from.size() ? from[j] : 0);
      if ((offset - to[k]).has_variables() || (j < from.size() && source[j] != 0)) return nullptr;
      if (j < from.size()) source[j] = offset;
      walked += j < from.size();
      for (Expr margin : {offset, (j < from.size() ? updates->shape[j] : 1) - 1 - offset}) {
        Value holds = simple(b_.map(Fn::le, {b_.index(0, x->shape), b_.index(margin, x->shape)}));
        inside = simple(b_.map(Fn::bit_and, {inside, holds}));
      }
    }
    if (walked != std::ranges::count_if(from, [](Expr i) { return i != 0; })) return nullptr;
    return simple(b_.select(inside, b_.pad(updates, x->shape, source, 0), base));
  }

  Value reduce_constant(Value x) {
    const auto value = constant_of(x->in[0]);
    if (!value) return nullptr;
    const Expr count = numel(mapped(x->axes, [&](int64_t k) { return x->in[0]->shape[k]; }));
    if ((x->fn == Fn::min || x->fn == Fn::max) && provably_le(1, count)) return filled(x, *value);
    if (x->fn != Fn::add || x->dtype != DType::i64 || std::abs(value->real()) > 1024)
      return nullptr;
    const Expr terms = x->op == Op::scan ? axes_of(x->shape)[x->axes[0]] + 1 : count;
    return b_.index(terms * value->integer(), x->shape);
  }

  Builder& b_;
};

}  // namespace

Value simplified(Builder& b, Value x) { return Simplifier(b).simple(x); }

Graph simplify(const Graph& graph, const PassOptions&) {
  return rewrite(graph, [](Rewriter& r, Value old) { return simplified(r, r.keep(old)); });
}

}  // namespace kiln::passes
