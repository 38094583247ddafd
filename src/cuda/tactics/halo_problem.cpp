#include "cuda/tactics/halo_problem.h"

namespace kiln::cuda {
namespace {

constexpr int kInstructionBytes = 32;  // The depth of one wgmma.
constexpr int kLargestStride = 8;      // Of TMA, along a line.
// Taps that lie further apart than a tile is long share no pixels.
constexpr int kLongestReach = 256;

// The spatial axis that is `back` before the last.
HaloProblem::Axis axis_of(const Step& step, size_t back) {
  const Window& window = step.window;
  if (back >= window.stride.size()) return {};
  const size_t k = window.stride.size() - 1 - back;
  return {static_cast<int>(step.operand(Role::w).shape[k + 1].hint()),
          static_cast<int>(window.stride[k]), static_cast<int>(window.padding[k]),
          static_cast<int>(window.dilation[k])};
}

// The most taps for each of a line's equal passes.
int taps_within_reach(const HaloProblem::Axis& axis) {
  int taps = std::min(axis.taps, kLongestReach / axis.dilation + 1);
  while (axis.taps % taps != 0) taps--;
  return taps;
}

}  // namespace

bool HaloProblem::suits(const Step& step) {
  const Operand& w = step.operand(Role::w);
  if (step.op != Op::conv || promotes(step) || w.shape.size() > 5 || !has_adjacent_taps(w))
    return false;
  // An instruction must not reach into the next group.
  if (step.window.groups > 1 && w.shape.back() * byte_size(w.dtype) % kInstructionBytes != 0)
    return false;
  // The kernel computes coordinates in 32 bits.
  auto is_small = [](int64_t n) { return std::abs(n) < 1 << 15; };
  const Window& window = step.window;
  return window.stride.back() <= kLargestStride &&
         std::ranges::all_of(joined(joined(window.stride, window.padding), window.dilation),
                             is_small) &&
         std::all_of(w.shape.begin() + 1, w.shape.end() - 1,
                     [&](Expr taps) { return is_small(taps.hint()); });
}

HaloProblem::HaloProblem(const Step& step)
    : Contraction(step),
      step(step),
      x(step.operand(Role::x)),
      w(step.operand(Role::w)),
      planes(axis_of(step, 2)),
      lines(axis_of(step, 1)),
      pixels(axis_of(step, 0)),
      is_volume(x.shape.size() == 5),
      is_line(!is_volume && lines.taps == 1 && step.shape[1] == 1),
      channels(static_cast<int>(w.shape.back().hint())),
      pass_taps(is_line ? taps_within_reach(pixels) : pixels.taps) {}

int HaloProblem::channel_bytes() const {
  return static_cast<int>(round_up(int64_t{channels} * byte_size(operand), kInstructionBytes));
}

int HaloProblem::row_bytes() const { return channel_bytes() <= 64 ? channel_bytes() : kSliceBytes; }

smem::Patch HaloProblem::patch(const WgmmaTile& tile, int row_bytes) const {
  return {.lines = is_line ? 1 : tile.rows / 8,
          .pixels = is_line ? tile.rows : 8,
          .halo_y = (lines.taps - 1) * lines.dilation,
          .halo_x = (pass_taps - 1) * pixels.dilation,
          .stride_y = lines.stride,
          .stride_x = pixels.stride,
          .row_bytes = row_bytes};
}

int64_t HaloProblem::period(const WgmmaTile& tile, const Sizes& sizes) const {
  return sizes(batches) * ceil_div(sizes(columns), tile.columns);
}

int64_t HaloProblem::tiles(const WgmmaTile& tile, const Sizes& sizes) const {
  const Ints shape = sizes(step.shape);
  const smem::Patch own = patch(tile, kSliceBytes);
  const int64_t images = is_volume ? shape[0] * shape[1] : shape[0];
  const int64_t in_image =
      ceil_div(shape[is_volume + 1], own.lines) * ceil_div(shape[is_volume + 2], own.pixels);
  return images * round_up(in_image, tile.multicast) * period(tile, sizes);
}

TensorView HaloProblem::image(const Sizes& sizes) const {
  if (!is_volume) return image_view(x, sizes);
  const Ints shape = sizes(x.shape), strides = sizes(x.strides);
  TensorView::Axis all{shape[0] * shape[1], strides[shape[1] > 1 ? 1 : 0]};
  // If the images' planes do not follow each other evenly, there is no valid view.
  if (shape[0] > 1 && strides[0] != shape[1] * all.stride) all.size = 0;
  return {x, {{{shape[4], 1}, {shape[3], strides[3]}, {shape[2], strides[2]}, all}}};
}

TensorView HaloProblem::weights(const Sizes& sizes) const {
  const int64_t row = sizes(w.strides[0]);
  return {w,
          {{{channels, 1},
            {sizes(columns), row},
            {int64_t{passes()} * taps_in_pass(), channels},
            {sizes(batches), row * sizes(columns)}}}};
}

bool HaloProblem::fits(const Sizes& sizes) const {
  auto is_plain = [](const TensorView& view) { return view.is_valid() && !view.repeats(); };
  return is_plain(image(sizes)) && is_plain(weights(sizes)) &&
         sizes(batches * rows) < int64_t{1} << 27;
}

std::vector<Launch::Map> HaloProblem::maps(const Sizes& sizes, const smem::Patch& patch,
                                           int columns, int taps) const {
  return {image(sizes).tiled(sizes, {patch.box_width(), patch.height(), 1}, patch.row_bytes,
                             patch.stride_x),
          weights(sizes).tiled(sizes, {columns, taps, 1}, patch.row_bytes)};
}

void HaloProblem::write(Source& out, const smem::Halo& layout) const {
  write_window(out);
  out.line("constexpr int LINES = {}, PIXELS = {}, ROW_BYTES = {};", layout.patch.lines,
           layout.patch.pixels, layout.patch.row_bytes);
  out.line("constexpr int X_STAGES = {}, DEPTH = {};", layout.x_stages, layout.depth);
  out.line("constexpr int PASS_TAPS = {}, PASSES = {};", pass_taps, passes());
  out.line("inline int source_plane(const Args& a, u32 plane, int pass) {{");
  if (is_volume) {
    out.line("const u32 results = {}, sources = {};", out.index(step.shape[1]),
             out.index(x.shape[1]));
    out.line("const u32 z = plane % results * {} + pass * {} - {};", planes.stride, planes.dilation,
             planes.padding);
    out.line("return z < sources ? int(plane / results * sources + z) : -1;");
  } else {
    out.line("return plane;");
  }
  out.line("}}");
}

}  // namespace kiln::cuda
