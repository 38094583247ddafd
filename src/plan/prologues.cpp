// A matmul of a few rows is bound by reading its weights, so it can afford to compute the norm
// before it many times over. The two become one step, and a target may run them as one kernel.
#include "plan/planner.h"

namespace kiln::planning {
namespace {

constexpr int64_t kMaxRows = 16, kMaxDepth = 1 << 16;

// Whether the step reduces each row, and then does nothing but store that row of x.
bool makes_rows_of(const Step& step, const Step& matmul) {
  if (step.op != Op::map || step.loops.size() != 1 || !step.indexing.empty()) return false;
  const Loop& loop = step.loops[0];
  const Operand& x = matmul.operand(Role::x);
  auto count = [&](Instruction::Kind kind) {
    return std::ranges::count(loop.code, kind, &Instruction::kind);
  };
  const Instruction& store = loop.code.back();
  if (count(Instruction::store) != 1 || count(Instruction::reduce) == 0 || store.domain == kNone ||
      store.guard != kNone || store.fn != Fn::none)
    return false;
  const Dimension &row = loop.outer[0], &k = loop.inner[store.domain];
  return step.slots[store.slot].buffer == matmul.slots[x.slot].buffer &&
         x.shape == Shape{1, row.extent, k.extent} &&
         store.expr == x.offset + row.variable * x.strides[1] + k.variable;
}

// Whether the matmul takes that buffer only as x, and writes nothing that the step reads.
bool are_otherwise_apart(const Step& step, const Step& matmul) {
  const int slot = matmul.operand(Role::x).slot;
  const bool takes_again = std::ranges::count(matmul.operands, slot, &Operand::slot) > 1 ||
                           std::ranges::any_of(matmul.loops[0].code, [&](const Instruction& x) {
                             return x.kind != Instruction::anchor && x.slot == slot;
                           });
  return !takes_again && std::ranges::none_of(step.slots, [&](const Access& own) {
    const auto shared = std::ranges::find(matmul.slots, own.buffer, &Access::buffer);
    return own.reads && (own.writes || (shared != matmul.slots.end() && shared->writes));
  });
}

void absorb(Step& matmul, Step& step) {
  for (Instruction& x : step.loops[0].code) {
    if (x.slot == kNone) continue;
    const Access& own = step.slots[x.slot];
    auto slot = std::ranges::find(matmul.slots, own.buffer, &Access::buffer);
    if (slot == matmul.slots.end()) slot = matmul.slots.insert(slot, own);
    slot->reads |= own.reads;
    slot->writes |= own.writes;
    x.slot = static_cast<int>(slot - matmul.slots.begin());
  }
  matmul.loops.push_back(std::move(step.loops[0]));
}

}  // namespace

void absorb_prologues(std::vector<Step>& steps, std::span<const Buffer> buffers) {
  std::vector<int> users(buffers.size());
  for (const Step& step : steps)
    for (const Access& slot : step.slots) users[slot.buffer]++;
  std::vector<Step> kept;
  for (Step& step : steps) {
    if (step.op == Op::matmul && !kept.empty()) {
      const Operand& x = step.operand(Role::x);
      const int buffer = step.slots[x.slot].buffer;
      if (provably_le(x.shape[1], kMaxRows) && provably_le(x.shape[2], kMaxDepth) &&
          buffers[buffer].storage == Storage::arena && users[buffer] == 2 &&
          makes_rows_of(kept.back(), step) && are_otherwise_apart(kept.back(), step)) {
        absorb(step, kept.back());
        kept.pop_back();
      }
    }
    kept.push_back(std::move(step));
  }
  steps = std::move(kept);
}

}  // namespace kiln::planning
