#include "cuda/tactics/recurrence_variants.h"

namespace kiln::cuda {
namespace {

using Layout = smem::Recurrence;
using smem::Exchange;

// A cluster of 16, which not every GPU holds, is no faster than a grid.
constexpr int kLargestCluster = 8;
constexpr int64_t kMostUnits = 1 << 14;  // No GPU holds more. It keeps a layout's sizes in an int.
// These bound a thread's registers, and the length of the unrolled code.
constexpr int kMostCells = 4, kMostSums = 64, kMostHeld = 160;
constexpr int kTileRegisters = Layout::kTileBytes / 32 / 4;
constexpr double kSharedBytesPerCycle = 128, kSchedulers = 4;

int row_groups(const Layout& layout) { return static_cast<int>(ceil_div(layout.rows, 8)); }

}  // namespace

RecurrenceProblem::RecurrenceProblem(const Attributes& attributes, DType weights,
                                     const Shape& result, const Architecture& architecture)
    : gates(gates_of(attributes.cell)),
      element_bytes(static_cast<int>(byte_size(weights))),
      directions(result[2].hint()),
      units(result[3].hint()),
      on_tensor_cores(architecture.multiplies(weights) && (is_half(weights) || attributes.tf32)),
      gpu(architecture) {}

// The ways to deal out the units.
std::vector<Layout> RecurrenceProblem::teams() const {
  const int64_t piece = Layout::kPieceBytes / element_bytes;
  auto share_of = [&](int64_t blocks) { return round_up(ceil_div(units, blocks), piece); };
  std::vector<Layout> all;
  auto add = [&](Exchange exchange, int64_t blocks, int64_t share) {
    all.push_back(
        {exchange, gates, element_bytes, static_cast<int>(blocks), static_cast<int>(share)});
  };
  add(Exchange::block, 1, share_of(1));
  for (int blocks = 2; gpu.has_clusters() && blocks <= kLargestCluster; blocks *= 2)
    if (share_of(blocks) < share_of(blocks / 2) && blocks <= gpu.multiprocessors)
      add(Exchange::cluster, blocks, share_of(blocks));
  // A grid has room for 1, 2, 4, ... teams.
  for (int64_t most = gpu.multiprocessors, last = 0; most > 1; most /= 2) {
    const int64_t share = share_of(most), blocks = ceil_div(units, share);
    if (std::exchange(last, share) != share && blocks > 1) add(Exchange::grid, blocks, share);
  }
  return all;
}

// What is left of a thread's 255. It is negative if the rest is too much already.
int RecurrenceProblem::registers_for_weights(const Layout& layout) const {
  constexpr int kUsable = 208, kForCell = 11, kForPolledPiece = 7;
  const int tiles = layout.warp_tiles(), cells = layout.thread_cells();
  const int sums = on_tensor_cores ? 4 * tiles * row_groups(layout) : 2 * tiles * layout.rows;
  if (cells > kMostCells || sums > kMostSums) return -1;
  // The next chunk of outputs is loaded while one is multiplied.
  const int outputs = 8 * (on_tensor_cores ? row_groups(layout) : layout.rows);
  const int polled = layout.exchange == Exchange::grid ? layout.polled_pieces() : 0;
  const int passing = std::max(sums + outputs, polled * kForPolledPiece);
  return std::min(kUsable - passing - cells * (kForCell + gates), kMostHeld);
}

std::optional<Layout> RecurrenceProblem::completed(Layout layout) const {
  std::optional<Layout> best;
  for (layout.splits = 1; layout.splits <= Layout::kWarps; layout.splits *= 2) {
    const int room = registers_for_weights(layout) / (kTileRegisters * layout.warp_tiles());
    layout.held_chunks = std::min(room, layout.warp_chunks());
    if (layout.held_chunks < 1 || layout.bytes() > gpu.shared_bytes) continue;
    if (!best || cycles_of_work(layout) < cycles_of_work(*best)) best = layout;
  }
  return best;
}

std::vector<Layout> RecurrenceProblem::layouts(int64_t batch) const {
  if (element_bytes > 4 || units > kMostUnits) return {};
  const int most_rows = on_tensor_cores ? 32 : 8;
  std::vector<Layout> all;
  for (Layout layout : teams()) {
    for (layout.rows = 1; layout.rows <= most_rows; layout.rows *= 2) {
      if (const auto whole = completed(layout)) all.push_back(*whole);
      if (layout.rows >= batch) break;
    }
  }
  return all;
}

int64_t RecurrenceProblem::resident_teams(const Layout& layout) const {
  const bool is_large_cluster = layout.exchange == Exchange::cluster && layout.blocks > 2;
  const double usable =
      gpu.multiprocessors * (is_large_cluster ? gpu.rates.recurrence_cluster_fit : 1);
  return std::max<int64_t>(static_cast<int64_t>(usable) / layout.blocks, 1);
}

// From the arrival of the outputs until the next are sent.
double RecurrenceProblem::cycles_of_work(const Layout& layout) const {
  const Rates& r = gpu.rates;
  const double tiles = layout.warp_tiles(), chunks = layout.warp_chunks();
  const double groups = row_groups(layout), warps_in_turn = Layout::kWarps / kSchedulers;
  const double issue = on_tensor_cores
                           ? 2 * groups * r.recurrence_mma
                           : 2 * r.recurrence_fma * layout.rows * layout.units_in_piece();
  const double latency = chunks * r.recurrence_mma_latency * (tiles * groups < 4 ? 1 : 2);
  const double output_loads = on_tensor_cores ? 4 * groups : 2.0 * layout.rows;
  const double weight_loads =
      tiles * (chunks - layout.held_chunks) * Layout::kTileBytes / kSharedBytesPerCycle;
  const double product = std::hypot(std::max(warps_in_turn * tiles * chunks * issue, latency),
                                    Layout::kWarps * (chunks * output_loads + weight_loads));
  const double summing = 2 * layout.sum_bytes() / kSharedBytesPerCycle;
  return product + summing + r.recurrence_step + layout.thread_cells() * gates * r.recurrence_gate;
}

double RecurrenceProblem::cycles_of_exchange(const Layout& layout) const {
  if (layout.exchange == Exchange::block) return 0;
  const Rates& r = gpu.rates;
  const bool is_grid = layout.exchange == Exchange::grid;
  const double bytes = layout.rows * layout.pieces() * Layout::kPieceBytes;
  return (is_grid ? r.recurrence_grid_latency : r.recurrence_cluster_latency) +
         bytes / r.recurrence_fetch;
}

double RecurrenceProblem::microseconds(const Layout& layout, int64_t steps, int64_t batch) const {
  const Rates& r = gpu.rates;
  const int64_t jobs = directions * ceil_div(batch, layout.rows);
  const auto waves = static_cast<double>(ceil_div(jobs, resident_teams(layout)));
  const double weights = static_cast<double>(units) * gates * layout.units * element_bytes;
  const double step = cycles_of_work(layout) + cycles_of_exchange(layout);
  const double job = weights / r.recurrence_fetch + static_cast<double>(steps) * step;
  const double launch =
      r.recurrence_launch + (layout.exchange == Exchange::grid ? r.recurrence_grid_launch : 0);
  return launch + waves * job / r.clock;
}

bool is_worth_fusing(const Node& recurrence, const Architecture& architecture) {
  if (!recurrence.shape[3].constant()) return false;
  const Shape& x = recurrence.operand(Role::x)->shape;
  const RecurrenceProblem problem(recurrence, recurrence.operand(Role::w)->dtype, recurrence.shape,
                                  architecture);
  const int64_t steps = x[0].hint(), batch = x[1].hint();
  const std::vector<Layout> layouts = problem.layouts(batch);
  if (layouts.empty()) return false;
  const double least = std::ranges::min(
      mapped(layouts, [&](const Layout& l) { return problem.microseconds(l, steps, batch); }));

  const Rates& r = architecture.rates;
  const double tensor_cores = architecture.has_wgmma ? r.vendor_wgmma : r.vendor_tensor_cores;
  const double rate =
      problem.on_tensor_cores ? tensor_cores / problem.element_bytes : r.vendor_scalar;
  const auto gates = static_cast<double>(numel(x).hint());
  const double multiplying =
      gates * static_cast<double>(problem.units) /
      (r.recurrence_spelled_share * rate * architecture.multiprocessors * r.clock);
  const double moving = 3 * gates * problem.element_bytes / r.loops_bandwidth;
  const double launching =
      static_cast<double>(steps * problem.directions) * r.recurrence_spelled_step;
  return least < launching + multiplying + moving;
}

}  // namespace kiln::cuda
