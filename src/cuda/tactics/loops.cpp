// Chooses how loops are dealt to threads.
#include "cuda/codegen/loops.h"

#include <bit>

#include "cuda/codegen/body.h"
#include "cuda/codegen/dots.h"
#include "cuda/codegen/repeats.h"
#include "cuda/codegen/windows.h"
#include "cuda/families.h"

namespace kiln::cuda {
namespace {

struct Style {
  int vectors = 0;  // Of an inner dimension, for each thread. 0 chooses by the amount of work.
  bool other_direction = false, other_cache = false;
  int width = 8;
  int run = 1;      // Windows for each thread.
  int repeats = 1;  // Vectors of a pointwise loop for each thread, or rows for each team.
  bool transposes = false;
  bool shares_loads = false;

  bool rewrites() const { return transposes || repeats > 1 || shares_loads; }
};

struct Schedule {
  std::vector<Loop> loops;
  std::vector<Mapping> mappings;
  int threads = 256, run = 1;
  Expr line = 1;  // As in WindowRun.
  bool prefers_l1 = false, backwards = false;
  std::string form;  // For the name, if the loop was rewritten.
};

int64_t power_of_two_above(int64_t n) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(std::max<int64_t>(n, 1))));
}

int64_t inner_length(const Loop& loop, const Sizes& sizes) {
  int64_t length = 1;
  for (const Dimension& d : loop.inner) length = std::max(length, sizes(d.extent));
  return length;
}

bool accesses_memory(const Instruction& x) {
  return x.kind == Instruction::load || x.kind == Instruction::store;
}

double bytes_moved(const Task& task, std::span<const Loop> loops, const Sizes& sizes) {
  double bytes = 0;
  for (const Loop& loop : loops) {
    for (const Instruction& x : loop.code) {
      if (!accesses_memory(x) || task.is_constant(x.slot)) continue;
      const Expr length = x.domain == kNone ? 1 : loop.inner[x.domain].extent;
      bytes += static_cast<double>(sizes(loop.outer[0].extent * length * loop.copies) *
                                   byte_size(x.dtype));
    }
  }
  return bytes;
}

// Whether neighbours in memory lie along the inner dimension rather than the outer one.
bool runs_along_rows(const Task& task, const Loop& loop, const Sizes& sizes) {
  auto is_dense = [](Expr address, Expr variable) {
    return variable.atom() && substitute(address, {{variable, 1}}).hint() - address.hint() == 1;
  };
  int inner = 0, outer = 0;
  for (const Instruction& x : loop.code) {
    if (!accesses_memory(x) || x.domain == kNone) continue;
    const int weight = task.is_constant(x.slot) ? 1 : 4;
    inner += weight * is_dense(x.expr, loop.inner[x.domain].variable);
    outer += weight * is_dense(x.expr, loop.outer[0].variable);
  }
  const int64_t length = inner_length(loop, sizes);
  return inner > outer ? length >= 16 : outer == 0 && length >= 64;
}

// Enough lanes for 16 bytes of the narrowest type, unless no access gains from them.
int width_for(const Loop& loop, Mapping mapping) {
  const VectorLoop vectors(loop, widths_of(loop, mapping));
  int width = 1;
  for (int i = 0; i < loop.code.size(); i++) {
    const Instruction& x = loop.code[i];
    if (vectors.vector_bytes(i)) width = std::max(width, 16 / byte_size(x.dtype));
    if (x.kind == Instruction::reduce && !mapping.along_rows && byte_size(x.dtype) == 8)
      mapping.width = std::min(mapping.width, 4);
  }
  return std::min(width, mapping.width);
}

// Whether more of the loop's accesses are vectors with 4 lanes than with 8, as in rows of 180.
bool is_better_narrow(const Task& task, const Loop& loop, const Sizes& sizes) {
  auto vectors_with = [&](int width) {
    const Mapping m{!loop.inner.empty() && runs_along_rows(task, loop, sizes), width};
    const VectorLoop vectors(loop, widths_of(loop, m));
    int count = 0;
    for (int i = 0; i < loop.code.size(); i++)
      count += vectors.vector_bytes(i) && !task.is_constant(loop.code[i].slot);
    return count;
  };
  return vectors_with(4) > vectors_with(8);
}

