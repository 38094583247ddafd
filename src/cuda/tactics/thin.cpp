// The tactics of kernels/thin.cuh.
#include <bit>

#include "cuda/codegen/contraction.h"
#include "cuda/codegen/loops.h"
#include "ir/packed_weights.h"

namespace kiln::cuda {
namespace {

constexpr int kMaxRows = 16, kStepBytes = 64, kLoadsAhead = 8;
constexpr int kFoldBytes = 1024;  // Where the rows' loop folds its reductions.

struct Variant {
  int rows, warps, split, stages;
  bool pulls, runs_prologue;
  Release release;

  int threads() const { return 32 * warps; }
  int columns() const { return 16 * warps / split; }
};

class ThinTactic : public Tactic {
 public:
  ThinTactic(const Task& task, const Variant& v, const Sizes& sizes)
      : v_(v), c_(task.step), depth_(c_.depth.hint()) {
    family = "thin";
    runs_prologue = v.runs_prologue;
    likeness = fmt::format("thin {}x{} split {}{}", v.rows, v.columns(), v.split,
                           runs_prologue ? " with prologue" : "");
    code = fmt::format("{}, {} stages{}", likeness, v.stages, v.pulls ? ", pulls" : "");
    name = fmt::format("{}; release {}", code, int{v.release});
    blocks_ = ceil_div(c_.rows, Expr(v.rows)) * ceil_div(c_.columns, Expr(v.columns()));
    const Step& step = task.step;
    const int64_t terms =
        step.has_groups() ? numel(step.operands[kGroups].shape).hint() / c_.columns.hint() + 16 : 0;
    shared_bytes = kFoldBytes + v.rows * pitch() * 2 +
                   (v.stages * 32L + 2L * v.rows) * v.threads() + v.columns() * terms * 2;
    estimate = microseconds(task, sizes);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Step& step = task.step;
    Source out(task, wide);
    write_contraction(out, kLoadsAhead);
    write_decoding(out);
    out.line("constexpr int ROWS = {}, DEPTH = {}, PITCH = {}, SPLIT = {}, STAGES = {};", v_.rows,
             depth_, pitch(), v_.split, v_.stages);
    write_accessor(out, "w_at", step.operands[1], 2);
    const int at_once = std::min(v_.rows, v_.warps);
    out.line("constexpr int PULLS = {}, PARTS = {};", int{v_.pulls}, v_.rows / at_once);
    out.line("inline Operand* held_rows() {{ return (Operand*)(shared_memory() + {}); }}",
             kFoldBytes);
    out.redirect(held_slot(task), "held_rows()");
    const Mapping mapping{
        .along_rows = true, .width = 8, .team = v_.threads() / at_once, .loads_early = true};
    ensure(write_loop(out, 0, holding_rows(task), mapping, v_.threads()) <= kFoldBytes,
           "a prologue's reductions take too much shared memory");
    Kernel kernel = out.finish("functions.cuh", "thin.cuh", v_.threads());
    kernel.shared_limit = static_cast<int>(shared_bytes);
    return {kernel};
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    // The next kernel's blocks would crowd onto a few idle multiprocessors.
    const int64_t needed = sizes(blocks_), processors = task.architecture.multiprocessors;
    const bool fills = needed < processors && needed > processors * 7 / 8;
    Launch launch(kernels[0], sizes, fills ? processors : needed, static_cast<int>(shared_bytes));
    launch.control.release = v_.release;
    return {launch};
  }

  int64_t shared_bytes;

 private:
  int64_t pitch() const { return depth_ + 8; }
  static int held_slot(const Task& task) { return task.scratch_slot() + 1; }

  // The prologue, or else a copy, with its rows going to shared memory.
  Loop holding_rows(const Task& task) const {
    const Operand& x = task.step.operands[0];
    LoopDraft copy(c_.rows);
    copy.inner = {{Expr::variable(1, depth_), depth_}};
    const Expr address = copy.outer[0].variable * x.strides[1] + copy.inner[0].variable;
    copy.store(x, address, copy.load(x, address, 0));
    Loop loop = runs_prologue ? *task.step.prologue() : copy;
    Instruction& store = loop.code.back();
    store.slot = held_slot(task);
    Expr k = loop.inner[store.domain].variable;
    if (task.step.operands[1].dtype == DType::u8) k = k / 8 * 8 + k % 4 * 2 + k / 4 % 2;
    store.expr = loop.outer[0].variable % v_.rows * pitch() + k;
    return loop;
  }

