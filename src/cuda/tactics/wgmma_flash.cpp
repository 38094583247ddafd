// The tactics of kernels/wgmma_flash.cuh.
#include "cuda/codegen/attention.h"
#include "cuda/families.h"
#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {
namespace {

constexpr int64_t kLeastKeysForTotals = 256;  // With fewer, writing the ones costs what they gain.

struct Variant {
  int groups, keys;  // Warpgroups of 64 rows each, and keys in a step.
  bool mma_totals = false;
  Release release = kAfterWait;
};

// The order breaks ties between equal estimates.
constexpr Variant kVariants[] = {
    {.groups = 1, .keys = 128}, {.groups = 2, .keys = 128}, {.groups = 3, .keys = 128},
    {.groups = 1, .keys = 96},  {.groups = 3, .keys = 96},  {.groups = 1, .keys = 80},
    {.groups = 1, .keys = 64},  {.groups = 2, .keys = 64},  {.groups = 3, .keys = 64},
    {.groups = 1, .keys = 32},  {.groups = 2, .keys = 32},
};

bool fits(const Step& step, const Sizes& sizes) {
  return Attention::can_map(step, {Role::key, Role::value}, sizes);
}

class WgmmaFlashTactic : public Tactic {
 public:
  WgmmaFlashTactic(const Task& task, Variant v, const Sizes& sizes)
      : v_(v),
        problem_(task.step),
        layout_{problem_.head, 64 * v.groups, v.keys, 0, v.mma_totals},
        trims_(problem_.is_worth_trimming(sizes)) {
    const Attention& p = problem_;
    const int64_t keys = sizes(p.keys);
    const int stage_bytes = layout_.stage_bytes();
    const int others = 26 + 4 * v.mma_totals + p.mask_registers(v.keys, 1);
    const int registers = static_cast<int>(round_up(others + (p.head + v.keys) * 3 / 4, 8));
    const int room = task.architecture.shared_bytes, fixed_bytes = 1024 + layout_.ones_bytes();
    resident_ =
        std::min(std::min(512 / registers, 4) / v.groups, room / (2 * stage_bytes + fixed_bytes));
    if (resident_ == 0 || registers > 250) return;
    const int64_t most = p.keys.constant() ? ceil_div(keys, v.keys) + 1 : 4;
    layout_.stages = static_cast<int>(
        std::min<int64_t>({(room / resident_ - fixed_bytes) / stage_bytes, most, v.groups + 2}));
    blocks_ = p.problems() * ceil_div(p.rows(), Expr(64 * v.groups));
    family = "flash";
    rivals_libraries = true;
    code = fmt::format("flash wgmma {}x64 rows, {} keys{}{}", v.groups, v.keys,
                       v.mma_totals ? ", mma totals" : "", trims_ ? ", trims" : "");
    name = fmt::format("{}; release {}", code, int{v.release});
    estimate = microseconds(task, sizes);
  }

  bool is_possible() const { return layout_.stages > 0; }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    problem_.write(out, trims_, v_.mma_totals);
    out.uses(blocks_);
    out.line("constexpr int GROUPS = {}, KEYS = {}, STAGES = {}, RESIDENT = {};", v_.groups,
             v_.keys, layout_.stages, resident_);
    problem_.write_wgmmas(out, v_.keys, true, v_.mma_totals);
    return {out.finish("hopper.cuh", "wgmma_flash.cuh", 128 * v_.groups, layout_.bytes(), 2)};
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    return fits(task.step, sizes);
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    Launch launch(kernels[0], sizes, sizes(blocks_), layout_.bytes());
    launch.control.release = v_.release;
    for (Role role : {Role::key, Role::value})
      launch.maps.push_back(
          image_view(task.step.operand(role), sizes).tiled(sizes, {v_.keys, 1, 1}));
    return {launch};
  }

 private:
  // A warpgroup's step takes its share of the multiprocessor, and also has a latency.
  double microseconds(const Task& task, const Sizes& sizes) const {
    const Rates& r = task.architecture.rates;
    const Attention& p = problem_;
    const int64_t keys = sizes(p.keys);
    const double seen = static_cast<double>(task.step.causal ? (keys + v_.keys) / 2 : keys);
    const double steps = std::ceil(seen / v_.keys);
    const auto waves =
        static_cast<double>(ceil_div(sizes(blocks_), task.architecture.multiprocessors));

    // In cycles. The first four are for one key.
    const double multiplying = p.head / 16.0;
    const double masking = p.reads_mask_by_row() ? r.wgmma_flash_mask : 0;
    const double adding = v_.mma_totals ? 0 : r.wgmma_flash_addition;
    const double key =
        std::max(multiplying, r.wgmma_flash_softmax) + r.wgmma_flash_key + masking + adding;
    const double issue = v_.keys * key + r.wgmma_flash_step;
    const double busy = waves * v_.groups * (steps * issue + r.wgmma_flash_block);
    const double step_latency = r.wgmma_flash_stalls * issue + r.wgmma_flash_step_latency;
    const double latency =
        std::ceil(waves / resident_) * (steps * step_latency + r.wgmma_flash_block_latency);
    return r.wgmma_flash_launch + std::hypot(busy, r.wgmma_flash_exposed * latency) / r.clock +
           kTieBreak * int{v_.release};
  }

  Variant v_;
  Attention problem_;
  smem::WgmmaFlash layout_;
  bool trims_;
  int resident_ = 0;
  Expr blocks_;
};

}  // namespace

Tactics wgmma_flash_tactics(const Task& task, const Sizes& sizes) {
  if (!task.architecture.has_wgmma || !fits(task.step, sizes)) return {};
  const Attention problem(task.step);
  if (problem.parts() > 1) return {};
  Tactics tactics;
  for (Variant v : kVariants) {
    v.mma_totals = problem.wants_wgmma_totals() && sizes(problem.keys) >= kLeastKeysForTotals;
    for (Release release : {kAtEntry, kAfterWait}) {
      v.release = release;
      auto tactic = std::make_shared<WgmmaFlashTactic>(task, v, sizes);
      if (tactic->is_possible()) tactics.push_back(std::move(tactic));
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
