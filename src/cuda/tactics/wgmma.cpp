// The tactics of the kernels that are built on kernels/wgmma_pipeline.cuh.
#include "cuda/codegen/locators.h"
#include "cuda/families.h"
#include "cuda/tactics/wgmma_schedule.h"

namespace kiln::cuda {
namespace {

using Problem = WgmmaProblem;

struct Variant : WgmmaBlock {
  bool rows_first = false;
  bool could_defer = false;  // Such tiles are alike, and should leave the tuner time for others.
  int kept_steps = 0, held_terms = 0, listed = 0;

  smem::Pipeline operands() const {
    return {rows, columns, depth, spread, sparse, kept_steps, held_terms, spare_rows(), listed};
  }
  int spare_rows() const { return splits_floats ? mma_columns() : 0; }
};

// Of a run that gathers rows, the matmul. Otherwise the task itself.
Task own_part(const Task& task) {
  if (task.step.parts.empty()) return task;
  return {task.step.parts.back(), task.roles, task.architecture, task.library_dirs};
}

class WgmmaTactic : public Tactic, public TakesSideJobs {
 public:
  WgmmaTactic(const std::shared_ptr<const Problem>& problem, const Variant& v)
      : p_(problem), v_(v) {
    family = "wgmma";
    suits_few_rows = true;
    // For a long sum with few results, a library spreads float32 over more blocks.
    rivals_libraries = !v.splits_floats;
    std::string form = v.sparse ? "sparse " : v.spread > 1 ? "decoding " : "";
    if (v.splits_floats) form = "float32 ";
    if (is_grouped(problem->step)) form += "grouped ";
    if (problem->gather) form += "gathering ", parts_served = 2;
    code = fmt::format("wgmma {}{}{} depth {}{}{}", form, v.name(), v.most_cuts > 1 ? " cuts" : "",
                       v.depth, v.rows_first ? " down" : "", v.kept_steps ? ", keeps weights" : "");
    name = code + v.settings();
    WgmmaTile single = v;
    single.multicast = 1;
    likeness = form + (v.could_defer ? "deferring" : single.name());
  }

  std::vector<Kernel> generate(const Task& all, bool wide) const override {
    const Problem& p = *p_;
    const Task task = own_part(all);
    Source out(task, wide);
    v_.write(out);
    out.line("constexpr int DEPTH = {}, SLICE_BYTES = {}, KEPT_STEPS = {};", v_.depth,
             p.slice_bytes(), v_.kept_steps);
    out.line("constexpr bool RAGGED = {}, ROWS_FIRST = {}, X_BATCHED = {}, W_BATCHED = {};",
             p.ragged, v_.rows_first && !keeps_columns(task), p.batch_stride(p.x) != 0,
             p.batch_stride(p.w) != 0);
    out.size_function("steps", ceil_div(p.slices, Expr(v_.split * v_.depth)));
    out.line("constexpr bool PROMOTES = {}, SPARSE = {};", promotes(task.step), v_.sparse);
    if (v_.sparse) write_sparse_wgmma(out, p.operand, v_.mma_columns());
    out.line("constexpr int SPREAD = {}, HELD_TERMS = {};", v_.spread, v_.held_terms);
    out.line("constexpr int SPARE_ROWS = {}, LISTED = {}, HALVES = {};", v_.spare_rows(), v_.listed,
             p.halves());
    out.line("constexpr bool DEPTH_MAJOR = {};", is_depth_major(task.step));
    write_window(out);
    const char* file = write_product(out);
    if (is_grouped(task.step)) write_row_groups(out, v_.rows);
    if (p.gather) write_row_gather(out, *p.gather);
    out.line("#define GATHERS {}", p.gather.has_value());
    out.line(R"(#define SCHEDULE "{}_tiles.cuh")", is_grouped(task.step) ? "listed" : "grid");
    // A block that keeps its weights must keep its columns, and so has them all in one band.
    const bool has_one_band = v_.kept_steps || keeps_columns(task);
    out.size_function("band", has_one_band ? ceil_div(p.columns, Expr(v_.columns))
                                           : band_of(p, v_, v_.rows_first, task.architecture));
    write_last_wave(out, v_);
    const Kernel kernel = v_.finish(out, file, v_.operands().bytes(kMaxStages), v_.sparse ? 3 : 2);
    if (v_.most_cuts == 1) return {kernel};
    return {kernel, clearing_of_exchange(task)};
  }

  int64_t scratch_bytes(const Task& task, const Sizes&) const override {
    return exchange_bytes(v_, task.architecture);
  }

  bool accepts(const Task&, const Sizes& sizes) const override { return p_->fits(sizes); }

