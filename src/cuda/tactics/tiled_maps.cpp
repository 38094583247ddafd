#include "cuda/tactics/tiled_maps.h"

#include "cuda/tactics/wgmma_problem.h"

namespace kiln::cuda {
namespace {

constexpr int kLongestBox = 256;

Launch::Map weight_map(const TiledProblem& p, const TiledVariant& v, const Sizes& sizes) {
  const Contraction c(p.step);
  const Operand& w = p.step.operand(Role::w);
  const TensorView::Axis depth{sizes(c.depth), 1};
  const int64_t columns = sizes(c.columns),
                stride = sizes(w.strides[p.step.op == Op::conv ? 0 : 1]);
  if (!v.is_direct(p))
    return TensorView{w, {{depth, {columns, stride}, {}, {}}}}.tiled(sizes, {v.columns, 1, 1});
  // The axes of row_of_column: the two of a pair, the pieces, and the pairs of a piece.
  const TensorView dealt{
      w, {{depth, {2, stride}, {columns / p.piece, p.piece * stride}, {p.piece / 2, 2 * stride}}}};
  return dealt.tiled(sizes, {2, 4, p.piece / 2});
}

}  // namespace

bool can_map_operands(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  // The GPUs that have dependent launch also have TMA. With wgmma, that family makes use of it.
  const Architecture& gpu = task.architecture;
  if (!gpu.has_tma() || gpu.has_wgmma) return false;
  if (!suits_wgmma(task) || is_grouped(step) || step.dequantizes()) return false;
  if (step.op == Op::conv && !has_plain_filter(step.operand(Role::w))) return false;
  const WgmmaProblem p(step);
  // A kernel's coordinates would run on along a broadcast axis.
  const bool repeats =
      p.weights(sizes).repeats() ||
      (p.convolves ? image_view(p.x, sizes) : p.matrix(p.x, p.rows, sizes)).repeats();
  return p.batches == 1 && !(p.convolves && p.ragged) && p.has_a_form_that_fits() &&
         p.fits(sizes) && !repeats && sizes(p.depth) < 1 << 30;
}

bool can_map_tiles(const TiledProblem& p, const TiledVariant& v) {
  if (!p.suits_tma || v.form != TiledForm::tensor_cores || v.taps > 1 || v.slice < kSliceBytes ||
      v.rows > kLongestBox)
    return false;
  if (v.is_direct(p) && Contraction(p.step).columns % p.piece != 0) return false;
  // A matmul reads zeros past its depth, but a convolution would read past its window.
  return p.step.op != Op::conv || p.depth * p.element_bytes % v.slice == 0;
}

std::vector<Launch::Map> tiled_maps(const TiledProblem& p, const TiledVariant& v,
                                    const Sizes& sizes) {
  const WgmmaProblem operands(p.step);
  const Operand& x = p.step.operand(Role::x);
  if (!operands.convolves) {
    const TensorView::Axis depth{sizes(operands.depth), 1};
    const TensorView matrix{x, {{depth, {sizes(operands.rows), sizes(x.strides[1])}, {}, {}}}};
    return {matrix.tiled(sizes, {v.rows, 1, 1}), weight_map(p, v, sizes)};
  }
  auto narrow = [](int64_t n) { return static_cast<int>(n); };
  const auto c = mapped(operands.corners(sizes), narrow), s = mapped(p.step.window.stride, narrow);
  return {image_view(x, sizes).pixels(sizes, v.rows, {c[0], c[1]}, {c[2], c[3]}, {s[1], s[0]}),
          weight_map(p, v, sizes)};
}

}  // namespace kiln::cuda
