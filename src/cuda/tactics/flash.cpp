// The tactics of kernels/flash.cuh.
#include "cuda/codegen/attention.h"
#include "cuda/families.h"

namespace kiln::cuda {
namespace {

// Estimates of a thread's registers. The first is for addresses and the softmax's state.
constexpr int kOtherRegisters = 40, kMostRegisters = 248;
constexpr int kLargestCluster = 8;

// The constants of kernels/flash.cuh.
struct Variant {
  int row_warps = 1, slabs = 1, key_warps = 1, keys = 0, split = 1;
  bool mma_totals = false;
  Release release = kAtEntry;

  int rows() const { return 16 * row_warps * slabs; }
  int threads() const { return 32 * row_warps * key_warps; }
  int key_parts() const { return key_warps * split; }    // Warps that share the keys of a row.
  int round_keys() const { return key_parts() * keys; }  // In one step of all those.
};

// The order breaks ties between equal estimates.
constexpr Variant kVariants[] = {
    // For many queries, each warp has rows of its own.
    {.row_warps = 4, .slabs = 2, .keys = 128},
    {.row_warps = 4, .slabs = 2, .keys = 64},
    {.row_warps = 4, .slabs = 2, .keys = 32},
    {.row_warps = 8, .slabs = 2, .keys = 64},
    {.row_warps = 8, .keys = 96},
    {.row_warps = 8, .keys = 64},
    {.row_warps = 8, .keys = 32},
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
    // For decoding, blocks do so too.
    {.key_warps = 4, .keys = 32, .split = 2},
    {.key_warps = 4, .keys = 32, .split = 4},
    {.key_warps = 4, .keys = 32, .split = 8},
    {.key_warps = 4, .keys = 16, .split = 8},
    {.key_warps = 2, .keys = 64, .split = 8},
    {.key_warps = 4, .keys = 64, .split = 4},
    {.key_warps = 8, .keys = 16, .split = 8},
    {.key_warps = 8, .keys = 32, .split = 4},
    {.key_warps = 4, .keys = 16, .split = 16},
};

bool is_float32(const Task& task) { return task.step.dtype == DType::f32; }

class FlashTactic : public Tactic {
 public:
  FlashTactic(const Task& task, Variant v, const Sizes& sizes)
      : v_(v),
        problem_(task.step),
        layout_{problem_.head, byte_size(task.step.dtype), v.rows(), v.key_warps, v.keys, 1},
        runs_(problem_.problems() * ceil_div(problem_.rows(), Expr(v.rows()))),
        blocks_(runs_ * v.split * problem_.parts()),
        trims_(problem_.is_worth_trimming(sizes) && sizes(problem_.keys) > v.round_keys()) {
    if (task.architecture.has_clusters() && v.split <= kLargestCluster) layout_.cluster = v.split;
    // A second stage saves a barrier in each step, which is not worth a resident block. Without
    // cp.async, only a single stage's rows can travel while the warps multiply.
    const bool overlaps = task.architecture.has_async_copy() || v.key_parts() > 1;
    const bool is_enough =
        resident(task, 2) >= std::max(v.key_parts() > 1 ? 1 : resident(task, 1), 1);
    stages_ = overlaps && is_enough ? 2 : 1;
    resident_ = resident(task, stages_);
    if (resident_ == 0) return;

    family = "flash";
    rivals_libraries = true;
    code = fmt::format("flash {}x{} rows, {}x{} keys{}{}{}", v.row_warps, 16 * v.slabs, v.key_warps,
                       v.keys, v.split > 1 ? fmt::format(", split {}", v.split) : "",
                       v.mma_totals ? ", mma totals" : "", trims_ ? ", trims" : "");
    name = fmt::format("{}; release {}", code, int{v.release});
    estimate = microseconds(task, sizes);
  }

  bool is_possible() const { return resident_ > 0; }

  // The scratch memory grows with the blocks, and a second kernel pays only if those are few.
  bool accepts(const Task& task, const Sizes& sizes) const override {
    return !leaves_parts() || sizes(runs_) <= 2 * task.architecture.multiprocessors;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out = begin_source(task, wide);
    out.line("constexpr int STAGES = {}, RESIDENT = {};", stages_, resident_);
    out.line("constexpr bool HOLDS_QUERIES = {};", holds_queries(task, stages_));
    if (is_float32(task)) out.line("#define FLOAT32");
    if (layout_.cluster > 1) out.line("#define CLUSTERS");
    const char* header = layout_.cluster > 1 ? "hopper.cuh" : "functions.cuh";
    std::vector kernels{out.finish(header, "flash.cuh", v_.threads(), layout_.bytes(stages_))};
    if (leaves_parts())
      kernels.push_back(begin_source(task, wide).finish(header, "flash_parts.cuh", 128));
    return kernels;
  }

  int64_t scratch_bytes(const Task&, const Sizes& sizes) const override {
    if (!leaves_parts()) return 0;
    return sizes(blocks_) * v_.rows() * (problem_.head / 4) * smem::Flash::kPartBytes;
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    // A single step needs one stage, but trimming works in the second.
    const bool is_one_step = sizes(problem_.keys) <= v_.round_keys() && !trims_;
    Launch launch(kernels[0], sizes, sizes(blocks_), layout_.bytes(is_one_step ? 1 : stages_));
    launch.cluster = layout_.cluster;
    launch.looks_ahead = v_.key_parts() > 1;
    launch.control.release = v_.release;
    if (!leaves_parts()) return {launch};
    return {launch, Launch(kernels[1], sizes, sizes(runs_))};
  }

 private:
  // Whether a second kernel joins what the blocks have found.
  bool leaves_parts() const { return v_.split > layout_.cluster; }

