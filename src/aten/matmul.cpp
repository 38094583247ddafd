// Matrix products.
#include "aten/families.h"
#include "ir/value_bounds.h"

namespace kiln::aten {
namespace {

Shape leading(Val x, int64_t dropped) { return sublist(x.shape(), 0, x.rank() - dropped); }

Val operand(const Call& c, const Arg& x) { return x ? c.as(x, c.dtype()) : Val(); }

// As torch.matmul.
Val matmul(const Call& c, Val a, Val b) {
  if (b.rank() == 1) return linear(c, a, b.unsqueeze(0), {}).squeeze({a.rank() - 1});
  if (b.rank() == 2) return linear(c, a, transposed(b), {});
  if (a.rank() == 1) return matmul(c, a.unsqueeze(0), b).squeeze({b.rank() - 2});
  const Shape batch = c.builder().broadcast_shapes(leading(a, 2), leading(b, 2));
  auto stacked = [&](Val x) {
    const Shape matrix{x.size(-2), x.size(-1)};
    return x.broadcast(joined(batch, matrix)).reshape(joined({numel(batch)}, matrix));
  };
  return contract(c, stacked(a), stacked(transposed(b)))
      .reshape(joined(batch, {a.size(-2), b.size(-1)}));
}

// beta * self + alpha * product. With beta 0, self is not read.
Val accumulate(const Call& c, Val product) {
  Val result = product.widen();
  if (!c["alpha"].equals(1)) result = result * c.wide(c["alpha"]);
  if (c["beta"].equals(0)) return result;
  const Val self = c.wide(c[0]);
  return result + (c["beta"].equals(1) ? self : self * c.wide(c["beta"]));
}

Val addmm(const Call& c) {
  const Val self = operand(c, c[0]), a = operand(c, c[1]), b = operand(c, c[2]);
  const bool is_bias = self.rank() == 1 && b.rank() == 2 && self.size(0) == b.size(1);
  if (is_bias && c["alpha"].equals(1) && c["beta"].equals(1))
    return linear(c, a, transposed(b), self);
  return accumulate(c, matmul(c, a, b));
}

// Whether x is a running sum of counts, which cannot decrease.
bool sums_counts(Value x) {
  ValueBounds bounds;
  while (bounds.is_harmless_cast(x)) x = x->in[0];
  return x->op == Op::scan && x->fn == Fn::add && bounds.of(x) && bounds.of(x->in[0])->min >= 0;
}

// The same offsets. One that is below the one before it, or below 0, is read from past their end,
// so that the call reports it as it does any index out of range.
Val checked_offsets(Val offsets) {
  if (sums_counts(offsets.node())) return offsets;
  const Expr previous = axes_of(offsets.shape())[0] - 1;
  const Val starts = offsets.padded_view(offsets.shape(), {previous}, 0);
  const Val own = offsets.positions(0);
  return offsets.take_along(0, where(offsets < starts, own.like_size(offsets.size(0)), own));
}

// Rows [M, K] by weights [G, K, N], where the rows of group g end at offs[g]. PyTorch leaves the
// rows after the last offset unwritten. Here they are zeros.
Val grouped_matmul(const Call& c) {
  const Val x = c[0].val(), w = c[1].val();
  if (x.rank() != 2 || w.rank() != 3 || !c["offs"])
    fail<Unsupported>("only a matrix of rows by a stack of weights, with offsets, is supported");
  if (c["bias"]) fail<Unsupported>("a bias is not supported");
  if (!is_half(x.dtype()) && x.dtype() != DType::f32)
    fail<Unsupported>("{} is not supported", long_name(x.dtype()));
  if (w.dtype() != x.dtype() || c.dtype() != x.dtype())
    fail<Unsupported>("the operands and the result must have one dtype");
  if (!provably_le(1, w.size(0)) || !provably_le(1, w.size(1)))
    fail<Unsupported>("its weights may be empty");
  Val offsets = checked_offsets(c["offs"].val());
  if (offsets.dtype() != DType::i32)
    offsets =
        clamp(offsets.cast(DType::i64), 0, std::numeric_limits<int32_t>::max()).cast(DType::i32);
  Builder& b = c.builder();
  b.require_equal(offsets.size(0), w.size(0), "a grouped matmul has an offset for each group");
  Rounding rounding = c.context.options.for_matmul(w.size(1));
  rounding.sparse = false;
  return Val(b, b.grouped_matmul(x.unsqueeze(0).node(), transposed(w).node(), offsets.node(),
                                 rounding))
      .squeeze({0});
}

// A tensor whose axes have names.
struct Labeled {
  Val value;
  Ints labels;

