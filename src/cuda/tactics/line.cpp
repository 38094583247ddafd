// The tactics of kernels/line.cuh.
#include "cuda/codegen/body.h"
#include "cuda/families.h"
#include "cuda/tactics/halo_problem.h"
#include "cuda/tactics/wgmma_cost.h"
#include "plan/line_pair.h"

namespace kiln::cuda {
namespace {

// A convolution within a buffer. The result that it stores at pixel q of the buffer sums the pixels
// q + skew + tap * dilation, and is pixel q + start of its line, from the tile's first result on.
struct Filter {
  int taps = 0, dilation = 1, skew = 0, start = 0;

  // With folds a dilation apart, some pixels before this one get no result.
  int first_whole(int fold) const { return (fold - 1) * (dilation - 1); }
  // The rows of 128 bytes that one column reads.
  int rows(int fold) const { return taps ? (skew + (taps + fold - 2) * dilation) / fold + 1 : 0; }
};

struct LineProblem {
  LineProblem(std::span<const Step> steps, std::optional<Loop> between)
      : convs(steps),
        middle(std::move(between)),
        x(steps[0].operand(Role::x)),
        channels(static_cast<int>(x.shape[3].hint())),
        fold(64 / channels) {
    // From the result backwards. `x_start` is where the input of the convolution in hand begins.
    for (size_t k = steps.size(); k-- > 0;) {
      const HaloProblem::Axis axis = HaloProblem(steps[k]).pixels;
      Filter& filter = k + 1 == steps.size() ? last : first;
      filter = {axis.taps, axis.dilation};
      filter.start = x_start - filter.first_whole(fold);
      x_start = filter.start - axis.padding;
    }
    if (middle) last.skew = first.first_whole(fold);
    // A buffer begins with a whole row of the image.
    Filter& reader = middle ? first : last;
    reader.skew = (x_start % fold + fold) % fold;
    x_start -= reader.skew;
  }

  // How many pixels a tile finishes with this many columns.
  int results(int columns) const {
    const int lost = middle ? last.skew + (last.taps - 1) * last.dilation : 0;
    return (fold * columns - lost - last.first_whole(fold)) / fold * fold;
  }
  smem::Line layout(int columns, int buffers) const {
    const int rows = columns + std::max(first.rows(fold), last.rows(fold));
    return {channels, rows, buffers, last.taps, first.taps};
  }
  int64_t tiles(int columns, const Sizes& sizes) const {
    const Shape& shape = convs.back().shape;
    return sizes(shape[0]) * ceil_div(sizes(shape[2]), results(columns));
  }

  TensorView image(const Sizes& sizes) const {
    return {x,
            {{{64, 1},
              {sizes(x.shape[2]) / fold, fold * sizes(x.strides[2])},
              {sizes(x.shape[0]), sizes(x.strides[0])}}}};
  }
  bool fits(const Sizes& sizes) const {
    auto is_plain = [&](const Step& conv) { return HaloProblem(conv).fits(sizes); };
    return (fold == 1 || sizes(x.strides[2]) == channels) && std::ranges::all_of(convs, is_plain);
  }

  std::span<const Step> convs;
  std::optional<Loop> middle;  // If there are two.
  const Operand& x;
  int channels, fold, x_start = 0;
  Filter first, last;
};

struct Variant {
  int groups, columns, buffers = 0;

  int arrivals() const { return std::lcm(groups, buffers); }
};

Task with_step(const Task& task, const Step& step) {
  return {step, task.roles, task.architecture, task.library_dirs};
}

// Defines `middle_of`, which does what needs no sum, and gives a function that does the rest.
void write_middle(Source& out, const Loop& middle) {
  const VectorLoop vectors(middle, {1, 1});
  Body body(out, vectors);
  out.line("inline auto middle_of(const Args& a, Index image, Index channel) {{");
  body.enter(vectors.axes[0], "image");
  body.enter(vectors.axes[1], "channel");
  std::vector<bool> needs_sum;
  for (int i = 0; i + 1 < middle.code.size(); i++) {
    needs_sum.push_back(middle.code[i].kind == Instruction::anchor);
    for (int j : middle.dependencies(i)) needs_sum[i] = needs_sum[i] || needs_sum[j];
    if (!needs_sum[i]) body.value(i);
  }
  out.line("return [=](const f32* x) -> f32 {{");
  out.line("return {};", body.value(middle.code.back().in[0]));
  out.line("}};");
  out.line("}}");
}

class LineTactic : public Tactic {
 public:
  LineTactic(const Task& task, std::shared_ptr<const LineProblem> problem, const Variant& v,
             const Sizes& sizes)
      : p_(std::move(problem)), v_(v) {
    family = "line";
    rivals_libraries = true;
    parts_served = p_->middle ? 2 : 0;
    name = fmt::format("line {}{}x{}, {} buffers", p_->middle ? "pair " : "", v.groups, v.columns,
                       v.buffers);
    likeness = "line";
    estimate = microseconds(task, sizes);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const LineProblem& p = *p_;
    const smem::Line layout = p.layout(v_.columns, v_.buffers);
    const Task own = with_step(task, p.convs.back());
    Source out(own, wide);
    write_contraction(out, kMostLoadsAhead);
    write_wgmma(out, "wgmma", p.x.dtype, v_.columns);
    out.line("constexpr int CHANNELS = {}, COLUMNS = {}, GROUPS = {}, BUFFERS = {};", p.channels,
             v_.columns, v_.groups, v_.buffers);
    out.line("constexpr int ROWS = {}, RESULTS = {}, X_START = {}, ARRIVALS = {};", layout.rows,
             p.results(v_.columns), p.x_start, v_.arrivals());
    out.line("struct Filter {{ int taps, dilation, skew, start; }};");
    for (const auto& [which, f] : {std::pair{"FIRST", p.first}, {"LAST", p.last}})
      out.line("constexpr Filter {}{{{}, {}, {}, {}}};", which, f.taps, f.dilation, f.skew,
               f.start);
    out.line("constexpr bool EARLY = {};", std::ranges::all_of(p.convs, [&](const Step& conv) {
               return task.is_constant(conv.operand(Role::w).slot);
             }));
    out.size_function("images", own.step.shape[0]);
    out.size_function("width", own.step.shape[2]);
    out.size_function("middle_width", p.convs[0].shape[2]);
    if (p.middle) write_middle(out, *p.middle);
    if (!p.middle) out.line("f32 (*middle_of(const Args&, Index, Index))(const f32*);");
    return {out.finish("hopper.cuh", "line.cuh", 128 * v_.groups, layout.bytes(),
                       1 + static_cast<int>(p.convs.size()))};
  }

