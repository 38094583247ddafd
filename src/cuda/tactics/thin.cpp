// The tactics of kernels/thin.cuh.
#include <bit>

#include "cuda/codegen/contraction.h"
#include "cuda/codegen/loops.h"
#include "cuda/tactics/tensor_view.h"
#include "ir/packed_weights.h"

namespace kiln::cuda {
namespace {

constexpr int kMaxRows = 16, kLoadsAhead = 8;

struct Variant {
  int rows, warps, split, stages;
  bool pulls, runs_prologue;
  Release release = kAtEntry;
  bool is_paced = false;

  int threads() const { return 32 * warps; }
  int columns() const { return 16 * warps / split; }
};

int64_t row_bytes(const Step& step) {
  const Operand& w = step.operand(Role::w);
  return w.shape[2].hint() * byte_size(w.dtype);
}

TensorView view_of(const Operand& w, const Sizes& sizes) {
  return {w, {{{sizes(w.shape[2]), 1}, {sizes(w.shape[1]), sizes(w.strides[1])}, {}, {}}}};
}

bool can_fetch(const Task& task, const Sizes& sizes) {
  const TensorView view = view_of(task.step.operand(Role::w), sizes);
  return !task.architecture.has_wgmma || (view.is_valid() && !view.repeats());
}

class ThinTactic : public Tactic {
 public:
  ThinTactic(const Task& task, const Variant& v, const Sizes& sizes)
      : v_(v), c_(task.step), depth_(c_.depth.hint()) {
    family = "thin";
    runs_prologue = v.runs_prologue;
    likeness = fmt::format("thin {}x{} split {}{}", v.rows, v.columns(), v.split,
                           runs_prologue ? " with prologue" : "");
    code = fmt::format("{}, {} stages{}", likeness, v.stages, v.pulls ? ", pulls" : "");
    name = fmt::format("{}; release {}{}", code, int{v.release}, v.is_paced ? ", paced" : "");
    blocks_ = ceil_div(c_.rows, Expr(v.rows)) * ceil_div(c_.columns, Expr(v.columns()));
    const Step& step = task.step;
    const Shape groups = step.has_groups() ? step.operand(Role::group_scales).shape : Shape();
    const int64_t terms = groups.empty() ? 0 : (groups[1] * groups[2]).hint();
    const auto run = static_cast<int>(16 * depth_ / row_bytes(step));
    shared_bytes = smem::Thin{v.rows, v.columns(), v.warps, v.stages, run, depth_, terms}.bytes();
    estimate = microseconds(task, sizes);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Step& step = task.step;
    Source out(task, wide);
    write_contraction(out, kLoadsAhead);
    write_decoding(out);
    out.line("constexpr int ROWS = {}, DEPTH = {}, SPLIT = {}, STAGES = {};", v_.rows, depth_,
             v_.split, v_.stages);
    const bool by_tma = task.architecture.has_wgmma;
    by_tma ? out.line("#define BY_TMA") : write_accessor(out, "w_at", step.operand(Role::w), 2);
    const int at_once = std::min(v_.rows, v_.warps);
    out.line("constexpr int PULLS = {}, PARTS = {}, COPIES = {};", int{v_.pulls}, v_.rows / at_once,
             int{!runs_prologue});
    out.line(R"(#include "thin_rows.cuh")");
    out.redirect(held_slot(task), "HeldRows()");
    const Mapping mapping{
        .along_rows = true, .width = 8, .team = v_.threads() / at_once, .loads_early = true};
    ensure(write_loop(out, 0, holding_rows(task), mapping, v_.threads()) <=
               smem::Thin::kReductionBytes,
           "a prologue's reductions take too much shared memory");
    const char* header = by_tma ? "hopper.cuh" : "functions.cuh";
    return {out.finish(header, "thin.cuh", v_.threads(), shared_bytes, int{by_tma})};
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    return can_fetch(task, sizes);
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    // The next kernel's blocks would crowd onto a few idle multiprocessors.
    const int64_t needed = sizes(blocks_), processors = task.architecture.multiprocessors;
    const bool fills = needed < processors && needed > processors * 7 / 8;
    Launch launch(kernels[0], sizes, fills ? processors : needed, static_cast<int>(shared_bytes));
    launch.control.release = v_.release;
    launch.control.stages = v_.is_paced;
    launch.looks_ahead = true;
    const Operand& w = task.step.operand(Role::w);
    if (task.is_constant(w.slot) && w.strides[1] == w.shape[2])
      launch.streamed = {w.slot, sizes(w.offset) * byte_size(w.dtype),
                         sizes(c_.columns) * row_bytes(task.step)};
    if (task.architecture.has_wgmma)
      launch.maps.push_back(view_of(task.step.operand(Role::w), sizes).tiled(sizes, {16, 1, 1}));
    return {launch};
  }

  int64_t shared_bytes;

 private:
  static int held_slot(const Task& task) { return task.scratch_slot() + 1; }

  // The prologue, or else a copy, with its rows going to shared memory.
  Loop holding_rows(const Task& task) const {
    const Operand& x = task.step.operand(Role::x);
    LoopDraft copy(c_.rows);
    copy.inner = {{Expr::variable(1, depth_), depth_}};
    const Expr address = copy.outer[0].variable * x.strides[1] + copy.inner[0].variable;
    copy.store(x, address, copy.load(x, address, 0));
    Loop loop = runs_prologue ? *task.step.prologue() : copy;
    Instruction& store = loop.code.back();
    store.slot = held_slot(task);
    store.expr = loop.outer[0].variable % v_.rows * depth_ + loop.inner[store.domain].variable;
    return loop;
  }