  std::optional<Tiling> tiling(const Task& task, const Sizes& sizes) const override {
    if (v_.splits_floats || v_.defers) return std::nullopt;
    Tiling own = v_.tiling(task, sizes, p_->flow(v_, sizes).tiles);
    own.rows_together = v_.rows * v_.multicast;
    return own;
  }

  std::optional<double> estimate_at(const Task& task, const Sizes& sizes) const override {
    Flow flow = p_->flow(v_, sizes);
    flow.keeps_weights = v_.kept_steps > 0;
    return cuda::estimate(Load(own_part(task), sizes), flow, v_);
  }

  std::vector<Launch> launches(const Task& all, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const Problem& p = *p_;
    const Task task = own_part(all);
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
    launch.can_reverse = !is_grouped(task.step) && !task.side_job && tiles > launch.blocks;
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
    } else if (is_depth_major(task.step)) {
      launch.maps.push_back(p.weights(sizes).tiled(sizes, {p.slice, 1, 1}));
    } else if (p.halves()) {
      launch.maps.push_back(p.weights(sizes).tiled(sizes, {8, 2, v_.columns / 16}));
    } else {
      const int own = p.ragged || v_.multicast > 1 ? 1 : v_.depth / v_.spread;
      launch.maps.push_back(p.weights(sizes).tiled(sizes, {v_.columns / v_.multicast, own, 1}));
    }
    if (v_.most_cuts == 1) return {launch};
    return {Launch(kernels[1], sizes, task.architecture.multiprocessors), launch};
  }

 private:
  // Defines what only this kind of product needs, and gives the kernel's file.
  const char* write_product(Source& out) const {
    const Step& step = out.task().step;
    if (v_.splits_floats) {
      write_locators(out);
      out.line("constexpr int RUN = {};",
               std::min(run_length(step, Role::x), run_length(step, Role::w)));
      write_wgmma(out, "wgmma_of_parts", DType::bf16, v_.mma_columns(), {.a_in_registers = true});
      return "wgmma_float32.cuh";
    }
    if (is_depth_major(step))
      write_wgmma(out, "transposing_wgmma", p_->operand, v_.columns, {.transposes_b = true});
    if (v_.spread == 1) return v_.defers ? "wgmma_deferring.cuh" : "wgmma.cuh";
    write_decoding(out);
    out.line("constexpr bool BY_WARPS = {};", v_.decodes_by_warps());
    write_wgmma(out, "wgmma_of_registers", p_->operand, v_.rows, {.a_in_registers = true});
    return "wgmma_decoding.cuh";
  }

  std::shared_ptr<const Problem> p_;
  Variant v_;
};

// The kernel fetches scales before the dependency wait.
bool can_decode_in_registers(const Task& task) {
  const Step& step = task.step;
  return suits_decoding(step) &&
         (!step.has_groups() || task.is_constant(step.operand(Role::group_scales).slot));
}

// Splitting pays, and is as accurate as a plain sum, only for sums of some length. For few rows or
// columns, eager sums in a tree, which is more accurate than either.
bool can_split_floats(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  if (!needs_all_of_float32(step) || step.dequantizes()) return false;
  const Contraction c(step);
  return step.operand(Role::x).has_aligned_rows() && step.operand(Role::w).has_aligned_rows() &&
         sizes(c.depth) >= 64 && sizes(c.rows) > 8 && sizes(c.columns) > 8;
}

// wgmma can transpose only 16-bit operands.
bool can_read_depth_major(const Task& task) {
  if (!is_depth_major(task.step)) return false;
  Operand w = task.step.operand(Role::w);
  std::swap(w.shape[1], w.shape[2]);
  std::swap(w.strides[1], w.strides[2]);
  return is_half(w.dtype) && w.has_aligned_rows() && task.step.operand(Role::x).has_aligned_rows();
}

// The sums wait as 16-bit results, and go straight into the tile's registers.
bool can_defer_epilogue(const Step& step) {
  return is_half(step.dtype) && !promotes(step) && !is_depth_major(step) && !step.gaps;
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
    if (is_depth_major(task_.step) && (shape.swap || shape.columns % 64 != 0)) return;
    if (shape.multicast > 1 && rows <= shape.rows) return;
    // A matmul reads zeros past its depth, but a convolution would read past its window.
    if (slices % together != 0 && (p_->convolves || slices < 6L * together)) return;
    Flow flow = p_->flow(shape, sizes_);
    if (!shape.suits(task_, flow.tiles)) return;
    Variant streaming{shape};
    streaming.could_defer = could_defer(shape, flow);
    if (shape.defers && !streaming.could_defer) return;
    streaming.rows_first = columns > rows && !is_grouped(task_.step);
    streaming.listed = static_cast<int>(p_->most_groups());
    streaming.held_terms = p_->held_terms(shape);
    add_settings(streaming, flow, to);

    const int64_t processors = task_.architecture.multiprocessors;
    flow.keeps_weights = load_.constant_weights && shape.spread == 1 && !shape.splits_floats &&
                         p_->batch_stride(p_->w) == 0 && p_->slices.constant() &&
                         shape.split * shape.multicast == 1 && flow.steps <= 32 &&
                         flow.tiles > processors && across <= processors / 8;
    if (!flow.keeps_weights) return;
    Variant keeping{shape};
    keeping.kept_steps = static_cast<int>(flow.steps);
    add_settings(keeping, flow, to);
  }

