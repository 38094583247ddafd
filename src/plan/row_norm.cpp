#include "plan/row_norm.h"

#include "plan/pattern.h"

namespace kiln {
namespace {

using enum Instruction::Kind;

bool is_plain_matmul(const Step& step) {
  return step.op == Op::matmul && step.shape[0] == 1 && is_half(step.operand(Role::x).dtype) &&
         !step.dequantizes() && !step.is_sparse();
}

bool writes(const Step& step, const Operand& x) {
  return std::ranges::any_of(step.loops[0].code, [&](const Instruction& each) {
    return each.kind == store && each.slot == x.slot;
  });
}

// Takes the norm's loop apart, from its store backwards.
class NormMatcher {
 public:
  explicit NormMatcher(const Loop& loop) : code_(loop), k_(loop.inner[0]) {}

  // Gives the load of x.
  int match(int result, RowNorm& norm) const {
    const int scaled = peel(result, Fn::add, norm.beta);
    const int product = peel(scaled, Fn::mul, norm.gamma);
    const int first = code_.operand(product, Fn::mul, 0);
    const int second = code_.operand(product, Fn::mul, 1);
    const bool is_reversed = code_.is(first, map, Fn::rsqrt);
    const int deviation = is_reversed ? second : first;
    const int padded = code_.operand(is_reversed ? first : second, Fn::rsqrt, 0);
    const int epsilon = code_.operand(padded, Fn::add, 1);
    if (!code_.is(epsilon, constant) ||
        code_.root(averaged(code_.operand(padded, Fn::add, 0))) != deviation)
      return kNone;
    norm.epsilon = code_[epsilon].value;
    norm.centres = code_.is(deviation, map, Fn::sub);
    const int x = norm.centres ? code_[deviation].in[0] : deviation;
    if (norm.centres && averaged(code_[deviation].in[1]) != x) return kNone;
    return code_.is(x, load) && code_[x].guard == kNone ? x : kNone;
  }

 private:
  int unrounded(int i) const {
    while (code_.is(i, cast) && is_half(code_[i].dtype)) i = code_[i].in[0];
    return i;
  }

  // x, given sum(x) / depth.
  int averaged(int i) const {
    const int count = code_.operand(i, Fn::div, 1);
    const bool is_mean = code_.is(count, constant) &&
                         code_[count].value.real() == static_cast<double>(k_.extent.hint());
    return is_mean ? code_.term(code_[i].in[0]) : kNone;
  }

  // If instruction i applies `fn` to a vector that all rows share: sets that, and gives the other
  // operand. Otherwise gives i.
  int peel(int i, Fn fn, Operand& vector) const {
    i = unrounded(i);
    for (int k : {0, 1}) {
      const int j = code_.operand(i, fn, k);
      if (!code_.is(j, load) || code_[j].guard != kNone) continue;
      const Instruction& x = code_[j];
      const Operand found{x.slot, x.dtype, {k_.extent}, {1}, x.expr - k_.variable};
      if (!found.offset.constant() || !found.has_aligned_rows() ||
          !(is_half(x.dtype) || x.dtype == DType::f32))
        continue;
      vector = found;
      return unrounded(code_[i].in[1 - k]);
    }
    return i;
  }

  LoopPattern code_;
  Dimension k_;
};

// Writes the loops of the step that prepares. Its arithmetic is in float32.
class Preparer {
 public:
  Preparer(const RowNorm& norm, const Step& second, int to)
      : norm_(norm), second_(second), k_(Expr::variable(2, norm.depth)) {
    step_.origin = second.origin;
    step_.slots = {{to, false, true}};
  }

  Step run() {
    if (norm_.scales_gamma()) find_limits();
    if (norm_.has_column_terms()) sum_columns();
    return std::move(step_);
  }

 private:
  void find_limits() {
    // With a typical size of this, x gamma loses next to nothing to float16's subnormal numbers.
    constexpr double kLeastSize = 0x1p-13;
    begin(1);
    const int size = apply(Fn::abs, {read(norm_.gamma, k_, 0)});
    const int largest = fold(Fn::max, size), divisor = apply(Fn::max, {largest, number(1e-10)});
    // A mean of roots, which a few outliers do not sway.
    const int roots = fold(Fn::add, apply(Fn::sqrt, {apply(Fn::div, {size, divisor})}));
    const int root = apply(Fn::div, {roots, number(static_cast<double>(norm_.depth))});
    const int least = apply(Fn::div, {number(kLeastSize), apply(Fn::mul, {root, root})});
    const int is_zero =
        add({.kind = map, .dtype = DType::b8, .fn = Fn::eq, .in = {largest, number(0)}});
    const RowNorm::Prepared at = norm_.prepared();
    write(at.limits, divisor);
    write(at.limits + 1, apply(Fn::select, {is_zero, number(0), apply(Fn::mul, {least, least})}));
  }

