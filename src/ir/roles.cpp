#include "ir/roles.h"

#include "ir/graph.h"

namespace kiln {

// The text form tells an op's forms apart by their numbers of operands. So a form that is as long
// as another needs an entry in kNamedRoles, and a new version of the file format if files hold it.
std::span<const Roles> forms_of(Op op) {
  using enum Role;
  static const Roles kContraction[] = {
      {x, w},
      {x, w, bias},
      {x, w, bias, scale},
      {x, w, bias, scale, group_scales},
      {x, w, bias, scale, sparse_values, sparse_positions},
  };
  static const Roles kGrouped[] = {{x, w, offsets}, {x, w, group_scales, offsets}};
  static const Roles kAttention[] = {
      {query, key, value},
      {query, key, value, mask},
      {query, key, value, spans},
      {query, key, value, mask, spans},
      {query, key, value, sinks},
      {query, key, value, mask, sinks},
      {query, key, value, spans, sinks},
      {query, key, value, mask, spans, sinks},
  };
  static const Roles kRecurrence[] = {{x, w, state}, {x, w, bias, state}};
  if (op == Op::matmul || op == Op::conv) return kContraction;
  if (op == Op::grouped_matmul) return kGrouped;
  if (op == Op::attention) return kAttention;
  if (op == Op::recurrence) return kRecurrence;
  return {};
}

}  // namespace kiln
