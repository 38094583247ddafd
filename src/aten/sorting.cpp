// Sorting, and what is built on it: top-k, order statistics, searches and unique.
#include <bit>

#include "aten/control.h"
#include "aten/families.h"

namespace kiln::aten {
namespace {

// Up to this length a search compares all pairs, which fuses with the ops around it.
constexpr int64_t kLongestCompared = 32;
constexpr int64_t kLongestSearched = (int64_t{1} << 32) - 1;

Val as_key(Val x) { return x.dtype() == DType::b8 ? x.cast(DType::u8) : x.widen(); }

// The operand and its axis. A 0-d tensor has one axis, and with no `dim` all elements are one row.
std::pair<Val, int64_t> rows_of(const Call& c) {
  const Val x = c[0].val();
  if (x.rank() == 0 || !c["dim"]) return {x.flat(), 0};
  return {x, c["dim"].axis(x.rank())};
}

// The values at `positions`, and those, in the rank that the call gives.
Arg with_positions(const Call& c, Val x, int64_t axis, Val positions) {
  auto shaped = [&](Val y) {
    return std::ssize(c.expected.at(0).sizes) < y.rank() ? y.squeeze({axis}) : y;
  };
  if (c.op == "argsort") return shaped(positions);
  const Val values = shaped(x.take_along(axis, positions));
  return c.expected.size() == 1 ? Arg(values) : Args{values, shaped(positions)};
}

Arg sort(const Call& c) {
  const auto [x, axis] = rows_of(c);
  return with_positions(c, x, axis, argsort(x, axis, c["descending"].flag(), x.size(axis)));
}

Expr checked_count(const Call& c, Expr least, Expr size) {
  const Expr k = c["k"].size();
  c.builder().require_le(least, k, "k is in range");
  c.builder().require_le(k, size, "k is at most the length of its axis");
  return k;
}

Arg median(const Call& c) {
  const auto [x, axis] = rows_of(c);
  if (x.size(axis) == 0) return x.like(kNaN);
  c.builder().require_le(1, x.size(axis), "a median is taken of something");
  const Val nans = is_nan(x).cast(DType::i64).sum({axis});
  const Val numbers = nans.like_size(x.size(axis)) - nans, middle = maximum(numbers - 1, 0) / 2;
  const Val place = c.op == "median" ? where(nans > 0, numbers, middle) : middle;
  return with_positions(c, x, axis, argsort(x, axis, false, x.size(axis)).take_along(axis, place));
}

// Whether each slice along `axis` differs from the one before it, element by element.
Val differs_from_previous(Val x, int64_t axis) {
  const Index i = axes_of(x.shape());
  const Val keys = as_key(x), before = keys.view(x.shape(), replaced(i, axis, max(i[axis] - 1, 0)));
  return ne(keys, before);
}

// The smallest of the most frequent values, and the last place where it occurs.
Arg mode(const Call& c) {
  const auto [x, axis] = rows_of(c);
  c.builder().require_le(1, x.size(axis), "a mode is taken of something");
  const Val order = argsort(x, axis, false, x.size(axis)), place = x.positions(axis);
  const Val starts = where(differs_from_previous(x.take_along(axis, order), axis), place, 0);
  const Val end = (place - starts.scan(Fn::max, axis)).reduce(Fn::argmax, {axis});
  return with_positions(c, x, axis, order.take_along(axis, end));
}

Val search(const Call& c, const Arg& sequence, const Arg& values) {
  const DType type = common_type({sequence, values});
  Val rows = c.as(sequence, type), wanted = c.as(values, type);
  const int64_t last = rows.rank() - 1;
  if (c["sorter"]) rows = rows.take_along(last, c["sorter"].val());
  const bool is_right = c["right"].flag() || c["side"].text() == "right";
  return insertion_points(rows, last == 0 ? wanted.flat() : wanted, is_right)
      .reshape(wanted.shape())
      .cast(c.dtype());
}

Val is_in(const Call& c) {
  const DType type = common_type({c[0], c[1]});
  const Val x = as_key(c.as(c[0], type)), tests = as_key(c.as(c[1], type)).flat();
  const Expr count = tests.size(0);
  Val found;
  if (provably_le(count, kLongestCompared)) {
    found = eq(x.unsqueeze(x.rank()), tests).reduce(Fn::max, {x.rank()}).squeeze({x.rank()});
  } else {
    const Val sorted = tests.take_along(0, argsort(tests, 0, false, count));
    const Val place = insertion_points(sorted, x.flat(), false);
    const Val there = sorted.padded_view({count + 1}, axes_of({count + 1}), 0).take_along(0, place);
    found = ((place < place.like_size(count)) & eq(there, x.flat())).reshape(x.shape());
  }
  return c["invert"].flag() ? ~found : found;
}

// The order of the rows of a matrix, by their first column, then by their second, and so on.
Val lexical_order(const Call& c, Val rows) {
  const Expr count = rows.size(0), width = rows.size(1);
  if (width == 1) return argsort(rows.flat(), 0, false, count);
  auto by_column = [&](const Trip& trip, const Vals& order) {
    const Val column = trip.reversed(width).select(rows, 1).take_along(0, order[0]);
    return Vals{order[0].take_along(0, argsort(column, 0, false, count))};
  };
  return repeat(c.context, width, 4, {iota(c.builder(), count)}, by_column)[0];
}

// The distinct slices, each slice's place among them, and how often each occurs.
Args unique(const Call& c) {
  const auto [x, axis] = rows_of(c);
  const Expr length = x.size(axis);
  const Val rows = x.move_axis(axis, 0).reshape({length, numel(without(x.shape(), {axis}))});
  const bool sorts = c.op.find("consecutive") == std::string::npos;
  const Val place = iota(c.builder(), length), order = sorts ? lexical_order(c, rows) : place;
  const Val changes = differs_from_previous(sorts ? take_slices(rows, 0, order) : rows, 0);
  const Val is_first = changes.reduce(Fn::max, {1}).flat() | eq(place, 0);
  const Val starts = true_places(c, is_first), group = is_first.cast(DType::i64).scan(Fn::add, 0);
  const Shape& groups = starts.shape();
  const Val next = starts.padded_view(groups, {axes_of(groups)[0] + 1}, kMaxSize);
  Val inverse = group - 1, counts = minimum(next, next.like_size(length)) - starts;
  if (sorts) inverse = scatter(place.like(0).broadcast({length}), inverse, {0}, {0}, {order});
  if (!c["dim"]) inverse = inverse.reshape(c[0].tensor().shape());

  Args results{take_slices(x, axis, order.take_along(0, starts))};
  for (auto [name, value] : {std::pair("return_inverse", inverse), {"return_counts", counts}}) {
    if (results.size() == c.expected.size()) break;
    const bool is_given = c[name].flag() || c.expected[results.size()].sizes != Ints{0};
    results.emplace_back(is_given ? value : place.like(0).broadcast({0}));
  }
  return results;
}

}  // namespace

Val argsort(Val x, int64_t axis, bool descends, Expr count) {
  if (count == 1 && descends) return as_key(x).reduce(Fn::argmax, {axis});
  return {x.builder(), x.builder().sort(x.node(), axis, descends, count)};
}

// A binary search that settles one bit of the result at a time.
Val insertion_points(Val sorted, Val values, bool after_equals) {
  Builder& b = sorted.builder();
  const int64_t last = sorted.rank() - 1;
  const Expr length = sorted.size(last);
  b.require_le(length, kLongestSearched, "a searched sequence is shorter than 2^32");
  const Shape shape = replaced(sorted.shape(), last, max(length, 1));
  const Val keys = as_key(sorted).padded_view(shape, axes_of(shape), 0), wanted = as_key(values);
  Val count = constant(b, 0, DType::i64, wanted.shape());
  const uint64_t longest = std::min(length.range().max, kLongestSearched);
  for (auto step = static_cast<int64_t>(std::bit_floor(longest)); step > 0; step /= 2) {
    const Val more = count + step, fits = more <= more.like_size(length);
    const Val key = keys.take_along(last, where(fits, more - 1, 0));
    count = where(fits & ~(after_equals ? key > wanted : key >= wanted), more, count);
  }
  return count;
}

void add_sorting(Rules& rules) {
  rules.add("sort argsort", sort);
  rules.add("topk", [](const Call& c) {
    const auto [x, axis] = rows_of(c);
    const Expr count = checked_count(c, 0, x.size(axis));
    return with_positions(c, x, axis, argsort(x, axis, c["largest"].flag(), count));
  });
  rules.add("kthvalue", [](const Call& c) {
    const auto [x, axis] = rows_of(c);
    const Expr k = checked_count(c, 1, x.size(axis));
    return with_positions(c, x, axis, argsort(x, axis, false, k).slice(axis, k - 1, 1));
  });
  rules.add("median nanmedian", median);
  rules.add("mode", mode);
  rules.add("searchsorted", [](const Call& c) { return search(c, c[0], c[1]); });
  rules.add("bucketize", [](const Call& c) { return search(c, c[1], c[0]); });
  rules.add("isin", is_in);
  rules.add("_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive", unique);
}

}  // namespace kiln::aten
