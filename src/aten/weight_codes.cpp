#include "aten/weight_codes.h"

namespace kiln::aten {
namespace {

// A 4-bit group tries these shares of its largest magnitude as the end of its range.
constexpr double kClips[] = {1.0, 0.93, 0.86, 0.79};
constexpr double kMostErrorOfFilter = 0.65;  // In steps.

Val rounded(Val x) { return map(Fn::round, x); }
Val doubled(Val x) { return x.cast(DType::f64); }
// A GPU may approximate a division in float32.
Val quotient(Val a, Val b) { return (doubled(a) / doubled(b)).cast(DType::f32); }
Val in_steps(Val x, Val scale) { return quotient(x, where(eq(scale, 0), 1, scale)); }
Ints inner_axes(Val x) { return sequence(1, x.rank()); }

// Neighbouring pixels are alike, so the errors of a filter's taps should add up to little. Where
// they do not, the taps that lie nearest to a tie are rounded the other way.
Val rounded_filters(Val x) {
  const Expr taps = x.count(sequence(2, x.rank()));
  if (taps == 1) return x;
  const Val exact = x.reshape({x.size(0), x.size(1), taps});
  const Val errors = exact - rounded(exact), total = doubled(errors).sum({2}).cast(DType::f32);
  const Val direction = where(total < 0, total.like(-1), 1);
  const Val own = (errors * direction).unsqueeze(3), other = (errors * direction).unsqueeze(2);
  const Val precedes = where(other.positions(3) < own.positions(2), other >= own, other > own);
  const Val rank = precedes.cast(DType::f32).sum({3}).squeeze({3});
  const Val flips = rank + kMostErrorOfFilter < abs(total);
  return (rounded(exact) + where(flips, direction, 0)).reshape(x.shape());
}

Vals eight_bits(Val x, DType dtype) {
  const int largest = dtype == DType::i8 ? 127 : 448;
  const Val scale = quotient(abs(x).reduce(Fn::max, inner_axes(x)), x.like(largest));
  const Val steps = clamp(in_steps(x, scale), -largest, largest);
  const Val values = dtype == DType::i8 ? rounded_filters(steps) : steps;
  return {Val(x.builder(), x.builder().quantize(values.node(), dtype, true)), scale};
}

// The value -8 has no opposite, so a scale takes the sign that gives it to the extreme.
Vals four_bits(Val x, int64_t group, DType scale_dtype) {
  const Val groups = x.reshape({x.size(0), x.size(1) / group, group});
  const Val low = groups.reduce(Fn::min, {2}), high = groups.reduce(Fn::max, {2});
  const Val extreme = where(high > -low, high, low);
  auto quantized = [&](Val scale) { return clamp(rounded(in_steps(groups, scale)), -8, 7); };

  Val best, least;
  for (double clip : kClips) {
    const Val scale = (extreme * (clip / -8)).cast(scale_dtype).cast(DType::f32);
    const Val lost = doubled(quantized(scale)) * doubled(scale) - doubled(groups);
    const Val error = (lost * lost).sum({2}).cast(DType::f32);
    best = best ? where(error < least, scale, best) : scale;
    least = least ? minimum(error, least) : error;
  }
  const Val halves = quantized(best).cast(DType::i32) & 15;
  auto half = [&](int first) { return halves.slice(2, first, group / 2, 2); };
  const Val bytes = (half(0) | map(Fn::shl, half(1), 4)).cast(DType::u8);
  return {bytes.reshape({x.size(0), x.size(1) / 2}), best.squeeze({2}).cast(scale_dtype)};
}

// Rounding errors times the mean input are the same at every pixel, so a bias cancels them.
Val shift_for(Val lost, Val means) {
  const Shape shape{lost.size(0), lost.size(1)};
  const Index i = axes_of(shape);
  const Val own_means = means.view(shape, {i[0] / (shape[0] / means.size(0)), i[1]});
  const Val terms = lost * doubled(own_means).placed(0, lost.rank());
  return terms.sum(inner_axes(terms)).squeeze({1}).cast(DType::f32);
}

}  // namespace

Vals encode_weight(Val weight, DType dtype, int64_t group, Val factors, Val means) {
  if (factors) factors = factors.placed(1, weight.rank());
  const Val wide = weight.cast(DType::f32), smoothed = factors ? quotient(wide, factors) : wide;
  if (dtype == DType::u8) return four_bits(smoothed, group, weight.dtype());
  Vals parts = eight_bits(smoothed, dtype);
  if (!means) return parts;
  // The product of two float32 numbers is exact in float64.
  const Val step = factors ? parts[1] * factors : parts[1];
  const Val restored = doubled(parts[0].cast(DType::f32)) * doubled(step);
  const Val shift = shift_for(doubled(weight) - restored, means);
  parts.push_back(shift.cast(weight.dtype()));
  return parts;
}

}  // namespace kiln::aten
