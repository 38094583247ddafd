// The tactics of kernels/stem.cuh.
#include "cuda/codegen/contraction.h"
#include "cuda/families.h"
#include "cuda/side_job.h"

namespace kiln::cuda {
namespace {

// The constants of kernels/stem.cuh.
struct Variant {
  int columns = 0;
  int warps, slabs, across;
  bool is_direct = false;

  int lines() const { return warps * slabs / across; }
};

// The shapes of a tile's pixels. Each is tried with several numbers of columns.
constexpr Variant kShapes[] = {
    {.warps = 4, .slabs = 2, .across = 1}, {.warps = 4, .slabs = 2, .across = 2},
    {.warps = 8, .slabs = 2, .across = 1}, {.warps = 8, .slabs = 2, .across = 4},
    {.warps = 4, .slabs = 1, .across = 1}, {.warps = 4, .slabs = 2, .across = 8},
    {.warps = 4, .slabs = 1, .across = 4},
};

class StemTactic : public Tactic, public TakesSideJobs {
 public:
  StemTactic(const Task& task, Variant v, const Sizes& sizes) : v_(v) {
    const Step& step = task.step;
    const Ints filter = sizes(step.operand(Role::w).shape);
    auto reach = [&](int axis, int count) {
      return (count - 1) * step.window.stride[axis] +
             (filter[axis + 1] - 1) * step.window.dilation[axis] + 1;
    };
    const int64_t threads = 32L * v.warps, depth = filter[1] * filter[2] * filter[3];
    const int64_t patch = filter[3] * reach(0, v.lines()) * reach(1, 16 * v.across);
    const int element_bytes = byte_size(step.operand(Role::x).dtype);
    const smem::Stem layout{v.columns, v.warps, element_bytes, byte_size(step.dtype),
                            depth,     patch,   v.is_direct};
    shared_bytes_ = layout.bytes();
    const int64_t registers = 56 + v.slabs * v.columns / 2 + ceil_div(patch, threads) * 5 / 4;
    if (registers > 240 || shared_bytes_ > task.architecture.shared_bytes) return;
    resident_ =
        std::clamp<int64_t>(std::min((64 << 10) / registers / threads,
                                     task.architecture.shared_bytes / (shared_bytes_ + 1024)),
                            1, 1024 / threads);
    spare_registers_ = std::min<int64_t>((64 << 10) / resident_ / threads, 255) - registers;
    tiles_ = step.shape[0] * ceil_div(step.shape[1], Expr(v.lines())) *
             ceil_div(step.shape[2], Expr(16 * v.across));
    family = "stem";
    name = fmt::format("stem {}x{} pixels, {} columns, {} warps{}", v.lines(), 16 * v.across,
                       v.columns, v.warps, v.is_direct ? ", direct" : "");
    likeness = fmt::format("stem {}x{} {} {}", v.lines(), v.across, v.columns, v.warps);
    estimate = microseconds(task, sizes, layout);
  }

  bool is_possible() const { return resident_ > 0; }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Step& step = task.step;
    const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
    Source out(task, wide);
    write_contraction(out);
    write_window(out);
    out.line("constexpr int TILE_N = {}, SLABS = {}, ACROSS = {}, RESIDENT = {};", v_.columns,
             v_.slabs, v_.across, resident_);
    out.line("constexpr bool DIRECT = {};", v_.is_direct);
    out.size_function("x_height", x.shape[1]);
    out.size_function("x_width", x.shape[2]);
    write_accessor(out, "x_at", x, 4);
    write_accessor(out, "w_at", w, 1);
    return {out.finish("functions.cuh", "stem.cuh", 32 * v_.warps, shared_bytes_)};
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const int64_t blocks = across(task, sizes) * takers(task, sizes);
    return {Launch(kernels[0], sizes, blocks, kernels[0].shared_limit)};
  }

  std::optional<Tiling> tiling(const Task& task, const Sizes& sizes) const override {
    if (256 % v_.columns != 0 || v_.is_direct) return std::nullopt;  // A lane's columns would vary.
    return Tiling{.tiles = sizes(tiles_),
                  .takers = takers(task, sizes),
                  .shares = v_.warps,
                  .column_sets = 1,
                  .spare_registers = static_cast<int>(spare_registers_)};
  }

 private:
  int64_t across(const Task& task, const Sizes& sizes) const {
    return ceil_div(sizes(task.step.shape[3]), v_.columns);
  }
  // The blocks that have the same columns.
  int64_t takers(const Task& task, const Sizes& sizes) const {
    const int64_t fit = resident_ * task.architecture.multiprocessors / across(task, sizes);
    return std::min(sizes(tiles_), std::max<int64_t>(fit, 1));
  }

  double microseconds(const Task& task, const Sizes& sizes, const smem::Stem& layout) const {
    const Rates& r = task.architecture.rates;
    const Step& step = task.step;
    // A warp's instructions for one tile, as counted in the kernel.
    constexpr int kSetup = 80;
    const int gathering = 8 + 14 * v_.slabs;
    const int multiplying = v_.columns / 4 + v_.slabs * (v_.columns / 3);
    const int64_t fetching = 6 * layout.patch_elements / (32L * v_.warps);
    const int64_t epilogue =
        std::ssize(step.loops[0].code) * v_.slabs * v_.columns / (v_.is_direct ? 2 : 1);
    const int64_t instructions =
        layout.steps() * (gathering + multiplying) + fetching + kSetup + epilogue;

    const int64_t tiles =
        sizes(tiles_) * ceil_div(sizes(step.operand(Role::w).shape[0]), v_.columns);
    const auto waves = static_cast<double>(ceil_div(tiles, task.architecture.multiprocessors));
    const double by_issue = waves * v_.warps / r.stem_issue;
    const double by_latency = r.stem_latency * std::ceil(waves / static_cast<double>(resident_));
    const double cycles = static_cast<double>(instructions) * std::max(by_issue, by_latency);
    int64_t stored = 0;  // Bytes for each result.
    for (const Instruction& x : step.loops[0].code)
      if (x.kind == Instruction::store) stored += byte_size(x.dtype);
    const auto bytes = static_cast<double>(sizes(numel(step.shape)) * stored);
    return r.stem_launch + std::hypot(cycles / r.clock, bytes / r.stem_bandwidth);
  }

  Variant v_;
  int64_t shared_bytes_ = 0, resident_ = 0, spare_registers_ = 0;
  Expr tiles_;
};

}  // namespace

Tactics stem_tactics(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  if (step.op != Op::conv || step.window.groups > 1 || step.loops[0].gated) return {};
  const Operand& w = step.operand(Role::w);
  const Operand rows{w.slot, w.dtype, {w.shape[0], 1}, {w.strides[0], 1}, w.offset};
  if (!has_plain_filter(w) || !provably_le(w.shape[3], 4) || !rows.has_aligned_rows() ||
      byte_size(w.dtype) == 1 || !task.architecture.multiplies(w.dtype) ||
      (w.dtype == DType::f32 && !step.tf32))
    return {};
  Tactics tactics;
  for (int columns : {16, 32, 48, 64, 96, 128}) {
    if (columns >= step.shape[3].hint() + 16) break;
    for (Variant v : kShapes) {
      v.columns = columns;
      for (bool direct : {false, true}) {
        v.is_direct = direct;
        auto tactic = std::make_shared<StemTactic>(task, v, sizes);
        if (tactic->is_possible() && (!direct || columns % 32 == 0))
          tactics.push_back(std::move(tactic));
      }
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