  double microseconds(const Task& task, const Sizes& sizes) const {
    const Operand& w = task.step.operands[1];
    const double processors = task.architecture.multiprocessors;
    const auto blocks = static_cast<double>(sizes(blocks_));
    const auto row_bytes = static_cast<double>(w.shape[2].hint() * byte_size(w.dtype));
    const double bytes = row_bytes * static_cast<double>(sizes(c_.columns));
    const double each = std::ceil(blocks / processors), own = each * v_.columns() * row_bytes;
    const double resident = std::min(
        {each, 32.0 / v_.warps, std::floor(task.architecture.shared_bytes / (1.0 * shared_bytes))});
    const double under_way = resident * v_.warps * v_.stages * 1024;
    // What is fetched while the kernel before runs costs little, if there is room beside that.
    const double early = std::min({under_way / own, 110e3 / own, 1.0});
    // What is pulled too far ahead leaves L2 before its turn.
    const double pulled = processors * resident * v_.columns() * row_bytes;
    const bool has_waves = each > 2 * resident;
    const double pulling = v_.pulls    ? 0.98 + 0.3 * std::max(std::log2(pulled / 36e6), 0.0)
                           : has_waves ? 1.2
                                       : 1;
    const double memory =
        bytes * (1 - 0.4 * early) / 2.9e6 * pulling * (has_waves ? 1 + 0.2 / resident : 1);
    const double latency = (v_.pulls ? 0.4 : 0.7) * own / under_way;
    const double instructions = each * v_.columns() * static_cast<double>(depth_) *
                                (task.step.decodes() ? 2.5 : 1) * (1 + v_.rows / 16.0);
    const double issue = instructions / std::min(110.0, 10 * resident * v_.warps) / 1750;
    // Each block fetches the rows for itself.
    const double rows = std::min(each, 4 + each / 8) * (runs_prologue ? 0.35 : 0.2) *
                        (1 + static_cast<double>(v_.rows * depth_) / 8192);
    // A short kernel has to leave room for the long one beside it.
    const double crowding = bytes < 12e6 ? static_cast<double>(shared_bytes) * resident / 120e3 : 0;
    // A chain of wgmma kernels hides more of its latency.
    const double start = task.architecture.has_wgmma ? 2.4 : 1.4;
    return start + crowding + rows + (v_.release == kAtEntry ? 0 : 0.01) +
           std::cbrt(std::pow(memory, 3) + std::pow(latency, 3) + std::pow(issue, 3));
  }

  Variant v_;
  Contraction c_;
  int64_t depth_;
  Expr blocks_;
};

bool suits(const Task& task) {
  const Step& step = task.step;
  if (step.op != Op::matmul || step.shape[0] != 1) return false;
  const Operand &x = step.operands[0], &w = step.operands[1];
  if (!suits_decoding(step) || !task.architecture.multiplies(x.dtype) || x.shape[2].hint() < 64 ||
      !w.has_aligned_rows() || w.shape[2] * byte_size(w.dtype) % kAlignment != 0)
    return false;
  return !step.has_groups() ||
         task.is_constant(step.operands[kGroups].slot) == task.is_constant(w.slot);
}

}  // namespace

Tactics thin_tactics(const Task& task, const Sizes& sizes) {
  if (!suits(task)) return {};
  const Step& step = task.step;
  const int64_t wanted = std::max<int64_t>(sizes(step.shape[1]), 1);
  if (wanted > (step.decodes() ? 16 : 1) * kMaxRows) return {};
  const int most = static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(wanted), kMaxRows));
  const Operand& w = step.operands[1];
  const int64_t steps = ceil_div(w.shape[2].hint() * byte_size(w.dtype), kStepBytes);
  Tactics tactics;
  auto propose = [&](Variant v) {
    for (Release release : {kAtEntry, kAfterWait}) {
      v.release = release;
      auto tactic = std::make_shared<ThinTactic>(task, v, sizes);
      if (tactic->shared_bytes <= task.architecture.shared_bytes) tactics.push_back(tactic);
    }
  };
  // Fewer rows only if no variant has room for more.
  for (int rows = most; rows > 0 && tactics.empty(); rows /= 2) {
    for (int warps : {4, 8, 16}) {
      for (int split = 1; split <= std::min<int64_t>(warps, steps); split *= 2) {
        const int64_t own = ceil_div(steps, split);
        for (int stages = std::min<int64_t>(own, 2); stages <= std::min<int64_t>(own, 8);
             stages *= 2)
          for (bool pulls : {false, true})
            for (bool prologue : {false, true})
              if ((!pulls || (stages < own && task.is_constant(w.slot))) &&
                  (!prologue || step.prologue()))
                propose({rows, warps, split, stages, pulls, prologue});
      }
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
