#include "cuda/codegen/row_groups.h"

#include "cuda/codegen/body.h"

namespace kiln::cuda {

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

void write_row_gather(Source& out, const RowGather& gather) {
  const Operand& x = out.task().step.operand(Role::x);
  out.line("inline const Operand* source(const Args& a) {{ return {}; }}",
           out.pointer(gather.slot, x.dtype));
  const VectorLoop rows(gather.rows, {1});
  const int start = static_cast<int>(gather.rows.code.size()) - 1;
  Body body(out, rows);
  out.line("inline Index source_of_row(const Args& a, Index row) {{");
  body.enter(rows.axes[0], "row");
  const std::string guard = body.value(gather.guard), index = body.value(start);
  out.line("return {} ? Index({}) : -1;", guard, index);
  out.line("}}");
}

}  // namespace kiln::cuda
