// A layer or RMS norm as side jobs of the matmuls around it: see plan/row_norm.h, and the kernels
// row_sums.cuh and row_factors.cuh.
#include "plan/row_norm.h"

#include "cuda/codegen/contraction.h"
#include "cuda/tactics/norms.h"
#include "plan/faults.h"

namespace kiln::cuda {
namespace {

// The two matmuls as they are without the norm between them. Scratch memory holds x gamma, and then
// the sums of the rows.
struct Problem {
  Problem(const Task& run, const RowNorm& norm)
      : norm(norm), first(run.step.parts.front()), second(run.step.parts.back()) {
    const RowNorm::Prepared at = norm.prepared();
    auto prepared = [&](Expr offset, int64_t size) {
      return Operand{run.scratch_slot() - 1, DType::f32, {size}, {1}, offset};
    };
    scaled_gamma = norm.scales_gamma() ? prepared(at.scaled_gamma, norm.depth) : norm.gamma;
    if (norm.scales_gamma()) limits = prepared(at.limits, 2);
    copies = bool(run.step.parts[1].operand(Role::result));

    const Operand scaled{run.scratch_slot(), norm.x.dtype, first.shape, {0, norm.depth, 1}};
    store_scaled(scaled);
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
  Operand scaled_gamma, limits;
  bool copies;  // Whether the second matmul stores the norm's result.

 private:
  void store_scaled(const Operand& to) {
    LoopDraft loop(1);
    static_cast<Loop&>(loop) = first.loops[0];
    const Expr row = loop.outer[0].variable, column = loop.outer[1].variable;
    int value = loop.code[norm.store].in[0];
    if (scaled_gamma) {
      const int gamma = loop.load(scaled_gamma, column);
      value = loop.add({.kind = Instruction::map, .fn = Fn::mul, .in = {value, gamma}});
    }
    loop.store(to, row * norm.depth + column, value);
    first.loops[0] = loop;
  }
};

// Defines a struct that loads 8 elements of a vector. All are `missing` if there is none.
void write_vector(Source& out, std::string_view name, const Operand& x, double missing) {
  out.line("struct {} {{", name);
  if (x) {
    out.line("Pack<{}, 8> values;", x.dtype);
    const std::string at =
        fmt::format("{} + ({} + k)", out.pointer(x.slot, x.dtype), out.index(x.offset));
    out.line("static void prefetch(const Args& a, Index k) {{ prefetch_to_l2({}); }}", at);
    out.line("void load(const Args& a, Index k) {{ values.load<16>({}); }}", at);
  } else {
    out.line("static void prefetch(const Args&, Index) {{}}");
    out.line("void load(const Args&, Index) {{}}");
  }
  out.line("float operator()(int l) const {{ return {}; }}",
           x ? "values[l]" : literal(missing, DType::f32));
  out.line("}};");
}

void write_factors(Source& out, const Problem& p) {
  const RowNorm& norm = p.norm;
  out.line("constexpr bool CENTRES = {}, COPIES = {}, SCALES_GAMMA = {};", norm.centres, p.copies,
           norm.scales_gamma());
  out.line("constexpr float EPSILON = {};", literal(norm.epsilon, DType::f32));
  write_accessor(out, "x_at", norm.x, 2);
  write_accessor(out, "w_at", p.second.operand(Role::w), 3);
  write_accessor(out, "result_at", norm.result, 2);
  write_vector(out, "Gamma", norm.gamma, 1);
  write_vector(out, "Beta", norm.beta, 0);
  write_vector(out, "ScaledGamma", p.scaled_gamma, 1);
  if (p.limits) write_accessor(out, "limit_at", p.limits, 1);
  out.line("inline float gamma_unit(const Args& a) {{ return {}; }}",
           p.limits ? "*limit_at(a, 0)" : "1");
  out.line("inline float least_mean_square(const Args& a) {{ return {}; }}",
           p.limits ? "*limit_at(a, 1)" : "0");
}

int64_t parts_of(const Problem& p, const Carrier& first) {
  return ceil_div(p.norm.depth, first.tiling.span);
}

class BetweenTactic : public Composite {
 public:
  BetweenTactic(const Task& task, std::shared_ptr<const Problem> problem, const Carrier& first,
                const Carrier& second, double side_jobs)
      : p_(std::move(problem)), parts_(parts_of(*p_, first)) {
    family = "norm";
    code = fmt::format("norm between {} and {}", first.tactic->code_name(),
                       second.tactic->code_name());
    name = code + first.settings() + second.settings();
    parts_served = static_cast<int>(task.step.parts.size());
    reused.resize(parts_served);
    reused.front() = first.tactic;
    reused.back() = second.tactic;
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
    for (Launch& launch : later)
      launch.control.fault_code = fault_code(parts_served - 1) - fault_code(0);
    return joined(first().launches(task_of(p_->first, task), kernels, sizes), later);
  }

 private:
  const Tactic& first() const { return *reused.front(); }
  const Tactic& second() const { return *reused.back(); }

  void write_sums(Source& out) const {
    out.line("constexpr int PARTS = {};", parts_);
    write_accessor(out, "sums_at", p_->sums(parts_), 2);
  }
  SideJob sums_job() const {
    return {.file = "row_sums.cuh",
            .watched = p_->norm.store,
            .registers = 8,
            .write = [this](Source& out) { write_sums(out); }};
  }
  SideJob factors_job() const {
    return {.file = "row_factors.cuh", .registers = 16, .write = [this](Source& out) {
              write_sums(out);
              write_factors(out, *p_);
            }};
  }

  std::shared_ptr<const Problem> p_;
  int64_t parts_;  // Of each row's sums.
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
  const double copied = p.copies ? 4 * static_cast<double>(sizes(numel(p.norm.x.shape))) : 0;
  return epilogue_time(task_of(p.first, task), sizes, kFirstInstructions) +
         epilogue_time(task_of(p.second, task), sizes, kSecondInstructions) +
         copied / task.architecture.rates.loops_bandwidth;
}

}  // namespace

Tactics row_norm_tactics(const Task& task, const Sizes& sizes) {
  // A thread of a swapped tile has two rows of each fragment, and adds up sums for them all.
  constexpr int kMostRows = 18;
  constexpr size_t kLikelyKernels = 8, kMostKernels = 48;
  const std::optional<RowNorm> norm = match_row_norm(task.step.parts);
  if (!norm || !task.architecture.has_wgmma || sizes(task.step.parts[0].work()) == 0) return {};
  const auto p = std::make_shared<const Problem>(task, *norm);
  std::vector<Carrier> firsts = carriers_for(task_of(p->first, task), sizes);
  std::vector<Carrier> seconds = carriers_for(task_of(p->second, task), sizes);
  std::erase_if(seconds, [](const Carrier& x) { return x.tiling.thread_rows > kMostRows; });
  for (auto* carriers : {&firsts, &seconds}) carriers->resize(count_of_best(*carriers, kMostKernels));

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
