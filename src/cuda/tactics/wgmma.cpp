// The tactics of kernels/wgmma.cuh and kernels/wgmma_decoding.cuh.
#include "cuda/codegen/row_groups.h"
#include "cuda/families.h"
#include "cuda/tactics/wgmma_cost.h"
#include "ir/packed_weights.h"

namespace kiln::cuda {
namespace {

// A step's operands as the kernel sees them.
struct Problem : Contraction {
  explicit Problem(const Step& step)
      : Contraction(step),
        step(step),
        x(step.operand(Role::x)),
        w(step.operand(Role::w)),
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

  bool has_a_form_that_fits() const {
    if (is_grouped(step)) return w.shape.size() == 3 || halves() > 0;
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
            .filled = static_cast<double>(slice_bytes()) / kSliceBytes};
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
  const Operand &x, &w;
  bool convolves;
  int slice, spread;
  Expr channels, taps;
  bool ragged;
  Expr slices;
};

struct Variant : WgmmaBlock {
  bool rows_first = false;
  int kept_steps = 0, held_terms = 0;

  smem::Pipeline operands() const {
    return {rows, columns, depth, spread, sparse, kept_steps, held_terms};
  }
};

class WgmmaTactic : public Tactic {
 public:
  WgmmaTactic(const std::shared_ptr<const Problem>& problem, const Variant& v)
      : p_(problem), v_(v) {
    family = "wgmma";
    rivals_libraries = suits_few_rows = true;
    const char* form = v.sparse ? "sparse " : v.spread > 1 ? "decoding " : "";
    if (is_grouped(problem->step)) form = "grouped ";
    code = fmt::format("wgmma {}{} depth {}{}{}", form, v.name(), v.depth,
                       v.rows_first ? " down" : "", v.kept_steps ? ", keeps weights" : "");
    name = code + v.settings();
    WgmmaTile single = v;
    single.multicast = 1;
    likeness = form + single.name();
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Problem& p = *p_;
    Source out(task, wide);
    v_.write(out);
    out.line("constexpr int DEPTH = {}, SLICE_BYTES = {}, KEPT_STEPS = {};", v_.depth,
             p.slice_bytes(), v_.kept_steps);
    out.line("constexpr bool RAGGED = {}, ROWS_FIRST = {}, X_BATCHED = {}, W_BATCHED = {};",
             p.ragged, v_.rows_first, p.batch_stride(p.x) != 0,
             p.batch_stride(p.w) != 0 || is_grouped(task.step));
    out.size_function("steps", ceil_div(p.slices, Expr(v_.split * v_.depth)));
    out.line("constexpr bool PROMOTES = {}, SPARSE = {};", promotes(task.step), v_.sparse);
    if (v_.sparse) write_sparse_wgmma(out, p.operand, v_.mma_columns());
    out.line("constexpr int SPREAD = {}, HELD_TERMS = {};", v_.spread, v_.held_terms);
    write_window(out);
    const int operand_bytes = v_.operands().bytes(kMaxStages);
    if (is_grouped(task.step)) {
      const RowTable table{task, v_.rows};
      write_row_groups(out, v_.rows);
      table.write_address(out);
      if (p.halves()) out.line("#define HALVES {}", p.halves());
      return {v_.finish(out, "wgmma.cuh", operand_bytes, 2), table.generate(wide)};
    }
    if (v_.spread == 1) return {v_.finish(out, "wgmma.cuh", operand_bytes, v_.sparse ? 3 : 2)};
    write_decoding(out);
    out.line("constexpr bool BY_WARPS = {};", v_.decodes_by_warps());
    write_wgmma(out, "wgmma_of_registers", p.operand, v_.rows, {.a_in_registers = true});
    return {v_.finish(out, "wgmma_decoding.cuh", operand_bytes, 2)};
  }

  bool accepts(const Task&, const Sizes& sizes) const override { return p_->fits(sizes); }

  int64_t scratch_bytes(const Task& task, const Sizes& sizes) const override {
    return is_grouped(task.step) ? RowTable{task, v_.rows}.bytes(sizes) : 0;
  }

  std::optional<double> estimate_at(const Task& task, const Sizes& sizes) const override {
    Flow flow = p_->flow(v_, sizes);
    flow.keeps_weights = v_.kept_steps > 0;
    return cuda::estimate(Load(task, sizes), flow, v_);
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const Problem& p = *p_;
    const Flow flow = p.flow(v_, sizes);
    const int64_t tiles = is_grouped(task.step) ? sizes(most_row_tiles(task.step, v_.rows)) *
                                                      ceil_div(sizes(p.columns), v_.columns)
                                                : flow.tiles;
    // Stages that stay empty at these sizes would only keep the next kernel from starting.
    Variant v = v_;
    if (v.split > 1 || tiles <= task.architecture.multiprocessors)
      v.stages = std::min<int64_t>(v.stages, flow.steps);
    Launch launch = v.launch(task, kernels[0], sizes, tiles, v.operands().bytes(v.stages),
                             v.kept_steps ? ceil_div(sizes(p.columns), v.columns) : v.multicast);
    const int slices = p.ragged ? 1 : v_.depth;
    if (p.convolves) {
      const auto c = mapped(p.corners(sizes), [](int64_t v) { return static_cast<int>(v); });
      const auto s = mapped(task.step.window.stride, [](int64_t v) { return static_cast<int>(v); });
      launch.maps.push_back(
          image_view(p.x, sizes).pixels(sizes, v_.rows, {c[0], c[1]}, {c[2], c[3]}, {s[1], s[0]}));
    } else {
      launch.maps.push_back(p.matrix(p.x, p.rows, sizes).tiled(sizes, {v_.rows, slices, 1}));
    }
    if (v_.sparse) {
      const auto [values, positions] = p.sparse_form(sizes);
      launch.maps.push_back(values.tiled(sizes, {v_.columns, v_.depth / 2, 1}));
      launch.maps.push_back(positions.tiled(sizes, {v_.depth, v_.columns / 16, 1}));
    } else if (p.halves()) {
      launch.maps.push_back(p.weights(sizes).tiled(sizes, {8, 2, v_.columns / 16}));
    } else {
      const int own = p.ragged || v_.multicast > 1 ? 1 : v_.depth / v_.spread;
      launch.maps.push_back(p.weights(sizes).tiled(sizes, {v_.columns / v_.multicast, own, 1}));
    }
    if (!is_grouped(task.step)) return {launch};
    return {RowTable{task, v_.rows}.launch(kernels[1], sizes), launch};
  }

