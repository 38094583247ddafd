// A layer or RMS norm as side jobs of the matmuls around it: see plan/row_norm.h, and the kernels
// row_sums.cuh and row_factors.cuh.
#include "plan/row_norm.h"

#include "cuda/codegen/contraction.h"
#include "cuda/tactics/norms.h"
#include "plan/faults.h"

namespace kiln::cuda {
namespace {

// The two matmuls without the norm between them. Scratch memory holds x gamma, and then
// the sums of the rows.
struct Problem {
  Problem(const Task& run, const RowNorm& norm)
      : norm(norm), first(run.step.parts.front()), second(run.step.parts.back()) {
    const RowNorm::Prepared at = norm.prepared();
    auto prepared = [&](Expr offset, int64_t size) {
      return Operand{run.scratch_slot() - 1, DType::f32, {size}, {1}, offset};
    };
    if (norm.scales_gamma()) limits = prepared(at.limits, 2);

    const Operand scaled{run.scratch_slot(), norm.x.dtype, first.shape, {0, norm.depth, 1}};
    plain_bias = second.operand(Role::bias);
    second.loops.resize(1);
    second.set_operand(Role::x, scaled);
    if (!norm.has_column_terms()) return;
    second.set_operand(Role::scale, prepared(at.gamma_products, norm.columns));
    second.set_operand(Role::bias, prepared(at.bias, norm.columns));
  }

  Expr rows() const { return first.shape[1]; }
  // [part, row, 2]
  Operand sums(int64_t parts) const {
    const Shape shape{parts, ceil_div(rows(), Expr(2)) * 2, 2};
    return {second.operand(Role::x).slot, DType::f32, shape, dense_strides(shape),
            rows() * (norm.depth / 2)};
  }

  RowNorm norm;
  Step first, second;
  Operand limits, plain_bias;
};

// Defines a struct that loads 8 elements of a vector. All are `missing` if there is none.
void write_vector(Source& out, std::string_view name, const Operand& x, const char* missing) {
  out.line("struct {} {{", name);
  if (x) {
    out.line("Pack<{}, 8> values;", x.dtype);
    out.line("void load(const Args& a, Index k) {{ values.load<16>({} + ({} + k)); }}",
             out.pointer(x.slot, x.dtype), out.index(x.offset));
  } else {
    out.line("void load(const Args&, Index) {{}}");
  }
  out.line("float operator()(int l) const {{ return {}; }}", x ? "values[l]" : missing);
  out.line("}};");
}

// What both kernels need.
void write_shared(Source& out, const Problem& p, int64_t parts) {
  out.line("constexpr int PARTS = {};", parts);
  write_accessor(out, "sums_at", p.sums(parts), 2);
  write_vector(out, "Gamma", p.norm.gamma, "1");
  out.line("constexpr bool SCALES_GAMMA = {};", p.norm.scales_gamma());
  if (p.limits) write_accessor(out, "limit_at", p.limits, 1);
  out.line("inline float gamma_unit(const Args& a) {{ return {}; }}",
           p.limits ? "*limit_at(a, 0)" : "1");
}

void write_first(Source& out, const Problem& p) {
  const Operand& x = p.second.operand(Role::x);
  write_accessor(out, "scaled_at", {x.slot, x.dtype, p.norm.x.shape, {p.norm.depth, 1}}, 2);
}

void write_second(Source& out, const Problem& p) {
  const RowNorm& norm = p.norm;
  out.line("constexpr bool CENTRES = {};", norm.centres);
  out.line("constexpr float EPSILON = {};", literal(norm.epsilon, DType::f32));
  write_accessor(out, "x_at", norm.x, 2);
  write_accessor(out, "w_at", p.second.operand(Role::w), 3);
  write_vector(out, "Beta", norm.beta, "0");
  if (p.plain_bias) write_accessor(out, "plain_bias_at", p.plain_bias, 1);
  out.line("inline float plain_bias(const Args& a, Index column) {{ return {}; }}",
           p.plain_bias ? "*plain_bias_at(a, column)" : "0");
  out.line("inline float least_mean_square(const Args& a) {{ return {}; }}",
           p.limits ? "*limit_at(a, 1)" : "0");
}

int64_t parts_of(const Problem& p, const Carrier& first) {
  return ceil_div(p.norm.depth, first.tiling.span);
}

// That the side jobs hold: sums and gamma in the first, and rows' factors in the second.
int registers_of_first(const Carrier& first) { return 8 + 4 * first.tiling.column_sets; }
constexpr int kSecondRegisters = 12;

class BetweenTactic : public Composite {
 public:
  BetweenTactic(const Task& task, std::shared_ptr<const Problem> problem, const Carrier& first,
                const Carrier& second, double side_jobs)
      : p_(std::move(problem)),
        parts_(parts_of(*p_, first)),
        first_registers_(registers_of_first(first)) {
    family = "norm";
    code = fmt::format("norm between {} and {}", first.tactic->code_name(),
                       second.tactic->code_name());
    name = code + first.settings() + second.settings();
    parts_served = 2;
    reused = {first.tactic, second.tactic};
    // A warp adds up the parts of its rows before it multiplies.
    constexpr double kCyclesForEachLoad = 4;
    const auto loads = static_cast<double>(parts_ * second.tiling.thread_rows) / 4;
    estimate = first.tactic->estimate + second.tactic->estimate + side_jobs +
               loads * kCyclesForEachLoad / task.architecture.rates.clock;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const SideJob sums = sums_job(), factors = factors_job();
    return joined(first().generate(task_of(p_->first, task, &sums), wide),
                  second().generate(task_of(p_->second, task, &factors), wide));
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    return first().accepts(task_of(p_->first, task), sizes) &&
           second().accepts(task_of(p_->second, task), sizes);
  }

