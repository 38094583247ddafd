// Interpolation to a new size, and sampling at given points.
#include "aten/families.h"

namespace kiln::aten {
namespace {

// One of the places along an axis that a result is blended from.
struct Tap {
  Val position, weight;
};
using Taps = std::vector<Tap>;

// Sums read(positions) over all combinations of taps, weighted.
Val blend(const std::vector<Taps>& axes, const std::function<Val(const Vals&)>& read,
          const Vals& chosen = {}) {
  if (chosen.size() == axes.size()) return read(chosen);
  Val total;
  for (const Tap& tap : axes[chosen.size()]) {
    Val term = blend(axes, read, joined(chosen, {tap.position}));
    if (tap.weight) term = term.widen() * tap.weight;
    total = total ? total + term : term;
  }
  return total;
}

// Keys' kernel, at a distance up to 1 and from 1 to 2.
Val cubic_near(Val d, double a) { return ((a + 2) * d - (a + 3)) * d * d + 1; }
Val cubic_far(Val d, double a) { return ((a * d - 5 * a) * d + 8 * a) * d - 4 * a; }

// The two or four whole positions around `point`, as floats.
Taps taps_around(Val point, bool is_cubic) {
  const Val first = floor(point), t = point - first;
  if (!is_cubic) return {{first, 1 - t}, {first + 1, t}};
  const double a = -0.75;
  return {{first - 1, cubic_far(t + 1, a)},
          {first, cubic_near(t, a)},
          {first + 1, cubic_near(1 - t, a)},
          {first + 2, cubic_far(2 - t, a)}};
}

// One axis of a resize.
struct Scaling {
  int64_t axis;
  Expr from, to;
  Arg factor;

