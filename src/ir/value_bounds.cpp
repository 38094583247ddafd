#include "ir/value_bounds.h"

namespace kiln {
namespace {

constexpr int kMaxDepth = 64;  // Bounds the stack. A longer chain is unknown.

// The whole numbers that the dtype holds exactly, up to kMaxSize.
Range exact_range(DType dtype) {
  if (dtype == DType::b8) return {0, 1};
  if (dtype == DType::u8) return {0, 255};
  if (byte_size(dtype) == 8) return {-kMaxSize, kMaxSize};
  if (is_float(dtype)) return dtype == DType::f32 ? Range{-(1 << 24), 1 << 24} : Range{0, 1};
  const int64_t half = int64_t{1} << (8 * byte_size(dtype) - 1);
  return {-half, half - 1};
}

Range either(Range a, Range b) { return {std::min(a.min, b.min), std::max(a.max, b.max)}; }
Range truth(bool always, bool never) { return {always, !never}; }

std::optional<Range> product(Range a, Range b) {
  auto size = [](Range x) { return static_cast<double>(std::max(-x.min, x.max)); };
  if (size(a) * size(b) > kMaxSize) return std::nullopt;
  const auto [low, high] =
      std::minmax({a.min * b.min, a.min * b.max, a.max * b.min, a.max * b.max});
  return Range{low, high};
}

}  // namespace

std::optional<Range> ValueBounds::of(Value x) {
  if (const auto found = known_.find(x); found != known_.end()) return found->second;
  if (depth_ == kMaxDepth) return std::nullopt;
  depth_++;
  std::optional<Range> range = derive(x);
  depth_--;
  const Range limits = exact_range(x->dtype);
  if (range && (range->min < limits.min || range->max > limits.max || range->min > range->max))
    range.reset();
  if (!range && x->dtype == DType::b8) range = limits;
  return known_[x] = range;
}

std::optional<Range> ValueBounds::of_any(std::span<const Value> values) {
  std::optional<Range> all;
  for (Value x : values) {
    const auto own = of(x);
    if (!own) return std::nullopt;
    all = either(all.value_or(*own), *own);
  }
  return all;
}

std::optional<Range> ValueBounds::derive(Value x) {
  if (x->op == Op::view || (x->op == Op::cast && !x->quantizes())) return of(x->in[0]);
  if (is_float(x->dtype)) return std::nullopt;
  auto with = [](std::optional<Range> range, int64_t value) {
    return range ? std::optional(either(*range, {value, value})) : std::nullopt;
  };
  switch (x->op) {
    case Op::constant:
      return Range{x->value.integer(), x->value.integer()};
    case Op::index:
      return x->index[0].range();
    case Op::map:
      return of_map(x);
    case Op::pad:
      return with(of(x->in[0]), x->value.integer());
    case Op::gather:
      return with(of(x->in[0]), 0);  // A position that is out of range gives 0.
    case Op::concat:
      return of_any(x->in);
    case Op::scatter:
      return x->fn == Fn::none ? of_any(std::span(x->in).first(2)) : of_fold(x);
    case Op::reduce:
    case Op::scan:
      return of_fold(x);
    case Op::sort:
      return Range{0, x->in[0]->shape[x->axes[0]].range().max - 1};
    default:
      return std::nullopt;
  }
}

// For a reduction, a scan, or a scatter that combines.
std::optional<Range> ValueBounds::of_fold(Value x) {
  const bool scatters = x->op == Op::scatter;
  const Shape& shape = x->in[scatters]->shape;
  const Expr terms =
      numel(scatters ? shape : mapped(x->axes, [&](int64_t axis) { return shape[axis]; }));
  const Range count = terms.range();
  if (is_arg_reduction(x->fn))
    return count.min > 0 ? std::optional(Range{0, count.max - 1}) : std::nullopt;
  const auto term = of(x->in[scatters]), start = scatters ? of(x->in[0]) : Range{0, 0};
  if (x->fn != Fn::add || !term || !start) return std::nullopt;
  const auto sum = product(*term, {0, count.max});
  if (!sum) return std::nullopt;
  return Range{start->min + sum->min, start->max + sum->max};
}

std::optional<Range> ValueBounds::of_map(Value x) {
  if (x->is(Fn::select)) return of_any(std::span(x->in).last(2));
  const auto first = of(x->in[0]), second = of(x->in.back());
  if (!first || !second) return std::nullopt;
  const Range a = *first, b = *second;
  const bool are_apart = a.max < b.min || b.max < a.min, are_equal = a == b && a.min == a.max;
  const bool divides = a.min >= 0 && b.min > 0;
  switch (x->fn) {
      // clang-format off
    case Fn::add: return Range{a.min + b.min, a.max + b.max};
    case Fn::sub: return Range{a.min - b.max, a.max - b.min};
    case Fn::mul: return product(a, b);
    case Fn::min: return Range{std::min(a.min, b.min), std::min(a.max, b.max)};
    case Fn::max: return Range{std::max(a.min, b.min), std::max(a.max, b.max)};
    case Fn::lt: return truth(a.max < b.min, b.max <= a.min);
    case Fn::le: return truth(a.max <= b.min, b.max < a.min);
    case Fn::eq: return truth(are_equal, are_apart);
    case Fn::ne: return truth(are_apart, are_equal);
    default: break;
      // clang-format on
  }
  if (x->is(Fn::div) && divides) return Range{a.min / b.max, a.max / b.min};
  if (x->is(Fn::rem) && divides) return Range{0, std::min(a.max, b.max - 1)};
  return std::nullopt;
}

}  // namespace kiln
