// The tactics of kernels/recurrence.cuh.
#include "cuda/codegen/contraction.h"
#include "cuda/families.h"
#include "cuda/tactics/recurrence_variants.h"

namespace kiln::cuda {
namespace {

using Layout = smem::Recurrence;
using smem::Exchange;

const char* name_of(Exchange exchange) {
  constexpr const char* kNames[] = {"block", "cluster", "grid"};
  return kNames[static_cast<int>(exchange)];
}

RecurrenceProblem problem_of(const Task& task) {
  return {task.step, task.step.operand(Role::w).dtype, task.step.shape, task.architecture};
}

class RecurrenceTactic : public Tactic {
 public:
  RecurrenceTactic(const Task& task, const Layout& layout, const Sizes& sizes)
      : layout_(layout),
        steps_(task.step.operand(Role::x).shape[0]),
        batch_(task.step.shape[1]),
        jobs_(task.step.shape[2] * ceil_div(batch_, Expr(layout.rows))) {
    family = "recurrence";
    likeness = fmt::format("recurrence {} of {}", name_of(layout.exchange), layout.blocks);
    name = fmt::format("{} rows {}", likeness, layout.rows);
    estimate = microseconds(task, sizes);
  }

  std::optional<double> estimate_at(const Task& task, const Sizes& sizes) const override {
    return microseconds(task, sizes);
  }

  int64_t scratch_bytes(const Task&, const Sizes& sizes) const override {
    return is_grid() ? sizes(jobs_) * sizes(steps_) * layout_.output_bytes() : 0;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    if (!is_grid()) return {main_kernel(task, wide)};
    return {blanking_kernel(task, wide), main_kernel(task, wide)};
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    int64_t teams = sizes(jobs_);
    if (is_grid()) teams = std::min(teams, teams_at_once(task));
    Launch launch(kernels.back(), sizes, teams * layout_.blocks, layout_.bytes());
    if (layout_.exchange == Exchange::cluster) launch.cluster = layout_.blocks;
    if (!is_grid()) return {launch};
    launch.is_cooperative = true;
    const int64_t blocks =
        ceil_div(scratch_bytes(task, sizes), Layout::kThreads * Layout::kPieceBytes);
    return {Launch(kernels[0], sizes,
                   std::clamp<int64_t>(blocks, 1, 8L * task.architecture.multiprocessors)),
            launch};
  }

 private:
  bool is_grid() const { return layout_.exchange == Exchange::grid; }

  int64_t teams_at_once(const Task& task) const {
    const int at_hand = task.architecture.multiprocessors_at_hand;
    if (layout_.blocks > at_hand)
      fail<PlatformError>(
          "the engine's code for a recurrent layer needs {} multiprocessors, but this GPU has {}. "
          "To rebuild it, Kiln needs NVRTC: pip install nvidia-cuda-nvrtc",
          layout_.blocks, at_hand);
    return std::min<int64_t>(problem_of(task).resident_teams(layout_), at_hand / layout_.blocks);
  }

  double microseconds(const Task& task, const Sizes& sizes) const {
    return problem_of(task).microseconds(layout_, sizes(steps_), sizes(batch_));
  }

  void write_jobs(Source& out) const {
    out.size_function("steps", steps_);
    out.size_function("jobs", jobs_);
    if (!is_grid()) return;
    out.line("inline uint4* scratch(const Args& a) {{ return reinterpret_cast<uint4*>({}); }}",
             out.pointer(out.task().scratch_slot(), DType::u8));
  }

  Kernel blanking_kernel(const Task& task, bool wide) const {
    Source out(task, wide);
    out.line("constexpr int PLACES = {};", layout_.output_bytes() / Layout::kPieceBytes);
    write_jobs(out);
    return out.finish("common.cuh", "recurrence_blank.cuh", Layout::kThreads);
  }

  Kernel main_kernel(const Task& task, bool wide) const {
    const Step& step = task.step;
    const Layout& l = layout_;
    const RecurrenceProblem problem = problem_of(task);
    Source out(task, wide);
    out.line("#include \"recurrence_layout.h\"");
    constexpr const char* kMacros[] = {"BLOCK", "CLUSTER", "GRID"};
    out.line("#define EXCHANGE_IN_{}", kMacros[static_cast<int>(l.exchange)]);
    out.line("using T = {};", step.dtype);
    out.line("using W = {};", step.operand(Role::w).dtype);
    out.line("constexpr kiln::smem::Recurrence L{{kiln::smem::Exchange::{}, {}}};",
             name_of(l.exchange),
             fmt::join(std::array{l.gates, l.element_bytes, l.blocks, l.units, l.rows, l.splits,
                                  l.held_chunks},
                       ", "));
    out.line("constexpr int UNITS = {}, DIRECTIONS = {};", problem.units, problem.directions);
    out.line("constexpr bool IS_RELU = {}, ON_TENSOR_CORES = {}, IS_QUICK = {};",
             step.cell == Cell::relu, problem.on_tensor_cores,
             problem.on_tensor_cores || l.element_bytes == 2);
    write_jobs(out);
    out.size_function("batch", batch_);
    write_accessor(out, "x_at", step.operand(Role::x), 3);
    write_accessor(out, "w_at", step.operand(Role::w), 2);
    write_accessor(out, "state_at", step.operand(Role::state), 3);
    write_accessor(out, "result_at", step.operand(Role::result), 3);
    const Operand& bias = step.operand(Role::bias);
    if (bias) write_accessor(out, "bias_at", bias, 2);
    out.line("inline float bias_of(const Args& a, int direction, int unit) {{ return {}; }}",
             bias ? "*bias_at(a, direction, unit)" : "0");
    return out.finish(l.exchange == Exchange::cluster ? "hopper.cuh" : "functions.cuh",
                      "recurrence.cuh", Layout::kThreads, l.bytes());
  }

  Layout layout_;
  Expr steps_, batch_, jobs_;
};

}  // namespace

Tactics recurrence_tactics(const Task& task, const Sizes& sizes) {
  if (task.step.op != Op::recurrence) return {};
  Tactics tactics;
  for (const Layout& layout : problem_of(task).layouts(sizes(task.step.shape[1])))
    tactics.push_back(std::make_shared<RecurrenceTactic>(task, layout, sizes));
  return tactics;
}

}  // namespace kiln::cuda
