// The tactics of kernels/depthwise.cuh.
#include "plan/depthwise.h"

#include "cuda/codegen/contraction.h"
#include "cuda/codegen/pair_stage.h"
#include "cuda/families.h"

namespace kiln::cuda {
namespace {

using Stage = Depthwise::Stage;

constexpr int64_t kMaxRegisters = 224, kMaxRounds = 10;

const Operand& expanding_filters(const Task& run) { return run.step.parts[0].operand(Role::w); }
const Operand& projecting_filters(const Task& run) {
  return run.step.parts.back().operand(Role::w);
}
int64_t projected_channels(const Depthwise& p) { return p.projection->loop.outer[3].extent.hint(); }

// For a stage that a kernel does not have. It has `rank` dimensions.
Stage empty_stage(const Depthwise& p, int rank) {
  const std::vector<Dimension>& all = p.tail.loop.outer;
  return {{.outer = joined({all.begin(), all.begin() + rank - 1}, std::vector{all.back()})}};
}

// Roughly, for each element.
double instructions_of(const Stage& stage) {
  double count = 0;
  for (const Instruction& x : stage.loop.code) {
    if (x.kind == Instruction::map) count += arity(x.fn) == 1 ? 5 : 0.85;
    if (x.kind == Instruction::cast || x.kind == Instruction::store) count += 1.5;
  }
  return count;
}

// What is compiled into a kernel.
struct Variant {
  int64_t run = 0, warps = 0;
  bool pools = false, projects = false;
};

// A variant's figures for one problem.
struct Geometry : Variant {
  Geometry(const Depthwise& p, const Variant& v)
      : Variant(v), whole(p.x.results == v.run && p.x.size.constant()) {
    pixels = (run - 1) * p.x.stride + p.x.taps;
    if (whole) pixels = std::min(pixels - p.x.padding, p.x.size.hint());
    const Expr past = (p.x.results - 1) * p.x.stride + p.x.taps - p.x.padding - p.x.size;
    overhang = provably_le(past, p.x.padding) ? p.x.padding : pixels;
    if (past.constant()) overhang = std::clamp<int64_t>(past.hint(), 0, pixels);

    const int64_t depth = p.expands() ? p.image.shape[3].hint() : 16 * warps;
    layout = {static_cast<int>(pixels),
              static_cast<int>(depth),
              static_cast<int>(p.y.stride),
              3,
              projects ? static_cast<int>(run) : 0,
              static_cast<int>(p.channels.hint())};
    if (layout.results_start() > 24 << 10) layout.stages = 2;
    steps = p.expands() ? ceil_div(depth, 16) : 0;
    rounds = ceil_div(ceil_div(pixels, 2) * round_up(depth, 16), 32 * warps);
    open_lines = ceil_div(p.y.taps, p.y.stride);
    registers = 2 * (open_lines * run + p.y.taps * p.x.taps) + 4 * steps + 2 * rounds + 52;
    if (!projects) return;
    projecting_rounds = ceil_div(run, 4 * (warps / ceil_div(projected_channels(p), 16)));
    registers += 4 * warps + 4 * projecting_rounds + 12;
  }

  int64_t resident(const Architecture& gpu) const {
    // Each of a multiprocessor's four schedulers has a quarter of its registers.
    const int64_t warps_that_fit = 4 * (512 / round_up(registers, 8));
    return std::min<int64_t>(warps_that_fit / warps, gpu.shared_bytes / (layout.bytes() + 1024));
  }

