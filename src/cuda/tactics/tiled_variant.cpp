#include "cuda/tactics/tiled_variant.h"

#include "cuda/codegen/locators.h"
#include "cuda/codegen/spots.h"
#include "cuda/tactics/tiled_maps.h"
#include "ir/packed_weights.h"

namespace kiln::cuda {
namespace {

// {rows, columns, warps along the rows, the columns and the depth}
// clang-format off
constexpr TiledShape kMmaShapes[] = {
    // For large results. A warp's 64 x 64 sums are the most that its registers hold, and make it
    // read the least shared memory for each product.
    {128, 256, 2, 4}, {256, 128, 4, 2}, {128, 128, 2, 2}, {256, 64, 4, 1},
    // For sizes that those do not divide well, and for short sums.
    {192, 128, 4, 2}, {128, 192, 4, 2}, {384, 64, 8, 1}, {192, 64, 4, 1}, {256, 96, 8, 1},
    {128, 160, 4, 1}, {128, 96, 4, 1}, {128, 128, 4, 2}, {128, 64, 4, 1}, {128, 64, 4, 2},
    {64, 128, 2, 2}, {64, 64, 2, 2}, {64, 64, 4, 2}, {32, 32, 2, 2},
    // For few columns, and for few rows.
    {256, 32, 4, 1}, {128, 32, 4, 1}, {256, 16, 4, 1}, {128, 16, 4, 1}, {128, 48, 4, 1},
    {32, 128, 1, 4}, {32, 128, 2, 4}, {16, 128, 1, 4}, {16, 64, 1, 4},
    // For results that give a multiprocessor one tile. Its warps also divide the depth.
    {128, 96, 2, 2, 2}, {128, 80, 4, 1, 2}, {128, 64, 2, 2, 2}, {128, 64, 2, 1, 4},
    {64, 96, 2, 2, 2}, {64, 64, 2, 2, 2}, {64, 48, 4, 1, 2}, {64, 48, 2, 1, 4}, {64, 32, 2, 1, 2},
    {64, 32, 2, 1, 4}, {48, 32, 1, 2, 4}, {32, 64, 1, 2, 2}, {32, 64, 1, 2, 4}, {32, 32, 2, 1, 4},
    {32, 32, 1, 1, 8}, {32, 16, 2, 1, 4}, {32, 8, 2, 1, 4}, {16, 64, 1, 4, 2}, {16, 32, 1, 2, 4},
    {16, 16, 1, 1, 8},
};
// With the weights as the left operand, rows come in eights.
constexpr TiledShape kSwappedShapes[] = {
    {8, 64, 1, 4}, {8, 32, 1, 2, 2}, {8, 16, 1, 1, 4}, {40, 128, 1, 4, 2}, {40, 64, 1, 2, 4},
    {56, 32, 1, 2, 4}, {56, 16, 1, 1, 8},
};
// clang-format on
// The parts of floats take three times the registers of plain operands.
constexpr TiledShape kSplitFloatShapes[] = {
    {128, 64, 4, 2}, {64, 64, 2, 2}, {32, 32, 1, 1, 4}, {128, 16, 4, 1}};

struct ScalarTile {
  TiledShape shape;
  int slice, stages;
};
constexpr ScalarTile kScalarTiles[] = {
    {{128, 128, 8}, 64, 3}, {{128, 64, 8}, 64, 3}, {{64, 64, 8}, 64, 3},
    {{128, 16, 4}, 64, 3},  {{32, 32, 4}, 128, 4}, {{8, 16, 4}, 128, 8},
};

constexpr int kRegisterFile = 65536, kMostRegisters = 255, kMostThreads = 1024;
constexpr int kReservedBytes = 1024;  // Of shared memory, for each block.
constexpr int kMostResident = 4, kMostStages = 8, kMostTaps = 7, kLongestHalo = 64;
constexpr int kMostRuns = 20;  // That a thread fetches of an operand, for a stage.

// How many quantized weights a thread loads at a time. They must lie in one group.
int decoded_run(const Step& step) {
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  const bool is_aligned =
      suits_decoding(step) && x.shape[2] % 32 == 0 && run_length(step, Role::w) == kAlignment;
  return is_aligned ? kAlignment * weights_per_element(x.dtype, w.dtype)
                    : kAlignment / byte_size(x.dtype);
}

// Roughly, for a thread.
int registers(const TiledProblem& p, const TiledVariant& v) {
  constexpr int kOthers = 28;
  auto held = [&](int run) { return p.copies_async(run) ? 0 : ceil_div(run * p.element_bytes, 4); };
  const int64_t for_x = v.x_runs(p) * (1 + p.padded_axes[v.taps > 1] + held(p.x_run));
  const int64_t for_w = p.decodes ? 7 * v.w_runs(p) + 12 : v.w_runs(p) * (1 + held(p.w_run));
  const int fetching = v.uses_tma ? 0 : static_cast<int>(for_x + for_w);
  const int left = v.swap ? v.warp_columns() : v.warp_rows();
  const int right = v.swap ? v.warp_rows() : v.warp_columns();
  const int fragments =
      v.form == TiledForm::split_floats ? (5 * left + 2 * right) / 4 + 24 : (2 * left + right) / 4;
  // Without cp.async, it also has the address and the bounds of each run that it holds.
  const int staging = p.gpu.has_async_copy() ? 0 : 4 * static_cast<int>(v.x_runs(p));
  const int offsets = v.taps > 1 ? v.taps * ceil_div(v.warp_rows(), 16) + staging : 0;
  // A thread of few sums loads the epilogue's operands first.
  const int ending = v.sums_of_thread() <= 32 ? 24 : 0;
  const int in_loop = v.sums_of_thread() + fragments + fetching + offsets + ending + kOthers;
  if (!v.is_direct(p)) return in_loop;
  // The epilogue's operands and biases take the place of the fragments, and may need more.
  const int pieces = v.unrolls_epilogue(p) ? v.sums_of_thread() / 2 : v.warp_columns() / 4;
  const int operands = std::min(p.epilogue_loads, 2) * pieces + v.warp_columns() / 4 + 24;
  return std::max(in_loop, v.sums_of_thread() + operands + fetching + kOthers);
}

bool can_fetch(const TiledProblem& p, const TiledVariant& v) {
  const int shortest = std::min(p.x_run, p.w_run) * p.element_bytes;
  return v.slice / shortest <= v.threads() && v.columns % p.piece == 0 &&
         std::max(v.x_runs(p), v.w_runs(p)) <= kMostRuns;
}

class Enumerator {
 public:
  explicit Enumerator(const TiledProblem& p) : p_(p) {}

