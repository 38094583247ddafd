// Recognizes values that are known to be permutations.
#pragma once

#include "passes/match.h"

namespace kiln::passes {

// Whether x is the order of a sort of a whole vector.
inline bool is_sorted_order(Value x) {
  return x->op == Op::sort && x->rank() == 1 && x->shape == x->in[0]->shape;
}

// If x is the inverse of such an order p, as `x[p] = arange(n)` makes it, gives p. Otherwise null.
inline Value order_undone_by(Value x) {
  if (x->op != Op::scatter || x->fn != Fn::none || x->rank() != 1 || x->axes.size() != 1)
    return nullptr;
  Value order = x->positions()[0];
  const bool inverts = is_sorted_order(order) && order->shape == x->shape &&
                       expression_of(x->updates()) == axes_of(x->shape)[0];
  return inverts ? order : nullptr;
}

}  // namespace kiln::passes