  bool whole;
  int64_t pixels, overhang, steps, rounds, open_lines, registers, projecting_rounds = 0;
  smem::Depthwise layout{};
};

// With dependent launch, blocks start wherever the kernel before leaves room, and so crowd onto the
// first multiprocessors to come free. A block that asks for this much shared memory lets only
// `blocks` onto each.
int bytes_to_spread(const Architecture& gpu, int64_t blocks) {
  constexpr int kReserved = 1024;  // For each block.
  if (!gpu.has_dependent_launch()) return 0;
  return static_cast<int>((gpu.shared_bytes + kReserved) / (blocks + 1) - kReserved + 128);
}

class DepthwiseTactic : public Tactic {
 public:
  DepthwiseTactic(const Task& task, std::shared_ptr<const Depthwise> problem, const Geometry& g,
                  int64_t lines, const Sizes& sizes)
      : p_(std::move(problem)), g_(g), lines_(lines) {
    family = "depthwise";
    code = fmt::format("depthwise {} pixels, {} warps{}{}{}", g.run, g.warps,
                       p_->expands() ? ", expands" : "", g.pools ? ", pools" : "",
                       g.projects ? ", projects" : "");
    name = fmt::format("{}; {} lines", code, lines);
    likeness = fmt::format("depthwise {} {}", g.run, g.pools || g.projects);
    if (!task.step.parts.empty()) parts_served = p_->expands() + 1 + (g.pools || g.projects);
    estimate = microseconds(task, sizes);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Depthwise& p = *p_;
    const Operand& x = p.image;
    Source out(task, wide);
    out.line("using Operand = {};", x.dtype);
    out.line("constexpr int DEPTH = {}, CHANNELS = {}, PROJECTED = {};", x.shape[3], p.channels,
             g_.projects ? projected_channels(p) : 0);
    out.line("constexpr int2 TAPS{{{}, {}}}, STRIDE{{{}, {}}}, PADDING{{{}, {}}};", p.x.taps,
             p.y.taps, p.x.stride, p.y.stride, p.x.padding, p.y.padding);
    out.line("constexpr int RUN = {}, PIXELS = {}, OVERHANG = {}, POOLED_STRIPS = {};", g_.run,
             g_.pixels, g_.overhang, g_.pools ? p.x.results.hint() / g_.run : 0);
    out.line("constexpr int STAGES = {}, RESIDENT = {};", g_.layout.stages,
             g_.resident(task.architecture));
    out.line("constexpr bool EXPANDS = {}, WHOLE = {}, EARLY = {};", p.expands(), g_.whole,
             loads_only_constants(task));
    out.size_function("images", p.images);
    out.size_function("height", p.y.results);
    out.size_function("width", p.x.results);
    out.size_function("x_height", p.y.size);
    out.size_function("x_width", p.x.size);
    write_accessor(out, "x_at", x, 3);
    auto filters = [&](const char* name, const Operand* w) {
      w ? write_accessor(out, name, *w, 2)
        : out.line("const Operand* {}(const Args&, Index, Index);", name);
    };
    filters("expanding_at", p.expands() ? &expanding_filters(task) : nullptr);
    filters("projecting_at", g_.projects ? &projecting_filters(task) : nullptr);
    write_pair_stage(out, "Activation", p.activation, false);
    write_pair_stage(out, "Filter", p.filter, false);
    write_pair_stage(out, "Tail", p.tail, !g_.projects);
    write_pair_stage(out, "Pool", g_.pools ? *p.pool : empty_stage(p, 2), true);
    write_pair_stage(out, "Projection", g_.projects ? *p.projection : empty_stage(p, 4), true);
    Kernel kernel = out.finish("functions.cuh", "depthwise.cuh", 32 * static_cast<int>(g_.warps),
                               g_.layout.bytes());
    kernel.shared_limit = std::max(kernel.shared_limit, bytes_to_spread(task.architecture, 1));
    return {std::move(kernel)};
  }

  bool accepts(const Task&, const Sizes& sizes) const override {
    return sizes(p_->x.results) >= g_.run && sizes(p_->y.size) > 0 &&
           (!g_.pools || sizes(p_->y.results) <= lines_);
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const Architecture& gpu = task.architecture;
    const int64_t share = ceil_div(blocks(sizes), gpu.multiprocessors);
    Launch launch(kernels[0], sizes, blocks(sizes),
                  std::max(g_.layout.bytes(), bytes_to_spread(gpu, share)));
    launch.control.stages = static_cast<int>(lines_);
    return {launch};
  }

