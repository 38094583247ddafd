// One block of threads computes each result of a reduction, or a few that lie side by side, so a
// few long reductions leave most of the device idle. These are done in two stages: many chunks,
// then the chunks' results.
#include "passes/passes.h"

namespace kiln::passes {
namespace {

// Up to these many terms, a second step costs more than it saves.
constexpr int64_t kLongRow = 32768, kLongRowOfRuns = 8192, kLongColumn = 2048;
constexpr int64_t kColumnsPerBlock = 32;
// Fewer neighbouring terms than this are read badly as part of a row.
constexpr int64_t kShortRun = 64;
constexpr int64_t kRowChunk = 2048, kColumnChunk = 128, kMaxChunks = 512;
constexpr int64_t kLongestChunkInOnePass = 8192;  // See `recentred`.

// Roughly how far apart each node's neighbours along each axis lie in the memory that it is
// computed from. Planning lays a value out like its largest source, and this foresees that.
class Strides {
 public:
  explicit Strides(const Graph& graph) {
    for (const auto& node : graph.nodes) all_.push_back(estimate(node.get()));
  }
  const Ints& operator[](Value x) const { return all_[x->id]; }

 private:
  Ints estimate(Value x) const {
    if (x->op == Op::constant || x->op == Op::index) return Ints(x->rank());
    if (x->in.empty() || x->op == Op::gather || x->op >= Op::scan)
      return mapped(dense_strides(x->shape, x->op == Op::input ? x->axes : Ints{}),
                    std::mem_fn(&Expr::hint));
    if (x->op == Op::view || x->op == Op::pad) {
      const Expr address =
          dot(x->index, Shape(all_[x->in[0]->id].begin(), all_[x->in[0]->id].end()));
      return mapped(axes_of(x->shape), [&](Expr i) {
        return std::abs(substitute(address, {{i, 1}}).hint() - address.hint());
      });
    }
    if (x->op == Op::scatter) return (*this)[x->in[0]];
    auto spread = [&](Value v) { return v->rank() - std::ranges::count((*this)[v], 0); };
    Ints strides = (*this)[std::ranges::max(x->in, {}, spread)];
    for (int k = 0; k < x->rank(); k++)
      if (x->shape[k] == 1) strides[k] = 0;
    return strides;
  }

  std::vector<Ints> all_;
};

// The first stage sums chunks of `axes`, which are walked as one, the outermost first.
struct Split {
  Ints axes;
  int64_t chunks = 1;
  Expr terms, length;  // Along `axes`: in all, and in a chunk. The last chunks may be short.
};

std::optional<Split> choose_split(Value sum, const Ints& strides, int64_t parallelism) {
  const Shape& shape = sum->in[0]->shape;
  const int64_t results = std::max<int64_t>(numel(sum->shape).hint(), 1);
  const int64_t terms = numel(shape).hint() / results;
  if (terms <= kLongColumn || (is_arg_reduction(sum->fn) && sum->axes.size() > 1))
    return std::nullopt;
  const int64_t innermost = std::ranges::min(sequence(0, sum->rank()), {}, [&](int64_t k) {
    return shape[k] == 1 || strides[k] == 0 ? kInfinite : strides[k];
  });
  const bool columns = !contains(sum->axes, innermost) && shape[innermost].hint() >= 8;

  Split split{sum->axes};
  std::ranges::stable_sort(split.axes, std::greater<>(), [&](int64_t k) { return strides[k]; });
  // Short runs, as the groups of a channels-last image are, become columns of the first stage.
  const bool short_runs =
      split.axes.size() > 1 && split.axes.back() == innermost &&
      shape[innermost].hint() < kShortRun &&
      strides[split.axes.end()[-2]] > strides[innermost] * shape[innermost].hint();
  if (columns ? results >= parallelism * kColumnsPerBlock
              : results >= parallelism || terms <= (short_runs ? kLongRowOfRuns : kLongRow))
    return std::nullopt;
  if (short_runs) split.axes.pop_back();
  split.terms = numel(mapped(split.axes, [&](int64_t k) { return shape[k]; }));
  const int64_t most =
      std::min(split.terms.hint() / (columns || short_runs ? kColumnChunk : kRowChunk), kMaxChunks);
  if (most < 2 || !provably_le(1, split.terms)) return std::nullopt;
  // Whole vectors in each chunk are best, and then chunks that are all full.
  for (int64_t unit : {8, 1}) {
    for (split.chunks = most; split.chunks > most / 2; split.chunks--) {
      split.length = split.terms / split.chunks;
      if (split.terms % (split.chunks * unit) == 0) return split;
    }
  }
  split.chunks = most;
  split.length = ceil_div(split.terms, Expr(8 * most)) * 8;
  return split;
}

// Whether it is sum((x - m)^2), where m is a sum of x over the same axes, divided by something.
bool is_variance(Value sum) {
  Value square = sum->in[0];
  if (sum->fn != Fn::add || !is_float(sum->dtype) || !square->is(Fn::mul) ||
      square->in[0] != square->in[1] || !square->in[0]->is(Fn::sub))
    return false;
  Value x = square->in[0]->in[0], m = square->in[0]->in[1];
  if (m->op != Op::view || !m->in[0]->is(Fn::div) ||
      std::ranges::any_of(sum->axes, [&](int64_t k) { return varies_along(m, k); }))
    return false;
  Value total = look_through(whole(m->in[0]->in[0])).source;
  return total->op == Op::reduce && total->fn == Fn::add && total->axes == sum->axes &&
         total->in[0] == x;
}

// Whether x is a float32 that comes from 16 bits, so that its statistics have bits to spare.
bool has_16_bits(Value x) {
  while (x->op == Op::view) x = x->in[0];
  return x->op == Op::cast && x->dtype == DType::f32 && is_half(x->in[0]->dtype);
}

// Values in the first stage have a new first axis, which counts the chunks.
class Stages {
 public:
  Stages(Builder& b, Value sum, const Split& split)
      : b_(b),
        sum_(sum),
        split_(split),
        along_(split.axes[0] + 1),
        shape_(joined({split.chunks}, sum->in[0]->shape)) {
    for (int64_t k : split.axes) shape_[k + 1] = 1;
    shape_[along_] = split.length;
  }

