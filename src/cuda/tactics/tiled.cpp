// The tactics of kernels/tiled.cuh.
#include "cuda/codegen/locators.h"
#include "cuda/codegen/spots.h"
#include "cuda/families.h"
#include "cuda/tactics/tiled_maps.h"

namespace kiln::cuda {
namespace {

// With wgmma, few steps are left to this family, and more tactics would only slow builds down.
constexpr size_t kKernelsBesideWgmma = 8;
constexpr int64_t kMostPartialBytes = 64 << 20;

// Whether that family most likely has a faster kernel.
bool yields_to_wgmma(const TiledProblem& p, TiledForm form) {
  return p.gpu.has_wgmma && form != TiledForm::scalar &&
         p.step.operand(Role::x).has_aligned_rows() && p.step.operand(Role::w).has_aligned_rows();
}

double microseconds(const TiledProblem& p, const TiledVariant& v) {
  return tiled_microseconds(p, v) *
         (yields_to_wgmma(p, v.form) ? p.gpu.rates.tiled_beside_wgmma : 1);
}

// The sums of blocks that split the depth, in scratch memory: [part, row, column].
Operand partial_sums(const Task& task, int split) {
  const Contraction c(task.step);
  const Shape shape{split, c.rows, ceil_div(c.columns, Expr(16)) * 16};
  return {task.scratch_slot(), sum_type(task.step), shape, dense_strides(shape)};
}

// Adds the partial sums from the first to the last, and has the step's epilogue.
Loop joining_loop(const Task& task, int split) {
  const Operand sums = partial_sums(task, split);
  return flat_epilogue(task.step, true, [&](LoopDraft& loop, Expr row, Expr column) {
    int total = kNone;
    for (int part = 0; part < split; part++) {
      const int sum = loop.load(sums, dot({part, row, column}, sums.strides));
      total = part ? loop.add({Instruction::map, sums.dtype, Fn::add, {total, sum}}) : sum;
    }
    return loop.converted(total, compute_type(task.step.dtype));
  });
}

// Whether the epilogue just stores 16-bit results in their own type.
bool only_stores(const Step& step) {
  auto keeps_value = [&](const Instruction& x) {
    if (x.kind == Instruction::anchor) return true;
    if (x.fn != Fn::none) return false;
    if (x.kind == Instruction::cast) return x.dtype == step.dtype || x.dtype == DType::f32;
    return x.kind == Instruction::store && x.dtype == step.dtype;
  };
  return is_half(step.dtype) && !step.gaps && std::ranges::all_of(step.loops[0].code, keeps_value);
}

std::string code_of(const TiledProblem& p, const TiledVariant& v) {
  std::string code = "tiled ";
  if (v.form == TiledForm::split_floats) code += "float32 ";
  if (p.decodes) code += "decoding ";
  if (is_grouped(p.step)) code += "grouped ";
  code += fmt::format("{}x{}", v.rows, v.columns);
  if (v.form != TiledForm::scalar)
    code += fmt::format(" mma {}x{}x{}{}", v.warps_m, v.warps_n, v.warps_k, v.swap ? " swap" : "");
  if (v.taps > 1) code += " taps";
  if (v.uses_tma) code += " tma";
  if (v.split > 1) code += fmt::format(" split {}", v.split);
  return code + fmt::format(" {}x{}B{}", v.stages, v.slice, v.persists ? " persistent" : "");
}

class TiledTactic : public Tactic {
 public:
  TiledTactic(std::shared_ptr<const TiledProblem> problem, const TiledVariant& v,
              std::shared_ptr<const LoopKernel> joining)
      : p_(std::move(problem)), v_(v), joining_(std::move(joining)) {
    family = "tiled";
    suits_few_rows = !p_->gpu.has_wgmma;
    code = code_of(*p_, v);
    name = fmt::format("{}; release {}", code, static_cast<int>(v.release));
    likeness = fmt::format("tiled {}x{} {}", v.rows, v.columns, v.warps_k);
    estimate = microseconds(*p_, v) + (v.release == kAfterWait ? 0 : kTieBreak);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    write_contraction(out, std::min(p_->epilogue_loads, v_.sums_of_thread() > 64 ? 1 : 2));
    write_tile(out);
    write_spots(out, v_.taps > 1);
    v_.uses_tma ? write_window(out) : write_fetchers(out);
    if (is_grouped(task.step)) write_row_groups(out, v_.rows);
    if (joining_) {
      out.line("#define PARTIAL_SUMS");
      write_accessor(out, "partial_sums_at", partial_sums(task, v_.split), 3);
    }
    const Kernel kernel = out.finish(v_.uses_tma ? "stages.cuh" : "functions.cuh", "tiled.cuh",
                                     v_.threads(), v_.layout(*p_).bytes(), v_.uses_tma ? 2 : 0);
    if (!joining_) return {kernel};
    return {kernel, wide ? wide_joining(task) : joining_->kernel};
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    // Partial sums of a far larger result would take much memory, and gain nothing.
    if (joining_ && scratch_bytes(task, sizes) > kMostPartialBytes) return false;
    return !v_.uses_tma || can_map_operands(task, sizes);
  }

