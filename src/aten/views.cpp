// Ops whose result shares memory with their operand.
#include "aten/families.h"

namespace kiln::aten {
namespace {

// Fills in the size that is given as -1.
Shape inferred(const Call& c, Shape shape, Expr total) {
  const auto open = std::ranges::find(shape, Expr(-1));
  if (open == shape.end()) return shape;
  *open = 1;
  const Expr rest = numel(shape);
  c.builder().require_le(1, rest, "a size given as -1 is inferred from sizes that are not 0");
  *open =
      exact_quotient(total, rest).value_or(total / (provably_le(0, rest) ? rest : max(rest, 1)));
  return shape;
}

Shape as_shape(const Ints& values) { return {values.begin(), values.end()}; }

Tensor view_or_copy(const Call& c, const Shape& shape) {
  const Tensor& x = c[0].tensor();
  if (shape == x.shape()) return x;
  const Meta& traced = x.meta();
  const bool was_view = contains(traced.sizes, 0) ||
                        distance_from_view(as_shape(traced.sizes), as_shape(traced.strides),
                                           as_shape(c.expected.at(0).sizes)) == 0;
  return x.view_or_copy(x.reshape(shape), was_view, [=](const Shape& old, const Shape& strides) {
    return distance_from_view(old, strides, shape);
  });
}

Tensor without_axes(const Tensor& x, const Ints& axes) {
  Tensor result = x;
  for (int64_t k = x.rank(); k-- > 0;)
    if (contains(axes, k)) result = result.select(k, 0);
  return result;
}

Tensor squeeze(const Call& c) {
  const Tensor& x = c[0].tensor();
  if (x.rank() == 0) return x;
  Ints dropped;
  for (int64_t axis : c["dim"] ? c["dim"].axes(x.rank()) : sequence(0, x.rank())) {
    const Expr size = x.shape()[axis];
    const char* reason = "squeeze gives the rank that it had when the model was traced";
    if (x.meta().sizes[axis] == 1) {
      c.builder().require_equal(size, 1, reason);
      dropped.push_back(axis);
    } else {
      c.builder().require_le(1, distance(size, 1), reason);
    }
  }
  return without_axes(x, dropped);
}

Tensor expand(const Call& c, const Tensor& x, Shape shape) {
  const int64_t added = std::ssize(shape) - x.rank();
  for (int64_t k = 0; k < x.rank(); ++k) {
    Expr& size = shape[added + k];
    const Expr given = x.shape()[k];
    if (given == 1 && size != -1) continue;
    if (size != -1) c.builder().require_equal(given, size, "expand keeps sizes that are not 1");
    size = given;
  }
  Index index = sublist(axes_of(shape), added, std::ssize(shape));
  for (int64_t k = 0; k < x.rank(); ++k)
    if (x.shape()[k] == 1) index[k] = 0;
  return x.view(shape, index);
}

Tensor transpose(const Tensor& x, int64_t a, int64_t b) {
  if (x.rank() < 2) return x;
  Ints order = sequence(0, x.rank());
  std::swap(order[a], order[b]);
  return x.permute(order);
}

Tensor move_axes(const Call& c) {
  const Tensor& x = c[0].tensor();
  if (x.rank() == 0) return x;
  const Ints from = c[1].axes(x.rank()), to = c[2].axes(x.rank());
  Ints order(x.rank());
  const Ints sources = joined(from, without(sequence(0, x.rank()), from));
  const Ints places = joined(to, without(sequence(0, x.rank()), to));
  for (int64_t k = 0; k < x.rank(); ++k) order[places[k]] = sources[k];
  return x.permute(order);
}

Args split(const Tensor& x, int64_t axis, const Shape& lengths) {
  Args parts;
  Expr start = 0;
  for (Expr length : lengths)
    parts.emplace_back(x.slice(axis, std::exchange(start, start + length), length));
  return parts;
}

// Into as many parts as when the model was traced, all but the last of this length.
Args split_evenly(const Call& c, int64_t axis, Expr length) {
  const Tensor& x = c[0].tensor();
  const int64_t count = std::ssize(c.expected);
  const Expr last = x.shape()[axis] - length * (count - 1);
  const char* reason = "a split gives as many parts as when the model was traced";
  if (count > 1 && x.shape()[axis] != 0) c.builder().require_le(1, last, reason);
  c.builder().require_le(last, length, reason);
  return split(x, axis, joined(Shape(count - 1, length), {last}));
}

Args split_by_argument(const Call& c) {
  const Tensor& x = c[0].tensor();
  const int64_t axis = c["dim"].axis(x.rank());
  if (!c[1].is_list()) return split_evenly(c, axis, c[1].size());
  const Shape lengths = c[1].sizes();
  const char* reason = "the parts of a split make up the whole";
  for (Expr length : lengths) c.builder().require_le(0, length, reason);
  c.builder().require_equal(std::accumulate(lengths.begin(), lengths.end(), Expr(0)),
                            x.shape()[axis], reason);
  return split(x, axis, lengths);
}

Args tensor_split(const Call& c) {
  const Tensor& x = c[0].tensor();
  const int64_t axis = c["dim"].axis(x.rank());
  if (!c[1].is_list()) {
    const int64_t count = c[1].integer();
    return split(x, axis, mapped(sequence(0, count), [&](int64_t k) {
                   return (x.shape()[axis] + count - 1 - k) / count;
                 }));
  }
  const Args bounds = joined(joined({Arg()}, c[1].list()), {Arg()});
  Args parts;
  for (size_t k = 1; k < bounds.size(); ++k)
    parts.emplace_back(sliced(c, x, axis, bounds[k - 1], bounds[k], 1));
  return parts;
}

Tensor unfold(const Call& c) {
  const Tensor x = c[0].tensor().rank() == 0 ? c[0].tensor().reshape({1}) : c[0].tensor();
  const int64_t axis = c[1].axis(x.rank());
  const Expr size = c[2].size(), step = c[3].size(), extent = x.shape()[axis];
  if (c[0].tensor().rank() == 0) return x.slice(0, 0, size);
  c.builder().require_le(size, extent, "the window of unfold fits in the tensor");
  const Shape shape = joined(replaced(x.shape(), axis, (extent - size) / step + 1), {size});
  const Index axes = axes_of(shape);
  return x.view(shape, replaced(sublist(axes, 0, x.rank()), axis, axes[axis] * step + axes.back()));
}

// The order of axes that a memory format asks for. Empty if it keeps what there is.
Ints order_of_format(const Arg& format, int64_t rank) {
  const std::string name = format.get<int64_t>() ? "contiguous_format" : format.text();
  if (name.starts_with("channels_last")) return order_moving(rank, 1, rank - 1);
  return name == "contiguous_format" ? sequence(0, rank) : Ints{};
}

Arg convert(const Call& c) {
  const Tensor& x = c[0].tensor();
  if (x.dtype() != c.dtype() || c["copy"].flag()) return c.as(c[0], c.dtype());
  const Ints order = order_of_format(c["memory_format"], x.rank());
  if (order.empty()) return x;
  return x.view_or_copy(x, x.meta().is_dense_in(order),
                        [=](const Shape& shape, const Shape& strides) {
                          return distance_from_dense(shape, strides, order);
                        });
}

}  // namespace

Tensor sliced(const Call& c, const Tensor& x, int64_t axis, const Arg& start, const Arg& end,
              Expr step) {
  const Expr extent = x.shape().at(axis);
  auto bound = [&](const Arg& given, Expr otherwise) {
    if (!given) return otherwise;
    if (given.known() && std::abs(given.real()) >= kMaxSize) return given.real() > 0 ? extent : 0;
    return min(max(wrap(given.size(), extent), 0), extent);
  };
  c.builder().require_le(1, step, "the step of a slice is positive");
  const Expr first = bound(start, 0);
  return x.slice(axis, first, ceil_div(max(bound(end, extent) - first, 0), step), step);
}

Tensor selected(const Call& c, const Tensor& x, int64_t axis, Expr position) {
  const Expr extent = x.shape().at(axis);
  c.builder().require_le(-extent, position, "an index is in range");
  c.builder().require_le(position + 1, extent, "an index is in range");
  return x.select(axis, wrap(position, extent));
}

Tensor diagonal(const Tensor& x, int64_t offset, int64_t rows, int64_t columns) {
  const int64_t row = std::max<int64_t>(-offset, 0), column = std::max<int64_t>(offset, 0);
  const Expr length = max(min(x.shape()[rows] - row, x.shape()[columns] - column), 0);
  const Shape shape = joined(without(x.shape(), {rows, columns}), {length});
  const Index axes = axes_of(shape);
  const Ints order = joined(without(sequence(0, x.rank()), {rows, columns}), {rows, columns});
  return x.permute(order).view(
      shape, joined(sublist(axes, 0, x.rank() - 2), {axes.back() + row, axes.back() + column}));
}

void add_views(Rules& rules) {
  rules.add("alias detach lift_fresh resolve_conj resolve_neg conj real positive prims.view_of",
            [](const Call& c) { return c[0]; });
  rules.add("to type_as", convert);
  rules.add("contiguous", convert);
  rules.add("view _unsafe_view _reshape_alias", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    if (c["dtype"]) return reinterpreted(x, c.dtype());
    return x.reshape(inferred(c, c[1].sizes(), numel(x.shape())));
  });
  rules.add("view_as", [](const Call& c) { return c[0].tensor().reshape(c[1].tensor().shape()); });
  rules.add("reshape", [](const Call& c) {
    return view_or_copy(c, inferred(c, c[1].sizes(), numel(c[0].tensor().shape())));
  });
  rules.add("reshape_as", [](const Call& c) { return view_or_copy(c, c[1].tensor().shape()); });
  rules.add("flatten", [](const Call& c) {
    const Shape& shape = c[0].tensor().shape();
    const int64_t rank = std::ssize(shape), first = c[1].axis(rank), end = c[2].axis(rank) + 1;
    if (rank == 0) return view_or_copy(c, {1});
    return view_or_copy(c, inserted(without(shape, sequence(first, end)), first,
                                    numel(sublist(shape, first, end))));
  });
  rules.add("unflatten", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    const int64_t axis = c[1].axis(x.rank());
    const Shape parts = inferred(c, c[2].sizes(), x.shape().at(axis));
    return x.reshape(
        joined(joined(sublist(x.shape(), 0, axis), parts), sublist(x.shape(), axis + 1, x.rank())));
  });
  rules.add("squeeze", squeeze);
  rules.add("unsqueeze", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    const int64_t axis = c[1].axis(x.rank() + 1);
    const Shape shape = inserted(x.shape(), axis, 1);
    return x.view(shape, without(axes_of(shape), {axis}));
  });
  rules.add("expand broadcast_to",
            [](const Call& c) { return expand(c, c[0].tensor(), c[1].sizes()); });
  rules.add("expand_as",
            [](const Call& c) { return expand(c, c[0].tensor(), c[1].tensor().shape()); });
  rules.add("broadcast_tensors", [](const Call& c) {
    Shape shape;
    for (const Arg& x : c[0].list())
      shape = c.builder().broadcast_shapes(shape, x.tensor().shape());
    return mapped(c[0].list(), [&](const Arg& x) { return Arg(expand(c, x.tensor(), shape)); });
  });
  rules.add("prims.broadcast_in_dim", [](const Call& c) {
    Shape placed(c[1].list().size(), 1);
    const Ints axes = c[2].integers();
    for (size_t k = 0; k < axes.size(); ++k) placed[axes[k]] = c[0].tensor().shape()[k];
    return expand(c, c[0].tensor().reshape(placed), c[1].sizes());
  });

  rules.add("permute prims.transpose", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    return x.rank() == 0 ? x : x.permute(c[1].axes(x.rank()));
  });
  rules.add("transpose swapaxes swapdims", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    return transpose(x, c[1].axis(x.rank()), c[2].axis(x.rank()));
  });
  rules.add("t mT", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    return transpose(x, x.rank() - 2, x.rank() - 1);
  });
  rules.add("movedim moveaxis", move_axes);

  rules.add("slice", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    return sliced(c, x, c["dim"].axis(x.rank()), c["start"], c["end"], c["step"].size());
  });
  rules.add("select", [](const Call& c) {
    return selected(c, c[0].tensor(), c[1].axis(c[0].tensor().rank()), c[2].size());
  });
  rules.add("narrow", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    const int64_t axis = c[1].axis(x.rank());
    const Expr extent = x.shape().at(axis), length = c[3].size();
    const Expr given =
        c[2].is_tensor() ? c.read(c[2].val(), {-kMaxSize, kMaxSize}, 0) : c[2].size();
    const Expr start = wrap(given, extent);
    for (Expr margin : {start, length, extent - start - length})
      c.builder().require_le(0, margin, "narrow stays inside the tensor");
    return x.slice(axis, start, length);
  });
  rules.add("split unsafe_split split_with_sizes unsafe_split_with_sizes", split_by_argument);
  rules.add("chunk unsafe_chunk", [](const Call& c) {
    const int64_t axis = c["dim"].axis(c[0].tensor().rank());
    return split_evenly(c, axis, ceil_div(c[0].tensor().shape().at(axis), c[1].size()));
  });
  rules.add("tensor_split", tensor_split);
  rules.add("unbind", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    const int64_t axis = c[1].axis(x.rank()), count = std::ssize(c.expected);
    c.builder().require_equal(x.shape().at(axis), count,
                              "unbind gives as many parts as when the model was traced");
    return mapped(sequence(0, count), [&](int64_t k) { return Arg(x.select(axis, k)); });
  });
  rules.add("diagonal", [](const Call& c) {
    const Tensor& x = c[0].tensor();
    return diagonal(x, c["offset"].integer(), c["dim1"].axis(x.rank()), c["dim2"].axis(x.rank()));
  });
  rules.add("unfold", unfold);
}

}  // namespace kiln::aten