// The loop in the form that the style asks for, if it has one, and that form's name.
std::pair<std::optional<Loop>, std::string> rewritten(const Loop& loop, Style style) {
  if (style.transposes) return {transposed(loop), " transposed"};
  if (style.shares_loads) return {with_shared_loads(loop), " of 4 that share loads"};
  return {repeated(loop, style.repeats),
          fmt::format(" of {} {}", style.repeats, loop.inner.empty() ? "vectors" : "rows")};
}

Schedule schedule(const Task& task, std::span<const Loop> loops, const Sizes& sizes, Style style) {
  const int64_t processors = task.architecture.multiprocessors;
  const bool alone = loops.size() == 1;
  Schedule result{.loops = {loops.begin(), loops.end()}};
  result.prefers_l1 =
      (bytes_moved(task, loops, sizes) > 2 * task.architecture.l2_room()) != style.other_cache;
  if (alone && style.run > 1) {
    const auto run = run_of_windows(loops[0], style.run);
    constexpr int kRegisters = 128;  // For each thread, which holds the inputs of its whole run.
    if (run && sizes(run->line) >= style.run && style.width * (run->taps + style.run) <= kRegisters)
      std::tie(result.loops[0], result.line, result.run) =
          std::tie(run->loop, run->line, style.run);
  }
  if (alone && style.rewrites()) {
    if (auto [loop, form] = rewritten(loops[0], style); loop)
      std::tie(result.loops[0], result.form) = std::tie(*loop, form);
  }
  for (const Loop& loop : result.loops) {
    Mapping m{.width = style.width};
    m.along_rows =
        !loop.inner.empty() && runs_along_rows(task, loop, sizes) != style.other_direction;
    m.width = width_for(loop, m);
    const std::vector<int> widths = widths_of(loop, m);
    const int64_t items = sizes(loop.outer[0].extent) / widths[0];
    const int64_t length = ceil_div(inner_length(loop, sizes), widths.back());
    int64_t threads = items < 512 * processors || result.run > 1 ? 128 : 256;
    if (m.along_rows) {
      const int vectors = style.vectors ? style.vectors : items * length < 512 * processors ? 1 : 4;
      const int64_t wanted = ceil_div(length, vectors);
      const int64_t team = wanted > 32 && alone ? round_up(wanted, 32) : power_of_two_above(wanted);
      m.team = static_cast<int>(std::min<int64_t>(team, !alone               ? 256
                                                        : items < processors ? 1024
                                                                             : 512));
      threads = std::max(m.team, 32);
      while (threads <= 128 && items * m.team >= 4 * threads * processors) threads *= 2;
    } else if (const int64_t steps = inner_length(loop, sizes); steps >= 32) {
      const int64_t enough = processors * (style.vectors ? 4096 / style.vectors : 512);
      const int64_t shortest = style.vectors ? 2 * style.vectors : 4;
      while (m.team < 128 && steps > shortest * m.team && items * m.team < enough) m.team *= 2;
      if (m.team > 1) threads = std::clamp(4 * m.team, 128, 512);
    }
    m.loads_early = items * m.team <= 1024 * processors;
    if (alone) result.threads = static_cast<int>(threads);
    result.mappings.push_back(m);
  }
  return result;
}

LoopKernel generate(const Task& task, const Schedule& s, bool wide) {
  const int resident = s.run > 1 ? 512 / s.threads : 1;
  LoopKernel result = write_loops(task, s.loops, s.mappings, s.threads, resident, wide);
  result.kernel.prefers_l1 = s.prefers_l1;
  return result;
}

double instructions_of(const Instruction& x, double lanes, const Rates& r) {
  if (accesses_memory(x)) return lanes + r.windows_address;
  if (x.dtype == DType::b8) return 1;
  if (x.kind != Instruction::map) return 0;
  return lanes * (arity(x.fn) == 1 ? r.windows_unary : r.windows_binary);
}