  void add_scalar(const ScalarTile& tile) {
    TiledVariant v{tile.shape, TiledForm::scalar, tile.slice, tile.stages};
    if (!p_.gpu.has_async_copy()) v.stages = 2;
    const int bytes = v.layout(p_).bytes();
    const bool spills = p_.element_bytes != 4 && v.sums_of_thread() > 32;
    if (!spills && can_fetch(p_, v) && bytes <= p_.gpu.shared_bytes) all_.push_back(v);
  }

  void add_mma(const TiledShape& shape, TiledForm form) {
    TiledVariant v{shape, form};
    const bool can_share = p_.taps > 1 && p_.taps <= kMostTaps && form == TiledForm::tensor_cores &&
                           (p_.taps - 1) * p_.step.window.dilation.back() <= kLongestHalo;
    for (int taps : can_share ? std::vector{1, p_.taps} : std::vector{1}) {
      v.taps = taps;
      for (int slice : {64, 128, 256, 512}) {
        v.slice = slice;
        const int turns = slice / v.turn_bytes();
        const bool is_too_deep =
            slice > 64 && turns > 1 && slice / 2 * taps >= p_.depth * p_.element_bytes;
        if (turns == 0 || turns > (p_.decodes ? 8 : 4) || is_too_deep || !can_fetch(p_, v))
          continue;
        for (bool uses_tma : {false, true}) {
          v.uses_tma = uses_tma;
          if (registers(p_, v) <= kMostRegisters) add_splits(v);
        }
      }
    }
  }

  std::vector<TiledVariant> all() && { return std::move(all_); }

 private:
  // Blocks split the depth only to fill the GPU. The second kernel knows nothing of gaps.
  void add_splits(TiledVariant v) {
    add_stages(v);
    if (Contraction(p_.step).batches != 1 || is_grouped(p_.step) || p_.step.gaps) return;
    for (int split : {2, 3, 4, 6, 8, 16}) {
      v.split = split;
      const int64_t room = p_.gpu.multiprocessors * (v.sums_of_thread() > 32 ? 1 : 2);
      if (v.tiles(p_) * split <= room && v.steps(p_) >= 2) add_stages(v);
    }
  }

  void add_stages(TiledVariant v) {
    if (v.uses_tma && !can_map_tiles(p_, v)) return;
    const int64_t each = ceil_div(v.tiles(p_) * v.split, p_.gpu.multiprocessors);
    const bool can_persist = v.is_direct(p_) && !is_grouped(p_.step) && v.split == 1;
    // What comes through registers is one stage ahead, however many there are.
    const int most = !p_.gpu.has_async_copy() ? 2 : p_.decodes ? 3 : kMostStages;
    const int by_registers = kRegisterFile / v.threads() / round_up(registers(p_, v), 8);
    for (int stages : {2, 3, 4, 5, 6, kMostStages}) {
      const bool has_all_slices = p_.has_fixed_depth && v.stages >= v.steps(p_);  // Already.
      v.stages = stages;
      const int bytes = v.layout(p_).bytes();
      if (stages > most || bytes > p_.gpu.shared_bytes) return;
      const int by_memory = (p_.gpu.shared_bytes + kReservedBytes) / (bytes + kReservedBytes);
      v.resident = std::min({by_memory, by_registers, kMostThreads / v.threads(), kMostResident});
      if (v.resident == 0) return;
      v.persists = false;
      if (stages == 2 || !has_all_slices) all_.push_back(v);
      v.persists = true;
      if (can_persist && each > v.resident) all_.push_back(v);
    }
  }

