// The statistics of a group or instance norm from the epilogue before it. The epilogue fills a
// table (kernels/moments.cuh), and the run's last loop reads that in the place of its chunks.
#include "cuda/codegen/contraction.h"
#include "cuda/tactics/norms.h"

namespace kiln::cuda {
namespace {

// How many neighbouring channels a thread counts as one.
int run_of(const ImageNorm& norm, const Tiling& tiling) {
  return static_cast<int>(std::gcd(norm.group_size, tiling.lanes));
}

int64_t entries_of(const Tiling& tiling, int64_t images) {
  return std::min(tiling.tiles / images, tiling.takers) * tiling.shares;
}

// In scratch memory.
struct Table {
  Table(const ImageNorm& norm, Expr entries, int run, bool entries_last, int slot)
      : run(run), entries_last(entries_last) {
    const Shape shape{norm.images, entries, norm.channels / run};
    const Shape strides = dense_strides(shape, entries_last ? Ints{0, 2, 1} : Ints{});
    means = {slot, DType::f32, shape, strides};
    squares = {slot, DType::f32, shape, strides, numel(shape)};
    counts = {slot, DType::f32, {norm.images, entries}, {entries, 1}, 2 * numel(shape)};
  }
  Expr bytes() const { return 4 * (counts.offset + numel(counts.shape)); }

  Operand means, squares;  // [image, entry, run]
  Operand counts;          // [image, entry]
  int run;
  bool entries_last;  // In memory. That is faster to read, and slower to write.
};

// The run's last loop, with its sums taken over the table. For a group's mean m, an entry of n
// elements with the mean c adds its own squares and n (c - m)^2.
Loop joining_loop(const Loop& original, const ImageNorm& norm, const Table& table) {
  const int64_t runs = norm.group_size / table.run;
  const Expr entries = table.counts.shape[1], length = entries * runs;
  LoopDraft loop(original.outer[0].extent);
  loop.inner = {{Expr::variable(2, length), length}};
  const Index group =
      unflatten(loop.outer[0].variable, {norm.images, norm.channels / norm.group_size});
  Index term = unflatten(loop.inner[0].variable,
                         table.entries_last ? Shape{runs, entries} : Shape{entries, runs});
  if (table.entries_last) std::swap(term[0], term[1]);
  const Index at{group[0], term[0], group[1] * runs + term[1]};
  const int count = loop.load(table.counts, dot({at[0], at[1]}, table.counts.strides), 0);
  const int mean = loop.load(table.means, dot(at, table.means.strides), 0);
  const int squares = loop.load(table.squares, dot(at, table.squares.strides), 0);

  auto apply = [&](Fn fn, int a, int b) {
    return loop.add({.kind = Instruction::map, .fn = fn, .in = {a, b}, .domain = 0});
  };
  std::vector<int> moved_to;
  for (Instruction x : original.code) {
    const int i = static_cast<int>(moved_to.size());
    for (int& operand : x.in) operand = moved_to[operand];
    if (x.guard != kNone) x.guard = moved_to[x.guard];
    if (i == norm.total) x.in = {apply(Fn::mul, count, mean)};
    if (i == norm.squares) {
      const int zero = loop.add({.kind = Instruction::constant, .value = 0.0});
      const int apart = apply(Fn::sub, mean, moved_to[norm.mean]);
      const int between = apply(Fn::mul, apply(Fn::mul, count, apart), apart);
      x.in = {apply(Fn::add, apply(Fn::max, squares, zero), between)};
    }
    moved_to.push_back(loop.add(x));
  }
  loop.sweep();
  return loop;
}

class StatisticsTactic : public Composite {
 public:
  StatisticsTactic(const Task& task, const ImageNorm& norm, Carrier carrier, const Sizes& sizes)
      : norm_(norm), carrier_(std::move(carrier)), typical_(sizes) {
    constexpr int64_t kFewValues = 1 << 16;
    constexpr double kInstructions = 4.5;  // For each result.
    const Tactic& own = *carrier_.tactic;
    const int64_t images = sizes(norm.images), entries = entries_of(carrier_.tiling, images);
    const int64_t values = images * entries * norm.channels / run_of(norm, carrier_.tiling);
    const int64_t most = 2048L * task.architecture.multiprocessors * carrier_.tiling.shares;
    entries_ = task.step.symbols().empty() ? Expr(entries)
                                           : Expr::symbol("table_entries", {1, most}, entries);
    entries_last_ = values <= kFewValues;

    family = "norm";
    // The table's size is part of the kernels, and depends on the settings.
    name = "norm statistics from " + own.name;
    code = fmt::format("norm statistics from {} in {}", own.code_name(), entries);
    parts_served = ImageNorm::kSteps;
    reused = {carrier_.tactic};
    const Rates& r = task.architecture.rates;
    estimate = own.estimate + epilogue_time(first_task(task), sizes, kInstructions) +
               r.loops_launch + 2 * 8 * static_cast<double>(values) / r.loops_bandwidth;
  }