  Ints axes(const Ints& wanted) const {
    return mapped(wanted, [&](int64_t label) -> int64_t {
      return std::ranges::find(labels, label) - labels.begin();
    });
  }
  Shape sizes(const Ints& wanted) const { return picked(value.shape(), axes(wanted)); }

  // A label that it lacks becomes an axis of size 1.
  Val arranged(const Ints& wanted) const {
    const Shape shape = picked(joined(value.shape(), {1}), axes(wanted));
    return value.view(shape, picked(axes_of(shape), Labeled{{}, wanted}.axes(labels)));
  }

  Labeled summed_but(const Ints& kept) const {
    Ints gone;
    for (size_t k = 0; k < labels.size(); ++k)
      if (!contains(kept, labels[k])) gone.push_back(static_cast<int64_t>(k));
    const Fn fn = value.dtype() == DType::b8 ? Fn::max : Fn::add;
    return gone.empty() ? *this
                        : Labeled{value.reduce(fn, gone).squeeze(gone), without(labels, gone)};
  }
};

// Takes diagonals where a label repeats, and drops axes of size 1, which broadcast.
Labeled labeled(Val x, const Ints& labels) {
  Labeled result;
  Shape shape;
  for (int64_t k = 0; k < x.rank(); ++k) {
    if (x.size(k) == 1 || contains(result.labels, labels[k])) continue;
    result.labels.push_back(labels[k]);
    shape.push_back(x.size(k));
  }
  result.value = x.view(shape, picked(joined(axes_of(shape), {0}), result.axes(labels)));
  return result;
}

Labeled multiply(const Call& c, Labeled a, Labeled b, const Ints& needed) {
  a = a.summed_but(joined(needed, b.labels));
  b = b.summed_but(joined(needed, a.labels));
  Ints batch, rows, columns, inner;
  for (int64_t label : a.labels)
    (!contains(b.labels, label) ? rows : contains(needed, label) ? batch : inner).push_back(label);
  for (int64_t label : b.labels)
    if (!contains(a.labels, label)) columns.push_back(label);
  auto grouped = [&](const Labeled& x, const Ints& own) {
    return x.value.permute(x.axes(joined(joined(batch, own), inner)))
        .reshape({numel(a.sizes(batch)), numel(x.sizes(own)), numel(a.sizes(inner))});
  };
  const Val left = grouped(a, rows), right = grouped(b, columns);
  const Val product = inner.empty()
                          ? (left.widen() * transposed(right).widen()).narrow(left.dtype())
                          : contract(c, left, right);
  return {product.reshape(joined(a.sizes(joined(batch, rows)), b.sizes(columns))),
          joined(joined(batch, rows), columns)};
}

// Letters stand for themselves. The axes of an ellipsis are -1, -2, ..., from its end.
Ints labels_of(std::string_view term, int64_t ellipsis) {
  const size_t dots = term.find("...");
  if (dots == term.npos) return {term.begin(), term.end()};
  return joined(joined(labels_of(term.substr(0, dots), 0), sequence(-ellipsis, 0)),
                labels_of(term.substr(dots + 3), 0));
}

Val einsum(const Call& c) {
  std::string equation = c[0].text();
  std::erase(equation, ' ');
  const size_t arrow = equation.find("->");
  std::string_view terms = std::string_view(equation).substr(0, arrow);
  std::vector<Labeled> factors;
  std::map<int64_t, int> uses;
  int64_t ellipsis = 0;
  for (const Arg& x : c[1].list()) {
    const std::string_view term = terms.substr(0, terms.find(','));
    terms.remove_prefix(std::min(terms.size(), term.size() + 1));
    const Ints labels = labels_of(term, x.tensor().rank() - std::ssize(labels_of(term, 0)));
    for (int64_t label : labels) ++uses[label], ellipsis = std::max(ellipsis, -label);
    factors.push_back(labeled(operand(c, x), labels));
  }
  Ints output;
  if (arrow != equation.npos) output = labels_of(equation.substr(arrow + 2), ellipsis);
  for (auto [label, count] : uses)
    if (arrow == equation.npos && (label < 0 || count == 1)) output.push_back(label);

  // The path names pairs of factors. Their product goes to the end of the list.
  const Ints path = c["path"].integers();
  for (size_t step = 0; factors.size() > 1; step += 2) {
    const Ints pair = path.empty() ? Ints{0, 1} : Ints{path.at(step), path.at(step + 1)};
    const std::vector<Labeled> taken = picked(factors, pair);
    factors = without(factors, pair);
    Ints needed = output;
    for (const Labeled& x : factors) needed = joined(needed, x.labels);
    factors.insert(path.empty() ? factors.begin() : factors.end(),
                   multiply(c, taken[0], taken[1], needed));
  }
  return factors[0].summed_but(output).arranged(output);
}

// Gives the contracted axes of b the labels of their partners in a.
Val tensordot(const Call& c) {
  const Val a = operand(c, c[0]), b = operand(c, c[1]);
  const Ints left = sequence(0, a.rank()), own = c[2].axes(a.rank()), other = c[3].axes(b.rank());
  Ints right = sequence(a.rank(), a.rank() + b.rank());
  const Ints output = joined(without(left, own), without(right, other));
  for (size_t k = 0; k < own.size(); ++k) right.at(other.at(k)) = own[k];
  return multiply(c, labeled(a, left), labeled(b, right), output).arranged(output);
}

}  // namespace

Val contract(const Call& c, Val a, Val b, Val bias) {
  if (!is_float(a.dtype()) || a.size(2) == 0) {
    const Val terms = a.widen().unsqueeze(2) * b.widen().unsqueeze(1);
    const Val total = terms.reduce(a.dtype() == DType::b8 ? Fn::max : Fn::add, {3}).squeeze({3});
    return (bias ? total + bias.widen() : total).narrow(a.dtype());
  }
  return {c.builder(), c.builder().matmul(a.node(), b.node(), bias.node(),
                                          c.context.options.for_matmul(a.size(2)))};
}

Val linear(const Call& c, Val x, Val w, Val bias) {
  const Shape rows = leading(x, 1);
  return contract(c, x.reshape({1, numel(rows), x.size(-1)}), w.unsqueeze(0), bias)
      .reshape(joined(rows, {w.size(0)}));
}

void add_matmuls(Rules& rules) {
  rules.add("matmul linalg_matmul mm bmm mv dot vdot",
            [](const Call& c) { return matmul(c, operand(c, c[0]), operand(c, c[1])); });
  rules.add("linear", [](const Call& c) {
    const Val x = operand(c, c[0]), w = operand(c, c[1]), bias = operand(c, c[2]);
    if (w.rank() == 2 && (!bias || bias.rank() == 1)) return linear(c, x, w, bias);
    const Val product = matmul(c, x, w.rank() == 2 ? transposed(w) : w);
    return bias ? product.widen() + bias.widen() : product;
  });
  rules.add("addmm addmv baddbmm", addmm);
  // Transformers traces an op of its own for the dtypes that PyTorch cannot trace.
  rules.add("_grouped_mm transformers.grouped_mm_fallback", grouped_matmul);
  rules.add("addbmm", [](const Call& c) {
    auto side_by_side = [](Val x) {
      return x.move_axis(0, 1).reshape({x.size(1), x.size(0) * x.size(2)});
    };
    return accumulate(c, linear(c, side_by_side(operand(c, c[1])),
                                side_by_side(transposed(operand(c, c[2]))), {}));
  });
  rules.add("bilinear", [](const Call& c) {
    const Val a = operand(c, c[0]), w = operand(c, c[2]);
    const Val partial =
        linear(c, operand(c, c[1]), w.reshape({w.size(0) * w.size(1), w.size(2)}), {})
            .reshape(joined(leading(a, 1), leading(w, 1)));
    const Val total =
        (partial.widen() * a.widen().unsqueeze(a.rank() - 1)).sum({a.rank()}).squeeze({a.rank()});
    return c[3] ? total + c.wide(c[3]) : total;
  });
  rules.add("kron", [](const Call& c) {
    const int64_t rank = std::ssize(c.expected.at(0).sizes);
    Val a = c.rounded(c[0]), b = c.rounded(c[1]);
    for (Val* x : {&a, &b}) *x = x->placed(rank - x->rank(), rank);
    const Shape shape = mapped(sequence(0, rank), [&](int64_t k) { return a.size(k) * b.size(k); });
    for (int64_t k = rank - 1; k >= 0; --k) {
      a = a.unsqueeze(k + 1);
      b = b.unsqueeze(k);
    }
    return (a * b).reshape(shape);
  });
  rules.add("einsum", einsum);
  rules.add("tensordot", tensordot);
}

}  // namespace kiln::aten