 private:
  std::shared_ptr<const Problem> p_;
  Variant v_;
};

// The kernel fetches scales before the dependency wait.
bool can_decode_in_registers(const Task& task) {
  const Step& step = task.step;
  return suits_decoding(step) &&
         (!step.has_groups() || task.is_constant(step.operand(Role::group_scales).slot));
}

class Proposer {
 public:
  Proposer(const Task& task, std::shared_ptr<const Problem> problem, const Sizes& sizes)
      : task_(task), p_(std::move(problem)), sizes_(sizes), load_(task, sizes) {}

  void propose(const WgmmaBlock& shape, Tactics& to) const {
    const int64_t slices = round_up(sizes_(p_->slices), shape.spread), rows = sizes_(p_->rows);
    const int64_t columns = sizes_(p_->columns), across = ceil_div(columns, shape.columns);
    const int together = shape.split * shape.depth;
    if (together > slices || (shape.split > 1 && shape.split == slices)) return;
    const int next_smaller = shape.spread > 1 && shape.rows > 8 ? shape.rows / 2 : shape.rows - 8;
    if (shape.swap && next_smaller >= p_->rows.range().max) return;
    if (p_->halves() && shape.columns % 16 != 0) return;
    if (shape.multicast > 1 && rows <= shape.rows) return;
    // A matmul reads zeros past its depth, but a convolution would read past its window.
    if (slices % together != 0 && (p_->convolves || slices < 6L * together)) return;
    Flow flow = p_->flow(shape, sizes_);
    if (!shape.suits(task_, flow.tiles)) return;
    Variant streaming{shape};
    streaming.rows_first = columns > rows && !is_grouped(task_.step);
    streaming.held_terms = p_->held_terms(shape);
    add_settings(streaming, flow, to);

    const int64_t processors = task_.architecture.multiprocessors;
    flow.keeps_weights = load_.constant_weights && shape.spread == 1 &&
                         p_->batch_stride(p_->w) == 0 && p_->slices.constant() &&
                         shape.split * shape.multicast == 1 && flow.steps <= 32 &&
                         flow.tiles > processors && across <= processors / 8;
    if (!flow.keeps_weights) return;
    Variant keeping{shape};
    keeping.kept_steps = static_cast<int>(flow.steps);
    add_settings(keeping, flow, to);
  }

 private:
  void add_settings(Variant v, const Flow& flow, Tactics& to) const {
    const bool few = flow.tiles * v.split <= task_.architecture.multiprocessors;
    const bool one_tile_each = few || v.split > 1;
    const int64_t needed = one_tile_each && task_.step.symbols().empty() ? flow.steps : kMaxStages;
    const smem::Pipeline operands = v.operands();
    for (int resident : {2, 1}) {
      const int room = v.room(task_.step, resident) - operands.bytes(0);
      const int stages =
          static_cast<int>(std::min<int64_t>({room / operands.stage_bytes(), 16, needed}));
      if (stages <= v.stages || stages < std::min<int64_t>(needed, v.depth > 1 ? 2 : 3)) continue;
      v.stages = stages;
      v.resident = few ? 1 : resident;
      for (Release release : releases(one_tile_each)) {
        v.release = release;
        auto tactic = std::make_shared<WgmmaTactic>(p_, v);
        tactic->estimate = estimate(load_, flow, v);
        to.push_back(std::move(tactic));
      }
    }
  }

  const Task& task_;
  std::shared_ptr<const Problem> p_;
  const Sizes& sizes_;
  Load load_;
};

}  // namespace

Tactics wgmma_tactics(const Task& task, const Sizes& sizes) {
  if (!suits_wgmma(task)) return {};
  const bool decodes = task.step.dequantizes();
  Tactics tactics =
      decodes ? after_unpacking(task, sizes, wgmma_tactics) : halo_tactics(task, sizes);
  if (decodes && !can_decode_in_registers(task)) return tactics;
  const auto problem = std::make_shared<const Problem>(task.step);
  if (!problem->has_a_form_that_fits() || !problem->fits(sizes)) return tactics;
  static const std::vector<WgmmaBlock> shapes = dense_shapes();
  const Proposer proposer(task, problem, sizes);
  for (const WgmmaBlock& shape : decodes ? decoding_shapes(problem->spread) : shapes)
    proposer.propose(shape, tactics);
  if (task.step.is_sparse() && !problem->ragged)
    for (const WgmmaBlock& shape : sparse_shapes()) proposer.propose(shape, tactics);
  return tactics;
}

}  // namespace kiln::cuda
