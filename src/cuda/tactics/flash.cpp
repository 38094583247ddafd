// The tactics of kernels/flash.cuh.
#include "cuda/codegen/attention.h"

namespace kiln::cuda {
namespace {

struct Variant {
  int row_warps, slabs, key_warps, keys, split = 1;
  Release release = kAtEntry;

  int rows() const { return 16 * row_warps * slabs; }
  int threads() const { return 32 * row_warps * key_warps; }
};

class FlashTactic : public Tactic {
 public:
  FlashTactic(const Task& task, Variant v, const Sizes& sizes) : v_(v), problem_(task.step) {
    const Attention& p = problem_;
    const smem::Flash layout{p.head, v.rows(), v.key_warps, v.keys, v.split};
    const int depth = layout.depth();
    const int64_t keys = sizes(p.keys);
    const int parts = v.key_warps * v.split;
    trims_ = p.is_worth_trimming(sizes) && keys > int64_t{parts} * v.keys;
    family = "flash";
    code = fmt::format("flash {}x{} rows, {}x{} keys{}{}", v.row_warps, 16 * v.slabs, v.key_warps,
                       v.keys, v.split > 1 ? fmt::format(", split {}", v.split) : "",
                       trims_ ? ", trims" : "");
    name = fmt::format("{}; release {}", code, int{v.release});
    shared_bytes = layout.bytes(2);
    bytes_of_one_step_ = layout.bytes(trims_ ? 2 : 1);  // Trimming works in the second stage.
    registers = 40 + v.slabs * (depth + v.keys) / 2 +
                (depth * v.slabs <= 128 ? depth * v.slabs / 4 : 0) +
                p.mask_registers(v.keys, v.slabs);
    resident_ = std::clamp(std::min((64 << 10) / (registers + 16) / v.threads(),
                                    task.architecture.shared_bytes / shared_bytes),
                           1, 4);
    blocks_ = p.problems() * ceil_div(p.rows(), Expr(v.rows())) * v.split;

    // In cycles. A warp's step has a latency, and takes its share of a multiprocessor's quarter.
    const double seen = static_cast<double>(task.step.causal ? (keys + v.rows()) / 2 : keys);
    const double steps = std::ceil(seen / (parts * v.keys));
    const double issue =
        v.keys * (v.slabs * (depth / 16.0 + 3.5) + depth / 32.0 + depth * 0.06 / v.row_warps) + 60;
    const auto waves =
        static_cast<double>(ceil_div(sizes(blocks_), task.architecture.multiprocessors));
    const double busy = waves * (steps * issue + 200) * v.threads() / 128;
    const double chain =
        std::ceil(waves / resident_) * (steps * std::max(1.6 * issue, 600.0) + 800);
    const double joining =
        parts > 1 ? 250 + 12.0 * (v.key_warps + v.split) + (v.split > 1 ? 500 : 0) : 0;
    estimate = 1.2 + (std::hypot(busy, chain) + joining) / 1700 + 0.01 * int{v.release};
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    problem_.write(out, trims_);
    out.uses(blocks_);
    out.line("constexpr int ROW_WARPS = {}, SLABS = {}, KEY_WARPS = {}, KEYS = {};", v_.row_warps,
             v_.slabs, v_.key_warps, v_.keys);
    out.line("constexpr int SPLIT = {}, RESIDENT = {};", v_.split, resident_);
    if (v_.split > 1) out.line("#define CLUSTERS");
    const char* header = v_.split > 1 ? "hopper.cuh" : "functions.cuh";
    return {out.finish(header, "flash.cuh", v_.threads(), shared_bytes)};
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const bool is_one_step = sizes(problem_.keys) <= int64_t{v_.split} * v_.key_warps * v_.keys;
    Launch launch(kernels[0], sizes, sizes(blocks_),
                  is_one_step ? bytes_of_one_step_ : shared_bytes);
    launch.cluster = v_.split;
    launch.looks_ahead = v_.key_warps * v_.split > 1;
    launch.control.release = v_.release;
    return {launch};
  }

  int shared_bytes, registers;

 private:
  Variant v_;
  Attention problem_;
  Expr blocks_;
  bool trims_;
  int resident_, bytes_of_one_step_;
};

}  // namespace

Tactics flash_tactics(const Task& task, const Sizes& sizes) {
  if (task.step.op != Op::attention) return {};
  static const std::vector<Variant> variants = {
      {4, 2, 1, 64},    {4, 2, 1, 32},    {8, 1, 1, 64},    {4, 1, 1, 64},    {4, 1, 1, 32},
      {4, 1, 1, 128},   {4, 1, 1, 16},    {2, 1, 1, 16},    {2, 1, 1, 64},    {2, 1, 2, 32},
      {2, 1, 2, 64},    {2, 1, 4, 32},    {1, 1, 4, 16},    {1, 1, 4, 32},    {1, 1, 8, 32},
      {1, 1, 4, 32, 2}, {1, 1, 4, 32, 4}, {1, 1, 4, 32, 8}, {1, 1, 4, 16, 8}, {1, 1, 2, 64, 8},
      {1, 1, 4, 64, 4}, {1, 1, 8, 16, 8}, {1, 1, 8, 32, 4}};
  const Attention problem(task.step);
  Tactics tactics = wgmma_flash_tactics(task, sizes);
  for (Variant v : variants) {
    if (v.split > 1 && (!task.architecture.has_wgmma || sizes(problem.keys) <= 128)) continue;
    for (Release release : {kAtEntry, kAfterWait}) {
      v.release = release;
      auto tactic = std::make_shared<FlashTactic>(task, v, sizes);
      if (tactic->shared_bytes <= task.architecture.shared_bytes && tactic->registers <= 240)
        tactics.push_back(std::move(tactic));
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
