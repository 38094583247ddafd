// Reductions and running totals.
#include "aten/families.h"

namespace kiln::aten {
namespace {

// No axes, or an empty list of them, means all.
Ints reduced_axes(const Call& c) {
  const int64_t rank = c[0].tensor().rank();
  const Ints axes = c["dim"].axes(rank);
  return axes.empty() || rank == 0 ? sequence(0, rank) : axes;
}

Val finished(const Call& c, Val x) { return c["keepdim"].flag() ? x : x.squeeze(reduced_axes(c)); }

// `f` reduces the operand, which has the result's type, and keeps the axes.
template <class F>
Rule reduction(F f) {
  return [=](const Call& c) -> Arg { return finished(c, f(c, c.rounded(c[0]), reduced_axes(c))); };
}

Fn for_dtype(Fn fn, Val x) {
  if (x.dtype() != DType::b8) return fn;
  return fn == Fn::add ? Fn::max : fn == Fn::mul ? Fn::min : fn;
}

Rule plain(Fn fn) {
  return reduction(
      [=](auto&, Val x, const Ints& axes) { return x.reduce(for_dtype(fn, x), axes); });
}

Val extreme(const Call& c, Fn fn, Val x, const Ints& axes) {
  c.builder().require_le(1, x.count(axes), "a minimum or maximum is taken of something");
  return x.reduce(fn, axes);
}

Rule min_or_max(Fn fn, Fn position) {
  return [=](const Call& c) -> Arg {
    if (c["other"]) return map(fn, c.rounded(c[0]), c.rounded(c[1]));
    const Val x = c[0].val(), value = finished(c, extreme(c, fn, x, reduced_axes(c)));
    if (c.expected.size() == 1) return value;
    return Args{value, finished(c, x.reduce(position, reduced_axes(c)))};
  };
}

Rule any_or_all(Fn fn) {
  return [=](const Call& c) -> Arg {
    const Val x = c.as(c[0], DType::b8);
    // Here an empty list means no axes.
    if (c["dim"].is_list() && c["dim"].list().empty()) return x.cast(c.dtype());
    return finished(c, x.reduce(fn, reduced_axes(c))).cast(c.dtype());
  };
}

Rule spread(bool takes_root) {
  return [=](const Call& c) -> Arg {
    const double correction = c["unbiased"] ? c["unbiased"].flag() : c["correction"].real_or(1);
    const auto [mean, variance] = moments(c.wide(c[0]), reduced_axes(c), correction);
    const Val value = finished(c, takes_root ? sqrt(variance) : variance);
    return c.expected.size() == 1 ? Arg(value) : Args{value, finished(c, mean)};
  };
}

Val log_sum_exp(const Call&, Val x, const Ints& axes) {
  const Val largest = x.reduce(Fn::max, axes), shift = where(is_inf(largest), 0, largest);
  return log(exp(x - shift).sum(axes)) + shift;
}

Rule running(Fn fn) {
  return [=](const Call& c) -> Arg {
    const Val x = c.rounded(c[0]);
    return x.scan(for_dtype(fn, x), c[1].axis(x.rank()));
  };
}

// The position is that of the latest element that equals the running extreme.
Rule running_extreme(Fn fn) {
  return [=](const Call& c) -> Arg {
    const Val x = c.wide(c[0]);
    if (x.rank() == 0) return Args{x, constant(c.builder(), 0, DType::i64)};
    const int64_t axis = c[1].axis(x.rank());
    const Val best = x.scan(fn, axis);
    return Args{best, where(eq(x, best) | is_nan(x), x.positions(axis), 0).scan(Fn::max, axis)};
  };
}

// Each pass doubles the length of the run that every element has taken in.
Val running_log_sum_exp(const Call& c) {
  Val x = c.wide(c[0]);
  if (x.rank() == 0) return x;
  const int64_t axis = c[1].axis(x.rank());
  const Index i = axes_of(x.shape());
  constexpr int64_t kLongest = int64_t{1} << 24;
  const int64_t longest =
      x.size(axis).constant().value_or(std::min(x.size(axis).range().max, kLongest));
  c.builder().require_le(x.size(axis), longest, "logcumsumexp runs over 2^24 elements at most");
  for (int64_t shift = 1; shift < longest; shift *= 2)
    x = log_add_exp(x, x.padded_view(x.shape(), replaced(i, axis, i[axis] - shift), -kInf));
  return x;
}

// Adds each weight to its bin. What falls in the spare bins after the last is left out.
Val histogram(Val bins, Val weights, Expr count, Expr spare) {
  return scatter(weights.like(0).broadcast({count + spare}), weights.broadcast(bins.shape()), {0},
                 {0}, {bins}, Fn::add)
      .slice(0, 0, count);
}

Val count_bins(const Call& c) {
  const Val bins = c.as(c[0], DType::i64);
  const Val needed = maximum(bins.reduce(Fn::max, {0}), -1).reshape({}) + 1;
  const Expr count = max(c.read(needed, {}, 16), c["minlength"].size());
  return histogram(bins, c["weights"] ? c.wide(c["weights"]) : bins.like(1), count, 0)
      .cast(c.dtype());
}

// A histogram's operand as i64, if it holds integers, and its n bins reach from 0 to n - 1. Each
// number is then its own bin. With more bins, eager's float32 arithmetic could round to another.
Val ids_with_a_bin_each(const Call& c) {
  constexpr int64_t kMostBins = 2048;
  Value x = c[0].val().node();
  if (x->op == Op::cast && x->dtype == DType::f32) x = x->in[0];
  const int64_t count = c["bins"].size().constant().value_or(0);
  if (!is_integer(x->dtype) || count < 2 || count > kMostBins || c["min"].real() != 0 ||
      c["max"].real() != static_cast<double>(count - 1))
    return {};
  return Val(c.builder(), x).cast(DType::i64).flat();
}

// The bin of each element of a histogram's operand, or the number of bins if it is in none.
Val bin_of_each(const Call& c) {
  // Eager takes integers only on a GPU, where it finds their bins in int64.
  const DType type = is_float(c.dtype()) ? compute_type(c.dtype()) : DType::i64;
  auto is_whole = [](const Arg& bound) { return bound.real() == std::trunc(bound.real()); };
  if (!is_float(type) && !(is_whole(c["min"]) && is_whole(c["max"])))
    fail<Unsupported>("a histogram of integers needs whole bounds");
  const Val x = c.as(c[0], type).flat();
  const Expr count = c["bins"].size();
  if (const Val ids = ids_with_a_bin_each(c))
    return where((ids >= 0) & (ids < ids.like_size(count)), ids, ids.like_size(count));
  Val low = c.as(c["min"], type), high = c.as(c["max"], type);
  if (c["min"].real() == c["max"].real()) {
    const Val least = x.reduce(Fn::min, {0}), most = x.reduce(Fn::max, {0});
    low = where(least < most, least, least - 1);
    high = where(least < most, most, most + 1);
  }
  const Val bin = minimum((x - low) * x.like_size(count) / (high - low), x.like_size(count - 1));
  return where((x >= low) & (x <= high), bin, x.like_size(count)).cast(DType::i64);
}

Val equal_bins(const Call& c) {
  const Val bins = bin_of_each(c);
  const Expr count = c["bins"].size();
  // Up to this many comparisons, each bin counts for itself. That saves a scatter's second kernel.
  constexpr int64_t kMostCompared = 1 << 20;
  if (provably_le(count * bins.size(0), kMostCompared)) {
    const Val hits = eq(iota(c.builder(), count).unsqueeze(1), bins.unsqueeze(0));
    return hits.cast(DType::i32).sum({1}).flat().cast(c.dtype());
  }
  return histogram(bins, bins.like(1), count, 1).cast(c.dtype());
}

Val distances(Val a, Val b, double p) {
  const int64_t last = a.rank() > b.rank() ? a.rank() : b.rank();
  return vector_norm(a.unsqueeze(a.rank() - 1) - b.unsqueeze(b.rank() - 2), p, {last})
      .squeeze({last});
}

// The part of the matrix of distances that lies above its diagonal, row by row.
Val distances_of_pairs(const Call& c) {
  const Val x = c.wide(c[0]), all = distances(x, x, c["p"].real());
  const Expr n = x.size(0), count = n * (n - 1) / 2;
  const Val row = all.positions(0), column = all.positions(1);
  const Val place = row * (row.like_size(2 * n - 3) - row) / 2 + column - 1;
  return scatter(x.like(0).broadcast({count + 1}), all, {0}, {0},
                 {where(row < column, place, row.like_size(count))})
      .slice(0, 0, count);
}

}  // namespace

Moments moments(Val x, const Ints& axes, double correction) {
  const Val mean = x.mean(axes), deviation = x - mean, count = x.like_size(x.count(axes));
  const Val divisor = correction == 0 ? count : maximum(count - correction, 0);
  return {mean, (deviation * deviation).sum(axes) / divisor};
}

Val vector_norm(Val x, double p, const Ints& axes) {
  if (p == 0) return ne(x, 0).cast(x.dtype()).sum(axes);
  if (p == kInf) return maximum(abs(x).reduce(Fn::max, axes), 0);
  if (p == -kInf) return abs(x).reduce(Fn::min, axes);
  return power(power(p == 2 ? x : abs(x), p).sum(axes), 1 / p);
}

void add_reductions(Rules& rules) {
  rules.add("sum", plain(Fn::add));
  rules.add("prod", plain(Fn::mul));
  rules.add("mean", reduction([](auto&, Val x, const Ints& axes) { return x.mean(axes); }));
  rules.add("nansum", [](const Call& c) {
    const Val x = c[0].val(), numbers = where(is_nan(x), 0, x).cast(c.dtype()).widen();
    return finished(c, numbers.reduce(for_dtype(Fn::add, numbers), reduced_axes(c)));
  });
  for (auto [fn, position] : {std::pair(Fn::min, Fn::argmin), std::pair(Fn::max, Fn::argmax)}) {
    rules.add(fmt::format("{0} a{0}", name_of(fn)), min_or_max(fn, position));
    rules.add(name_of(position), [position](const Call& c) {
      return finished(c, extreme(c, position, c[0].val(), reduced_axes(c)));
    });
    rules.add(fmt::format("cum{}", name_of(fn)), running_extreme(fn));
  }
  rules.add("any _is_any_true", any_or_all(Fn::max));
  rules.add("all _is_all_true", any_or_all(Fn::min));
  rules.add("count_nonzero", [](const Call& c) {
    return finished(c, c.as(c[0], DType::b8).cast(DType::i64).sum(reduced_axes(c)));
  });
  rules.add("var var_mean", spread(false));
  rules.add("std std_mean", spread(true));
  rules.add("logsumexp", reduction(log_sum_exp));
  rules.add("linalg_vector_norm norm", reduction([](const Call& c, Val x, const Ints& axes) {
              return vector_norm(x, c[1].real_or(2), axes);
            }));
  rules.add("cdist _cdist_forward",
            [](const Call& c) { return distances(c.wide(c[0]), c.wide(c[1]), c["p"].real()); });
  rules.add("pdist _pdist_forward", distances_of_pairs);
  rules.add("bincount", count_bins);
  rules.add("histc", equal_bins);
  rules.add("logcumsumexp _logcumsumexp", running_log_sum_exp);
  rules.add("cumsum", running(Fn::add));
  rules.add("cumprod", running(Fn::mul));

  for (auto [name, fn] : {std::pair("prims.sum", Fn::add), std::pair("prims.prod", Fn::mul),
                          std::pair("prims.amax", Fn::max), std::pair("prims.amin", Fn::min)}) {
    rules.add(name, [fn](const Call& c) {
      const Val x = c.wide(c[0]);
      return x.reduce(for_dtype(fn, x), c[1].integers()).squeeze(c[1].integers());
    });
  }
  rules.add("prims.var", [](const Call& c) {
    const Ints axes = c[1].integers();
    return moments(c.wide(c[0]), axes, c["correction"].real_or(1)).variance.squeeze(axes);
  });
}

}  // namespace kiln::aten
