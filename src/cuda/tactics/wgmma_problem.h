// How the kernels of kernels/wgmma_pipeline.cuh slice and map the operands of a step.
#pragma once

#include "cuda/codegen/row_groups.h"
#include "cuda/tactics/wgmma_cost.h"
#include "ir/packed_weights.h"

namespace kiln::cuda {

inline bool needs_all_of_float32(const Step& step) {
  return step.operand(Role::x).dtype == DType::f32 && !step.tf32;
}

// TMA rounds floats to TF32. It copies integers as they are.
inline Operand as_copied(const Step& step, Role role) {
  Operand x = step.operand(role);
  if (needs_all_of_float32(step)) x.dtype = DType::i32;
  return x;
}

// A step's operands as the kernel sees them.
struct WgmmaProblem : Contraction {
  explicit WgmmaProblem(const Step& step)
      : Contraction(step),
        step(step),
        x(as_copied(step, Role::x)),
        w(as_copied(step, Role::w)),
        convolves(step.op == Op::conv),
        slice(kSliceBytes / byte_size(operand)),
        spread(byte_size(operand) * weights_per_element(operand, w.dtype) / byte_size(w.dtype)),
        channels(step.dequantizes() ? depth : w.shape.back()),
        taps(convolves ? w.shape[1] * w.shape[2] : 1),
        ragged(channels % (int64_t{slice} * spread) != 0),
        slices(taps * ceil_div(channels, Expr(slice))) {}

  // If a grouped matmul's weights are the interleaved halves of a gate, [group][16 columns][half]
  // [8 columns][depth]: how many steps along the second axis make one along the first. Otherwise 0.
  int64_t halves() const {
    if (!is_grouped(step) || w.shape.size() != 5 || w.shape[2] != 2 || w.shape[3] != 8) return 0;
    const int64_t count = w.shape[1].constant().value_or(0);
    if (count == 1 || w.shape[0] == 1) return count;
    const int64_t far = w.strides[0].constant().value_or(0),
                  near = w.strides[1].constant().value_or(0);
    return count > 0 && near > 0 && far % near == 0 && far / near >= count ? far / near : 0;
  }

  int64_t most_groups() const { return is_grouped(step) ? w.shape[0].range().max : 0; }

  bool has_a_form_that_fits() const {
    constexpr int64_t kMostListed = 4096;  // In a block's shared memory.
    if (is_grouped(step))
      return most_groups() <= kMostListed && (w.shape.size() == 3 || halves() > 0);
    if (!convolves) return true;
    const Window& window = step.window;
    if (!has_plain_filter(w) || (window.groups > 1 && ragged)) return false;
    return std::ranges::all_of(Ints{0, 1}, [&](int64_t axis) {
      return window.stride[axis] <= 8 &&
             (w.shape[axis + 1].hint() - 1) * window.dilation[axis] <= 255;
    });
  }

  // How much of a slice can be other than zero, in whole instructions.
  int64_t slice_bytes() const {
    const int64_t row = channels.constant().value_or(slice) * byte_size(operand);
    return std::min<int64_t>(round_up(row, 32), kSliceBytes);
  }

  Expr batch_stride(const Operand& m) const {
    return !convolves ? m.strides[0] : &m == &w && batches != 1 ? m.strides[0] * columns : 0;
  }

  TensorView matrix(const Operand& m, Expr count, const Sizes& sizes) const {
    const TensorView::Axis down{sizes(count), sizes(m.strides[convolves ? 0 : 1])};
    const TensorView::Axis batch{sizes(is_grouped(step) ? m.shape[0] : batches),
                                 sizes(batch_stride(m))};
    const int64_t width = kSliceBytes / byte_size(m.dtype), own = sizes(m.shape.back());
    if (!ragged) return {m, {{{width, 1}, down, {sizes(taps) * own / width, width}, batch}}};
    return {m, {{{own, 1}, down, {sizes(taps), own}, batch}}};
  }

