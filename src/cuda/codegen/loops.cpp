// A thread past the end repeats the last point and stores nothing, so that it reaches every
// barrier.
#include "cuda/codegen/loops.h"

#include <list>

#include "cuda/codegen/body.h"

namespace kiln::cuda {
namespace {

constexpr int64_t kMaxHeldVectors = 8;  // Of an inner dimension, in one thread's registers.
constexpr int64_t kMaxUnrolled = 49;

class LoopWriter {
 public:
  LoopWriter(Source& out, const Loop& loop, const Mapping& mapping, int threads)
      : out_(out),
        mapping_(mapping),
        threads_(threads),
        vectors_(loop, widths_of(loop, mapping)),
        code_(vectors_.loop.code),
        row_(out, vectors_),
        held_(loop.inner.size()) {}

  void write(size_t number) {
    const int team = mapping_.team, items = threads_ / team;
    out_.line("inline void loop{}(const Args& a, Index block) {{", number);
    out_.enter(vectors_.loop);
    if (vectors_.loop.copies > 1) {
      const std::string blocks = out_.index(ceil_div(vectors_.axes[0].count, Expr(items)));
      out_.line("const Index copy = quotient<Index>(block, {});", blocks);
      out_.line("block -= copy * {};", blocks);
    }
    if (mapping_.along_rows) {
      out_.line("const Index member = threadIdx.x % {0}, item = block * {1} + threadIdx.x / {0};",
                team, items);
    } else {
      out_.line("const Index member = threadIdx.x / {0}, item = block * {0} + threadIdx.x % {0};",
                items);
    }
    out_.line("const Index items = {}, outer = smaller(item, items - 1);",
              out_.index(vectors_.axes[0].count));
    if (!held_.empty()) row_.hold_faults();
    row_.enter(vectors_.axes[0], "outer");
    for (int domain = 0; domain < held_.size(); domain++) hold(domain);
    if (mapping_.loads_early) load_constants();
    out_.line("a.control.wait();");
    reduce_all();
    for (int domain = 0; domain < held_.size(); domain++) {
      walk(domain, select(Instruction::store, &Instruction::domain, domain),
           [](Body& body, const std::string&, const std::string& inside) {
             body.store_all(inside.empty() ? "item < items" : "item < items && " + inside);
           });
    }
    row_.store_all(team > 1 ? "item < items && member == 0" : "item < items");
    out_.line("}}");
    out_.line("");
  }

  int shared_bytes() const { return 2 * fold_bytes(); }

 private:
  struct Held {
    Body body;
    std::string number, inside;
  };

  int stride() const { return mapping_.along_rows ? 1 : threads_ / mapping_.team; }
  int outer_width() const { return vectors_.axes[0].width; }

  int fold_bytes() const {
    int size = 0;
    for (const Instruction& x : code_)
      if (x.kind == Instruction::reduce)
        size = std::max(size, is_arg_reduction(x.fn) ? 16 : byte_size(x.dtype));
    if (mapping_.team == 1 || stride() * mapping_.team <= 32) return 0;
    return static_cast<int>(
        round_up(threads_ / std::max(1, 32 / stride()) * outer_width() * size, 16));
  }

  std::vector<int> select(Instruction::Kind kind, int Instruction::* field, int wanted) const {
    std::vector<int> found;
    for (int i = 0; i < code_.size(); i++)
      if (code_[i].kind == kind && code_[i].*field == wanted) found.push_back(i);
    return found;
  }

  // A short inner dimension is read once and kept in registers.
  void hold(int domain) {
    const VectorLoop::Axis& axis = vectors_.inner(domain);
    const Range range = axis.count.range();
    const int team = mapping_.team;
    if (range.min < 1 || range.max > kMaxHeldVectors * team) return;
    for (int first = 0; first < range.max; first += team) {
      const std::string suffix = fmt::format("_{}_{}", domain, first / team);
      const std::string number = "inner" + suffix, count = out_.index(axis.count);
      const bool always = first + team <= range.min;
      const std::string wanted = fmt::format("member + {}", first);
      out_.line("const Index {} = {};", number,
                always ? wanted : fmt::format("smaller<Index>({}, {} - 1)", wanted, count));
      held_[domain].push_back({Body(out_, vectors_, &row_, domain, suffix), number,
                               always ? "" : fmt::format("{} < {}", wanted, count)});
      held_[domain].back().body.enter(axis, number);
    }
  }

  void load_constants() {
    auto load = [&](Body& body) {
      for (int i = 0; i < code_.size(); i++)
        if (body.is_plain_load(i) && out_.task().is_constant(code_[i].slot)) body.value(i);
    };
    load(row_);
    for (auto& bodies : held_)
      if (bodies.size() <= kMaxHeldVectors / 2)
        for (Held& held : bodies) load(held.body);
  }

  // Calls visit(body, vector's number, condition) for this thread's share of an inner dimension.
  template <class Visit>
  void walk(int domain, const std::vector<int>& goals, Visit visit) {
    if (goals.empty()) return;
    for (Held& held : held_[domain]) visit(held.body, held.number, held.inside);
    if (!held_[domain].empty()) return;

    std::set<int> seen;
    std::function<void(int)> hoist = [&](int user) {
      for (int j : vectors_.loop.dependencies(user)) {
        if (code_[j].domain == kNone) row_.value(j);
        if (code_[j].domain != kNone && seen.insert(j).second) hoist(j);
      }
    };
    for (int goal : goals) hoist(goal);
    const VectorLoop::Axis& axis = vectors_.inner(domain);
    const bool whole =
        mapping_.team == 1 && axis.count.constant().value_or(kInfinite) <= kMaxUnrolled;
    out_.line("#pragma unroll{}", whole ? "" : " 4");
    out_.line("for (Index inner = {}; inner < {}; inner += {}) {{",
              mapping_.team == 1 ? "0" : "member", out_.index(axis.count), mapping_.team);
    Body body(out_, vectors_, &row_, domain, "_");
    body.enter(axis, "inner");
    visit(body, "inner", "");
    out_.line("}}");
  }

