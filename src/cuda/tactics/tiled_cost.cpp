// Estimates the time of kernels/tiled.cuh, from what its busiest multiprocessor has to do.
#include "cuda/tactics/tiled_variant.h"

namespace kiln::cuda {
namespace {

inline double tmp_rate(const char* n, double v) { const char* e = getenv(n); return e ? atof(e) : v; }
struct TmpRates {
  double clock = 1700;
#define KILN_RATE(name, value, unit) double name = tmp_rate(#name, value);
#include "cuda/tactics/tiled_rates.tmp.h"
};

// Of several limits the tightest counts most, but those near it count too.
double soft_max(std::initializer_list<double> limits) {
  double sum = 0;
  for (double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

class Model {
 public:
  Model(const TiledProblem& p, const TiledVariant& v)
      : p_(p), v_(v), steps_(static_cast<double>(v.steps(p))) {
    blocks_ = static_cast<double>(ceil_div(v.tiles(p) * v.split, p.gpu.multiprocessors));
    if (v.persists) blocks_ = std::ceil(blocks_ / v.resident) * v.resident;
    resident_ = std::clamp<double>(blocks_, 1, v.resident);
  }

  double microseconds() const {
    const double launch =
        p_.gpu.has_dependent_launch() ? r_.tiled_overlapped_launch : r_.tiled_launch;
    const double activations = p_.x_bytes + p_.result_bytes;
    const double memory =
        (p_.w_bytes + activations / (activations < 24e6 ? r_.tiled_l2_speedup : 1)) / r_.tiled_bandwidth;
    const double partial_bytes = static_cast<double>(v_.split * p_.rows * p_.columns * 8);
    const double joining =
        v_.split > 1 ? r_.tiled_split_launch * launch + partial_bytes / r_.tiled_split_bandwidth : 0;
    return launch + soft_max({cycles() / r_.clock, memory}) + joining;
  }

 private:
  double cycles() const {
    const double loop = steps_ * stage_cycles(), ending = ending_cycles();
    const double queued = v_.uses_tma ? 0 : std::min<double>(v_.stages, steps_) * v_.layout(p_).stage_bytes() / r_.tiled_fetch / 3;
    const double start = r_.tiled_block + r_.tiled_latency + queued;
    const double alone = (v_.persists ? 0 : start) + loop + ending;
    const double each = soft_max({loop, alone / std::pow(resident_, r_.tiled_overlap)});
    return start + loop + ending + (blocks_ - 1) * (resident_ > 1 ? each : alone);
  }

  double stage_cycles() const {
    const double area = v_.rows * v_.columns, depth = v_.taps * v_.slice;
    const double bytes = v_.layout(p_).stage_bytes();
    const double runs = v_.uses_tma ? 0 : (v_.x_runs(p_) + v_.w_runs(p_)) * v_.threads();
    const double fetching = std::max(bytes / r_.tiled_fetch * (v_.slice < 128 ? r_.tiled_half_line : 1), runs / r_.tiled_fetch_runs / 1.5);
    const double latency = steps_ <= v_.stages && !v_.persists ? 0 : r_.tiled_latency / (v_.stages - 1) / resident_;
    if (v_.form == TiledForm::scalar)
      return soft_max({area * depth / p_.element_bytes / r_.tiled_scalar + fetching / 2, latency});
    const double warps = v_.warps() * resident_;
    const double products = area * depth * (v_.form == TiledForm::split_floats ? 3.3 : 1) / r_.tiled_tensor_cores * (warps < 8 ? r_.tiled_lone_warp : 1);
    const double reads = (v_.rows * v_.warps_n + v_.columns * v_.warps_m) * depth;
    const double decoding = p_.decodes ? v_.columns * depth / p_.element_bytes * r_.tiled_decode / 128 : 0;
    const double stalls = r_.tiled_stage + depth / v_.turn_bytes() * r_.tiled_turn + runs / v_.threads() * r_.tiled_copy;
    return soft_max({products + decoding + stalls / resident_ / (v_.warps() / 4.0), (reads + bytes) / r_.tiled_shared, fetching, latency});
  }

  double ending_cycles() const {
    const double staging = v_.is_direct(p_) ? 0 : r_.tiled_staged_result * v_.warps_k;
    return v_.rows * v_.columns * (r_.tiled_result + staging + p_.epilogue_instructions) / r_.tiled_epilogue;
  }

  const TmpRates r_;
  const TiledProblem& p_;
  const TiledVariant& v_;
  double steps_;
  double blocks_, resident_;  // Of the busiest multiprocessor: in all, and at a time.
};

}  // namespace

double tiled_microseconds(const TiledProblem& p, const TiledVariant& v) {
  return Model(p, v).microseconds();
}

}  // namespace kiln::cuda
