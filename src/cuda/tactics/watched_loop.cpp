// The tactics of kernels/watched_loop.cuh, for a norm that follows a concat, an upsampling or a
// sum.
#include "cuda/codegen/body.h"
#include "cuda/codegen/repeats.h"
#include "cuda/tactics/norms.h"

namespace kiln::cuda {
namespace {

// More threads measured a quarter slower on a loop that upsamples.
constexpr int kThreads = 256, kResident = 2;

// The loop over [image][point][channel], if each point stores only that channel of that image.
std::optional<Loop> by_channels(Loop loop, const ImageNorm& norm, const Instruction& store,
                                Expr offset) {
  const auto points = exact_quotient(loop.outer[0].extent, norm.images * norm.channels);
  if (!points) return std::nullopt;
  const Shape shape{norm.images, *points, norm.channels};
  const Index at = axes_of(shape, 10);
  const Substitution point{{loop.outer[0].variable, flatten(at, shape)}};
  loop.outer = {{at[0], shape[0]}, {at[1], shape[1]}, {at[2], shape[2]}};
  for (Instruction& x : loop.code) {
    x.expr = substitute(x.expr, point);
    if (x.kind != Instruction::store || x.slot != store.slot) continue;
    const Expr within = x.expr - offset - at[0] * norm.pixels * norm.channels - at[2];
    if (within % norm.channels != 0 || (at[0].atom() && within.depends_on(at[0])) ||
        within.depends_on(at[2]))
      return std::nullopt;
  }
  return loop;
}

class WatchedLoop : public Tactic, public TakesSideJobs {
 public:
  WatchedLoop(Loop loop, int slot, int width, std::string_view form)
      : loop_(std::move(loop)), slot_(slot), width_(width) {
    name = fmt::format("loops 1x{}{}", width, form);
  }

  std::optional<Tiling> tiling(const Task& task, const Sizes& sizes) const override {
    const int64_t threads = int64_t{kThreads} * kResident * task.architecture.multiprocessors;
    return Tiling{.tiles = sizes(images() * points()),
                  .takers = std::max<int64_t>(threads / sizes(images() * vectors()), 1),
                  .shares = 1,
                  .lanes = width_};
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    out.line("#define SIDE_JOB");
    out.line("constexpr int TAIL_WIDTH = {}, RESIDENT = {};", width_, kResident);
    out.size_function("columns", loop_.outer[2].extent);
    out.size_function("points", points());
    task.side_job->write(out);

    const VectorLoop vectors(loop_, {1, 1, width_});
    Body body(out, vectors);
    out.line("template <class Watch>");
    out.line(
        "void at_point(const Args& a, Index image, Index point, Index vector, Watch watch) {{");
    for (int k = 0; const char* number : {"image", "point", "vector"})
      body.enter(vectors.axes[k++], number);
    body.store_all("");
    out.line("float stored[{}];", width_);
    for (int i = 0; i < loop_.code.size(); i++) {
      if (loop_.code[i].kind != Instruction::store || loop_.code[i].slot != slot_) continue;
      body.copy_stored(i, "stored");
      out.line("watch(stored);");
    }
    out.line("}}");
    Kernel kernel = out.finish("functions.cuh", "watched_loop.cuh", kThreads);
    kernel.prefers_l1 = true;
    return {kernel};
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const int64_t entries = std::min(sizes(points()), tiling(task, sizes)->takers);
    return {Launch(kernels[0], sizes, ceil_div(entries * sizes(images() * vectors()), kThreads))};
  }

 private:
  Expr images() const { return loop_.outer[0].extent; }
  Expr points() const { return loop_.outer[1].extent; }
  Expr vectors() const { return loop_.outer[2].extent / width_; }

  Loop loop_;
  int slot_, width_;
};

}  // namespace

std::vector<Carrier> watched_loops(const Task& task, const ImageNorm& norm, const Sizes& sizes) {
  const Loop& original = task.step.loops[0];
  const Instruction& store = original.code[norm.store];
  const Expr offset = store.expr - original.outer[0].variable;
  const double estimate =
      best_tactics(propose_tactics(task, sizes), 1, task.architecture)[0]->estimate;
  // A thread stores before it loads again, so each turn needs many loads. A form with fewer may be
  // slower than the plain loop, and is left for the tuner to find.
  constexpr double kDoubt = 1.6;
  struct Form {
    std::optional<Loop> loop;
    int width;
    const char* name;
    double slowness;
  };
  for (const Form& form :
       {Form{with_shared_loads(original), 4, " of 4 that share loads", 1},
        Form{repeated(original, 4), 8, " of 4 vectors", kDoubt}, Form{original, 8, "", kDoubt}}) {
    const auto loop = form.loop ? by_channels(*form.loop, norm, store, offset) : std::nullopt;
    if (!loop) continue;
    const auto tactic = std::make_shared<WatchedLoop>(*loop, store.slot, form.width, form.name);
    tactic->estimate = estimate * form.slowness;
    return {{tactic, *tactic->tiling(task, sizes)}};
  }
  return {};
}

}  // namespace kiln::cuda
