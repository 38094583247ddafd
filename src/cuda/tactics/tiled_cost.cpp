// Estimates the time of kernels/tiled.cuh, from what its busiest multiprocessor has to do.
#include "cuda/tactics/tiled_variant.h"

namespace kiln::cuda {
namespace {

constexpr double kLanes = 128;      // Instructions of single threads that issue in a cycle.
constexpr double kLineBytes = 128;  // Of a cache line, and what shared memory moves in a cycle.

// Of several limits the tightest counts most, but those near it count too.
double soft_max(std::initializer_list<double> limits) {
  double sum = 0;
  for (double limit : limits) sum += limit * limit * limit;
  return std::cbrt(sum);
}

class Model {
 public:
  Model(const TiledProblem& p, const TiledVariant& v)
      : r_(p.gpu.rates),
        p_(p),
        v_(v),
        steps_(static_cast<double>(v.steps(p))),
        tiles_(static_cast<double>(std::max<int64_t>(v.tiles(p), 1))) {}

  double microseconds() const {
    const double launch =
        p_.gpu.has_dependent_launch() ? r_.tiled_overlapped_launch : r_.tiled_launch;
    const double activations = p_.x_bytes + p_.result_bytes;
    const double speedup = activations < r_.wgmma_l2_room ? r_.tiled_l2_speedup : 1;
    const double memory = (p_.w_bytes + activations / speedup) / r_.tiled_bandwidth;
    const double time = launch + soft_max({cycles() / r_.clock, memory});
    return soft_max({time, r_.tiled_least}) + joining_time();
  }

 private:
  // Of the busiest multiprocessor.
  double cycles() const {
    double blocks = std::ceil(tiles_ * v_.split / p_.gpu.multiprocessors);
    // Blocks that persist cannot go where there is room, and those with most tiles may meet.
    if (v_.persists) blocks = std::ceil(blocks / v_.resident) * v_.resident;
    const double resident = std::min<double>(blocks, v_.resident);

    const double queued = v_.uses_tma ? 0 : std::min<double>(v_.stages, steps_) * fetch_cycles();
    const double start = r_.tiled_block + r_.tiled_latency + r_.tiled_queue * queued;
    const double busy = busy_cycles(), ending = ending_cycles();
    const double tile = steps_ * soft_max({busy + stall_cycles(), latency_cycles()}) + ending;
    const double alone = tile + (v_.persists ? 0 : start);
    // Blocks that share a multiprocessor fill each other's gaps.
    const double shared =
        soft_max({steps_ * busy + r_.tiled_exposed_epilogue * ending, alone / resident});
    return start + tile + (blocks - 1) * (resident > 1 ? shared : alone);
  }

  // The next four are for one stage.
  double busy_cycles() const {
    const double depth = v_.taps * v_.slice, products = v_.rows * v_.columns * depth;
    const double decoding =
        p_.decodes ? v_.columns * depth / p_.element_bytes * r_.tiled_decoding / kLanes : 0;
    if (v_.form == TiledForm::scalar)
      return soft_max({products / p_.element_bytes / r_.tiled_scalar + decoding, fetch_cycles()});

    const double read_bytes = (v_.rows * v_.warps_n + v_.columns * v_.warps_m) * depth;
    const bool splits = v_.form == TiledForm::split_floats;
    const bool rounds = p_.element_bytes == 4 && !v_.uses_tma;
    const double converting = splits ? r_.tiled_splitting : rounds ? r_.tiled_rounding : 0;
    // Six products of parts, of half the size.
    const double arithmetic = products * (splits ? 3 : 1) / r_.tiled_tensor_cores +
                              read_bytes / 4 * converting / kLanes + decoding;
    const double shared =
        read_bytes / r_.tiled_shared_reads + v_.layout(p_).stage_bytes() / kLineBytes;
    return soft_max({arithmetic, shared, fetch_cycles()});
  }

  double fetch_cycles() const {
    const auto x_rows = static_cast<double>(std::min<int64_t>(v_.rows, p_.rows));
    const auto w_rows = static_cast<double>(std::min<int64_t>(v_.columns, p_.columns)) * v_.taps;
    const double lines = (x_rows + w_rows * p_.weight_size) * std::max(v_.slice / kLineBytes, 1.0);
    const bool is_aligned = std::min(p_.x_run, p_.w_run) * p_.element_bytes >= kAlignment;
    const double runs = is_aligned ? 0 : copies() * v_.threads();
    return std::max(lines / r_.tiled_fetch, runs / r_.tiled_fetch_runs);
  }

  double stall_cycles() const {
    const double turns = v_.taps * v_.slice / static_cast<double>(v_.turn_bytes());
    const double issue = v_.uses_tma ? r_.tiled_boxes : copies() * r_.tiled_copy;
    return (r_.tiled_stage + turns * r_.tiled_turn + issue) * std::sqrt(4.0 / v_.warps());
  }

  double latency_cycles() const {
    const bool is_async = !p_.decodes && p_.copies_async(p_.x_run) && p_.copies_async(p_.w_run);
    if (!is_async) return r_.tiled_latency;
    return steps_ <= v_.stages && !v_.persists ? 0 : r_.tiled_latency / (v_.stages - 1);
  }

  // Of a thread.
  double copies() const { return v_.uses_tma ? 0 : v_.x_runs(p_) + v_.w_runs(p_); }

  double ending_cycles() const {
    const double staging = v_.is_direct(p_) ? 0 : r_.tiled_staged_result * v_.warps_k;
    const double instructions =
        v_.rows * v_.columns * (r_.tiled_result + staging + p_.epilogue_instructions);
    return soft_max({instructions / kLanes + instructions / v_.threads() * r_.tiled_result_latency,
                     p_.result_bytes / tiles_ / r_.tiled_stores});
  }

  double joining_time() const {
    if (v_.split == 1) return 0;
    const auto bytes = static_cast<double>(v_.split * p_.rows * p_.columns * p_.sum_bytes);
    return r_.tiled_join_launch + 2 * bytes / r_.tiled_join_bandwidth;
  }

  const Rates& r_;
  const TiledProblem& p_;
  const TiledVariant& v_;
  double steps_, tiles_;
};

}  // namespace

double tiled_microseconds(const TiledProblem& p, const TiledVariant& v) {
  return Model(p, v).microseconds();
}

}  // namespace kiln::cuda