  static int registers(const ImageNorm& norm, const Tiling& tiling) {
    return tiling.column_sets * (1 + 2 * tiling.lanes / run_of(norm, tiling));
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const SideJob job = side_job(task);
    std::vector<Kernel> kernels = carrier_.tactic->generate(first_task(task, &job), wide);
    kernels.push_back(joining_kernel(task, wide).kernel);
    // Only this tactic knows the number of entries, so its bound stands for it.
    if (entries_.atom())
      for (Kernel& kernel : kernels)
        for (Expr& e : kernel.narrow) e = substitute(e, {{entries_, entries_.range().max}});
    return kernels;
  }

  // No tile may have rows of two images.
  bool accepts(const Task& task, const Sizes& sizes) const override {
    if (!carrier_.tactic->accepts(first_task(task), sizes)) return false;
    const int64_t images = sizes(norm_.images);
    const Tiling tiling = carrier_.tiling_at(first_task(task), sizes);
    return images == 1 ||
           (sizes(norm_.pixels) % tiling.rows_together == 0 && tiling.tiles % images == 0);
  }

  int64_t scratch_bytes(const Task& task, const Sizes& sizes) const override {
    return with_entries(task, sizes)(table(task).bytes());
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& given) const override {
    const Sizes sizes = with_entries(task, given);
    const SideJob job = side_job(task);
    std::vector<Launch> all = carrier_.tactic->launches(first_task(task, &job), kernels, sizes);
    all.emplace_back(kernels.back(), sizes, sizes(joining_kernel(task, false).blocks),
                     kernels.back().shared_limit);
    return all;
  }

 private:
  static Task first_task(const Task& run, const SideJob* job = nullptr) {
    return task_of(run.step.parts[0], run, job);
  }
  Table table(const Task& task) const {
    return {norm_, entries_, run_of(norm_, carrier_.tiling), entries_last_, task.scratch_slot()};
  }
  Sizes with_entries(const Task& task, Sizes sizes) const {
    const Tiling tiling = carrier_.tiling_at(first_task(task), sizes);
    if (entries_.atom()) sizes.bind(entries_, entries_of(tiling, sizes(norm_.images)));
    return sizes;
  }

  SideJob side_job(const Task& task) const {
    auto write = [this, own = table(task)](Source& out) {
      out.line("constexpr int RUN = {}, SHARES = {};", own.run, carrier_.tiling.shares);
      out.size_function("entries", entries_);
      out.size_function("norm_images", norm_.images);
      write_accessor(out, "mean_at", own.means, 3);
      write_accessor(out, "squares_at", own.squares, 3);
      write_accessor(out, "count_at", own.counts, 2);
    };
    return {"image_statistics.cuh", norm_.store, true, registers(norm_, carrier_.tiling), write};
  }

  LoopKernel joining_kernel(const Task& task, bool wide) const {
    const Loop loop = joining_loop(task.step.parts.back().loops[0], norm_, table(task));
    return generate_loops(task, {&loop, 1}, with_entries(task, typical_), wide);
  }

  ImageNorm norm_;
  Carrier carrier_;
  Sizes typical_;
  Expr entries_;  // For each image. With dynamic sizes, a symbol of this tactic's own.
  bool entries_last_;
};

}  // namespace

Tactics image_norm_tactics(const Task& task, const Sizes& sizes) {
  const std::optional<ImageNorm> norm = match_image_norm(task.step.parts);
  if (!norm || sizes(task.step.parts[0].work()) == 0) return {};
  Tactics tactics;
  const Task first = task_of(task.step.parts[0], task);
  for (const Carrier& carrier :
       first.step.op == Op::map ? watched_loops(first, *norm, sizes) : carriers_for(first, sizes)) {
    if (StatisticsTactic::registers(*norm, carrier.tiling) > carrier.tiling.spare_registers ||
        carrier.tiling.tiles < sizes(norm->images))
      continue;
    auto tactic = std::make_shared<StatisticsTactic>(task, *norm, carrier, sizes);
    if (tactic->accepts(task, sizes)) tactics.push_back(std::move(tactic));
  }
  return tactics;
}

}  // namespace kiln::cuda