  void sum_columns() {
    const Expr column = begin(norm_.columns);
    const Operand &w = second_.operand(Role::w), &bias = second_.operand(Role::bias);
    const int weight = read(w, column * w.strides[1] + k_, 0);
    auto product = [&](const Operand& x) {
      return fold(Fn::add, x ? apply(Fn::mul, {read(x, k_, 0), weight}) : weight);
    };
    int sum = norm_.beta ? product(norm_.beta) : number(0);
    if (bias) sum = apply(Fn::add, {sum, read(bias, column * bias.strides[0], kNone)});
    const RowNorm::Prepared at = norm_.prepared();
    write(at.gamma_products + column, product(norm_.gamma));
    write(at.bias + column, sum);
  }

  Expr begin(Expr points) {
    step_.loops.push_back({{{Expr::variable(0, points), points}}, {{k_, norm_.depth}}});
    return step_.loops.back().outer[0].variable;
  }
  int add(Instruction x) {
    std::vector<Instruction>& code = step_.loops.back().code;
    if (x.kind != reduce)
      for (int i : x.in) x.domain = std::max(x.domain, code[i].domain);
    code.push_back(std::move(x));
    return static_cast<int>(code.size()) - 1;
  }
  int number(double value) {
    return add({.kind = constant, .value = Scalar(value).to(DType::f32)});
  }
  int apply(Fn fn, std::vector<int> in) {
    return add({.kind = map, .fn = fn, .in = std::move(in)});
  }
  int fold(Fn fn, int x) { return add({.kind = reduce, .fn = fn, .in = {x}, .over = 0}); }
  int read(const Operand& x, Expr address, int domain) {
    const int buffer = second_.slots[x.slot].buffer;
    auto slot = std::ranges::find(step_.slots, buffer, &Access::buffer);
    if (slot == step_.slots.end()) slot = step_.slots.insert(slot, {buffer, true});
    return add({.kind = load,
                .dtype = x.dtype,
                .expr = x.offset + address,
                .slot = static_cast<int>(slot - step_.slots.begin()),
                .domain = domain});
  }
  void write(Expr address, int value) {
    add({.kind = store, .in = {value}, .expr = address, .slot = 0});
  }

  const RowNorm& norm_;
  const Step& second_;
  Expr k_;
  Step step_;
};

}  // namespace

RowNorm::Prepared RowNorm::prepared() const {
  const int64_t terms = has_column_terms() ? columns : 0;
  return {.limits = 2 * terms,
          .gamma_products = 0,
          .bias = terms,
          .size = 2 * terms + (scales_gamma() ? 2 : 0)};
}

std::optional<RowNorm> match_row_norm(std::span<const Step> parts) {
  const Step &first = parts.front(), &second = parts.back();
  if (parts.size() != 2 || !is_plain_matmul(first) || !is_plain_matmul(second) ||
      first.prologue() || !second.prologue())
    return std::nullopt;
  const Loop& loop = *second.prologue();
  const LoopPattern code(loop);
  const Operand& rows = second.operand(Role::x);
  if (loop.inner.size() != 1 || second.operand(Role::scale) || !second.shape[2].constant() ||
      !second.operand(Role::w).has_aligned_rows() || !rows.has_aligned_rows())
    return std::nullopt;

  const Dimension &row = loop.outer[0], &k = loop.inner[0];
  if (!k.extent.constant() || k.extent % 32 != 0 || first.shape != rows.shape) return std::nullopt;

  RowNorm norm{.depth = k.extent.hint(), .columns = second.shape[2].hint()};
  const int x = NormMatcher(loop).match(loop.code.back().in[0], norm);
  if (x == kNone || code[x].dtype != rows.dtype) return std::nullopt;
  const std::optional<StoredMatrix> matrix = stored_matrix(first.loops[0], code[x].slot);
  if (!matrix || code[x].expr != matrix->address(row.variable, k.variable)) return std::nullopt;
  norm.store = matrix->store;
  norm.x = {code[x].slot, rows.dtype, {row.extent, k.extent}, {matrix->pitch, 1}, matrix->offset};

  // The second matmul may read x and gamma until it ends.
  if (writes(second, norm.x)) return std::nullopt;
  for (const Operand* vector : {&norm.gamma, &norm.beta})
    if (writes(first, *vector) || writes(second, *vector)) return std::nullopt;
  return norm;
}

Step preparation_of(const RowNorm& norm, const Step& second, int to) {
  return Preparer(norm, second, to).run();
}

}  // namespace kiln