  // All but those for the queries. Float32 has two sums for each result of a product.
  int working_registers(const Task& task, int stages) const {
    const int depth = layout_.depth();
    const int sums = v_.slabs * (depth / problem_.parts() + v_.keys) / 2;
    const int partial_sums = is_float32(task) ? std::max(v_.keys / 2, std::min(depth, 64)) : 0;
    const bool holds_rows = stages == 1 && !task.architecture.has_async_copy();
    const int rows = holds_rows ? layout_.stage_bytes() / 2 / v_.threads() / 4 : 0;
    return kOtherRegisters + sums + partial_sums + rows +
           problem_.mask_registers(v_.keys, v_.slabs);
  }
  int query_registers() const { return v_.slabs * layout_.depth() / 4; }
  // Two slabs of a larger head gain nothing, since loads then find no free registers.
  bool holds_queries(const Task& task, int stages) const {
    return !is_float32(task) && (v_.slabs == 1 || layout_.depth() <= 64) &&
           working_registers(task, stages) + query_registers() <= kMostRegisters;
  }
  // Blocks on a multiprocessor. 0 if not even one fits.
  int resident(const Task& task, int stages) const {
    const int registers =
        working_registers(task, stages) + (holds_queries(task, stages) ? query_registers() : 0);
    if (registers > kMostRegisters) return 0;
    const int by_registers = (64 << 10) / std::min(registers + 8, 256) / v_.threads();
    return std::min({by_registers, task.architecture.shared_bytes / layout_.bytes(stages), 4});
  }

  // Defines what kernels/flash_join.cuh asks for.
  Source begin_source(const Task& task, bool wide) const {
    Source out(task, wide);
    problem_.write(out, trims_, v_.mma_totals);
    out.uses(blocks_);
    out.line("constexpr int ROW_WARPS = {}, SLABS = {}, KEY_WARPS = {}, KEYS = {};", v_.row_warps,
             v_.slabs, v_.key_warps, v_.keys);
    out.line("constexpr int SPLIT = {}, CLUSTER = {};", v_.split, layout_.cluster);
    out.line("constexpr bool ASYNC_COPY = {};", task.architecture.has_async_copy());
    Attention::write_partials(out, leaves_parts());
    return out;
  }

  // A warp's step takes its share of a quarter of the multiprocessor, and also has a latency.
  double microseconds(const Task& task, const Sizes& sizes) const {
    const int depth = layout_.depth();
    const Rates& r = task.architecture.rates;
    const int64_t keys = sizes(problem_.keys);
    const double seen = static_cast<double>(task.step.causal ? (keys + v_.rows()) / 2 : keys);
    const double steps = std::ceil(seen / v_.round_keys());
    const auto waves =
        static_cast<double>(ceil_div(sizes(blocks_), task.architecture.multiprocessors));

    // In cycles. The first four are for one key.
    const int width = byte_size(task.step.dtype) / 2;
    const double products = is_float32(task) && !task.step.tf32 ? r.flash_float32 : 1;
    const double multiplying = (depth + 4 * v_.mma_totals) * width * r.flash_product * products;
    const double softmax = r.flash_softmax + (v_.mma_totals ? 0 : r.flash_addition);
    const double loading = depth * width * r.flash_load;
    const double fetching = depth * width * r.flash_fetch / v_.row_warps;
    // Loading a slab of queries again takes as long as loading 8 keys and their values.
    const double reloading = holds_queries(task, stages_) ? 0 : 8 * v_.slabs * loading;
    const double issue = v_.keys * (v_.slabs * (multiplying + softmax) + loading + fetching) +
                         reloading + r.flash_step;
    const double busy = waves * (steps * issue + r.flash_block) * v_.threads() / 128;
    const double step_latency = std::max(r.flash_stalls * issue, r.flash_step_latency);
    auto block = [&](double count) { return count * step_latency + r.flash_block_latency; };
    const double latency = std::max(std::ceil(waves / resident_) * block(steps),
                                    block(static_cast<double>(ceil_div(keys, v_.round_keys()))));
    double joining = 0;
    if (v_.key_parts() > 1) joining = r.flash_join + r.flash_join_part * (v_.key_warps + v_.split);
    if (v_.split > 1) joining += leaves_parts() ? r.flash_join_kernel : r.flash_join_cluster;
    return r.flash_launch + (std::hypot(busy, latency) + joining) / r.clock +
           kTieBreak * int{v_.release};
  }

  Variant v_;
  Attention problem_;
  smem::Flash layout_;
  Expr runs_, blocks_;
  bool trims_;
  int stages_, resident_;
};

}  // namespace

Tactics flash_tactics(const Task& task, const Sizes& sizes) {
  if (task.step.op != Op::attention) return {};
  const Attention problem(task.step);
  Tactics tactics = joined(wgmma_flash_tactics(task, sizes), persistent_flash_tactics(task, sizes));
  for (Variant v : kVariants) {
    if (v.key_parts() > 1 && problem.parts() > 1) continue;
    if (v.slabs > 1 && is_float32(task)) continue;
    if (v.split > 1 && sizes(problem.keys) <= 128) continue;
    // That trades additions for products, which pays only where tensor cores are fast.
    for (bool mma_totals : {false, true}) {
      if (mma_totals && (is_float32(task) || v.key_parts() > 1 || v.rows() < 64)) continue;
      for (Release release : {kAtEntry, kAfterWait}) {
        v.mma_totals = mma_totals, v.release = release;
        auto tactic = std::make_shared<FlashTactic>(task, v, sizes);
        if (tactic->is_possible() && tactic->accepts(task, sizes))
          tactics.push_back(std::move(tactic));
      }
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