// From the first element that each access touches to its last. Windows read most of them again.
double bytes_spanned(const Loop& loop, const Sizes& sizes) {
  Substitution first, last;
  for (const Dimension& d : joined(loop.outer, loop.inner)) {
    if (!d.variable.atom()) continue;
    first.emplace_back(d.variable, 0);
    last.emplace_back(d.variable, d.extent - 1);
  }
  double bytes = 0;
  for (const Instruction& x : loop.code) {
    if (!accesses_memory(x)) continue;
    const int64_t span = sizes(substitute(x.expr, last) - substitute(x.expr, first));
    bytes += static_cast<double>(std::abs(span) * byte_size(x.dtype));
  }
  return bytes;
}

// In microseconds, for a loop over windows: those are bound by their instructions as much as by
// memory.
double window_estimate(const Task& task, const Schedule& s, const Sizes& sizes) {
  const Rates& r = task.architecture.rates;
  const Loop& loop = s.loops[0];
  const double lanes = widths_of(loop, s.mappings[0])[0];
  const auto taps = static_cast<double>(sizes(loop.inner[0].extent));
  double instructions = r.windows_setup;
  for (const Instruction& x : loop.code) {
    const double each = instructions_of(x, lanes, r);
    instructions += each * (x.domain == kNone ? 1 : taps);
  }
  const double warps = static_cast<double>(sizes(loop.outer[0].extent)) / lanes / 32;
  const double for_each_scheduler = warps / 4 / task.architecture.multiprocessors;
  const double issuing = instructions * (for_each_scheduler + r.windows_latency) / r.clock;
  return r.loops_launch +
         std::hypot(issuing, bytes_spanned(task.step.loops[0], sizes) / r.loops_bandwidth);
}

class LoopTactic : public Tactic {
 public:
  LoopTactic(Schedule chosen, bool with_prologue) : schedule_(std::move(chosen)) {
    family = "loops";
    runs_prologue = with_prologue;
    code = with_prologue ? "loops with prologue" : "loops";
    for (size_t k = 0; const Mapping& m : schedule_.mappings) {
      code += fmt::format(" {}{}x{}{}", m.along_rows ? "rows " : "", m.team, m.width,
                          m.loads_early ? " early" : "");
      blocks_ = blocks_ + blocks_of(schedule_.loops[k++], m, schedule_.threads);
    }
    if (schedule_.run > 1) code += fmt::format(" of {} windows", schedule_.run);
    code += fmt::format("{} in {}", schedule_.form, schedule_.threads);
    name = code + (schedule_.prefers_l1 ? "; L1" : "") + (schedule_.backwards ? "; backwards" : "");
    likeness = fmt::format("loops {} {}", with_prologue, schedule_.run);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    return {cuda::generate(task, schedule_, wide).kernel};
  }

  bool accepts(const Task&, const Sizes& sizes) const override {
    return sizes(schedule_.line) >= schedule_.run;
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    Launch launch(kernels[0], sizes, sizes(blocks_), kernels[0].shared_limit);
    launch.control.backwards = schedule_.backwards;
    return {launch};
  }

 private:
  Schedule schedule_;
  Expr blocks_;
};

std::vector<Style> styles_for(bool has_windows) {
  if (!has_windows) {
    return {{},
            {.other_cache = true},
            {.vectors = 4},
            {.vectors = 1},
            {.vectors = 2},
            {.width = 4},
            {.vectors = 8},
            {.other_direction = true},
            {.width = 2}};
  }
  std::vector<Style> styles;
  for (int run : {1, 2, 4, 7}) {
    for (int width : {8, 4, 2}) {
      if (run * width > 32) continue;  // A thread would have too many results for its registers.
      for (bool other_cache : {false, true})
        styles.push_back({.other_cache = other_cache, .width = width, .run = run});
    }
  }
  return styles;
}