 private:
  int64_t blocks(const Sizes& sizes) const {
    const int64_t strips = sizes(p_->images) * ceil_div(sizes(p_->x.results), g_.run);
    return ceil_div(strips, 4) * ceil_div(sizes(p_->y.results), lines_) *
           ceil_div(p_->channels.hint(), 16 * g_.warps);
  }

  // Whether a thread may fill its registers before the dependency wait.
  bool loads_only_constants(const Task& task) const {
    auto is_early = [&](const Stage& stage) {
      return std::ranges::all_of(stage.loop.code, [&](const Instruction& x) {
        // One that moves with the pixel comes later.
        const Expr pixel = p_->tail.loop.outer[2].variable;
        return x.kind != Instruction::load || task.is_constant(x.slot) || x.expr.depends_on(pixel);
      });
    };
    if (p_->expands() && !task.is_constant(expanding_filters(task).slot)) return false;
    if (g_.projects &&
        !(task.is_constant(projecting_filters(task).slot) && is_early(*p_->projection)))
      return false;
    return is_early(p_->activation) && is_early(p_->filter) && is_early(p_->tail);
  }

  // A warp's, for one band.
  double instructions(const Rates& r, const Sizes& sizes) const {
    const Depthwise& p = *p_;
    auto real = [](int64_t n) { return static_cast<double>(n); };
    // As counted in the kernel.
    constexpr int kCopy = 6, kPlainPixel = 3, kStart = 200, kStartOfTap = 3, kStartOfStep = 8,
                  kStartOfCopy = 20;
    const int64_t taps = p.y.taps * p.x.taps;
    const double expanding = real(ceil_div(g_.pixels, 2) * g_.steps) * r.depthwise_product +
                             real(2 * g_.pixels) * instructions_of(p.activation);
    const double line_of_x = (p.expands() ? expanding : real(kPlainPixel * g_.pixels)) +
                             real(g_.rounds * kCopy + 2 * g_.run * taps / p.y.stride);
    double line_of_results = real(2 * g_.run) * (instructions_of(p.tail) + g_.pools);
    if (g_.projects) {
      line_of_results += real(g_.projecting_rounds) *
                         (real(2 * g_.warps) * r.depthwise_product + r.depthwise_projection +
                          8 * instructions_of(*p.projection));
    }
    const int64_t lines_of_x = std::min((lines_ - 1) * p.y.stride + p.y.taps, sizes(p.y.size));
    const int64_t start =
        kStart + kStartOfTap * taps + kStartOfStep * g_.steps + kStartOfCopy * g_.rounds;
    return real(lines_of_x) * line_of_x + real(lines_) * line_of_results +
           real(lines_ + g_.open_lines - 1) * r.depthwise_turn + real(start) * r.depthwise_setup;
  }

  double microseconds(const Task& task, const Sizes& sizes) const {
    const Architecture& gpu = task.architecture;
    const Rates& r = gpu.rates;
    // The cycles for each instruction of a warp, if a multiprocessor has this many blocks at once.
    auto pace = [&](int64_t count) {
      const auto warps_of_scheduler = static_cast<double>(ceil_div(count * g_.warps, 4));
      return count ? r.depthwise_latency + warps_of_scheduler / r.depthwise_issue : 0;
    };
    const int64_t share = ceil_div(blocks(sizes), gpu.multiprocessors), resident = g_.resident(gpu);
    const int64_t full_waves = share / resident;
    const double cycles =
        instructions(r, sizes) *
        (static_cast<double>(full_waves) * pace(resident) + pace(share % resident));
    const Expr stored = g_.projects ? projected_channels(*p_) : p_->channels;
    const Expr elements =
        numel(p_->image.shape) + p_->images * p_->y.results * p_->x.results * stored;
    const auto bytes = static_cast<double>(2 * sizes(elements));
    return r.depthwise_launch + std::hypot(cycles / r.clock, bytes / r.depthwise_bandwidth);
  }