  // The constants are from decoders on an H100.
  double microseconds(const Task& task, const Sizes& sizes) const {
    const double processors = task.architecture.multiprocessors;
    const auto blocks = static_cast<double>(sizes(blocks_));
    const auto row_bytes = static_cast<double>(cuda::row_bytes(task.step));
    const double bytes = row_bytes * static_cast<double>(sizes(c_.columns));
    const double each = std::ceil(blocks / processors), own = each * v_.columns() * row_bytes;
    const double room =
        std::min(v_.warps > 8 ? 2 : 24.0 / v_.warps,
                 std::floor((task.architecture.shared_bytes + 1024) / (shared_bytes + 1024.0)));
    const double resident = std::min(each, room);
    const double under_way = resident * v_.warps * v_.stages * 16 * kSliceBytes;
    // What is fetched while the kernel before runs costs little, if there is room beside that.
    const double early = std::min({v_.pulls ? own * resident / each : under_way, own, 135e3}) / own;
    // What is pulled too far ahead leaves L2 before its turn.
    const double pulled = processors * resident * v_.columns() * row_bytes;
    const bool has_waves = each > 2 * resident;
    const double pulling = v_.pulls    ? 1 + 0.3 * std::max(std::log2(pulled / 36e6), 0.0)
                           : has_waves ? 1.1
                                       : 1;
    const double memory = bytes * (1 - 0.6 * early) / 3e6 * pulling;
    const double latency = (v_.pulls ? 0.5 : 0.9) * (own / under_way - 1);
    // Blocks that start early go where there is room first, and so not evenly.
    const double busiest = each + (room > each ? 0.4 : 0);
    const double issue = busiest * v_.columns() * static_cast<double>(depth_) / 120e3 *
                         (task.step.dequantizes() ? 1 : 0.7) * (1 + (v_.rows - 1) / 16.0) *
                         std::max(1.0, 9 / (resident * v_.warps));
    // Each block fetches the rows for itself.
    const double rows = std::min(each, 3 + each / 8) * (runs_prologue ? 0.25 : 0.15) *
                        (1 + static_cast<double>(v_.rows * depth_) / 8192);
    // A kernel has to leave room for those beside it.
    const double crowding =
        std::pow(static_cast<double>(shared_bytes) * resident / (bytes < 12e6 ? 110e3 : 170e3), 2);
    const double settings = (v_.release == kAtEntry ? 0 : 0.02) + (v_.is_paced == has_waves) * 0.01;
    return 1.7 + 0.5 * crowding + rows + settings +
           std::cbrt(std::pow(memory, 3) + std::pow(std::max(latency, 0.0), 3) +
                     std::pow(issue, 3));
  }

  Variant v_;
  Contraction c_;
  int64_t depth_;
  Expr blocks_;
};

bool suits(const Task& task) {
  const Step& step = task.step;
  if (step.op != Op::matmul || step.shape[0] != 1) return false;
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  if (!suits_decoding(step) || !task.architecture.multiplies(x.dtype) || x.shape[2].hint() < 64 ||
      !w.has_aligned_rows() || w.shape[2] * byte_size(w.dtype) % kAlignment != 0)
    return false;
  return !step.has_groups() ||
         task.is_constant(step.operand(Role::group_scales).slot) == task.is_constant(w.slot);
}

}  // namespace

Tactics thin_tactics(const Task& task, const Sizes& sizes) {
  if (!suits(task) || !can_fetch(task, sizes)) return {};
  const Step& step = task.step;
  const int64_t wanted = std::max<int64_t>(sizes(step.shape[1]), 1);
  if (wanted > (step.dequantizes() ? 16 : 1) * kMaxRows) return {};
  const int most = static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(wanted), kMaxRows));
  const Operand& w = step.operand(Role::w);
  const int64_t steps = ceil_div(row_bytes(step), kSliceBytes);
  Tactics tactics;
  auto propose = [&](Variant v) {
    for (Release release : {kAtEntry, kAfterWait}) {
      v.release = release;
      for (bool is_paced : {true, false}) {
        v.is_paced = is_paced;
        if (is_paced && !(task.architecture.has_wgmma && v.stages > 1)) continue;
        auto tactic = std::make_shared<ThinTactic>(task, v, sizes);
        if (tactic->shared_bytes <= task.architecture.shared_bytes) tactics.push_back(tactic);
      }
    }
  };
  // Fewer rows only if no variant has room for more.
  for (int rows = most; rows > 0 && tactics.empty(); rows /= 2) {
    for (int warps : {4, 8, 16}) {
      for (int split = 1; split <= std::min<int64_t>(warps, steps); split *= 2) {
        const int64_t own = ceil_div(steps, split);
        for (int stages : {1, 2, 3, 4, 6, 7, 8})
          for (bool pulls : {false, true})
            for (bool prologue : {false, true})
              if (stages <= own && (stages > 1 || own == 1) &&
                  (!pulls || (stages < own && task.is_constant(w.slot))) &&
                  (!prologue || step.prologue()))
                propose({rows, warps, split, stages, pulls, prologue});
      }
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