  Value build(bool is_variance) {
    Value x = sum_->in[0];
    if (is_arg_reduction(sum_->fn)) return position_of_extreme(x);
    if (is_variance) return sum_of_squared_deviations(x->in[0]->in[0], x->in[0]->in[1]);
    return second(sum_->fn, b_.reduce(sum_->fn, in_chunks(x), {along_}));
  }

 private:
  Expr position() const {
    const Index i = axes_of(shape_);
    return i[0] * split_.length + i[along_];
  }

  Value in_chunks(Value x) {
    const Index i = axes_of(shape_);
    const Index digits =
        unflatten(position(), mapped(split_.axes, [&](int64_t k) { return x->shape[k]; }));
    Index index(i.begin() + 1, i.end());
    for (size_t k = 0; k < digits.size(); k++) index[split_.axes[k]] = digits[k];
    if (split_.length * split_.chunks == split_.terms) return b_.view(x, shape_, index);
    return b_.pad(x, shape_, index, identity_of(sum_->fn, x->dtype));
  }

  Value second(Fn fn, Value partial) {
    const Ints axes = joined({0}, mapped(sum_->axes, [](int64_t k) { return k + 1; }));
    return b_.reshape(b_.reduce(fn, partial, axes), sum_->shape);
  }

  Value position_of_extreme(Value x) {
    Value chunks = in_chunks(x), places = b_.reduce(sum_->fn, chunks, {along_});
    Value extremes = b_.reduce(sum_->fn == Fn::argmax ? Fn::max : Fn::min, chunks, {along_});
    Value winner = b_.reduce(sum_->fn, extremes, {0});
    Value within = b_.gather(places, winner->shape, axes_of(winner->shape), {0}, {winner});
    return b_.reshape(b_.add(b_.mul(winner, b_.index(split_.length)), within), sum_->shape);
  }

  // Turns the squares around p into those around the mean: it takes away (total - n p)^2 / n. That
  // needs no second pass over x. Since p is one of the n terms, at most log2(n + 1) bits cancel,
  // however far the mean is from zero, and mostly one or two.
  Value recentred(Value squares, Value p, Value total, Value n) {
    auto number = [&](double value) { return b_.constant(value, p->dtype); };
    Value excess = b_.sub(total, b_.mul(n, p));
    Value surplus = b_.mul(excess, b_.div(excess, n));
    // Squares that have overflowed stay infinite.
    surplus = b_.map(Fn::min, {surplus, number(std::numeric_limits<float>::max())});
    return b_.map(Fn::max, {b_.sub(squares, surplus), number(0)});
  }

  // sum((x - m)^2) is, for each chunk with n terms and the mean c, sum((x - c)^2) + n (c - m)^2.
  // So the first stage need not wait for m, and a variance reads x in one step.
  Value sum_of_squared_deviations(Value x, Value m) {
    auto number = [&](Expr e, const Shape& shape) { return b_.cast(b_.index(e, shape), x->dtype); };
    Value chunks = in_chunks(x), total = b_.reduce(Fn::add, chunks, {along_});
    const Expr left = split_.terms - axes_of(total->shape)[0] * split_.length;
    const Expr count = max(min(left, split_.length), 0);
    Value centre = b_.div(total, number(max(count, 1), total->shape));
    Value inside = b_.map(Fn::lt, {b_.index(position(), shape_), b_.index(split_.terms)});
    auto squares_around = [&](Value pivot) {
      Value deviation = b_.select(inside, b_.sub(chunks, pivot), b_.constant(0, x->dtype));
      return b_.reduce(Fn::add, b_.mul(deviation, deviation), {along_});
    };
    Value own = nullptr;
    if (has_16_bits(x) && split_.length.hint() <= kLongestChunkInOnePass) {
      // Not the first term, which often lies on an image's edge and is unlike the rest.
      Index inward = axes_of(total->shape);
      inward[along_] = count * 2 / 5;
      Value pivot = b_.view(chunks, total->shape, inward);
      own = recentred(squares_around(pivot), pivot, total, number(max(count, 1), total->shape));
    } else {
      own = squares_around(centre);
    }
    Value apart = b_.sub(centre, b_.view(m, sum_->shape, axes_of(sum_->shape)));
    return second(Fn::add, b_.add(own, b_.mul(b_.mul(number(count, total->shape), apart), apart)));
  }

  Builder& b_;
  Value sum_;
  const Split& split_;
  int64_t along_;
  Shape shape_;
};

}  // namespace

Graph split_reductions(const Graph& graph, const PassOptions& options) {
  const Strides strides(graph);
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->op != Op::reduce || options.parallelism == 1) return nullptr;
    const auto split = choose_split(old, strides[old->in[0]], options.parallelism);
    return split ? Stages(r, r.keep(old), *split).build(is_variance(old)) : nullptr;
  });
}

}  // namespace kiln::passes
