#include "cuda/codegen/row_groups.h"

namespace kiln::cuda {
namespace {

constexpr int kTableWarps = 4;

}  // namespace

// Each group that has rows may end in a tile of one row, and so may the rows after the last.
Expr most_row_tiles(const Step& step, int height) {
  const Expr rows = step.shape[1], groups = step.operand(Role::offsets).shape[0];
  return (rows + min(groups + 1, rows) * (height - 1)) / height;
}

int64_t likely_row_tiles(const Step& step, int height, const Sizes& sizes) {
  const int64_t rows = sizes(step.shape[1]), groups = sizes(groups_in_use(step));
  if (groups <= 1) return ceil_div(rows, height);
  const int64_t unit = 2 * groups * height,
                in_two = ceil_div(rows, unit) + ceil_div(3 * rows, unit);
  return groups * in_two / 2;
}

void write_row_groups(Source& out, int height) {
  const Step& step = out.task().step;
  const Operand& offsets = step.operand(Role::offsets);
  out.line("#define GROUPED");
  out.size_function("groups", offsets.shape[0]);
  write_accessor(out, "offset_at", offsets, 1);
  out.uses(most_row_tiles(step, height) * step.shape[2] + step.shape[1] + height);
}

void RowTable::write_address(Source& out) const {
  out.line("inline void* row_table(const Args& a) {{ return {}; }}",
           out.pointer(task.scratch_slot(), DType::i64));
}

Kernel RowTable::generate(bool wide) const {
  Source out(task, wide);
  out.line("constexpr int TILE_M = {};", height);
  out.size_function("rows", task.step.shape[1]);
  write_row_groups(out, height);
  write_address(out);
  return out.finish("functions.cuh", "row_table.cuh", 32 * kTableWarps);
}

// A count, and four numbers for each tile. A number has at most 8 bytes.
int64_t RowTable::bytes(const Sizes& sizes) const {
  return (1 + 4 * sizes(most_row_tiles(task.step, height))) * 8;
}

Launch RowTable::launch(const Kernel& kernel, const Sizes& sizes) const {
  return {kernel, sizes, ceil_div(sizes(most_row_tiles(task.step, height)), kTableWarps)};
}

}  // namespace kiln::cuda