  std::optional<double> estimate_at(const Task& task, const Sizes& sizes) const override {
    return microseconds(TiledProblem(task, sizes), v_);
  }

  int64_t scratch_bytes(const Task& task, const Sizes& sizes) const override {
    return joining_ ? sizes(numel(partial_sums(task, v_.split).shape)) * p_->sum_bytes : 0;
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const Contraction c(task.step);
    const int64_t down = is_grouped(task.step) ? sizes(most_row_tiles(task.step, v_.rows))
                                               : ceil_div(sizes(c.rows), v_.rows);
    int64_t blocks = sizes(c.batches) * down * ceil_div(sizes(c.columns), v_.columns) * v_.split;
    if (v_.persists)
      blocks = std::min(blocks, int64_t{v_.resident} * task.architecture.multiprocessors);
    Launch launch(kernels[0], sizes, blocks, v_.layout(*p_).bytes());
    if (v_.uses_tma) launch.maps = tiled_maps(*p_, v_, sizes);
    launch.control.release = v_.release;
    launch.can_reverse = !is_grouped(task.step);
    if (!joining_) return {launch};
    return {launch, Launch(kernels[1], sizes, sizes(joining_->blocks), kernels[1].shared_limit)};
  }

 private:
  Kernel wide_joining(const Task& task) const {
    return generate_loops(task, std::array{joining_loop(task, v_.split)}, p_->sizes, true).kernel;
  }

  void write_tile(Source& out) const {
    const Contraction c(p_->step);
    out.line("constexpr int TILE_M = {}, TILE_N = {}, SLICE = {}, STAGES = {};", v_.rows,
             v_.columns, v_.slice, v_.stages);
    out.line("constexpr int WARPS_M = {}, WARPS_N = {}, WARPS_K = {}, SPLIT = {}, RESIDENT = {};",
             v_.warps_m, v_.warps_n, v_.warps_k, v_.split, v_.resident);
    out.line("constexpr bool SWAP = {}, PROMOTES = {}, DIRECT = {}, PERSISTS = {};", v_.swap,
             promotes(p_->step), v_.is_direct(*p_), v_.persists);
    out.line("constexpr bool USES_TMA = {}, EARLY_WEIGHTS = {};", v_.uses_tma,
             p_->has_early_weights);
    out.line(R"(#define FEED "tiled_{}.cuh")", v_.uses_tma ? "tma" : "feed");
    out.line(R"(#define MULTIPLIER "tiled_{}.cuh")",
             v_.form == TiledForm::scalar ? "scalar" : "mma");
    out.line("constexpr bool ONLY_STORES = {}, SHORT_EPILOGUE = {};", only_stores(p_->step),
             v_.unrolls_epilogue(*p_));
    out.uses(c.batches * c.rows * c.columns * v_.split);
    if (v_.form != TiledForm::scalar) out.line("#define TENSOR_CORES");
    if (v_.form == TiledForm::split_floats) {
      out.line("#define SPLITS_FLOATS");
      write_locators(out);
    }
  }

  void write_fetchers(Source& out) const {
    const TiledProblem& p = *p_;
    auto plain = [&](const char* side, int run) {
      const bool is_async = p.copies_async(run);
      return fmt::format("{}Fetcher<{}Side>", is_async ? "Async" : "Register", side);
    };
    out.line("constexpr int X_VECTOR = {}, W_VECTOR = {};", p.x_run, run_length(p.step, Role::w));
    out.line("#define X_FETCHER {}", plain("X", p.x_run));
    if (p.decodes) {
      const DType dtype = p.step.operand(Role::x).dtype;
      out.line("#define W_FETCHER DecodingFetcher");
      out.line("#define DECODES");
      if (is_half(dtype) && p.gpu.multiplies(dtype)) out.line("#define DECODES_PAIRS");
      out.line("constexpr int DECODED_RUN = {};", p.w_run);
      write_decoding(out);
    } else if (is_depth_major(p.step)) {
      out.line("#define W_FETCHER DepthMajorFetcher");
      out.line("#define DEPTH_MAJOR");
    } else {
      out.line("#define W_FETCHER {}", plain("W", p.w_run));
    }
  }

