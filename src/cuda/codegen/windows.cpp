#include "cuda/codegen/windows.h"

namespace kiln::cuda {
namespace {

constexpr int64_t kWidestWindow = 32;
constexpr size_t kMostInstructions = 64;
constexpr int kFirstId = 5000;

// Whether it reduces once over a fixed extent, and storing a result twice does no harm.
bool is_windowed(const Loop& loop) {
  if (loop.inner.size() != 1 || !loop.inner[0].extent.constant() ||
      loop.code.size() > kMostInstructions)
    return false;
  std::vector<bool> reduced;
  std::set<int> loaded, stored;
  for (const Instruction& x : loop.code) {
    const bool follows = std::ranges::any_of(x.in, [&](int j) { return reduced[j]; }) ||
                         (x.guard != kNone && reduced[x.guard]);
    const bool stores = x.kind == Instruction::store, reduces = x.kind == Instruction::reduce;
    if (x.kind == Instruction::position || (follows && (reduces || x.domain != kNone)) ||
        (reduces && is_arg_reduction(x.fn)) || (stores && (x.domain != kNone || x.fn != Fn::none)))
      return false;
    reduced.push_back(follows || reduces);
    if (x.slot != kNone) (stores ? stored : loaded).insert(x.slot);
  }
  return std::ranges::none_of(stored, [&](int slot) { return loaded.contains(slot); });
}

// Copies a loop's instructions for one window after another, keeping equal ones once.
class Copier {
 public:
  Copier(const Loop& from, Loop& to) : from_(from), to_(to) {}

  // `taps` give the loop's variables for each tap in a line of the window.
  void copy_window(std::vector<Substitution> taps) {
    taps_ = std::move(taps);
    known_.clear();
    for (int i = 0; i < from_.code.size(); i++)
      if (from_.code[i].kind == Instruction::store) copy(i, 0);
  }

 private:
  int add(const Instruction& x) {
    const auto found = std::ranges::find(to_.code, x);
    if (found != to_.code.end()) return static_cast<int>(found - to_.code.begin());
    to_.code.push_back(x);
    return static_cast<int>(to_.code.size()) - 1;
  }

  int copy(int i, size_t tap) {
    Instruction x = from_.code[i];
    if (x.domain == kNone) tap = 0;
    if (auto found = known_.find({i, tap}); found != known_.end()) return found->second;
    if (x.kind == Instruction::reduce) {
      int line = copy(x.in[0], 0);
      for (size_t k = 1; k < taps_.size(); k++) {
        const std::vector<int> in{line, copy(x.in[0], k)};
        line = add({.kind = Instruction::map, .dtype = x.dtype, .fn = x.fn, .in = in, .domain = 0});
      }
      x.in = {line};
    } else {
      for (int& operand : x.in) operand = copy(operand, tap);
    }
    if (x.guard != kNone) x.guard = copy(x.guard, tap);
    x.expr = substitute(x.expr, taps_[tap]);
    if (x.kind == Instruction::holds && provably_le(0, x.expr)) x.expr = 0;
    return known_[{i, tap}] = add(x);
  }

  const Loop& from_;
  Loop& to_;
  std::vector<Substitution> taps_;
  std::map<std::pair<int, size_t>, int> known_;
};

int64_t loads_in_window(const Loop& loop) {
  return std::ranges::count_if(loop.code, [](const Instruction& x) {
    return x.kind == Instruction::load && x.domain != kNone;
  });
}

}  // namespace

std::optional<WindowRun> run_of_windows(const Loop& loop, int length) {
  if (!is_windowed(loop)) return std::nullopt;
  int next_id = kFirstId;
  const Digits digits =
      split_into_digits({loop.outer[0].variable, loop.inner[0].variable},
                        mapped(loop.code, std::mem_fn(&Instruction::expr)), next_id);
  const Index &outer = digits.of_variable[0], &inner = digits.of_variable[1];
  if (outer.size() < 2 || inner.empty()) return std::nullopt;
  // The last digit is the channel, along which lanes lie.
  Shape extents = mapped(outer, [](Expr digit) { return digit.atom()->a; });
  const size_t along = outer.size() - 2;
  const Expr line = extents[along], width = inner.back().atom()->a;
  if (width.constant().value_or(kInfinite) > kWidestWindow || line.range().max < length)
    return std::nullopt;

  extents[along] = ceil_div(line, Expr(length));
  const Expr points = numel(extents), lines = loop.inner[0].extent / width;
  WindowRun run{{.outer = {{Expr::variable(next_id, points), points}},
                 .inner = {{Expr::variable(next_id + 1, lines), lines}}},
                line,
                width.hint()};
  Index at = unflatten(run.loop.outer[0].variable, extents);
  // The last run of a line overlaps the one before it, rather than the edge.
  const Expr first =
      line % length == 0 ? at[along] * length : min(at[along] * length, line - length);
  const Shape window = mapped(inner, [](Expr digit) { return digit.atom()->a; });
  Index tap = unflatten(run.loop.inner[0].variable, {window.begin(), window.end() - 1});
  tap.emplace_back();

  Loop split = loop;
  for (Instruction& x : split.code) x.expr = substitute(x.expr, digits.substitution);
  Copier copier(split, run.loop);
  for (int k = 0; k < length; k++) {
    at[along] = first + k;
    std::vector<Substitution> taps(width.hint());
    for (int64_t t = 0; t < width.hint(); t++) {
      tap.back() = t;
      for (size_t d = 0; d < outer.size(); d++) taps[t].emplace_back(outer[d], at[d]);
      for (size_t d = 0; d < inner.size(); d++) taps[t].emplace_back(inner[d], tap[d]);
    }
    copier.copy_window(std::move(taps));
  }
  if (loads_in_window(run.loop) >= loads_in_window(loop) * width.hint() * length)
    return std::nullopt;
  return run;
}

}  // namespace kiln::cuda