  std::shared_ptr<const Depthwise> p_;
  Geometry g_;
  int64_t lines_;
};

bool suits_kernel(const Task& task, const Depthwise& p) {
  const Operand& x = p.image;
  auto is_small = [](const Depthwise::Axis& axis) { return axis.taps <= 7 && axis.stride <= 2; };
  auto is_forward = [](Expr stride) { return provably_le(0, stride); };
  if (!is_half(x.dtype) || !x.has_aligned_rows() || !std::ranges::all_of(x.strides, is_forward) ||
      !x.shape[3].constant() || x.shape[3] % 8 != 0 || !p.channels.constant() ||
      p.channels % 2 != 0 || !is_small(p.y) || !is_small(p.x))
    return false;
  return !p.expands() ||
         (task.architecture.multiplies(x.dtype) && expanding_filters(task).has_aligned_rows() &&
          x.shape[3].hint() <= 4 * kMaxRegisters);
}

bool can_project(const Task& task, const Depthwise& p) {
  if (!p.projection || p.channels % 8 != 0) return false;
  const Operand& w = projecting_filters(task);
  return w.dtype == p.image.dtype && task.architecture.multiplies(w.dtype) &&
         w.has_aligned_rows() && w.shape[1].constant() && w.shape[1] % 2 == 0;
}

std::vector<Variant> variants_for(const Task& task, const Depthwise& p, const Sizes& sizes) {
  const int64_t width = sizes(p.x.results), groups = ceil_div(p.channels.hint(), 16);
  // Strips that share the width evenly.
  std::set<int64_t> runs;
  for (int64_t most : {4, 8, 16}) runs.insert(ceil_div(width, ceil_div(width, most)));
  if (width % 7 == 0) runs.insert(7);
  std::set<int64_t> warps;
  for (int64_t most : {4, 6, 8}) warps.insert(ceil_div(groups, ceil_div(groups, most)));

  std::vector<Variant> all;
  for (int64_t run : runs) {
    // The strips of an image must lie in one quad.
    const bool can_pool =
        p.pool && p.x.results.constant() && width % run == 0 && 4 % (width / run) == 0;
    for (int64_t count : warps) {
      // In a run, a kernel for the depthwise step alone would be that step's own tactic.
      if (p.expands() || p.steps() == 1) all.push_back({run, count});
      if (can_pool) all.push_back({.run = run, .warps = count, .pools = true});
    }
    if (can_project(task, p)) all.push_back({.run = run, .warps = groups, .projects = true});
  }
  return all;
}

}  // namespace

Tactics depthwise_tactics(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  std::optional<Depthwise> found =
      match_depthwise(step.parts.empty() ? std::span(&step, 1) : std::span(step.parts));
  if (!found || !suits_kernel(task, *found)) return {};
  if (sizes(found->images * found->y.results * found->x.results) <= 0) return {};
  const auto p = std::make_shared<const Depthwise>(std::move(*found));
  const int64_t height = sizes(p->y.results);
  Tactics tactics;
  for (const Variant& variant : variants_for(task, *p, sizes)) {
    const Geometry g(*p, variant);
    if (g.registers > kMaxRegisters || g.rounds > kMaxRounds || g.resident(task.architecture) < 1)
      continue;
    std::set<int64_t> heights{height};
    for (int64_t bands : {2, 3, 4, 7, 14, 28})
      if (!g.pools) heights.insert(ceil_div(height, bands));
    for (int64_t lines : heights)
      tactics.push_back(std::make_shared<DepthwiseTactic>(task, p, g, lines, sizes));
  }
  return tactics;
}

}  // namespace kiln::cuda
