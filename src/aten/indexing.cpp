// Ops that read or write at positions that a tensor gives.
#include "aten/families.h"

namespace kiln::aten {
namespace {

Val at_least_1d(Val x) { return x.rank() == 0 ? x.flat() : x; }

Val wrapped(Val position, Expr extent) {
  position = position.cast(DType::i64);
  const Value node = position.node();
  if (node->op == Op::index && provably_le(0, node->index[0])) return position;
  return where(position < 0, position + position.like_size(extent), position);
}

bool is_mask(const Arg& x) {
  return x && (x.tensor().dtype() == DType::b8 || x.tensor().dtype() == DType::u8);
}

// What x[indices] selects, in the terms of a gather or scatter.
struct Selection {
  Shape shape;
  Index index;
  Ints axes;
  Vals positions;
};

Selection select_by(const Call& c, const Shape& from, const Args& indices) {
  Selection s;
  int64_t axis = 0;
  for (const Arg& item : indices) {
    if (!is_mask(item)) {
      if (item) {
        s.axes.push_back(axis);
        s.positions.push_back(wrapped(item.val(), from.at(axis)));
      }
      ++axis;
      continue;
    }
    const int64_t rank = item.tensor().rank();
    if (rank == 0) fail<Unsupported>("it is indexed by a 0-d mask");
    const Val mask = c.as(item, DType::b8).broadcast(sublist(from, axis, axis + rank));
    for (Val position : true_positions(c, mask)) {
      s.axes.push_back(axis++);
      s.positions.push_back(position);
    }
  }
  Shape picks;
  for (Val position : s.positions) picks = c.builder().broadcast_shapes(picks, position.shape());
  // The picks take the place of the indexed axes if those are adjacent, and else come first.
  const bool are_adjacent = !s.axes.empty() && s.axes.back() - s.axes[0] + 1 == std::ssize(s.axes);
  const int64_t first = are_adjacent ? s.axes[0] : 0, end = first + std::ssize(picks);
  s.shape = without(from, s.axes);
  s.shape.insert(s.shape.begin() + first, picks.begin(), picks.end());
  s.index = without(axes_of(s.shape), sequence(first, end));
  for (int64_t indexed : s.axes) s.index = inserted(s.index, indexed, 0);
  for (Val& position : s.positions)
    position = position.placed(end - position.rank(), std::ssize(s.shape));
  return s;
}

// Sums in 16 bits would round at every step.
Val combine_at(Val base, Val updates, const Selection& s, Fn fn) {
  updates = updates.squeeze(sequence(0, updates.rank() - std::ssize(s.shape))).broadcast(s.shape);
  if (fn == Fn::none) return scatter(base, updates, s.index, s.axes, s.positions);
  if (base.dtype() == DType::b8) fn = fn == Fn::add ? Fn::max : fn == Fn::mul ? Fn::min : fn;
  return scatter(base.widen(), updates.widen(), s.index, s.axes, s.positions, fn);
}

Val index_put(const Call& c) {
  const Val x = c[0].val(), values = c.as(c["values"], x.dtype());
  const Args indices = c["indices"].list();
  const bool accumulates = c["accumulate"].flag();
  // One mask, and values that do not vary along it, need no positions.
  if (const auto only = std::ranges::find_if(indices, is_mask);
      only != indices.end() && std::ranges::count_if(indices, &Arg::is_tensor) == 1) {
    const int64_t first = only - indices.begin(), after = x.rank() - first - only->tensor().rank();
    if (const int64_t outer = std::max<int64_t>(values.rank() - after, 0);
        numel(sublist(values.shape(), 0, outer)) == 1) {
      const Val value = values.squeeze(sequence(0, outer));
      const Val mask = c.as(*only, DType::b8).placed(first, x.rank());
      return accumulates ? where(mask, x.widen() + value.widen(), x.widen())
                         : where(mask, value, x);
    }
  }
  return combine_at(x, values, select_by(c, x.shape(), indices), accumulates ? Fn::add : Fn::none);
}

// Whole slices of x along `axis`.
Selection slices_at(Val x, int64_t axis, Val positions) {
  const Val list = positions.cast(DType::i64).flat();
  const Shape shape = replaced(x.shape(), axis, list.size(0));
  return {shape, axes_of(shape), {axis}, {list.placed(axis, x.rank())}};
}

// Single elements of x, as torch.gather and torch.scatter address them.
Selection elements_at(Val x, int64_t axis, Val positions) {
  const Val all = at_least_1d(positions).cast(DType::i64);
  for (int64_t k = 0; k < x.rank(); ++k)
    if (k != axis) x.builder().require_le(all.size(k), x.size(k), "an index fits in its tensor");
  return {all.shape(), axes_of(all.shape()), {axis}, {all}};
}

Val read(Val x, const Selection& s) { return gather(x, s.shape, s.index, s.axes, s.positions); }

// Combines `updates` into x by the reduction that the call names, or else by `otherwise`.
Val reduce_at(const Call& c, Val x, Val updates, const Selection& s, Fn otherwise) {
  static const std::map<std::string, Fn> kReductions = {
      {"add", Fn::add},      {"sum", Fn::add},  {"mean", Fn::add},
      {"multiply", Fn::mul}, {"prod", Fn::mul}, {"amin", Fn::min},
      {"amax", Fn::max},     {"min", Fn::min},  {"max", Fn::max}};
  const std::string name = c["reduce"].text();
  const Fn fn = name.empty() ? otherwise : kReductions.at(name);
  const bool includes_self = !c["include_self"] || c["include_self"].flag();
  const Val start =
      includes_self ? x : combine_at(x, x.like(identity_of(fn, x.dtype())), s, Fn::none);
  Val result = combine_at(start, updates, s, fn);
  if (name == "mean") {
    const Val none = constant(c.builder(), includes_self, DType::i32, x.shape());
    const Val count = maximum(combine_at(none, none.like(1), s, Fn::add), 1).cast(result.dtype());
    if (x.dtype() == DType::b8) fail<Unsupported>("it takes the mean of bools");
    const Val borrow = (map(Fn::rem, result, count) < 0).cast(result.dtype());
    result = is_float(x.dtype()) ? result / count : result / count - borrow;
  }
  return result.reshape(c[0].tensor().shape());
}

Rule scatter_elements(Fn fn) {
  return [=](const Call& c) -> Arg {
    if (is_empty(c["index"].tensor().shape())) return c[0].val();
    const Val x = at_least_1d(c[0].val());
    const Selection s = elements_at(x, c["dim"].axis(x.rank()), c["index"].val());
    Val updates = c.as(c[3], x.dtype());
    for (int64_t k = 0; k < updates.rank(); ++k) {
      c.builder().require_le(s.shape[k], updates.size(k), "an index fits in its source");
      updates = updates.slice(k, 0, s.shape[k]);
    }
    return reduce_at(c, x, updates, s, fn);
  };
}

Rule scatter_slices(Fn fn, bool wraps) {
  return [=](const Call& c) -> Arg {
    const Val x = at_least_1d(c[0].val()), index = c["index"].val();
    const int64_t axis = c["dim"].axis(x.rank());
    Val updates = c.as(c[3], x.dtype());
    if (c["alpha"] && !c["alpha"].equals(1))
      updates = (updates.widen() * c.wide(c["alpha"])).narrow(x.dtype());
    return reduce_at(c, x, updates,
                     slices_at(x, axis, wraps ? wrapped(index, x.size(axis)) : index), fn);
  };
}

Val embedding(Val table, Val ids) {
  const Shape shape = joined(ids.shape(), {table.size(1)});
  return gather(table, shape, {0, axes_of(shape).back()}, {0},
                {ids.cast(DType::i64).unsqueeze(ids.rank())});
}

// Counts, for each i below `length`, the entries of `marks` that are at most i.
Val count_up_to(Val marks, Expr length) {
  const Val zeros = marks.like(0).broadcast({length + 1}),
            ones = marks.like(1).broadcast(marks.shape());
  return scatter(zeros, ones, {0}, {0}, {minimum(marks, marks.like_size(length))}, Fn::add)
      .slice(0, 0, length)
      .scan(Fn::add, 0);
}

// The length of every bag, if the offsets are known to cut all the ids into equal runs. They do for
// a 2-D input, whose offsets are an arange.
std::optional<Expr> common_length(Val offsets, Expr bags, Expr ids) {
  const auto length = bags == 0 ? std::nullopt : exact_quotient(ids, bags);
  if (!length || !provably_le(1, *length)) return std::nullopt;
  Value starts = offsets.node()->op == Op::cast ? offsets.node()->in[0] : offsets.node();
  const Expr wanted = axes_of(offsets.shape())[0] * *length;
  const bool are_equal = starts->op == Op::constant
                             ? wanted == 0 && starts->value.real() == 0
                             : starts->op == Op::index && starts->index[0] == wanted;
  return are_equal ? length : std::nullopt;
}

// Bags of one length are a reduction, which the gather of the rows fuses into. Others are
// scattered.
Args embedding_bag(const Call& c) {
  enum Mode : uint8_t { kSum, kMean, kMax };
  const Val ids = c.as(c["indices"], DType::i64).flat(), offsets = c["offsets"].val();
  const Expr bags = offsets.size(0) - (c["include_last_offset"].flag() ? 1 : 0);
  const std::optional<Expr> length = common_length(offsets, bags, ids.size(0));
  const int64_t mode = c["mode"].integer();
  Val is_padding;
  if (const int64_t padding = c["padding_idx"].integer_or(-1);
      c["padding_idx"] && (padding >= 0 || c.op == "embedding_bag"))
    is_padding = eq(ids, ids.like_size(wrap(padding, c[0].tensor().shape()[0])));
  Val rows = embedding(c[0].val(), ids).widen();
  if (c["per_sample_weights"]) rows = rows * c.wide(c["per_sample_weights"]).flat().unsqueeze(1);

  auto collect = [&](Val items, Fn fn) {
    const Val nothing = items.like(identity_of(fn, items.dtype()));
    if (length) {
      if (is_padding) items = where(is_padding.unsqueeze(1), nothing, items);
      return items.reshape({bags, *length, items.size(1)}).reduce(fn, {1}).squeeze({1});
    }
    // What belongs to no bag goes to a spare one at the end.
    Val bag = count_up_to(offsets.cast(DType::i64), ids.size(0)) - 1;
    if (is_padding) bag = where(is_padding, bag.like_size(bags), bag);
    const Val start = nothing.broadcast({bags + 1, items.size(1)});
    return combine_at(start, items, slices_at(start, 0, bag), fn).slice(0, 0, bags);
  };
  const Val total = collect(rows, mode == kMax ? Fn::max : Fn::add);
  if (mode == kSum) return {total};
  if (length && !is_padding) return {mode == kMean ? total / total.like_size(*length) : total};
  // A reduction counts again for each column, so that it needs no loop of its own.
  const Shape ones{ids.size(0), length ? rows.size(1) : 1};
  const Val counts = collect(rows.like(1).broadcast(ones), Fn::add);
  return {mode == kMean ? total / maximum(counts, 1) : where(eq(counts, 0), 0, total)};
}

// For each element of the result, which of `repeats` it comes from.
Val repeated_positions(const Call& c, Val repeats) {
  const Val counts = repeats.cast(DType::i64);
  const Expr length = c["output_size"]
                          ? c["output_size"].size()
                          : c.read(counts.sum({0}).reshape({}), {}, counts.size(0).hint());
  return count_up_to(counts.scan(Fn::add, 0), length);
}

Val repeat_interleave(const Call& c) {
  if (!c["self"]) return repeated_positions(c, c["repeats"].val()).cast(c.dtype());
  const Val x = c["dim"] ? at_least_1d(c[0].val()) : c[0].val().flat();
  const int64_t axis = c["dim"] ? c["dim"].axis(x.rank()) : 0;
  if (c["repeats"].is_tensor()) {
    const Val repeats = c["repeats"].val().broadcast({x.size(axis)});
    return read(x, slices_at(x, axis, repeated_positions(c, repeats)));
  }
  const Expr count = c["repeats"].size();
  const Val spread = x.unsqueeze(axis + 1).broadcast(inserted(x.shape(), axis + 1, count));
  return spread.reshape(replaced(x.shape(), axis, x.size(axis) * count));
}

// Where the first `count` true elements of a flat mask lie, and -1 after the last.
Val first_true(Val mask, Expr count) {
  const Val rank = mask.cast(DType::i64).scan(Fn::add, 0) - 1, spare = rank.like_size(count);
  return scatter(rank.like(-1).broadcast({count + 1}), mask.positions(0), {0}, {0},
                 {where(mask, minimum(rank, spare), spare)})
      .slice(0, 0, count);
}

Vals unravel(Val flat, const Shape& shape) {
  Vals positions(shape.size());
  for (size_t k = shape.size(); k-- > 0;) {
    positions[k] = k == 0 ? flat : map(Fn::rem, flat, flat.like_size(shape[k]));
    flat = flat / flat.like_size(shape[k]);
  }
  return positions;
}

Val side_by_side(const Vals& positions, Expr count, Builder& b) {
  return positions.empty() ? constant(b, 0, DType::i64, {count, 0}) : stack(positions, 1);
}

Val masked_scatter(const Call& c) {
  const Shape shape = c.builder().broadcast_shapes(c[0].tensor().shape(), c[1].tensor().shape());
  const Val x = c[0].val().broadcast(shape).flat(), source = c[2].val().flat();
  if (source.size(0) == 0) return x.reshape(shape);
  const Val mask = c.as(c[1], DType::b8).broadcast(shape).flat();
  const Val rank = where(mask, mask.cast(DType::i64).scan(Fn::add, 0) - 1, 0);
  // A spare element keeps the read in range when a dynamic source is empty.
  const Shape longer{max(source.size(0), 1)};
  return where(mask, source.padded_view(longer, axes_of(longer), 0).take_along(0, rank), x)
      .reshape(shape);
}

}  // namespace

Val true_places(const Call& c, Val mask) {
  const Val flat = mask.flat();
  const Expr size = flat.size(0);
  const Val count = flat.cast(DType::i64).sum({0}).reshape({});
  return first_true(
      flat, c.read(count, {0, std::min(size.range().max, kMaxSize)}, (size.hint() + 1) / 2));
}

Vals true_positions(const Call& c, Val mask) { return unravel(true_places(c, mask), mask.shape()); }

Val take_slices(Val x, int64_t axis, Val positions) {
  return read(x, slices_at(x, axis, positions));
}

void add_indexing(Rules& rules) {
  rules.add("index _unsafe_index", [](const Call& c) {
    return read(c[0].val(), select_by(c, c[0].tensor().shape(), c[1].list()));
  });
  rules.add("index_put _unsafe_index_put _index_put_impl", index_put);
  rules.add("embedding", [](const Call& c) { return embedding(c[0].val(), c[1].val()); });
  rules.add("embedding_renorm", [](const Call& c) {
    const Val table = c[0].val(), limit = c.wide(c["max_norm"]);
    const Selection s = slices_at(table, 0, wrapped(c[1].val(), table.size(0)));
    const Val rows = read(table, s).widen(), norm = vector_norm(rows, c["norm_type"].real(), {1});
    const Val scaled = where(norm > limit, rows * (limit / (norm + 1e-7)), rows);
    return combine_at(table, scaled.narrow(table.dtype()), s, Fn::none);
  });
  rules.add("embedding_bag _embedding_bag _embedding_bag_forward_only", embedding_bag);
  rules.add("index_select", [](const Call& c) {
    const Val x = at_least_1d(c[0].val()), result = take_slices(x, c[1].axis(x.rank()), c[2].val());
    return c[0].tensor().rank() == 0 ? result.reshape({}) : result;
  });
  rules.add("gather", [](const Call& c) {
    const Val x = at_least_1d(c[0].val()), index = c["index"].val();
    if (is_empty(index.shape())) return index.cast(x.dtype());
    return read(x, elements_at(x, c[1].axis(x.rank()), index)).reshape(index.shape());
  });
  rules.add("take_along_dim", [](const Call& c) {
    const Val x = c["dim"] ? c[0].val() : c[0].val().flat();
    const int64_t axis = c["dim"] ? c["dim"].axis(x.rank()) : 0;
    const Val index = c["dim"] ? c[1].val() : c[1].val().flat();
    return x.rank() == 0 ? x : x.take_along(axis, wrapped(index, x.size(axis)));
  });
  rules.add("take", [](const Call& c) {
    const Val x = c[0].val().flat(), index = c[1].val();
    return take_slices(x, 0, wrapped(index, x.size(0))).reshape(index.shape());
  });
  rules.add("put", [](const Call& c) {
    const Val x = c[0].val().flat();
    return reduce_at(c, x, c[2].val().flat(), slices_at(x, 0, wrapped(c[1].val(), x.size(0))),
                     c["accumulate"].flag() ? Fn::add : Fn::none);
  });
  rules.add("scatter scatter_reduce", scatter_elements(Fn::none));
  rules.add("scatter_add", scatter_elements(Fn::add));
  rules.add("index_copy index_reduce", scatter_slices(Fn::none, false));
  rules.add("index_fill", scatter_slices(Fn::none, true));
  rules.add("index_add", scatter_slices(Fn::add, false));
  rules.add("repeat_interleave", repeat_interleave);
  rules.add("masked_scatter", masked_scatter);

  rules.add("nonzero argwhere", [](const Call& c) {
    const Val mask = c.as(c[0], DType::b8), places = true_places(c, mask);
    return side_by_side(unravel(places, mask.shape()), places.size(0), c.builder());
  });
  rules.add("nonzero_numpy", [](const Call& c) {
    const Vals positions = true_positions(c, at_least_1d(c.as(c[0], DType::b8)));
    return Args(positions.begin(), positions.end());
  });
  rules.add("nonzero_static", [](const Call& c) {
    const Val mask = c.as(c[0], DType::b8), places = first_true(mask.flat(), c["size"].size());
    return where((places < 0).unsqueeze(1), c["fill_value"].integer(),
                 side_by_side(unravel(places, mask.shape()), places.size(0), c.builder()));
  });
  rules.add("masked_select", [](const Call& c) {
    const Shape shape = c.builder().broadcast_shapes(c[0].tensor().shape(), c[1].tensor().shape());
    const Val places = true_places(c, c.as(c[1], DType::b8).broadcast(shape));
    return take_slices(c[0].val().broadcast(shape).flat(), 0, places);
  });
  rules.add("one_hot", [](const Call& c) {
    const Val ids = c[0].val();
    const Expr classes = !c[1].equals(-1)
                             ? c[1].size()
                             : c.read(ids.flat().reduce(Fn::max, {0}).reshape({}) + 1, {}, 16);
    // Looking each id up reports the ones that are out of range.
    const Val all = iota(c.builder(), classes);
    const Val checked = take_slices(all, 0, ids).reshape(joined(ids.shape(), {1}));
    return eq(checked, all).cast(c.dtype());
  });
}

}  // namespace kiln::aten