  int64_t scratch_bytes(const Task&, const Sizes& sizes) const override {
    const Operand sums = p_->sums(parts_);
    return 4 * sizes(sums.offset + numel(sums.shape));
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    std::vector<Launch> later =
        second().launches(task_of(p_->second, task), kernels.subspan(1), sizes);
    for (Launch& launch : later) launch.control.fault_code = fault_code(1) - fault_code(0);
    return joined(first().launches(task_of(p_->first, task), kernels, sizes), later);
  }

 private:
  const Tactic& first() const { return *reused.front(); }
  const Tactic& second() const { return *reused.back(); }

  SideJob sums_job() const {
    auto write = [this](Source& out) {
      write_shared(out, *p_, parts_);
      write_first(out, *p_);
    };
    return {"row_sums.cuh", p_->norm.store, false, first_registers_, write};
  }
  SideJob factors_job() const {
    auto write = [this](Source& out) {
      write_shared(out, *p_, parts_);
      write_second(out, *p_);
    };
    return {"row_factors.cuh", kNone, false, kSecondRegisters, write};
  }

  std::shared_ptr<const Problem> p_;
  int64_t parts_;  // Of each row's sums.
  int first_registers_;
};

// How many of these, from the first on, have the best `kernels` kernels.
size_t count_of_best(const std::vector<Carrier>& carriers, size_t kernels) {
  std::set<std::string> seen;
  size_t count = 0;
  for (; count < carriers.size(); count++) {
    seen.insert(carriers[count].tactic->code_name());
    if (seen.size() > kernels) break;
  }
  return count;
}

// What the side jobs add to both kernels, in microseconds.
double time_of_side_jobs(const Task& task, const Problem& p, const Sizes& sizes) {
  constexpr double kFirstInstructions = 3, kSecondInstructions = 2;  // For each result.
  return epilogue_time(task_of(p.first, task), sizes, kFirstInstructions) +
         epilogue_time(task_of(p.second, task), sizes, kSecondInstructions);
}

}  // namespace

Tactics row_norm_tactics(const Task& task, const Sizes& sizes) {
  // A thread of a swapped tile has two rows of each fragment, and adds up sums for them all.
  constexpr int kMostRows = 4;
  constexpr size_t kLikelyKernels = 8, kMostKernels = 48;
  const std::optional<RowNorm> norm = match_row_norm(task.step.parts);
  if (!norm || !task.architecture.has_wgmma || sizes(task.step.parts[0].work()) == 0) return {};
  const auto p = std::make_shared<const Problem>(task, *norm);
  std::vector<Carrier> firsts = carriers_for(task_of(p->first, task), sizes);
  std::vector<Carrier> seconds = carriers_for(task_of(p->second, task), sizes);
  std::erase_if(seconds, [](const Carrier& x) {
    return x.tiling.thread_rows > kMostRows || x.tiling.spare_registers < kSecondRegisters;
  });
  std::erase_if(firsts,
                [](const Carrier& x) { return x.tiling.spare_registers < registers_of_first(x); });
  for (auto* carriers : {&firsts, &seconds})
    carriers->resize(count_of_best(*carriers, kMostKernels));

  // All pairs would be too many. These are the pairs of those that a tuner is likely to choose for
  // the single steps, and each other one with the best for the other step.
  const size_t likely_firsts = count_of_best(firsts, kLikelyKernels);
  const size_t likely_seconds = count_of_best(seconds, kLikelyKernels);
  const double side_jobs = time_of_side_jobs(task, *p, sizes);
  Tactics tactics;
  for (size_t i = 0; i < firsts.size(); i++) {
    const size_t partners = i == 0 ? seconds.size() : i < likely_firsts ? likely_seconds : 1;
    for (size_t j = 0; j < std::min(partners, seconds.size()); j++)
      tactics.push_back(std::make_shared<BetweenTactic>(task, p, firsts[i], seconds[j], side_jobs));
  }
  return tactics;
}

}  // namespace kiln::cuda