 private:
  // It takes a next tile, with enough stages to hide the epilogue. Only sums of floats are cut.
  bool could_defer(const WgmmaBlock& shape, const Flow& flow) const {
    constexpr int kLeastSteps = 8;
    if (shape.groups == 1 || shape.swap || !can_defer_epilogue(task_.step)) return false;
    const int64_t blocks = task_.architecture.multiprocessors / shape.multicast * shape.multicast;
    if (flow.tiles <= blocks || flow.steps < kLeastSteps) return false;
    return shape.most_cuts == 1 || (shape.cuts(flow.tiles, blocks) > 1 && is_float(p_->operand));
  }

  void add_settings(Variant v, const Flow& flow, Tactics& to) const {
    const bool few = flow.tiles * v.split <= task_.architecture.multiprocessors;
    const bool one_tile_each = few || v.split > 1;
    // The warps that gather report a stage late, and would wait for themselves in a shorter ring.
    const bool may_be_short = one_tile_each && task_.step.symbols().empty() && !p_->gather;
    const int64_t needed = may_be_short ? flow.steps : kMaxStages;
    const smem::Pipeline operands = v.operands();
    for (int resident : {2, 1}) {
      const int room = v.room(task_.step, resident) - operands.bytes(0);
      const int most = v.splits_floats ? kMaxStages / 2 : 16;  // Its stages have more barriers.
      const int stages =
          static_cast<int>(std::min<int64_t>({room / operands.stage_bytes(), most, needed}));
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

Tactics float32_tactics(const Task& task, const Sizes& sizes) {
  const auto problem = std::make_shared<const Problem>(task.step);
  Tactics tactics;
  if (!problem->has_a_form_that_fits() || !problem->fits(sizes)) return tactics;
  const Proposer proposer(task, problem, sizes);
  for (const WgmmaBlock& shape : float32_shapes()) proposer.propose(shape, tactics);
  return tactics;
}

}  // namespace

Tactics gathering_tactics(const Task& run, const Sizes& sizes) {
  std::optional<RowGather> gather = match_row_gather(run.step.parts);
  if (!gather || !run.architecture.has_wgmma) return {};
  const Task task = own_part(run);
  const bool can_read = suits_wgmma(task) || can_read_depth_major(task);
  if (!can_read || !is_half(task.step.operand(Role::x).dtype) || task.step.dequantizes()) return {};
  const auto problem = std::make_shared<Problem>(task.step);
  problem->gather = std::move(gather);
  if (problem->ragged || !problem->has_a_form_that_fits() || !problem->fits(sizes)) return {};
  // Where arithmetic bounds the time, the copies slow it by more than a loop takes. On an H200 they
  // gained with 96 rows for each group, and lost with 512.
  constexpr int kMostRowsInGroup = 256;
  if (sizes(problem->rows) > kMostRowsInGroup * sizes(groups_in_use(task.step))) return {};
  Tactics tactics;
  const Proposer proposer(task, problem, sizes);
  for (const WgmmaBlock& shape : gathering_shapes()) proposer.propose(shape, tactics);
  return tactics;
}

Tactics wgmma_tactics(const Task& task, const Sizes& sizes) {
  const Op op = task.step.op;
  if (!task.architecture.has_wgmma ||
      (op != Op::matmul && op != Op::conv && !is_grouped(task.step)))
    return {};
  if (can_split_floats(task, sizes)) return float32_tactics(task, sizes);
  if (!suits_wgmma(task) && !can_read_depth_major(task)) return {};
  const bool decodes = task.step.dequantizes();
  Tactics tactics;
  // Unpacking would read the weights of all groups, though few may have rows.
  if (!is_grouped(task.step))
    tactics = decodes ? after_unpacking(task, sizes, wgmma_tactics) : halo_tactics(task, sizes);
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
