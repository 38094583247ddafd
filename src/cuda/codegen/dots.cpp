#include "cuda/codegen/dots.h"

#include "cuda/codegen/row_groups.h"

namespace kiln::cuda {
namespace {

// An element of the first operand in a loop, and the inner dimension along which it lies.
struct Element {
  int value = kNone, domain = 0;
};

Element loaded(LoopDraft& loop, const Operand& x, const Index& at) {
  const Expr k = Expr::variable(2, x.shape[2]);
  loop.inner = {{k, x.shape[2]}};
  return {loop.load(x, dot({at[0], at[1], k}, x.strides), 0), 0};
}

Element computed(LoopDraft& loop, const Loop& prologue, Expr row) {
  loop.inner = prologue.inner;
  const int first = static_cast<int>(loop.code.size());
  for (Instruction x : std::span(prologue.code).first(prologue.code.size() - 1)) {
    for (int& operand : x.in) operand += first;
    if (x.guard != kNone) x.guard += first;
    if (const Expr variable = prologue.outer[0].variable; variable.atom())
      x.expr = substitute(x.expr, {{variable, row}});
    loop.add(x);
  }
  return {first + prologue.code.back().in[0], prologue.code.back().domain};
}

int sum_of_products(LoopDraft& loop, const std::vector<int>& factors, DType dtype, int domain) {
  const int product = loop.add(
      {.kind = Instruction::map, .dtype = dtype, .fn = Fn::mul, .in = factors, .domain = domain});
  return loop.add({.kind = Instruction::reduce,
                   .dtype = dtype,
                   .fn = Fn::add,
                   .in = {product},
                   .over = domain});
}

Loop loop_for(const Step& step, const Loop* prologue) {
  const Contraction c(step);
  const DType wide = compute_type(step.dtype);
  Element x;
  return flat_epilogue(step, true, [&](LoopDraft& loop, Expr row, Expr column) {
    const Index at = unflatten(row, {c.batches, c.rows});
    if (x.value == kNone)
      x = prologue ? computed(loop, *prologue, row) : loaded(loop, step.operand(Role::x), at);
    const Expr k = loop.inner[x.domain].variable;
    const std::vector<int> in{loop.converted(x.value, wide),
                              loop.weight(step, at[0], column, k, x.domain)};
    return sum_of_products(loop, in, wide, x.domain);
  });
}

// The group of a grouped matmul's row, and whether it has one. If not, it reads the last group.
struct RowGroup {
  Expr number;
  int exists = kNone;
};

// Searches the offsets along a new inner dimension.
RowGroup find_group(LoopDraft& loop, const Operand& offsets, Expr row) {
  const Expr count = offsets.shape[0], candidate = Expr::variable(3, count);
  const int domain = static_cast<int>(loop.inner.size());
  loop.inner.push_back({candidate, count});
  auto number = [&](Expr e, int in_domain = kNone) {
    return loop.add(
        {.kind = Instruction::index, .dtype = DType::i64, .expr = e, .domain = in_domain});
  };
  auto map = [&](Fn fn, std::vector<int> in, int in_domain = kNone) {
    return loop.add({.kind = Instruction::map,
                     .dtype = is_comparison(fn) ? DType::b8 : DType::i64,
                     .fn = fn,
                     .in = std::move(in),
                     .domain = in_domain});
  };
  const int end =
      loop.converted(loop.load(offsets, candidate * offsets.strides[0], domain), DType::i64);
  const int none = number(count), ends_later = map(Fn::lt, {number(row), end}, domain);
  const int found = map(Fn::select, {ends_later, number(candidate, domain), none}, domain);
  const int first = loop.add({.kind = Instruction::reduce,
                              .dtype = DType::i64,
                              .fn = Fn::min,
                              .in = {found},
                              .over = domain});
  const Expr group = Expr::variable(4, count);
  loop.add({.kind = Instruction::position,
            .dtype = DType::b8,
            .in = {map(Fn::min, {first, number(count - 1)})},
            .expr = group,
            .extent = count});
  return {group, map(Fn::lt, {first, none})};
}

Loop loop_for_groups(const Step& step) {
  Element x;
  RowGroup group;
  return flat_epilogue(step, true, [&](LoopDraft& loop, Expr row, Expr column) {
    if (x.value == kNone) {
      x = loaded(loop, step.operand(Role::x), {0, row});
      group = find_group(loop, step.operand(Role::offsets), row);
    }
    const int weight =
        loop.weight(step, group.number, column, loop.inner[x.domain].variable, x.domain);
    const int sum = sum_of_products(loop, {x.value, weight}, DType::f32, x.domain);
    const int zero = loop.add({.kind = Instruction::constant, .value = 0.0});
    return loop.add({Instruction::map, DType::f32, Fn::select, {group.exists, sum, zero}});
  });
}

// Each row reads all the weights of its batch or group again.
double estimate(const Task& task, const Loop* prologue, const Sizes& sizes) {
  const Step& step = task.step;
  const Operand& w = step.operand(Role::w);
  const double products = step.flops(sizes) / 2, size = byte_size(w.dtype);
  const Rates& r = task.architecture.rates;
  double each = w.has_aligned_rows() ? r.dots_product : r.dots_unaligned_product;
  if (size == 1) each += r.dots_dequantize;
  if (step.has_groups()) each += r.dots_group_scale;
  if (prologue) each += static_cast<double>(prologue->code.size()) / 2;
  const auto results = static_cast<double>(sizes(numel(step.shape)));
  const double instructions = products * each + results * r.dots_result;

  const double issue = instructions / 128 / task.architecture.multiprocessors / r.dots_issue;
  const double cache = products * size / r.dots_cache_bandwidth;
  const double memory = static_cast<double>(sizes(weights_read(step))) * size / r.dots_bandwidth;
  return r.dots_launch + std::max({issue, cache, memory});
}

bool is_too_large(const Step& step, int64_t most_rows, const Sizes& sizes) {
  return sizes(step.shape[1]) > most_rows && step.flops(sizes) > 2e7;
}

}  // namespace

std::vector<DotProducts> dot_products(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  if (step.op == Op::grouped_matmul) {
    const int64_t groups = sizes(step.operand(Role::offsets).shape[0]);
    // Threads that walk along the depth would each read a sector for one weight.
    if (is_depth_major(step) || is_too_large(step, 4 * groups, sizes)) return {};
    return {{loop_for_groups(step), estimate(task, nullptr, sizes)}};
  }
  // Sums of i8 are exact, which those of floats would not be.
  if (step.op != Op::matmul || !is_float(step.operand(Role::x).dtype) ||
      !provably_le(1, step.operand(Role::x).shape[2]) || is_too_large(step, 4, sizes))
    return {};
  std::vector<DotProducts> forms{{loop_for(step, nullptr), estimate(task, nullptr, sizes)}};
  if (const Loop* prologue = step.prologue())
    forms.push_back({loop_for(step, prologue), estimate(task, prologue, sizes), true});
  return forms;
}

}  // namespace kiln::cuda
