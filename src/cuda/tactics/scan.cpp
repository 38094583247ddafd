// The tactics of kernels/scan.cuh.
#include "cuda/codegen/contraction.h"
#include "cuda/families.h"

namespace kiln::cuda {
namespace {

class ScanTactic : public Tactic {
 public:
  ScanTactic(const Task& task, int team, const Sizes& sizes)
      : team_(team), threads_(std::max(team, 128)) {
    const Shape& shape = task.step.shape;
    family = "scan";
    name = fmt::format("scan by {}", team);
    lines_ = shape[0] * shape[2];
    const int64_t rounds = ceil_div(sizes(shape[1]), 4L * team);
    const int64_t waves = ceil_div(sizes(lines_) * team, task.architecture.all_threads());
    const bool coalesced = (team == 1) == (sizes(shape[2]) >= 8);
    const Rates& r = task.architecture.rates;
    const double round = coalesced ? r.scan_round : r.scan_strided_round;
    const double smaller_first = team * 1e-4;  // Breaks ties.
    estimate = r.scan_launch + static_cast<double>(rounds * waves) * round + smaller_first;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Step& step = task.step;
    Source out(task, wide);
    out.line("using T = {};", step.dtype);
    out.line("constexpr int TEAM = {};", team_);
    out.size_function("along", step.shape[1]);
    out.size_function("after", step.shape[2]);
    out.size_function("lines", lines_);
    write_accessor(out, "x_at", step.operand(Role::x), 3);
    write_accessor(out, "result_at", step.operand(Role::result), 3);
    out.line("inline Wide<T> combine(Wide<T> x, Wide<T> y) {{ return fn::{}(x, y); }}",
             name_of(step.fn));
    out.line("inline Wide<T> identity() {{ return {}; }}",
             literal(identity_of(step.fn, compute_type(step.dtype)), step.dtype));
    Kernel kernel = out.finish("functions.cuh", "scan.cuh", threads_, smem::Scan{threads_}.bytes());
    kernel.prefers_l1 = true;
    return {kernel};
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    return {Launch(kernels[0], sizes, ceil_div(sizes(lines_), threads_ / team_),
                   kernels[0].shared_limit)};
  }

 private:
  int team_, threads_;
  Expr lines_;
};

}  // namespace

Tactics scan_tactics(const Task& task, const Sizes& sizes) {
  if (task.step.op != Op::scan) return {};
  Tactics tactics;
  for (int team : {1, 32, 512}) tactics.push_back(std::make_shared<ScanTactic>(task, team, sizes));
  return tactics;
}

}  // namespace kiln::cuda
