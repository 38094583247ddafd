// The tactics of plan/summing_loop.h. The matmul becomes a batch of shorter ones, whose float32
// sums go to scratch memory. The loop adds them, and carries out the epilogue before its own work.
#include "plan/summing_loop.h"

#include "cuda/codegen/contraction.h"
#include "cuda/tactics/norms.h"
#include "plan/pattern.h"

namespace kiln::cuda {
namespace {

struct Split {
  Split(const Task& run, int handed, int64_t count) : matmul(run.step.parts[0]) {
    const Shape shape{count, matmul.shape[1], matmul.shape[2]};
    sums = {run.scratch_slot(), DType::f32, shape, dense_strides(shape)};
    loop = joined_loop(run.step.parts[1].loops[0], handed);
    shorten_matmul(count);
  }

  Operand sums;  // [part, row, column]
  Step matmul;
  Loop loop;

 private:
  void shorten_matmul(int64_t count) {
    for (Role role : {Role::x, Role::w}) {
      Operand x = matmul.operand(role);
      x.shape = {count, x.shape[1], x.shape[2] / count};
      x.strides[0] = x.shape[2];
      matmul.set_operand(role, x);
    }
    for (Role role : {Role::bias, Role::scale}) matmul.set_operand(role, {});
    matmul.dtype = DType::f32;
    matmul.shape = sums.shape;
    const Shape extents{count * sums.shape[1], sums.shape[2]};
    const Index at = axes_of(extents);
    LoopDraft epilogue(1);
    epilogue.outer = {{at[0], extents[0]}, {at[1], extents[1]}};
    epilogue.store(sums, flatten(at, extents),
                   epilogue.add({.kind = Instruction::anchor, .slot = 0}));
    matmul.loops = {epilogue};
  }

  // The matmul's result at the loop's point, before its epilogue.
  int add_parts(LoopDraft& to) const {
    const Expr row = to.outer[0].variable, column = to.inner[0].variable;
    auto apply = [&](Fn fn, int a, int b) {
      return to.add({.kind = Instruction::map, .fn = fn, .in = {a, b}, .domain = 0});
    };
    auto part = [&](int64_t k) { return to.load(sums, dot({k, row, column}, sums.strides), 0); };
    int sum = part(0);
    for (int64_t k = 1; k < sums.shape[0].hint(); k++) sum = apply(Fn::add, sum, part(k));
    for (auto [fn, role] : {std::pair{Fn::mul, Role::scale}, {Fn::add, Role::bias}})
      if (const Operand& x = matmul.operand(role))
        sum = apply(fn, sum, to.load(x, column * x.strides[0], 0));
    return sum;
  }

  Loop joined_loop(const Loop& original, int handed) const {
    LoopDraft both(1);
    both.outer = original.outer;
    both.inner = original.inner;
    const Loop& epilogue = matmul.loops[0];
    Substitution point{{epilogue.outer[1].variable, both.inner[0].variable}};
    if (const Expr row = epilogue.outer[0].variable; row.atom())
      point.emplace_back(row, both.outer[0].variable);
    std::vector<int> moved_to;
    auto moved = [&](Instruction x) {
      for (int& operand : x.in) operand = moved_to[operand];
      if (x.guard != kNone) x.guard = moved_to[x.guard];
      return x;
    };
    for (const Instruction& each : epilogue.code) {
      Instruction x = moved(each);
      x.expr = substitute(x.expr, point);
      x.domain = 0;
      moved_to.push_back(x.kind == Instruction::anchor ? add_parts(both) : both.add(x));
    }
    const Instruction& load = original.code[handed];
    const int value = moved_to[epilogue.code[stored_matrix(epilogue, load.slot)->store].in[0]];
    const int rounded =
        both.add({.kind = Instruction::cast, .dtype = load.dtype, .in = {value}, .domain = 0});
    moved_to.clear();
    for (const Instruction& x : original.code)
      moved_to.push_back(&x == &load ? rounded : both.add(moved(x)));
    return both;
  }
};

class SummingTactic : public Tactic {
 public:
  SummingTactic(std::shared_ptr<const Split> split, std::shared_ptr<const Tactic> matmul,
                Sizes sizes)
      : split_(std::move(split)), matmul_(std::move(matmul)), typical_(std::move(sizes)) {
    family = "norm";
    const std::string start = fmt::format("norm adds {} parts of ", split_->sums.shape[0]);
    code = start + matmul_->code_name();
    name = start + matmul_->name;
    parts_served = 2;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    return joined(matmul_->generate(task_of(split_->matmul, task), wide),
                  {loop(task, wide).kernel});
  }
  bool accepts(const Task& task, const Sizes& sizes) const override {
    return matmul_->accepts(task_of(split_->matmul, task), sizes);
  }
  int64_t scratch_bytes(const Task&, const Sizes& sizes) const override {
    return 4 * sizes(numel(split_->sums.shape));
  }
  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    std::vector<Launch> all = matmul_->launches(task_of(split_->matmul, task), kernels, sizes);
    all.emplace_back(kernels.back(), sizes, sizes(loop(task, false).blocks),
                     kernels.back().shared_limit);
    all.back().control.fault_code = fault_code(1) - fault_code(0);
    return all;
  }

 private:
  LoopKernel loop(const Task& task, bool wide) const {
    return generate_loops(task, {&split_->loop, 1}, typical_, wide);
  }

  std::shared_ptr<const Split> split_;
  std::shared_ptr<const Tactic> matmul_;
  Sizes typical_;
};

}  // namespace

Tactics summing_loop_tactics(const Task& task, const Sizes& sizes) {
  constexpr int64_t kSlice = 64, kLeastDepth = 512;
  constexpr int kKernels = 3;  // For each number of parts.
  const std::optional<int> handed = match_summing_loop(task.step.parts);
  if (!handed || !task.architecture.has_wgmma || sizes(task.step.parts[0].work()) == 0) return {};
  const int64_t depth = task.step.parts[0].operand(Role::x).shape[2].hint();
  const Rates& r = task.architecture.rates;
  Tactics tactics;
  for (int64_t count : {2, 3, 4, 6, 8}) {
    if (depth % (count * kSlice) != 0 || depth / count < kLeastDepth) continue;
    const auto split = std::make_shared<const Split>(task, *handed, count);
    const auto bytes = static_cast<double>(4 * sizes(numel(split->sums.shape)));
    const std::vector<Carrier> own = carriers_for(task_of(split->matmul, task), sizes);
    if (own.empty()) continue;
    for (const auto& matmul :
         best_tactics(mapped(own, std::mem_fn(&Carrier::tactic)), kKernels, task.architecture)) {
      const auto tactic = std::make_shared<SummingTactic>(split, matmul, sizes);
      tactic->estimate = matmul->estimate + r.loops_launch + bytes / r.loops_bandwidth;
      tactic->is_easy_to_rank = true;  // They differ less than compiling them costs.
      tactics.push_back(tactic);
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
