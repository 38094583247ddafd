// The tactics of kernels/march.cuh.
#include "cuda/tactics/halo_problem.h"
#include "cuda/tactics/wgmma_cost.h"

namespace kiln::cuda {
namespace {

// Its `stages` are the slices of the channels, and its `depth` is all taps.
struct Variant : WgmmaBlock {
  smem::Patch patch;
  int x_stages = 0, marches = 1;

  smem::Halo operands() const { return {patch, columns, depth, x_stages}; }
  int64_t all_marches(const HaloProblem& p, const Sizes& sizes) const {
    return p.tiles(*this, sizes) / sizes(p.step.shape[1]) * marches;
  }
};

class MarchTactic : public Tactic, public TakesSideJobs {
 public:
  MarchTactic(const std::shared_ptr<const HaloProblem>& problem, const Variant& v)
      : p_(problem), v_(v) {
    family = "wgmma";
    rivals_libraries = is_easy_to_rank = true;
    code = fmt::format("wgmma march {} {}B, {} ahead, {} parts", v.name(), v.patch.row_bytes,
                       v.x_stages, v.marches);
    name = code + v.settings();
    likeness = "march " + v.name();
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    v_.write(out);
    p_->write(out, v_.operands());
    out.line("constexpr int SLICES = {}, MARCHES = {};", v_.stages, v_.marches);
    out.size_function("planes", task.step.shape[1]);
    write_wgmma(out, "wide_wgmma", p_->operand, p_->passes() * v_.columns);
    return {v_.finish(out, "march.cuh", v_.operands().bytes(kMaxStages), 2)};
  }

  bool accepts(const Task&, const Sizes& sizes) const override { return p_->fits(sizes); }

  std::optional<Tiling> tiling(const Task& task, const Sizes& sizes) const override {
    return v_.tiling(task, sizes, v_.all_marches(*p_, sizes));
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    Launch launch = v_.launch(task, kernels[0], sizes, v_.all_marches(*p_, sizes),
                              v_.operands().bytes(v_.stages), p_->period(v_, sizes));
    launch.maps = p_->maps(sizes, v_.patch, v_.columns, 1);
    return {launch};
  }

 private:
  std::shared_ptr<const HaloProblem> p_;
  Variant v_;
};

double microseconds(const HaloProblem& p, const Variant& v, const Load& load, const Sizes& sizes) {
  const Rates& r = load.rates;
  // A warpgroup's cycles for one step. See `stage_cycles` in wgmma_cost.cpp.
  const double n = p.passes() * v.columns;
  const int slabs = v.rows / 64 / v.groups;
  const int instructions = p.taps_in_pass() * (p.channel_bytes() / 32);  // For each.
  const double products = slabs * (instructions * std::max(n / 2, 16 + n / 4) + r.march_handover);
  const double store = r.march_step + v.accumulators() * load.epilogue;

  // Blocks start wherever the kernel before leaves room, so they may share a multiprocessor while
  // others stay empty.
  const auto all = static_cast<double>(v.all_marches(p, sizes));
  const double waves = std::ceil(all / load.processors / v.resident);
  const auto steps =
      static_cast<double>(ceil_div(sizes(p.step.shape[1]), v.marches)) + p.passes() - 1;
  const double cycles =
      waves * steps * std::max(v.resident * v.groups * products, products + store);
  const double busy = cycles / r.wgmma_clock, memory = load.other_bytes / r.wgmma_bandwidth;
  return r.march_launch + std::cbrt(std::pow(busy, 3) + std::pow(memory, 3));
}

// More marches fill the GPU more evenly, but each begins with steps that finish nothing.
int best_marches(const HaloProblem& p, Variant v, const Load& load, const Sizes& sizes) {
  constexpr int64_t kMostMarches = 16;
  const Ints counts = sequence(1, std::clamp<int64_t>(sizes(p.step.shape[1]), 1, kMostMarches) + 1);
  return static_cast<int>(std::ranges::min(counts, {}, [&](int64_t count) {
    v.marches = static_cast<int>(count);
    return microseconds(p, v, load, sizes);
  }));
}

}  // namespace

Tactics march_tactics(const Task& task, const std::shared_ptr<const HaloProblem>& problem,
                      const Sizes& sizes) {
  // From this many columns on, a wgmma takes longer to multiply than to read its operands.
  constexpr int kManyColumns = 64;
  constexpr int kMostTaps = 25;                   // Of a plane. Each is unrolled.
  constexpr int kMostAhead = 12, kMostSums = 48;  // Sums of a thread, for each 64 rows.
  const HaloProblem& p = *problem;
  if (p.planes.taps == 1 || p.planes.stride != 1 || p.planes.dilation != 1 ||
      p.taps_in_pass() > kMostTaps || sizes(p.columns) >= kManyColumns || sizes(p.rows) == 0)
    return {};
  const Load load(task, sizes);
  const int row_bytes = std::gcd(p.channel_bytes(), kSliceBytes);
  Tactics tactics;
  for (const WgmmaTile& tile : {tile_of(128, 32).cooperative(), tile_of(128, 16).cooperative(),
                                tile_of(128, 32), tile_of(128, 16)}) {
    Variant v{{tile, p.passes() * p.taps_in_pass()}, p.patch(tile, row_bytes)};
    if (!v.patch.is_possible() || p.passes() * tile.columns / 2 > kMostSums) continue;
    v.stages = p.channel_bytes() / row_bytes;
    for (int resident : {2, 1}) {
      v.resident = resident;
      const int room = v.room(task.step, resident) - v.stages * v.operands().weight_bytes();
      v.x_stages = std::min(room / v.patch.bytes(), kMostAhead);
      const bool leaves_room = v.operands().bytes(v.stages) <= v.room(task.step, resident + 1);
      if (v.x_stages <= 2 * v.stages || (resident == 1 && leaves_room)) continue;
      v.marches = best_marches(p, v, load, sizes);
      auto tactic = std::make_shared<MarchTactic>(problem, v);
      tactic->estimate = microseconds(p, v, load, sizes);
      tactics.push_back(std::move(tactic));
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