  // A map has only four axes, so for `halves` the groups and the 16s of columns share one.
  TensorView weights(const Sizes& sizes) const {
    if (is_depth_major(step)) {
      const Ints shape = sizes(w.shape), strides = sizes(w.strides);
      return {w, {{{shape[1], 1}, {shape[2], strides[2]}, {shape[0], strides[0]}, {}}}};
    }
    if (!halves()) return matrix(w, columns, sizes);
    const Ints shape = sizes(w.shape), strides = sizes(w.strides);
    const TensorView::Axis sixteens{(shape[0] - 1) * halves() + shape[1],
                                    strides[shape[1] > 1 ? 1 : 0]};
    return {w, {{{shape[4], 1}, {8, strides[3]}, {2, strides[2]}, sixteens}}};
  }

  // How many of a column's scales and offsets cover any block's share of the depth, from a multiple
  // of 8 on.
  int held_terms(const WgmmaBlock& v) const {
    if (!step.has_groups()) return 0;
    const Shape& groups = step.operand(Role::group_scales).shape;
    const int64_t size = depth.hint() / groups[1].hint(), terms = groups[2].hint();
    const int64_t share = ceil_div(slices.hint(), int64_t{v.split} * v.depth) * v.depth * slice;
    int64_t most = 0;
    for (int64_t start = 0; start < share * v.split; start += share)
      most = std::max(most, ceil_div(start + share, size) * terms - start / size * terms / 8 * 8);
    return static_cast<int>(std::min<int64_t>(round_up(most, 8), 1 << 16));
  }

  Flow flow(const WgmmaBlock& v, const Sizes& sizes) const {
    const int64_t all = sizes(rows);
    const int64_t down =
        is_grouped(step) ? likely_row_tiles(step, v.rows, sizes) : v.tiles_down(all);
    return {.tiles = sizes(batches) * down * ceil_div(sizes(columns), v.columns),
            .steps = ceil_div(sizes(slices), v.split * v.depth),
            .x_bytes = static_cast<double>(v.depth * std::min<int64_t>(v.rows, all) * kSliceBytes),
            .filled = static_cast<double>(slice_bytes()) / kSliceBytes,
            .gathers = gather.has_value()};
  }

  // The two maps of sparse weights.
  std::array<TensorView, 2> sparse_form(const Sizes& sizes) const {
    const Operand &values = step.operand(Role::sparse_values),
                  &positions = step.operand(Role::sparse_positions);
    const int64_t count = sizes(slices), n = sizes(columns);
    return {{{values, {{{slice, 1}, {n, sizes(values.strides[0])}, {count / 2, slice}, {}}}},
             {positions, {{{32, 1}, {count, 32}, {n / 16, 32 * count}, {}}}}}};
  }

  // Of the box in which windows start, relative to the image's own: x, then y.
  std::array<int64_t, 4> corners(const Sizes& sizes) const {
    const Window& window = step.window;
    auto upper = [&](int k) {
      return sizes((step.shape[k + 1] - 1) * window.stride[k] - (x.shape[k + 1] - 1)) -
             window.padding[k];
    };
    return {-window.padding[1], -window.padding[0], upper(1), upper(0)};
  }

  bool fits(const Sizes& sizes) const {
    if (!weights(sizes).is_valid() || sizes(batches * rows) >= int64_t{1} << 30) return false;
    // The kernel counts tiles in 32 bits, and a tile has 8 columns or more.
    if (is_grouped(step) && sizes(rows) * ceil_div(sizes(columns), 8) >= int64_t{1} << 31)
      return false;
    if (!convolves) return matrix(x, rows, sizes).is_valid();
    return image_view(x, sizes).is_valid() &&
           std::ranges::all_of(corners(sizes), [](int64_t c) { return -128 <= c && c <= 127; });
  }

  const Step& step;
  const Operand x, w;
  bool convolves;
  int slice, spread;
  Expr channels, taps;
  bool ragged;
  Expr slices;
  std::optional<RowGather> gather;  // If the step is the second of such a run.
};

}  // namespace kiln::cuda
