#include "cuda/codegen/dots.h"

#include "cuda/codegen/contraction.h"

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
    const int product = loop.add(
        {.kind = Instruction::map, .dtype = wide, .fn = Fn::mul, .in = in, .domain = x.domain});
    return loop.add({.kind = Instruction::reduce,
                     .dtype = wide,
                     .fn = Fn::add,
                     .in = {product},
                     .over = x.domain});
  });
}

// Each row reads all the weights again.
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
  const double memory = static_cast<double>(sizes(numel(w.shape))) * size / r.dots_bandwidth;
  return r.dots_launch + std::max({issue, cache, memory});
}

}  // namespace

std::vector<DotProducts> dot_products(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  // Sums of i8 are exact, which those of floats would not be.
  if (step.op != Op::matmul || !is_float(step.operand(Role::x).dtype) ||
      !provably_le(1, step.operand(Role::x).shape[2]) ||
      (sizes(step.shape[1]) > 4 && step.flops(sizes) > 2e7))
    return {};
  std::vector<DotProducts> forms{{loop_for(step, nullptr), estimate(task, nullptr, sizes)}};
  if (const Loop* prologue = step.prologue())
    forms.push_back({loop_for(step, prologue), estimate(task, prologue, sizes), true});
  return forms;
}

}  // namespace kiln::cuda
