#include "cuda/codegen/spots.h"

#include "cuda/codegen/row_groups.h"

namespace kiln::cuda {
namespace {

struct Spot {
  Expr offset;
  Index coordinates;
};

struct Spots {
  Spot x_row, x_depth;
  Expr w_row, w_depth;
  Shape extents;
};

// The variables that spots are written over. They are i0 to i4 in the generated code.
struct Variables {
  Expr batch, row, column, k, tap;
};

Spots spots_of_matmul(const Step& step, const Variables& v) {
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  const Expr batch = is_grouped(step) ? 0 : v.batch;
  return {.x_row = {dot({batch, v.row, 0}, x.strides)},
          .x_depth = {v.k * x.strides[2]},
          .w_row = grouped_weight_address(step, v.batch, v.column, 0),
          .w_depth = v.k * w.strides.back()};
}

Spots spots_of_convolution(const Step& step, const Variables& v, bool shares_pixels) {
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  const Window& window = step.window;
  const size_t last = window.stride.size() - 1;
  Shape filter(w.shape.begin() + 1, w.shape.end());
  if (shares_pixels) filter[last] = 1;
  const Index tap = unflatten(v.k, filter);

  // Where the window starts in x, and how far into it the depth leads.
  Index start = unflatten(v.row, {step.shape.begin(), step.shape.end() - 1});
  Index within = joined({0}, tap);
  for (size_t axis = 0; axis + shares_pixels <= last; axis++) {
    start[axis + 1] = start[axis + 1] * window.stride[axis] - window.padding[axis];
    within[axis + 1] = within[axis + 1] * window.dilation[axis];
  }
  start.push_back(v.batch * filter.back());

  const Expr column = v.batch * Contraction(step).columns + v.column;
  Spots spots{.x_row = {dot(start, x.strides)},
              .x_depth = {dot(within, x.strides)},
              .w_row = column * w.strides[0] + v.tap * w.strides[last + 1],
              .w_depth = dot(joined({0}, tap), w.strides)};
  for (size_t axis : padded_axes(step, shares_pixels)) {
    spots.x_row.coordinates.push_back(start[axis + 1]);
    spots.x_depth.coordinates.push_back(within[axis + 1]);
    spots.extents.push_back(x.shape[axis + 1]);
  }
  return spots;
}

void write_coordinates(Source& out, const Index& coordinates) {
  for (int k = 0; Expr each : coordinates) out.line("at[{}] = {};", k++, out.index(each));
}

void write_spot(Source& out, std::string_view name, std::string_view indices, const Spot& spot) {
  out.line("inline Index {}(const Args& a, {}, Index* at) {{", name, indices);
  write_coordinates(out, spot.coordinates);
  out.line("return {};", out.index(spot.offset));
  out.line("}}");
}

}  // namespace

int taps_along_line(const Step& step) {
  if (step.op != Op::conv || step.window.stride.back() != 1) return 1;
  const size_t axis = step.window.stride.size();
  if (step.shape[axis] != step.operand(Role::x).shape[axis]) return 1;
  return static_cast<int>(step.operand(Role::w).shape[axis].constant().value_or(1));
}

std::vector<size_t> padded_axes(const Step& step, bool shares_pixels) {
  std::vector<size_t> axes;
  if (step.op != Op::conv) return axes;
  const Window& window = step.window;
  for (size_t axis = 0; axis + shares_pixels < window.stride.size(); axis++) {
    const Expr reach = (step.shape[axis + 1] - 1) * window.stride[axis] - window.padding[axis] +
                       (step.operand(Role::w).shape[axis + 1] - 1) * window.dilation[axis];
    if (window.padding[axis] > 0 || !provably_lt(reach, step.operand(Role::x).shape[axis + 1]))
      axes.push_back(axis);
  }
  return axes;
}

void write_spots(Source& out, bool shares_pixels) {
  const Step& step = out.task().step;
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  const Contraction c(step);
  const int taps = shares_pixels ? taps_along_line(step) : 1;
  const Index i =
      axes_of({is_grouped(step) ? w.shape[0] : c.batches, c.rows, c.columns, c.depth / taps, taps});
  const Variables v{i[0], i[1], i[2], i[3], i[4]};
  const Spots spots =
      step.op == Op::conv ? spots_of_convolution(step, v, shares_pixels) : spots_of_matmul(step, v);

  out.line("constexpr int AXES = {}, LINE_TAPS = {}, LINE_DILATION = {}, LINE_PADDING = {};",
           spots.extents.size(), taps, shares_pixels ? step.window.dilation.back() : 1,
           shares_pixels ? step.window.padding.back() : 0);
  out.size_function("line_width", shares_pixels ? step.shape[step.shape.size() - 2] : 1);
  for (const auto& [name, operand] : {std::pair{"x", &x}, {"w", &w}}) {
    out.line("inline const {}* {}_start(const Args& a) {{ return {} + ({}); }}", operand->dtype,
             name, out.pointer(operand->slot, operand->dtype), out.index(operand->offset));
  }
  write_spot(out, "x_row", "Index i0, Index i1", spots.x_row);
  write_spot(out, "x_depth", "Index i3", spots.x_depth);
  out.line("inline void x_extents(const Args& a, Index* at) {{");
  write_coordinates(out, spots.extents);
  out.line("}}");
  out.line("inline Index w_row(const Args& a, Index i0, Index i2, Index i4) {{ return {}; }}",
           out.index(spots.w_row));
  out.line("inline Index w_depth(const Args& a, Index i3) {{ return {}; }}",
           out.index(spots.w_depth));
}

}  // namespace kiln::cuda