  std::shared_ptr<const TiledProblem> p_;
  TiledVariant v_;
  std::shared_ptr<const LoopKernel> joining_;  // If blocks split the depth.
};

// Splitting pays, and is as accurate as a plain sum, only for sums of some length. For few rows or
// columns, eager sums in a tree, which is more accurate than either.
bool can_split_floats(const TiledProblem& p) {
  return p.gpu.multiplies(DType::bf16) && !p.decodes && p.depth >= 64 && p.rows > 8 &&
         p.columns > 8;
}

std::vector<TiledForm> forms_for(const TiledProblem& p) {
  const DType dtype = p.step.operand(Role::x).dtype;
  if (p.gpu.multiplies(dtype) && (dtype != DType::f32 || p.step.tf32))
    return {TiledForm::tensor_cores};
  if (dtype == DType::f32 && can_split_floats(p))
    return {TiledForm::scalar, TiledForm::split_floats};
  return {TiledForm::scalar};
}

// Variants that differ only in their slices, stages and split are alike, and most are not worth a
// tactic. This gives the best `each` of every such class, and `most` in all, best first.
std::vector<TiledVariant> best_variants(const TiledProblem& p, TiledForm form, bool may_split,
                                        int each, size_t most) {
  std::multimap<double, TiledVariant> ranked;
  for (const TiledVariant& v : tiled_variants(p, form))
    if (v.split == 1 || may_split) ranked.emplace(tiled_microseconds(p, v), v);
  std::map<std::array<int, 9>, int> counts;
  std::vector<TiledVariant> best;
  for (const auto& [time, v] : ranked) {
    int& count = counts[{v.rows, v.columns, v.warps_m, v.warps_n, v.warps_k, v.taps, v.split > 1,
                         v.persists, v.uses_tma}];
    if (count++ < each && best.size() < most) best.push_back(v);
  }
  return best;
}

Tactics propose(const Task& task, const Sizes& sizes, bool may_split) {
  const auto problem = std::make_shared<const TiledProblem>(task, sizes);
  std::map<int, std::shared_ptr<const LoopKernel>> joining{{1, nullptr}};  // By the split.
  Tactics tactics;
  for (TiledForm form : forms_for(*problem)) {
    const auto variants = task.architecture.has_wgmma
                              ? best_variants(*problem, form, false, 1, kKernelsBesideWgmma)
                              : best_variants(*problem, form, may_split, 2, SIZE_MAX);
    for (TiledVariant v : variants) {
      if (!joining.contains(v.split)) {
        joining[v.split] = std::make_shared<const LoopKernel>(
            generate_loops(task, std::array{joining_loop(task, v.split)}, sizes, false));
      }
      for (Release release : {kAfterWait, kAtEntry}) {
        v.release = release;
        tactics.push_back(std::make_shared<TiledTactic>(problem, v, joining[v.split]));
        if (!task.architecture.has_dependent_launch()) break;
      }
    }
  }
  return tactics;
}

// The unpacked weights have the scratch memory, so there is none for partial sums.
Tactics propose_for_unpacked(const Task& task, const Sizes& sizes) {
  return propose(task, sizes, false);
}

bool can_decode(const Task& task) {
  const Step& step = task.step;
  const Operand& x = step.operand(Role::x);
  return step.shape[0] == 1 && suits_decoding(step) && task.architecture.multiplies(x.dtype) &&
         x.shape[2] % 8 == 0;
}

}  // namespace

Tactics tiled_tactics(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  if (step.op != Op::matmul && step.op != Op::conv && !is_grouped(step)) return {};
  if (!step.dequantizes() || is_grouped(step)) return propose(task, sizes, true);
  return joined(can_decode(task) ? propose(task, sizes, true) : Tactics(),
                after_unpacking(task, sizes, propose_for_unpacked));
}

}  // namespace kiln::cuda
