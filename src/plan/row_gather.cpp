#include "plan/row_gather.h"

#include "plan/planner.h"
#include "plan/runs.h"

namespace kiln {
namespace {

// The load whose value the loop stores unless the call faults, or kNone.
int copied_load(const Loop& loop) {
  const Instruction& value = loop.code[loop.code.back().in[0]];
  if (value.kind != Instruction::map || value.fn != Fn::select) return kNone;
  const Instruction &load = loop.code[value.in[1]], &check = loop.code[value.in[0]];
  const bool is_copy = load.kind == Instruction::load && load.guard == value.in[0] &&
                       check.kind == Instruction::position && check.guard == kNone;
  return is_copy ? value.in[1] : kNone;
}

// Whether all that the loop does is to store each element of x.
bool only_stores(const Loop& loop, const Operand& x) {
  const Instruction& store = loop.code.back();
  return loop.inner.empty() && loop.copies == 1 &&
         std::ranges::count(loop.code, Instruction::store, &Instruction::kind) == 1 &&
         store.slot == x.slot && store.dtype == x.dtype && store.guard == kNone &&
         store.fn == Fn::none && store.expr == x.offset + loop.outer[0].variable &&
         x.strides[1] == x.shape[2] && loop.outer[0].extent == numel(x.shape);
}

}  // namespace

std::optional<RowGather> match_row_gather(std::span<const Step> steps) {
  if (steps.size() != 2 || steps[0].op != Op::map || steps[0].loops.size() != 1 ||
      steps[1].op != Op::grouped_matmul)
    return std::nullopt;
  const Operand& x = steps[1].operand(Role::x);
  Loop loop = steps[0].loops[0];
  const int copied = only_stores(loop, x) ? copied_load(loop) : kNone;
  if (copied == kNone || loop.code[copied].dtype != x.dtype || !loop.outer[0].variable.atom())
    return std::nullopt;

  const Index at = axes_of({x.shape[1], x.shape[2]});
  const Expr row = at[0], k = at[1];
  const Substitution point{{loop.outer[0].variable, row * x.shape[2] + k}};
  loop.outer = {{row, x.shape[1]}};
  loop.code.resize(copied + 1);
  for (Instruction& each : loop.code) each.expr = substitute(each.expr, point);
  const Instruction load = loop.code.back();
  loop.code.back() = {.kind = Instruction::index, .dtype = DType::i64, .expr = load.expr - k};
  const auto moves_along_row = [&](const Instruction& each) { return each.expr.depends_on(k); };
  const bool is_aligned = loop.code.back().expr * byte_size(x.dtype) % kAlignment == 0;
  if (!k.atom() || std::ranges::any_of(loop.code, moves_along_row) || !is_aligned)
    return std::nullopt;
  return RowGather{std::move(loop), load.slot, load.guard};
}

namespace planning {
namespace {

bool writes(const Step& step, int buffer) {
  return std::ranges::any_of(step.slots, [&](Access a) { return a.writes && a.buffer == buffer; });
}

// Whether the gather gives the same if it runs after these steps, or along with the last of them.
bool can_pass(const Step& gather, std::span<const Step> later) {
  return std::ranges::none_of(later, [&](const Step& step) {
    auto is_overwritten = [&](Access a) { return writes(step, a.buffer); };
    return needs_host(step.op) || step.joins || std::ranges::any_of(gather.slots, is_overwritten);
  });
}

}  // namespace

void offer_row_gathers(std::vector<Step>& steps, std::span<const Buffer> buffers) {
  // A shorter loop costs little but its latency, which the other steps of its wave hide.
  constexpr int64_t kLeastToLeaveAWave = 1 << 21;
  std::vector<int> users(buffers.size());
  for (const Step& step : steps)
    for (const Access& slot : step.slots) users[slot.buffer]++;
  auto is_alone = [&](auto step) {
    return !step->overtakes && (step + 1 == steps.end() || !step[1].overtakes);
  };
  auto is_in_run = [&](auto step) {
    return step->joins || (step + 1 != steps.end() && step[1].joins);
  };
  for (auto matmul = steps.begin(); matmul != steps.end(); ++matmul) {
    if (matmul->op != Op::grouped_matmul || !is_alone(matmul) || is_in_run(matmul)) continue;
    const Operand& x = matmul->operand(Role::x);
    const int buffer = matmul->slots[x.slot].buffer;
    const auto gather =
        std::find_if(steps.begin(), matmul, [&](const Step& s) { return writes(s, buffer); });
    // A kernel for the run does not write x.
    if (gather == matmul || buffers[buffer].storage != Storage::arena || users[buffer] != 2 ||
        is_in_run(gather) || !can_pass(*gather, {gather + 1, matmul + 1}))
      continue;
    if (!is_alone(gather) && numel(x.shape).hint() < kLeastToLeaveAWave) continue;
    const Step run = as_one_step(std::vector{*gather, *matmul});
    const auto reads_x = [&](const Instruction& each) {
      return each.kind == Instruction::load && each.slot == run.parts[1].operand(Role::x).slot;
    };
    if (std::ranges::count(matmul->operands, x.slot, &Operand::slot) > 1 ||
        std::ranges::any_of(run.parts[1].loops[0].code, reads_x) || !match_row_gather(run.parts))
      continue;
    if (!gather->overtakes) gather[1].overtakes = false;  // That one now begins the wave.
    gather->overtakes = false;
    std::rotate(gather, gather + 1, matmul);
    matmul->joins = true;
  }
}

}  // namespace planning
}  // namespace kiln
