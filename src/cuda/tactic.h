// A tactic is one way to carry out a step.
#pragma once

#include "cuda/architecture.h"
#include "cuda/launch.h"

namespace kiln::cuda {

struct SideJob;

// A step, with all else that its code may depend on. Steps with equal keys share their tactics.
struct Task {
  enum SlotRole : uint8_t {
    kTemporary,
    kConstant,  // Nothing in the launch writes it, so it may be read before the dependency wait.
    kMoving,    // An input or output, whose address may change from call to call.
  };
  const Step& step;
  std::vector<SlotRole> roles;  // By slot.
  const Architecture& architecture;
  std::span<const std::string> library_dirs;
  const SideJob* side_job = nullptr;  // Only from a tactic for a run. See side_job.h.

  // The slot after the step's own, which holds a tactic's scratch memory.
  int scratch_slot() const { return static_cast<int>(roles.size()); }
  bool is_constant(int slot) const { return slot < scratch_slot() && roles[slot] == kConstant; }
  std::string key() const {
    return fmt::format("{}roles {}\n", step.text(),
                       fmt::join(mapped(roles, [](SlotRole r) { return int{r}; }), ""));
  }
};

class Tactic {
 public:
  virtual ~Tactic() = default;

  std::string family;  // Its name in families.h.
  // Begins with the family, and differs from that of the task's other tactics. Tuning caches and
  // engine files store it.
  std::string name;
  std::string code;      // If set, tactics with the same `code` compile to the same kernels.
  std::string likeness;  // If set, tactics with the same `likeness` are apt to be equally fast.
  double estimate = 0;   // Microseconds, at the sizes that it was proposed for.

  // What the catalog and the tuner need to know of it.
  bool runs_prologue = false;  // Otherwise a step's prologue gets a kernel of its own.
  bool is_vendor = false;      // It needs a library, which may be missing or may decline the work.
  // It is seldom slower than a library, so a short search need not open one.
  bool rivals_libraries = false;
  // If its estimate is the best, timing gains little, so a short search tries only two kernels.
  bool is_easy_to_rank = false;
  // It runs beside the kernels of the steps around it, so its time depends on their tactics.
  bool depends_on_neighbours = false;
  // For a matmul of few rows, it may beat a tactic that `depends_on_neighbours`, or is one.
  bool suits_few_rows = false;
  // For a run of steps: how many of them it carries out, from the first on. The others keep their
  // own tactics. A family leaves their time out of its `estimate`.
  int parts_served = 0;

  const std::string& code_name() const { return code.empty() ? name : code; }

  // `wide` asks for 64-bit index arithmetic.
  virtual std::vector<Kernel> generate(const Task& task, bool wide) const = 0;
  // Whether it also serves sizes other than those that it was proposed for.
  virtual bool accepts(const Task& /*task*/, const Sizes& /*sizes*/) const { return true; }
  // Like `estimate`, for other sizes. Not all can tell.
  virtual std::optional<double> estimate_at(const Task& /*task*/, const Sizes& /*sizes*/) const {
    return std::nullopt;
  }
  virtual int64_t scratch_bytes(const Task& /*task*/, const Sizes& /*sizes*/) const { return 0; }
  // `kernels` are those of `generate`, loaded. The step's work is not 0. A vendor call is captured
  // once, so it must not touch a moving slot. Throws Unsupported if a library declines the work.
  virtual std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                                       const Sizes& sizes) const = 0;
};

using Tactics = std::vector<std::shared_ptr<const Tactic>>;

inline bool any_depends_on_neighbours(const Tactics& tactics) {
  return std::ranges::any_of(tactics, std::mem_fn(&Tactic::depends_on_neighbours));
}

// Microseconds that order the tactics which a cost model cannot tell apart.
inline constexpr double kTieBreak = 0.01;

using Family = Tactics (*)(const Task&, const Sizes&);

// For a step with quantized weights: the tactics of a family that takes only plain weights.
Tactics after_unpacking(const Task& task, const Sizes& sizes, Family family);

// Gives a kernel for the step's prologue to each tactic that does not run it itself.
void add_prologues(const Task& task, const Sizes& sizes, Tactics& tactics);

// For tactics that end with a loop of their own making. It may use the scratch slot.
// `sizes` only guides the choice of threads.
struct LoopKernel {
  Kernel kernel;
  Expr blocks;
};
LoopKernel generate_loops(const Task& task, std::span<const Loop> loops, const Sizes& sizes,
                          bool wide);

}  // namespace kiln::cuda
