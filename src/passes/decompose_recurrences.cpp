// A recurrence that the target has no kernel for, or only a slow one, is spelled out: a matmul and
// pointwise work for each step and direction.
#include "ir/recurrence.h"
#include "passes/passes.h"

namespace kiln::passes {
namespace {

Value decomposed(Builder& b, Value x) {
  Value bias = x->operand(Role::bias), initial = x->operand(Role::state);
  Values outputs, memories;
  for (int64_t k = 0; k < x->shape[2].hint(); k++) {
    const Direction direction{.cell = x->cell,
                              .w = pick(b, x->operand(Role::w), 0, k),
                              .bias = bias ? pick(b, bias, 0, k) : nullptr,
                              .rounding = rounding_of(*x),
                              .is_reversed = k == 1};
    Values state = mapped(sequence(0, initial->shape[0].hint()),
                          [&](int64_t part) { return pick(b, pick(b, initial, 2, k), 0, part); });
    outputs.push_back(direction.run(b, pick(b, x->operand(Role::x), 2, k), state));
    memories.push_back(state.back());
  }
  Value all = stacked(b, outputs, 2);
  return x->cell == Cell::lstm ? b.concat({all, stacked(b, {stacked(b, memories, 1)}, 0)}, 0) : all;
}

}  // namespace

Graph decompose_recurrences(const Graph& graph, const PassOptions& options) {
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->op != Op::recurrence || numel(old->shape) == 0) return nullptr;
    if (options.fuses_recurrence && options.fuses_recurrence(*old)) return nullptr;
    return decomposed(r, r.keep(old));
  });
}

}  // namespace kiln::passes
