// The tactics of kernels/thin.cuh.
#include <bit>

#include "cuda/codegen/contraction.h"
#include "cuda/codegen/loops.h"
#include "cuda/families.h"
#include "cuda/tactics/tensor_view.h"
#include "ir/packed_weights.h"

namespace kiln::cuda {
namespace {

constexpr int kMaxRows = 16, kLoadsAhead = 8;

// The constants of kernels/thin.cuh, and how it is launched.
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
  return !task.architecture.has_tma() || (view.is_valid() && !view.repeats());
}

class ThinTactic : public Tactic {
 public:
  ThinTactic(const Task& task, const Variant& v, const Sizes& sizes)
      : v_(v), c_(task.step), depth_(c_.depth.hint()) {
    family = "thin";
    rivals_libraries = depends_on_neighbours = suits_few_rows = true;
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
    const bool by_tma = task.architecture.has_tma();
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
    if (task.architecture.has_tma())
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

  // How the blocks lie on a multiprocessor.
  struct Occupancy {
    double blocks;    // That it runs in all.
    double room;      // That would fit on it at once.
    double resident;  // That it has at once.

    bool has_waves() const { return blocks > 2 * resident; }
  };

  Occupancy occupancy(const Architecture& gpu, const Sizes& sizes) const {
    const double blocks = std::ceil(static_cast<double>(sizes(blocks_)) / gpu.multiprocessors);
    const double by_registers = v_.warps > 8 ? 2 : 24.0 / v_.warps;
    // The system keeps a kibibyte for each block.
    const double by_shared_memory =
        std::floor((gpu.shared_bytes + 1024) / (static_cast<double>(shared_bytes) + 1024));
    const double room = std::min(by_registers, by_shared_memory);
    return {blocks, room, std::min(blocks, room)};
  }

  // The time to bring the weights in, as the bandwidth of memory limits it and as its latency does.
  std::pair<double, double> fetch_times(const Task& task, const Occupancy& o, double bytes) const {
    const Rates& r = task.architecture.rates;
    const auto column_bytes = static_cast<double>(row_bytes(task.step));
    // These three are bytes of one multiprocessor.
    const double own = o.blocks * v_.columns() * column_bytes;
    const double under_way = o.resident * v_.warps * v_.stages * 16 * kSliceBytes;
    const double asked_early = v_.pulls ? own * o.resident / o.blocks : under_way;
    // What is fetched while the kernel before runs costs little, if there is room beside that.
    const double early = std::min({asked_early, own, r.thin_early_limit}) / own;
    double slowdown = o.has_waves() ? r.thin_late_waves : 1;
    if (v_.pulls) {  // What is prefetched too far ahead leaves L2 before its turn.
      const double pulled =
          task.architecture.multiprocessors * o.resident * v_.columns() * column_bytes;
      slowdown = 1 + r.thin_eviction * std::max(std::log2(pulled / r.thin_l2_room), 0.0);
    }
    const double refills = std::max(own / under_way - 1, 0.0);
    return {bytes * (1 - r.thin_early_saving * early) / r.thin_bandwidth * slowdown,
            (v_.pulls ? r.thin_prefetched_refill : r.thin_refill) * refills};
  }

  double issue_time(const Task& task, const Occupancy& o) const {
    const Rates& r = task.architecture.rates;
    // Blocks that start early go where there is room first, and so not evenly.
    const double busiest = o.blocks + (o.room > o.blocks ? r.thin_imbalance : 0);
    const double weights = busiest * v_.columns() * static_cast<double>(depth_);
    const double by_type = task.step.dequantizes() ? 1 : r.thin_plain_weights;
    const double by_rows = 1 + (v_.rows - 1) / r.thin_rows_to_double;
    const double by_warps = std::max(1.0, r.thin_warps_to_fill / (o.resident * v_.warps));
    return weights / r.thin_issue * by_type * by_rows * by_warps;
  }

  // Each block fetches the rows of x for itself. After the first few, that mostly overlaps.
  double rows_time(const Rates& r, const Occupancy& o) const {
    const double exposed = std::min(o.blocks, 3 + o.blocks / 8);
    return exposed * (runs_prologue ? r.thin_prologue : r.thin_copy) *
           (1 + static_cast<double>(v_.rows * depth_) / r.thin_x_to_double);
  }

  double microseconds(const Task& task, const Sizes& sizes) const {
    const Rates& r = task.architecture.rates;
    const Occupancy o = occupancy(task.architecture, sizes);
    const auto bytes = static_cast<double>(row_bytes(task.step) * sizes(c_.columns));
    const auto [memory, latency] = fetch_times(task, o, bytes);
    const double limits =
        std::cbrt(std::pow(memory, 3) + std::pow(latency, 3) + std::pow(issue_time(task, o), 3));
    // A kernel has to leave shared memory for those beside it.
    const double fair = bytes < r.thin_large_matrix ? r.thin_small_room : r.thin_large_room;
    const double crowding = std::pow(static_cast<double>(shared_bytes) * o.resident / fair, 2);
    const double settings =
        (v_.release == kAtEntry ? 0 : 2 * kTieBreak) + (v_.is_paced == o.has_waves()) * kTieBreak;
    return r.thin_launch + r.thin_crowding * crowding + rows_time(r, o) + settings + limits;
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

bool makes_sense(const Variant& v, const Task& task, int64_t steps) {
  if (v.stages > steps || (v.stages == 1 && steps > 1)) return false;
  // A prefetch is for weights that have no stage yet, and that no kernel is still writing.
  const bool can_pull = v.stages < steps && task.is_constant(task.step.operand(Role::w).slot);
  return (can_pull || !v.pulls) && (task.step.prologue() || !v.runs_prologue);
}

std::vector<Variant> variants_for(const Task& task, int rows) {
  const int64_t slices = ceil_div(row_bytes(task.step), kSliceBytes);
  std::vector<Variant> variants;
  for (int warps : {4, 8, 16}) {
    for (int split = 1; split <= std::min<int64_t>(warps, slices); split *= 2) {
      for (int stages : {1, 2, 3, 4, 6, 7, 8}) {
        Variant v{.rows = rows, .warps = warps, .split = split, .stages = stages};
        for (bool pulls : {false, true}) {
          for (bool runs_prologue : {false, true}) {
            v.pulls = pulls;
            v.runs_prologue = runs_prologue;
            if (makes_sense(v, task, ceil_div(slices, split))) variants.push_back(v);
          }
        }
      }
    }
  }
  return variants;
}

// Adds a tactic for each way to launch the variant's kernel.
void add_settings(const Task& task, Variant v, const Sizes& sizes, Tactics& to) {
  const bool can_pace = task.architecture.has_tma() && v.stages > 1;
  for (Release release : {kAtEntry, kAfterWait}) {
    for (bool is_paced : {true, false}) {
      if (is_paced && !can_pace) continue;
      v.release = release;
      v.is_paced = is_paced;
      auto tactic = std::make_shared<ThinTactic>(task, v, sizes);
      if (tactic->shared_bytes <= task.architecture.shared_bytes) to.push_back(std::move(tactic));
    }
  }
}

}  // namespace

Tactics thin_tactics(const Task& task, const Sizes& sizes) {
  if (!suits(task) || !can_fetch(task, sizes)) return {};
  const int64_t wanted = std::max<int64_t>(sizes(task.step.shape[1]), 1);
  if (wanted > (task.step.dequantizes() ? 16 : 1) * kMaxRows) return {};
  const int most = static_cast<int>(std::min<uint64_t>(std::bit_ceil<uint64_t>(wanted), kMaxRows));
  Tactics tactics;
  // Fewer rows only if no variant has room for more.
  for (int rows = most; rows > 0 && tactics.empty(); rows /= 2)
    for (const Variant& v : variants_for(task, rows)) add_settings(task, v, sizes, tactics);
  return tactics;
}

}  // namespace kiln::cuda