  const TiledProblem& p_;
  std::vector<TiledVariant> all_;
};

}  // namespace

TiledProblem::TiledProblem(const Task& task, const Sizes& sizes)
    : step(task.step), gpu(task.architecture), sizes(sizes) {
  const Contraction c(step);
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  batches = sizes(c.batches);
  rows = sizes(c.rows);
  columns = sizes(c.columns);
  depth = sizes(c.depth);
  element_bytes = byte_size(c.operand);
  sum_bytes = byte_size(sum_type(step));
  has_fixed_depth = c.depth.constant().has_value();
  decodes = step.dequantizes();
  x_run = static_cast<int>(run_length(step, Role::x));
  w_run = decodes                ? decoded_run(step)
          : is_depth_major(step) ? kAlignment / element_bytes
                                 : static_cast<int>(run_length(step, Role::w));
  piece = step.loops[0].gated ? 16 : 8;
  taps = taps_along_line(step);
  for (bool shares : {false, true})
    padded_axes[shares] = static_cast<int>(cuda::padded_axes(step, shares).size());
  has_early_weights =
      gpu.has_dependent_launch() && !is_grouped(step) && task.is_constant(w.slot) &&
      (!step.has_groups() || task.is_constant(step.operand(Role::group_scales).slot));

  suits_tma = can_map_operands(task, sizes);

  x_bytes = static_cast<double>(sizes(numel(x.shape)) * element_bytes);
  w_bytes = static_cast<double>(sizes(weights_read(step)) * byte_size(w.dtype));
  weight_size = static_cast<double>(byte_size(w.dtype)) / element_bytes /
                weights_per_element(x.dtype, w.dtype);
  epilogue_loads = 0;
  result_bytes = epilogue_instructions = 0;
  const double results = static_cast<double>(batches * rows * columns) * 8 / piece;
  for (const Instruction& each : step.loops[0].code) {
    const bool moves = each.kind == Instruction::store ||
                       (each.kind == Instruction::load && !task.is_constant(each.slot));
    if (moves && each.kind == Instruction::load) epilogue_loads++;
    if (moves) result_bytes += results * byte_size(each.dtype);
    const bool is_function = each.kind == Instruction::map && each.in.size() == 1;
    epilogue_instructions += (is_function ? 10.0 : 1.0) * 8 / piece;
  }
  has_short_epilogue = epilogue_instructions < 10 && c.columns % 8 == 0 && !step.gaps;
}

smem::TiledStages TiledVariant::layout(const TiledProblem& p) const {
  const int halo = taps > 1 ? (taps - 1) * static_cast<int>(p.step.window.dilation.back()) : 0;
  return {rows,        columns, slice, stages, taps, halo, is_direct(p) ? 0 : warps_k,
          p.sum_bytes, uses_tma};
}

int TiledVariant::x_runs(const TiledProblem& p) const {
  return static_cast<int>(ceil_div(layout(p).x_bytes(), threads() * p.x_run * p.element_bytes));
}

int TiledVariant::w_runs(const TiledProblem& p) const {
  return static_cast<int>(ceil_div(taps * columns * slice, threads() * p.w_run * p.element_bytes));
}

int64_t TiledVariant::tiles(const TiledProblem& p) const {
  const int64_t down =
      is_grouped(p.step) ? likely_row_tiles(p.step, rows, p.sizes) : ceil_div(p.rows, rows);
  return p.batches * down * ceil_div(p.columns, columns);
}

int64_t TiledVariant::steps(const TiledProblem& p) const {
  return ceil_div(p.depth / taps * p.element_bytes, slice * split);
}

std::vector<TiledVariant> tiled_variants(const TiledProblem& p, TiledForm form) {
  Enumerator variants(p);
  if (form == TiledForm::scalar) {
    for (const ScalarTile& tile : kScalarTiles) variants.add_scalar(tile);
  } else if (form == TiledForm::split_floats) {
    for (const TiledShape& shape : kSplitFloatShapes) variants.add_mma(shape, form);
  } else {
    for (const TiledShape& shape : kMmaShapes) variants.add_mma(shape, form);
    for (TiledShape shape : kSwappedShapes) {
      shape.swap = true;
      variants.add_mma(shape, form);
    }
  }
  return std::move(variants).all();
}

}  // namespace kiln::cuda
