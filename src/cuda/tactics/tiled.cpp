// The tactics of kernels/tiled.cuh.
#include "cuda/codegen/locators.h"
#include "cuda/codegen/row_groups.h"
#include "cuda/families.h"

namespace kiln::cuda {
namespace {

// The constants of kernels/tiled.cuh.
struct Tile {
  int rows, columns, threads;
  int warps_m = 0;  // Warps along the rows, or 0 without tensor cores.
  int slice, stages;
};

constexpr Tile kTensorCoreTiles[] = {
    {.rows = 128, .columns = 128, .threads = 256, .warps_m = 2, .slice = 64, .stages = 4},
    {.rows = 128, .columns = 128, .threads = 128, .warps_m = 2, .slice = 128, .stages = 2},
    {.rows = 128, .columns = 64, .threads = 128, .warps_m = 2, .slice = 64, .stages = 4},
    {.rows = 64, .columns = 64, .threads = 128, .warps_m = 2, .slice = 128, .stages = 3},
    {.rows = 128, .columns = 16, .threads = 128, .warps_m = 4, .slice = 64, .stages = 3},
    {.rows = 32, .columns = 64, .threads = 128, .warps_m = 2, .slice = 128, .stages = 4},
    {.rows = 32, .columns = 32, .threads = 128, .warps_m = 2, .slice = 128, .stages = 6},
    {.rows = 32, .columns = 32, .threads = 128, .warps_m = 2, .slice = 64, .stages = 2},
    {.rows = 16, .columns = 32, .threads = 64, .warps_m = 1, .slice = 128, .stages = 8},
};
// A group often has few rows. A wide tile then fetches mostly weights, and few rows again.
constexpr Tile kTilesForGroups[] = {
    {.rows = 64, .columns = 128, .threads = 128, .warps_m = 2, .slice = 128, .stages = 3},
    {.rows = 32, .columns = 128, .threads = 128, .warps_m = 1, .slice = 128, .stages = 4},
    {.rows = 16, .columns = 64, .threads = 128, .warps_m = 1, .slice = 128, .stages = 6},
};
constexpr Tile kScalarTiles[] = {
    {.rows = 128, .columns = 128, .threads = 256, .slice = 64, .stages = 3},
    {.rows = 128, .columns = 64, .threads = 256, .slice = 64, .stages = 3},
    {.rows = 64, .columns = 64, .threads = 256, .slice = 64, .stages = 3},
    {.rows = 128, .columns = 16, .threads = 128, .slice = 64, .stages = 3},
    {.rows = 32, .columns = 32, .threads = 128, .slice = 128, .stages = 4},
    {.rows = 8, .columns = 16, .threads = 128, .slice = 128, .stages = 8},
};

class TiledTactic : public Tactic {
 public:
  TiledTactic(const Task& task, Tile tile, const Sizes& sizes) : tile_(tile) {
    const Contraction c(task.step);
    family = "tiled";
    name = fmt::format("tiled {}{}x{}{} {}x{}B", is_grouped(task.step) ? "grouped " : "", tile.rows,
                       tile.columns, tile.warps_m ? " mma" : "", tile.stages, tile.slice);
    const Expr down = is_grouped(task.step) ? most_row_tiles(task.step, tile.rows)
                                            : ceil_div(c.rows, Expr(tile.rows));
    blocks_ = c.batches * down * ceil_div(c.columns, Expr(tile.columns));
    const int sum_bytes = byte_size(compute_type(task.step.dtype));
    shared_bytes = smem::Tiled{tile.rows, tile.columns, tile.slice, tile.stages, sum_bytes}.bytes();
    estimate = microseconds(task, sizes);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    write_contraction(out);
    out.line("constexpr int TILE_M = {}, TILE_N = {}, SLICE = {}, STAGES = {}, WARPS_M = {};",
             tile_.rows, tile_.columns, tile_.slice, tile_.stages, tile_.warps_m);
    out.line("constexpr int X_VECTOR = {}, W_VECTOR = {};", run_length(task.step, Role::x),
             run_length(task.step, Role::w));
    out.line("constexpr bool PROMOTES = {};", promotes(task.step));
    write_locators(out);
    if (is_grouped(task.step)) write_row_groups(out, tile_.rows);
    if (is_depth_major(task.step)) out.line("#define DEPTH_MAJOR");
    if (task.step.dequantizes()) {
      out.line("#define DECODES");
      write_decoding(out);
    }
    return {out.finish("functions.cuh", "tiled.cuh", tile_.threads, shared_bytes)};
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    return {Launch(kernels[0], sizes, sizes(blocks_), shared_bytes)};
  }