  // How far one step of the result moves in the source.
  Val step(const Call& c, DType type) const {
    const Val one = constant(c.builder(), 1, type);
    if (c["align_corners"].flag()) return one.like_size(from - 1) / one.like_size(max(to - 1, 1));
    if (factor.known()) return one.like(1 / factor.real());
    return factor ? (1 / c.as(factor, DType::f64)).cast(type)
                  : one.like_size(from) / one.like_size(to);
  }
  // Some of eager's CUDA kernels ignore a factor that is too near 1 to make a `change` in size.
  Val step_unless_kept(const Call& c, DType type, Expr change) const {
    const Val usual = step(c, type);
    if (!factor || (factor.known() && (factor.real() <= 1 || factor.real() >= 2))) return usual;
    return where(eq(usual.like_size(change), 0), 1, usual);
  }
  Expr change() const { return distance(to, from); }
  Val steps(const Call& c, DType type, int64_t rank) const {
    return iota(c.builder(), to).cast(type).placed(axis, rank);
  }
  Val confined(Val point) const {
    const Val position = point.cast(DType::i64);
    return clamp(position, 0, position.like_size(from - 1));
  }
};

std::vector<Scaling> scalings(const Call& c, Val x) {
  const int64_t n = x.rank() - 2;
  const Shape sizes = c["output_size"].sizes();
  Args factors = c["scale_factors"].list();
  if (!contains(c.names, "scale_factors"))
    factors = sublist(c.args, std::ssize(c.args) - n, std::ssize(c.args));
  factors.resize(n);
  return mapped(sequence(0, n), [&](int64_t k) {
    const Expr from = x.size(k + 2);
    const Expr to = sizes.empty() ? scaled_size(c, from, factors[k]) : sizes.at(k);
    c.builder().require_le(1, min(from, to), "interpolation is between sizes that are not 0");
    return Scaling{k + 2, from, to, factors[k]};
  });
}

Shape resized_shape(Val x, const std::vector<Scaling>& all) {
  return joined({x.size(0), x.size(1)}, mapped(all, [](const Scaling& s) { return s.to; }));
}

// The source of result i as an index expression, where float32 arithmetic agrees with it.
std::optional<Expr> exact_source(const Scaling& s, Expr i, bool is_centered) {
  const auto up = exact_quotient(s.to, s.from), down = exact_quotient(s.from, s.to);
  const int64_t ratio = (up ? *up : down.value_or(0)).constant().value_or(0);
  if (ratio <= 0 || (s.factor && !s.factor.equals(up ? ratio : 1.0 / ratio))) return std::nullopt;
  if (!up) return i * ratio + (is_centered ? ratio / 2 : 0);
  // Up to 40, float32(1 / ratio) times a multiple of the ratio never falls short of the quotient.
  return ratio <= 40 || (ratio & (ratio - 1)) == 0 ? std::optional(i / ratio) : std::nullopt;
}

Val nearest(const Call& c, bool is_centered) {
  const Val x = c[0].val();
  const std::vector<Scaling> all = scalings(c, x);
  const Shape shape = resized_shape(x, all);
  Index index = axes_of(shape);
  Ints axes;
  Vals positions;
  for (const Scaling& s : all) {
    if (const auto source = exact_source(s, index[s.axis], is_centered)) {
      index[s.axis] = *source;
      continue;
    }
    const Val i = s.steps(c, DType::f32, x.rank());
    const Val step = s.step_unless_kept(c, DType::f32, all.size() == 2 ? s.change() : 1);
    axes.push_back(s.axis);
    positions.push_back(s.confined((is_centered ? i + 0.5 : i) * step));
  }
  return gather(x, shape, index, axes, positions);
}

// The taps of one axis, as [results, taps]. Those that do not count have the weight 0.
struct Filter {
  Val position, weight, counts;
};

// When shrinking, the filter widens to cover all that a result stands for.
Filter antialiasing_filter(const Call& c, const Scaling& s, Val step, bool is_cubic) {
  const DType type = step.dtype();
  const int64_t radius = is_cubic ? 2 : 1;
  const bool aligns_corners = c["align_corners"].flag();
  if (aligns_corners) step = step * step.like_size(min(s.to - 1, 1));
  const Val width = maximum(step, 1);
  const Val center = (iota(c.builder(), s.to).cast(type).unsqueeze(1) + 0.5) * step;
  const Expr widest = ceil_div(s.from, aligns_corners ? max(s.to - 1, 1) : s.to);
  const Expr count = min(2 * radius * widest + 1, s.from);
  const Val point =
      maximum(floor(center - width * radius + 0.5), 0) + iota(c.builder(), count).cast(type);
  const Val d = abs((point - center + 0.5) / width);
  const Val counts = (d < radius) & (point < point.like_size(s.from));
  const Val weight =
      where(counts, is_cubic ? where(d < 1, cubic_near(d, -0.5), cubic_far(d, -0.5)) : 1 - d, 0);
  return {s.confined(point), weight / weight.sum({1}), counts};
}

// The two or four taps around each result. Those beyond an edge are added to the one on it.
Filter plain_filter(const Call& c, const Scaling& s, Val step, bool is_cubic) {
  const Val i = iota(c.builder(), s.to).cast(DType::f64).unsqueeze(1);
  const Val point = c["align_corners"].flag() ? i * step : (i + 0.5) * step - 0.5;
  const Taps taps = taps_around(is_cubic ? point : maximum(point, 0), is_cubic);
  const Val position = s.confined(taps[0].position) + iota(c.builder(), std::ssize(taps));
  Val weight = i.like(0);
  for (const Tap& tap : taps)
    weight = weight + where(eq(s.confined(tap.position), position), tap.weight, 0);
  return {s.confined(position), weight, {}};
}

// A filter's table, placed to meet x with one more axis for the taps.
Val along(Val table, int64_t axis, int64_t rank) {
  const Shape shape = replaced(joined(Shape(rank, 1), {table.size(1)}), axis, table.size(0));
  return table.reshape(shape);
}

// Eager filters bytes in fixed point: the weights get as many fraction bits as keep the largest
// within an int16, and at most 22. Each axis rounds to bytes again.
Val filtered_bytes(Val x, int64_t axis, const Filter& filter) {
  constexpr int64_t kMostBits = 22;
  const int64_t rank = x.rank();
  const Val one = constant(x.builder(), 1, DType::i32);
  const Val largest = filter.weight.reduce(Fn::max, {0, 1}).reshape({});
  const Val scales = map(Fn::shl, one, iota(x.builder(), kMostBits).cast(DType::i32) + 1);
  const Val fits = largest * scales.cast(DType::f64) + 0.5 < 32768;
  const Val bits = fits.cast(DType::i32).sum({0}).reshape({}), unit = map(Fn::shl, one, bits);
  const Val scaled = filter.weight * unit.cast(DType::f64);
  const Val weight = (scaled + map(Fn::copysign, 0.5, scaled)).cast(DType::i32);

  const Val values = x.unsqueeze(rank).take_along(axis, along(filter.position, axis, rank));
  const Val total = (values.cast(DType::i32) * along(weight, axis, rank)).sum({rank});
  const Val rounded = map(Fn::shr, total.squeeze({rank}) + map(Fn::shr, unit, 1), bits);
  return clamp(rounded, 0, 255).cast(DType::u8);
}

Val resized_bytes(const Call& c, bool is_cubic, bool antialiases) {
  Val x = c[0].val();
  const std::vector<Scaling> all = scalings(c, x);
  for (auto s = all.rbegin(); s != all.rend(); ++s) {
    if (s->from == s->to) continue;
    // An axis that keeps its size is left alone, whatever its factor.
    Val step = s->step(c, DType::f64);
    if (s->factor) step = where(eq(step.like_size(s->change()), 0), 1, step);
    const Filter filter = antialiases ? antialiasing_filter(c, *s, step, is_cubic)
                                      : plain_filter(c, *s, step, is_cubic);
    x = filtered_bytes(x, s->axis, filter);
  }
  return x;
}

Val interpolated(const Call& c, bool is_cubic) {
  const Val x = c[0].val();
  if (x.dtype() == DType::u8 && x.rank() == 4) return resized_bytes(c, is_cubic, false);
  if (!is_float(x.dtype())) fail<Unsupported>("only floats and bytes are interpolated");
  const DType type = compute_type(x.dtype());
  const std::vector<Scaling> all = scalings(c, x);
  const Shape shape = resized_shape(x, all);
  if (shape == x.shape()) return x;
  Expr change = 0;
  for (const Scaling& s : all) change = change + s.change();
  const std::vector<Taps> taps = mapped(all, [&](const Scaling& s) {
    const Val i = s.steps(c, type, x.rank()), step = s.step_unless_kept(c, type, change);
    Val point = c["align_corners"].flag() ? i * step : (i + 0.5) * step - 0.5;
    if (!is_cubic) point = maximum(point, 0);
    Taps around = taps_around(point, is_cubic);
    for (Tap& tap : around) tap.position = s.confined(tap.position);
    return around;
  });
  return blend(taps, [&](const Vals& positions) {
    return gather(x, shape, axes_of(shape), sequence(2, x.rank()), positions);
  });
}

Val antialiased(const Call& c, bool is_cubic) {
  if (c.dtype() == DType::u8) return resized_bytes(c, is_cubic, true);
  Val x = c.wide(c[0]);
  if (!is_float(x.dtype())) fail<Unsupported>("only floats and bytes are interpolated");
  const int64_t rank = x.rank();
  const std::vector<Scaling> all = scalings(c, x);
  for (auto s = all.rbegin(); s != all.rend(); ++s) {
    const Filter filter = antialiasing_filter(c, *s, s->step(c, x.dtype()), is_cubic);
    auto placed = [&](Val table) { return along(table, s->axis, rank); };
    const Val values = x.unsqueeze(rank).take_along(s->axis, placed(filter.position));
    x = where(placed(filter.counts), values * placed(filter.weight), 0).sum({rank}).squeeze({rank});
  }
  return x;
}

enum class Padding : uint8_t { zeros, border, reflection };

Val bring_inside(Val point, Val size, Padding padding, bool aligns_corners) {
  if (padding == Padding::zeros) return point;
  if (padding == Padding::reflection) {
    const double low = aligns_corners ? 0 : -0.5;
    const Val span = aligns_corners ? size - 1 : size, distance = abs(point - low);
    const Val rest = map(Fn::rem, distance, span);
    const Val is_even = eq(map(Fn::rem, floor(distance / span), 2), 0);
    point = where(eq(span, 0), 0, where(is_even, rest, span - rest) + low);
  }
  return where(is_nan(point), 0, clamp(point, 0, size - 1));
}

Val grid_sample(const Call& c) {
  const Val x = c.as(c[0], c.dtype()), grid = c.wide(c[1]);
  const int64_t n = x.rank() - 2, mode = c["interpolation_mode"].integer_or(0);
  const auto padding = static_cast<Padding>(c["padding_mode"].integer_or(0));
  const bool aligns_corners = !c["align_corners"] || c["align_corners"].flag();
  const bool is_nearest = mode == 1, is_cubic = mode == 2;
  const std::vector<Taps> taps = mapped(sequence(0, n), [&](int64_t k) {
    const Val size = grid.like_size(x.size(k + 2));
    const Val unit = grid.select(n + 1, n - 1 - k).unsqueeze(1) + 1;
    Val point = aligns_corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
    if (!is_cubic) point = bring_inside(point, size, padding, aligns_corners);
    if (is_nearest) return Taps{{map(Fn::round, point), {}}};
    Taps around = taps_around(point, is_cubic);
    for (Tap& tap : around)
      if (is_cubic) tap.position = bring_inside(tap.position, size, padding, aligns_corners);
    return around;
  });
  const Shape shape = joined({x.size(0), x.size(1)}, sublist(grid.shape(), 1, n + 1));
  return blend(taps, [&](const Vals& points) {
    return read_or_zero(x, shape, axes_of(shape), sequence(2, n + 2), points);
  });
}

Val affine_grid(const Call& c) {
  const Val theta = c.wide(c[0]);
  const Shape size = c["size"].sizes();
  const int64_t n = std::ssize(size) - 2;
  auto column = [&](int64_t k) {
    return theta.select(2, k).reshape(joined(joined({theta.size(0)}, Shape(n, 1)), {n}));
  };
  Val total = column(n);
  for (int64_t k = 0; k < n; ++k) {
    const Expr steps = size[n + 1 - k];
    const Val offset =
        iota(c.builder(), steps).cast(theta.dtype()) * 2 - theta.like_size(steps - 1);
    const Val unit =
        offset / theta.like_size(c["align_corners"].flag() ? max(steps - 1, 1) : steps);
    total = total + column(k) * unit.placed(n - k, n + 2);
  }
  return total;
}

}  // namespace

Val read_or_zero(Val x, const Shape& shape, const Index& index, const Ints& axes,
                 const Vals& points) {
  Val inside;
  Vals positions;
  for (size_t k = 0; k < axes.size(); ++k) {
    const Val fits = (points[k] >= 0) & (points[k] < points[k].like_size(x.size(axes[k])));
    positions.push_back(where(fits, points[k], 0).cast(DType::i64));
    inside = inside ? inside & fits : fits;
  }
  return where(inside, gather(x, shape, index, axes, positions), 0);
}

void add_resizing(Rules& rules) {
  rules.add("upsample_nearest1d upsample_nearest2d upsample_nearest3d",
            [](const Call& c) { return nearest(c, false); });
  rules.add("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
            [](const Call& c) { return nearest(c, true); });
  rules.add("upsample_linear1d upsample_bilinear2d upsample_trilinear3d",
            [](const Call& c) { return interpolated(c, false); });
  rules.add("upsample_bicubic2d", [](const Call& c) { return interpolated(c, true); });
  rules.add("_upsample_bilinear2d_aa", [](const Call& c) { return antialiased(c, false); });
  rules.add("_upsample_bicubic2d_aa", [](const Call& c) { return antialiased(c, true); });
  rules.add("grid_sampler grid_sampler_2d grid_sampler_3d cudnn_grid_sampler", grid_sample);
  rules.add("affine_grid_generator", affine_grid);
}

}  // namespace kiln::aten
