#include "plan/summing_loop.h"

#include "plan/pattern.h"

namespace kiln {
namespace {

std::vector<int> accesses(const Loop& loop, Instruction::Kind kind, int slot) {
  std::vector<int> found = LoopPattern(loop).all(kind);
  std::erase_if(found, [&](int i) { return loop.code[i].slot != slot; });
  return found;
}

}  // namespace

std::optional<int> match_summing_loop(std::span<const Step> parts) {
  // With shorter sums or more results, the parts cost more to write and read than they save.
  constexpr int64_t kMostResults = 1 << 18, kLeastDepth = 2048;
  const Step &matmul = parts[0], &rows = parts[1];
  if (matmul.op != Op::matmul || rows.op != Op::map || rows.loops.size() != 1) return std::nullopt;
  const Operand& x = matmul.operand(Role::x);
  const Loop &epilogue = matmul.loops[0], &loop = rows.loops[0];
  if (!is_half(x.dtype) || matmul.dequantizes() || matmul.is_sparse() || matmul.prologue() ||
      !matmul.indexing.empty() || x.shape[2].constant().value_or(0) < kLeastDepth ||
      numel(matmul.shape).hint() > kMostResults || loop.inner.size() != 1 ||
      matmul.shape != Shape{1, loop.outer[0].extent, loop.inner[0].extent})
    return std::nullopt;

  // In one kernel, the only tensor that may be both written and read is the one handed on.
  std::optional<int> handed;
  for (int slot = 0; slot < matmul.slots.size(); slot++) {
    const std::vector<int> loads = accesses(loop, Instruction::load, slot);
    const bool is_written = !accesses(epilogue, Instruction::store, slot).empty();
    const bool is_written_later = !accesses(loop, Instruction::store, slot).empty();
    if ((is_written || is_written_later) && !accesses(epilogue, Instruction::load, slot).empty())
      return std::nullopt;
    if (!is_written || loads.empty()) continue;
    const std::optional<StoredMatrix> matrix = stored_matrix(epilogue, slot);
    const Instruction& load = loop.code[loads[0]];
    if (handed || !matrix || is_written_later || loads.size() > 1 || load.guard != kNone ||
        load.expr != matrix->address(loop.outer[0].variable, loop.inner[0].variable))
      return std::nullopt;
    handed = loads[0];
  }
  return handed;
}

}  // namespace kiln