  int shared_bytes;

 private:
  int64_t busy_blocks(const Step& step, const Sizes& sizes) const {
    if (!is_grouped(step)) return sizes(blocks_);
    return likely_row_tiles(step, tile_.rows, sizes) *
           ceil_div(sizes(step.shape[2]), tile_.columns);
  }

  // A stage is bound by arithmetic, by fetching its operands, or by their latency.
  double microseconds(const Task& task, const Sizes& sizes) const {
    const Rates& r = task.architecture.rates;
    const Step& step = task.step;
    const Contraction c(step);
    const int size = byte_size(c.operand);
    const auto steps = static_cast<double>(ceil_div(sizes(c.depth) * size, tile_.slice));
    const auto waves =
        static_cast<double>(ceil_div(busy_blocks(step, sizes), task.architecture.multiprocessors));
    const double area = tile_.rows * tile_.columns, edges = tile_.rows + tile_.columns;
    const double products = area * tile_.slice / size;
    const auto run_bytes = static_cast<double>(run_length(step, Role::x) * size);

    // In cycles.
    const double arithmetic =
        tile_.warps_m ? products * size / r.tiled_tensor_cores : products / r.tiled_scalar;
    const double fetching =
        edges * tile_.slice / std::min(r.tiled_fetch, r.tiled_fetch_runs * run_bytes);
    const double epilogue = area / (size == 1 ? r.tiled_8_bit_epilogue : r.tiled_epilogue);
    const double busy = waves * (steps * (arithmetic + fetching / 2) + epilogue);
    const double latency = steps * r.tiled_latency / tile_.stages;

    const Expr elements =
        numel(step.operand(Role::x).shape) + weights_read(step) + numel(step.shape);
    const auto bytes = static_cast<double>(sizes(elements) * size);
    return r.tiled_launch +
           std::hypot(std::max(busy, latency) / r.clock, bytes / r.tiled_bandwidth);
  }

  Tile tile_;
  Expr blocks_;
};

}  // namespace

Tactics tiled_tactics(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  if (step.op != Op::matmul && step.op != Op::conv && !is_grouped(step)) return {};
  if (step.dequantizes() && !is_grouped(step)) return after_unpacking(task, sizes, tiled_tactics);
  const DType dtype = step.operand(Role::x).dtype;
  const bool has_cores = task.architecture.multiplies(dtype) && (dtype != DType::f32 || step.tf32);
  Tactics tactics;
  using Tiles = std::span<const Tile>;
  const Tiles common = has_cores ? Tiles(kTensorCoreTiles) : Tiles(kScalarTiles);
  std::vector<Tile> tiles(common.begin(), common.end());
  if (has_cores && is_grouped(step)) std::ranges::copy(kTilesForGroups, std::back_inserter(tiles));
  for (const Tile& tile : tiles) {
    auto tactic = std::make_shared<TiledTactic>(task, tile, sizes);
    const bool spills =
        !has_cores && byte_size(dtype) != 4 && tile.rows * tile.columns > 32 * tile.threads;
    if (!spills && tile.slice / byte_size(dtype) <= tile.threads &&
        tactic->shared_bytes <= task.architecture.shared_bytes)
      tactics.push_back(std::move(tactic));
  }
  return tactics;
}

}  // namespace kiln::cuda
