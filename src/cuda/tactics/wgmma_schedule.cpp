#include "cuda/tactics/wgmma_schedule.h"

namespace kiln::cuda {
namespace {

constexpr int kCounters = 32;  // Of each block, in the exchange.

}  // namespace

// A band is as wide as L2 can keep. But it is no narrower than makes a square of the tiles that run
// at once, which reads the fewest bytes if L2 keeps nothing from wave to wave.
Expr band_of(const WgmmaProblem& problem, const WgmmaTile& tile, bool rows_first,
             const Architecture& gpu) {
  const int extent = rows_first ? tile.rows * tile.multicast : tile.columns;
  const Expr tiles = ceil_div(rows_first ? problem.rows : problem.columns, Expr(extent));
  const int64_t line_bytes = std::max<int64_t>(problem.slices.hint(), 1) * kSliceBytes;
  const double kept = gpu.rates.wgmma_l2_room / 2 / static_cast<double>(line_bytes);
  const double square = std::sqrt(gpu.multiprocessors * tile.rows * tile.columns);
  const auto most = static_cast<int64_t>(std::ceil(std::max(kept, square) / extent));
  if (provably_le(tiles, most)) return tiles;
  const std::optional<int64_t> all = tiles.constant();
  return all ? ceil_div(*all, ceil_div(*all, most)) : most;  // Bands of even width, if possible.
}

void write_last_wave(Source& out, const WgmmaBlock& v) {
  out.line("constexpr int MOST_CUTS = {};", v.most_cuts);
  if (v.most_cuts == 1) return out.line("u32* exchange(const Args&);");
  out.line("inline u32* exchange(const Args& a) {{ return reinterpret_cast<u32*>({}); }}",
           out.pointer(out.task().scratch_slot(), DType::i32));
}

int64_t exchange_bytes(const WgmmaBlock& v, const Architecture& gpu) {
  const int64_t words = kCounters + v.rows * v.columns;
  return v.most_cuts > 1 ? 4 * words * gpu.multiprocessors : 0;
}

Kernel clearing_of_exchange(const Task& task) {
  Source out(task, false);
  out.line("KERNEL(1) {{");
  out.line("a.control.wait();");
  out.line("{}[blockIdx.x * THREADS + threadIdx.x] = 0;",
           out.pointer(task.scratch_slot(), DType::i32));
  out.line("a.control.finish();");
  out.line("}}");
  return out.finish("common.cuh", "", kCounters);
}

}  // namespace kiln::cuda