  // Reductions that do not depend on each other share a pass.
  void reduce_all() {
    std::vector<int> level(code_.size());
    std::map<std::pair<int, int>, std::vector<int>> passes;
    for (int i = 0; i < code_.size(); i++) {
      for (int j : vectors_.loop.dependencies(i)) level[i] = std::max(level[i], level[j]);
      if (code_[i].kind == Instruction::reduce) passes[{level[i]++, code_[i].over}].push_back(i);
    }
    for (const auto& [key, reductions] : passes) reduce(key.second, reductions);
  }

  std::string accumulator(int i) const {
    return row_.name_of(i) + (is_arg_reduction(code_[i].fn) ? "_found" : "");
  }

  void reduce(int domain, const std::vector<int>& reductions) {
    for (int i : reductions) {
      const Fn fn = code_[i].fn;
      const DType dtype = compute_type(code_[code_[i].in[0]].dtype);
      std::string type = short_name(dtype), start;
      if (is_arg_reduction(fn)) {
        type = fmt::format("Found<{}>", dtype);
        const Scalar worst = identity_of(fn == Fn::argmin ? Fn::min : Fn::max, dtype);
        start = fmt::format("{}{{{}, 1ll << 62}}", type, literal(worst, dtype));
      } else {
        start = literal(identity_of(fn, dtype), dtype);
      }
      out_.line("{0} {1}[{2}]; EACH(l, {2}) {1}[l] = {3};", type, accumulator(i), outer_width(),
                start);
    }
    const int width = vectors_.inner(domain).width;
    walk(domain, reductions, [&](Body& body, const std::string& number, const std::string& inside) {
      for (int i : reductions) {
        std::string term = body.value(code_[i].in[0]);
        if (is_arg_reduction(code_[i].fn))
          term = fmt::format("{{{}, i64({}) * {} + l % {}}}", term, number, width, width);
        out_.line("{0}EACH(l, {1}) {2}[{3}] = fn::{4}({2}[{3}], {5});",
                  inside.empty() ? "" : fmt::format("if ({}) ", inside), width * outer_width(),
                  accumulator(i), outer_width() > 1 ? "l" : "0", name_of(code_[i].fn), term);
      }
    });
    for (int i : reductions) {
      if (mapping_.team > 1)
        out_.line("fold<{}, {}>({}, shared_memory() + {}, {});", stride(), mapping_.team,
                  accumulator(i), folds_++ % 2 * fold_bytes(), combiner(code_[i].fn));
      if (is_arg_reduction(code_[i].fn))
        out_.line("i64 {0}[{1}]; EACH(l, {1}) {0}[l] = {2}[l].at;", row_.name_of(i), outer_width(),
                  accumulator(i));
      row_.assume(i);
    }
  }

  Source& out_;
  const Mapping& mapping_;
  int threads_, folds_ = 0;
  VectorLoop vectors_;
  const std::vector<Instruction>& code_;
  Body row_;
  std::vector<std::list<Held>> held_;  // By domain.
};

}  // namespace

std::vector<int> widths_of(const Loop& loop, const Mapping& mapping) {
  std::vector<int> widths;
  for (const Dimension& d : joined(loop.outer, loop.inner)) {
    const bool has_lanes = widths.empty() != mapping.along_rows;
    widths.push_back(has_lanes ? static_cast<int>(alignment_of(d.extent, mapping.width)) : 1);
  }
  return widths;
}

Expr blocks_of(const Loop& loop, const Mapping& mapping, int threads) {
  const Expr items = loop.outer[0].extent / widths_of(loop, mapping)[0];
  return ceil_div(items, Expr(threads / mapping.team)) * loop.copies;
}

int write_loop(Source& out, size_t number, const Loop& loop, const Mapping& mapping, int threads) {
  LoopWriter writer(out, loop, mapping, threads);
  writer.write(number);
  return writer.shared_bytes();
}

LoopKernel write_loops(const Task& task, std::span<const Loop> loops,
                       std::span<const Mapping> mappings, int threads, int resident, bool wide) {
  Source out(task, wide);
  int shared_bytes = 0;
  for (size_t k = 0; k < loops.size(); k++)
    shared_bytes = std::max(shared_bytes, write_loop(out, k, loops[k], mappings[k], threads));
  out.line("KERNEL({}) {{", resident);
  out.line("a.control.release_if(kAtEntry);");
  out.line("const Index block = a.control.backwards ? gridDim.x - 1 - blockIdx.x : blockIdx.x;");
  Expr first = 0;
  for (size_t k = 0; k < loops.size(); k++) {
    const Expr end = first + blocks_of(loops[k], mappings[k], threads);
    const std::string test =
        k + 1 < loops.size() ? fmt::format("if (block < {}) ", out.index(end)) : "";
    out.line("{}{}loop{}(a, block - ({}));", k ? "else " : "", test, k, out.index(first));
    first = end;
  }
  out.line("a.control.finish();");
  out.line("}}");
  Kernel kernel = out.finish("functions.cuh", "", threads);
  kernel.shared_limit = shared_bytes;
  return {std::move(kernel), first};
}

}  // namespace kiln::cuda
