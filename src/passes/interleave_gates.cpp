// f(x w1^T, x w2^T), as in SwiGLU and GEGLU, whether from two matmuls or from the halves of one.
// With the two sets of columns interleaved, both operands of f lie in one thread's registers, so f
// runs in the matmul's epilogue and only its result is written.
#include "ir/depth_major.h"
#include "passes/passes.h"
#include "passes/siblings.h"

namespace kiln::passes {
namespace {

constexpr int kMaxNodesInGate = 48;

bool keeps_elements(Value x) {
  return x->op == Op::map || x->op == Op::cast ||
         (x->op == Op::view && numel(x->shape) == numel(x->in[0]->shape));
}

// Whether all that is computed from a and b flows, element by element, into one value.
bool converge(const std::vector<Values>& users, Value a, Value b) {
  std::map<int, Value> open{{a->id, a}, {b->id, b}};
  for (int step = 0; step < kMaxNodesInGate && open.size() > 1; step++) {
    Value x = open.extract(open.begin()).mapped();
    for (Value user : users[x->id]) {
      if (!user || !keeps_elements(user)) return false;
      open.emplace(user->id, user);
    }
  }
  return open.size() == 1;
}

// Whether x is read only as its first and its second half of columns, which then converge.
bool is_chunked_gate(const std::vector<Values>& users, Value x) {
  if (x->shape[2] % (2 * kGateRun) != 0) return false;
  // A grouped matmul takes no bias, so that is added after it, as is a mask of its unused rows.
  const bool passes_maps = x->op == Op::grouped_matmul;
  Value all = x, source = x;
  while (Value user = only_user(users, all)) {
    if (!keeps_elements(user) || (user->op == Op::map && !passes_maps)) break;
    all = user;
    if (user->op == Op::map) source = user;
  }
  const Values& halves = users[all->id];
  if (halves.size() != 2) return false;
  for (Value half : halves)
    if (!half || half->op != Op::view || numel(half->shape) * 2 != numel(x->shape)) return false;
  const Element a = look_through(whole(halves[0])), b = look_through(whole(halves[1]));
  if (a.source != source || b.source != source) return false;
  const Expr apart = flatten(a.index, source->shape) - flatten(b.index, source->shape);
  return (apart * 2 == x->shape[2] || apart * -2 == x->shape[2]) &&
         converge(users, halves[0], halves[1]);
}

// Interleaves the halves of a grouped matmul's columns. That is only a strided view of its weights,
// which its kernels read where they lie.
Value with_halves_interleaved(Rewriter& r, Value grouped) {
  Node node = *grouped;
  node.in = r[grouped->in];
  Value w = node.operand(Role::w);
  const Expr half = w->shape[1] / 2;
  const Shape shape{w->shape[0], half / kGateRun, 2, kGateRun, w->shape[2]};
  const Index i = axes_of(shape);
  node.set_operand(Role::w, r.view(w, shape, {i[0], i[2] * half + i[1] * kGateRun + i[3], i[4]}));
  if (Value scales = node.operand(Role::group_scales)) {
    Index j = axes_of(scales->shape);
    const Index at = unflatten(j[0], {shape.begin(), shape.end() - 1});
    j[0] = (at[0] * 2 + at[2]) * half + at[1] * kGateRun + at[3];
    node.set_operand(Role::group_scales, r.view(scales, scales->shape, j));
  }
  return r.add_node(std::move(node));
}

}  // namespace

Graph interleave_gates(const Graph& graph, const PassOptions& options) {
  const std::vector<Values> users_of = users(graph);
  std::unordered_map<Value, Values> gates;  // For each matmul, all those of its gate.
  for (const auto& node : graph.nodes) {
    Value x = node.get();
    if (x->op == Op::grouped_matmul && x->operand(Role::w)->rank() == 3 &&
        !reads_depth_major(*x, options.live_weights) && is_chunked_gate(users_of, x))
      gates[x] = {x};
  }
  // A plain matmul's weights are copied, which live ones would be in each call.
  for (const Values& family :
       options.live_weights ? std::vector<Values>() : sibling_families(graph)) {
    for (size_t k = 0; k < family.size() && family[0]->op == Op::matmul; k++) {
      Value a = family[k];
      if (gates.contains(a) || a->shape[2] % kGateRun != 0) continue;
      if (is_chunked_gate(users_of, a)) gates[a] = {a};
      Value b = k + 1 < family.size() ? family[k + 1] : nullptr;
      if (b && b->shape == a->shape && converge(users_of, a, b)) gates[a] = gates[b] = {a, b};
    }
  }
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    const auto found = gates.find(old);
    if (found == gates.end()) return nullptr;
    const Values& gate = found->second;
    const Expr half = gate.size() == 1 ? old->shape[2] / 2 : old->shape[2];
    auto order = [&](Expr column) {
      return column / kGateRun % 2 * half + column / (2 * kGateRun) * kGateRun + column % kGateRun;
    };
    Value both = old->op == Op::grouped_matmul ? with_halves_interleaved(r, old)
                                               : side_by_side(r, gate, order);
    Index i = axes_of(old->shape);
    const Expr column = i[2] + (old == gate[0] ? 0 : half), n = column % half;
    i[2] = n / kGateRun * (2 * kGateRun) + n % kGateRun + column / half * kGateRun;
    return r.view(both, old->shape, i);
  });
}

}  // namespace kiln::passes