  bool accepts(const Task&, const Sizes& sizes) const override { return p_->fits(sizes); }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const LineProblem& p = *p_;
    const smem::Line layout = p.layout(v_.columns, v_.buffers);
    const int64_t blocks =
        std::min<int64_t>(p.tiles(v_.columns, sizes), task.architecture.multiprocessors);
    Launch launch(kernels[0], sizes, blocks, layout.bytes());
    launch.maps = {p.image(sizes).tiled(sizes, {layout.box_rows(), 1, 1})};
    for (size_t k = p.convs.size(); k-- > 0;) {
      const HaloProblem conv(p.convs[k]);
      launch.maps.push_back(conv.weights(sizes).tiled(
          sizes, {p.channels, layout.blocks(conv.pixels.taps), 1}, 2 * p.channels));
    }
    launch.control.release = kAfterWait;
    launch.can_reverse = true;
    return {launch};
  }

 private:
  static constexpr size_t kMostLoadsAhead = 6;

  double microseconds(const Task& task, const Sizes& sizes) const {
    const LineProblem& p = *p_;
    const Load load(with_step(task, p.convs.back()), sizes);
    const Rates& r = load.rates;
    // A tile's cycles on the tensor cores, and those of its warpgroup's other work.
    const double sums = v_.columns / 2.0;
    const int taps = p.last.taps + p.first.taps + static_cast<int>(p.convs.size()) * (p.fold - 1);
    const double products = (sums + r.line_instruction) * taps * p.channels / 16;
    const double middle = p.middle ? Load(with_step(task, p.convs[0]), sizes).epilogue : 0;
    const double others = r.line_tile + sums * (load.epilogue + middle / 2);
    const double waves =
        std::ceil(static_cast<double>(p.tiles(v_.columns, sizes)) / load.processors);
    const double each = std::max(products, (products + others) / v_.groups);
    const double busy = ((waves - 1) * each + products + others) / r.wgmma_clock;
    const double memory = load.other_bytes / r.wgmma_bandwidth;
    return r.line_launch + std::cbrt(std::pow(busy, 3) + std::pow(memory, 3));
  }

  std::shared_ptr<const LineProblem> p_;
  Variant v_;
};

bool suits_kernel(const Task& task, const Step& conv) {
  constexpr int kMostTaps = 32;  // Each is unrolled.
  if (!is_narrow_line(conv) || !suits_wgmma(with_step(task, conv)) || !HaloProblem::suits(conv))
    return false;
  const HaloProblem p(conv);
  // The folds of a column must fall on different pixels of a row.
  const bool can_fold = p.channels == 64 || p.pixels.dilation % 2 == 1;
  // With few filters, most of the products would be wasted.
  return p.pixels.taps <= kMostTaps && can_fold && 2 * p.columns.hint() > p.channels;
}

}  // namespace

Tactics line_tactics(const Task& task, const Sizes& sizes) {
  const std::span<const Step> convs =
      task.step.parts.empty() ? std::span(&task.step, 1) : std::span(task.step.parts);
  auto suits = [&](const Step& conv) { return suits_kernel(task, conv); };
  if (!task.architecture.has_wgmma || !std::ranges::all_of(convs, suits)) return {};
  std::optional<Loop> middle = match_line_pair(convs);
  if (convs.size() > 1 && !middle) return {};
  const auto p = std::make_shared<const LineProblem>(convs, std::move(middle));
  if (p->x.shape[2] % p->fold != 0 || !p->fits(sizes)) return {};
  Tactics tactics;
  for (Variant v : {Variant{4, 128}, {6, 64}}) {
    if (2 * p->results(v.columns) < p->fold * v.columns) continue;
    auto fits = [&] {
      return p->layout(v.columns, v.buffers).bytes() <= task.architecture.shared_bytes &&
             v.arrivals() < smem::Line::kBarriers;
    };
    for (v.buffers = v.groups + 2; v.buffers >= v.groups && !fits();) v.buffers--;
    if (v.buffers < v.groups) continue;
    tactics.push_back(std::make_shared<LineTactic>(task, p, v, sizes));
  }
  return tactics;
}

}  // namespace kiln::cuda
