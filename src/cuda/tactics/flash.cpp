// The tactics of kernels/flash.cuh.
#include "cuda/codegen/attention.h"
#include "cuda/families.h"

namespace kiln::cuda {
namespace {

// The constants of kernels/flash.cuh.
struct Variant {
  int row_warps = 1, slabs = 1, key_warps = 1, keys = 0, split = 1;
  Release release = kAtEntry;

  int rows() const { return 16 * row_warps * slabs; }
  int threads() const { return 32 * row_warps * key_warps; }
  int key_parts() const { return key_warps * split; }  // Warps that share the keys of a row.
};

// The order breaks ties between equal estimates.
constexpr Variant kVariants[] = {
    // For many queries, each warp has rows of its own.
    {.row_warps = 4, .slabs = 2, .keys = 64},
    {.row_warps = 4, .slabs = 2, .keys = 32},
    {.row_warps = 8, .keys = 64},
    {.row_warps = 4, .keys = 64},
    {.row_warps = 4, .keys = 32},
    {.row_warps = 4, .keys = 128},
    {.row_warps = 4, .keys = 16},
    {.row_warps = 2, .keys = 16},
    {.row_warps = 2, .keys = 64},
    // For fewer, warps share out the keys.
    {.row_warps = 2, .key_warps = 2, .keys = 32},
    {.row_warps = 2, .key_warps = 2, .keys = 64},
    {.row_warps = 2, .key_warps = 4, .keys = 32},
    {.key_warps = 4, .keys = 16},
    {.key_warps = 4, .keys = 32},
    {.key_warps = 8, .keys = 32},
    // For decoding, the blocks of a cluster do so too.
    {.key_warps = 4, .keys = 32, .split = 2},
    {.key_warps = 4, .keys = 32, .split = 4},
    {.key_warps = 4, .keys = 32, .split = 8},
    {.key_warps = 4, .keys = 16, .split = 8},
    {.key_warps = 2, .keys = 64, .split = 8},
    {.key_warps = 4, .keys = 64, .split = 4},
    {.key_warps = 8, .keys = 16, .split = 8},
    {.key_warps = 8, .keys = 32, .split = 4},
};

bool is_float32(const Task& task) { return task.step.dtype == DType::f32; }

class FlashTactic : public Tactic {
 public:
  FlashTactic(const Task& task, Variant v, const Sizes& sizes) : v_(v), problem_(task.step) {
    const Attention& p = problem_;
    const smem::Flash layout{p.head, byte_size(task.step.dtype), v.rows(), v.key_warps, v.keys,
                             v.split};
    const int depth = layout.depth();
    trims_ = p.is_worth_trimming(sizes) && sizes(p.keys) > int64_t{v.key_parts()} * v.keys;
    family = "flash";
    rivals_libraries = true;
    code = fmt::format("flash {}x{} rows, {}x{} keys{}{}", v.row_warps, 16 * v.slabs, v.key_warps,
                       v.keys, v.split > 1 ? fmt::format(", split {}", v.split) : "",
                       trims_ ? ", trims" : "");
    name = fmt::format("{}; release {}", code, int{v.release});
    shared_bytes = layout.bytes(2);
    bytes_of_one_step_ = layout.bytes(trims_ ? 2 : 1);  // Trimming works in the second stage.
    // Float32 holds no queries, but has two sums for each result of a product.
    const int queries = depth * v.slabs <= 128 ? depth * v.slabs / 4 : 0;
    const int partial_sums = std::max(v.keys / 2, std::min(depth, 64));
    registers = 40 + v.slabs * (depth + v.keys) / 2 + (is_float32(task) ? partial_sums : queries) +
                p.mask_registers(v.keys, v.slabs);
    resident_ = std::clamp(std::min((64 << 10) / (registers + 16) / v.threads(),
                                    task.architecture.shared_bytes / shared_bytes),
                           1, 4);
    blocks_ = p.problems() * ceil_div(p.rows(), Expr(v.rows())) * v.split;
    estimate = microseconds(task, sizes, depth);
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
    const bool is_one_step = sizes(problem_.keys) <= int64_t{v_.key_parts()} * v_.keys;
    Launch launch(kernels[0], sizes, sizes(blocks_),
                  is_one_step ? bytes_of_one_step_ : shared_bytes);
    launch.cluster = v_.split;
    launch.looks_ahead = v_.key_parts() > 1;
    launch.control.release = v_.release;
    return {launch};
  }

  int shared_bytes, registers;

 private:
  // A warp's step takes its share of a quarter of the multiprocessor, and also has a latency.
  double microseconds(const Task& task, const Sizes& sizes, int depth) const {
    const Rates& r = task.architecture.rates;
    const int64_t keys = sizes(problem_.keys);
    const double seen = static_cast<double>(task.step.causal ? (keys + v_.rows()) / 2 : keys);
    const double steps = std::ceil(seen / (v_.key_parts() * v_.keys));
    const auto waves =
        static_cast<double>(ceil_div(sizes(blocks_), task.architecture.multiprocessors));

    // In cycles. The first three are for one key.
    const int width = byte_size(task.step.dtype) / 2;
    const double products = is_float32(task) && !task.step.tf32 ? r.flash_float32 : 1;
    const double multiplying = depth / 16.0 * width * products, loading = depth / 32.0 * width;
    const double fetching = depth * width * r.flash_fetch / v_.row_warps;
    const double issue =
        v_.keys * (v_.slabs * (multiplying + r.flash_softmax) + loading + fetching) + r.flash_step;
    const double busy = waves * (steps * issue + r.flash_block) * v_.threads() / 128;
    const double step_latency = std::max(r.flash_stalls * issue, r.flash_step_latency);
    const double latency =
        std::ceil(waves / resident_) * (steps * step_latency + r.flash_block_latency);
    double joining = 0;
    if (v_.key_parts() > 1) joining = r.flash_join + r.flash_join_part * (v_.key_warps + v_.split);
    if (v_.split > 1) joining += r.flash_join_cluster;
    return r.flash_launch + (std::hypot(busy, latency) + joining) / r.clock +
           kTieBreak * int{v_.release};
  }

  Variant v_;
  Attention problem_;
  Expr blocks_;
  bool trims_;
  int resident_, bytes_of_one_step_;
};

}  // namespace

Tactics flash_tactics(const Task& task, const Sizes& sizes) {
  if (task.step.op != Op::attention) return {};
  const Attention problem(task.step);
  Tactics tactics = joined(wgmma_flash_tactics(task, sizes), persistent_flash_tactics(task, sizes));
  for (Variant v : kVariants) {
    if (v.slabs > 1 && is_float32(task)) continue;
    if (v.split > 1 && (!task.architecture.has_clusters() || sizes(problem.keys) <= 128)) continue;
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