// Adds the styles that only a pointwise loop has. They leave fewer threads, so they come first only
// in a large loop.
std::vector<Style> pointwise_styles(std::vector<Style> styles, int64_t points, int64_t threads) {
  const int64_t full = 8 * threads;  // The points of all the GPU's threads.
  styles.insert(points >= 2 * full ? styles.begin() : styles.end(), {.repeats = 2});
  styles.insert(points >= full / 8 ? styles.begin() : styles.end(), {.transposes = true});
  return styles;
}

// A team has few loads in flight for such a row, so it may gain by taking two.
bool has_many_short_rows(const Task& task, const Loop& loop, const Sizes& sizes) {
  const int64_t rows = sizes(loop.outer[0].extent);
  return !loop.inner.empty() && inner_length(loop, sizes) <= 512 &&
         rows >= 256L * task.architecture.multiprocessors && runs_along_rows(task, loop, sizes);
}

// The cost model cannot tell most styles apart, so each ranks this much lower than the one before.
constexpr double kLaterStyle = 1.02;

void add_tactics(const Task& task, const std::vector<Loop>& loops, const Sizes& sizes,
                 double estimate, bool runs_prologue, Tactics& to) {
  const bool has_windows = task.step.op == Op::map && loops.size() == 1 && loops[0].copies == 1 &&
                           run_of_windows(loops[0], 2) && !runs_along_rows(task, loops[0], sizes);
  std::vector<Style> styles = styles_for(has_windows);
  if (task.step.op == Op::map && loops.size() == 1 && loops[0].inner.empty())
    styles = pointwise_styles(std::move(styles), sizes(loops[0].outer[0].extent),
                              task.architecture.all_threads());
  if (task.step.op == Op::map && loops.size() == 1 && has_many_short_rows(task, loops[0], sizes))
    styles.insert(styles.begin() + 2, Style{.repeats = 2});
  // Where L2 cannot hold all of a loop's operands, it matters which end the loop starts at.
  const bool is_large =
      task.step.op == Op::map && bytes_moved(task, loops, sizes) > task.architecture.l2_room();
  if (is_large && !has_windows && loops.size() == 1 && is_better_narrow(task, loops[0], sizes)) {
    for (Style& style : styles) style.width = std::min(style.width, 4);
    styles.emplace(styles.begin() + 2);
  }
  if (is_large && !has_windows && loops.size() == 1)
    styles.insert(styles.begin(), Style{.vectors = 1, .shares_loads = true});
  std::set<std::string> names;
  for (const Style& style : styles) {
    Schedule chosen = schedule(task, loops, sizes, style);
    if (chosen.form.empty() && style.rewrites()) continue;
    auto tactic = std::make_shared<LoopTactic>(chosen, runs_prologue);
    if (!names.insert(tactic->name).second) continue;
    estimate *= kLaterStyle;
    tactic->estimate = has_windows ? window_estimate(task, chosen, sizes) : estimate;
    to.push_back(tactic);
    if (!is_large) continue;
    chosen.backwards = true;
    auto reversed = std::make_shared<LoopTactic>(chosen, runs_prologue);
    reversed->estimate = tactic->estimate + kTieBreak;
    to.push_back(std::move(reversed));
  }
}

}  // namespace

Tactics loop_tactics(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  Tactics tactics;
  if (step.op == Op::map) {
    const Rates& r = task.architecture.rates;
    const double estimate =
        r.loops_launch + bytes_moved(task, step.loops, sizes) / r.loops_bandwidth;
    add_tactics(task, step.loops, sizes, estimate, false, tactics);
  }
  for (const DotProducts& dots : dot_products(task, sizes))
    add_tactics(task, {dots.loop}, sizes, dots.estimate, dots.runs_prologue, tactics);
  return tactics;
}

LoopKernel generate_loops(const Task& task, std::span<const Loop> loops, const Sizes& sizes,
                          bool wide) {
  return generate(task, schedule(task, loops, sizes, {}), wide);
}

}  // namespace kiln::cuda
