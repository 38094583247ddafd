// The window follows from the strides of the loop's load, and the image's edges from its guard.
#include "plan/depthwise.h"

#include "plan/whole_epilogue.h"

namespace kiln {
namespace {

using Stage = Depthwise::Stage;

constexpr int kFirstAxisId = 6000, kFirstTapId = 6010, kFirstDigitId = 6020;

bool depends_on_any(Expr e, std::span<const Expr> variables) {
  return std::ranges::any_of(variables, [&](Expr v) { return v.atom() && e.depends_on(v); });
}

std::vector<Dimension> dimensions(const Index& variables, const Shape& extents) {
  std::vector<Dimension> all;
  all.reserve(extents.size());
  for (size_t k = 0; k < extents.size(); k++) all.push_back({variables[k], extents[k]});
  return all;
}

int only(const Loop& loop, Instruction::Kind kind) {
  if (std::ranges::count(loop.code, kind, &Instruction::kind) != 1) return kNone;
  return static_cast<int>(std::ranges::find(loop.code, kind, &Instruction::kind) -
                          loop.code.begin());
}

// If the step is one loop around one float32 sum, that instruction.
int only_sum(const Step& step) {
  if (step.op != Op::map || step.loops.size() != 1 || !step.indexing.empty()) return kNone;
  const Loop& loop = step.loops[0];
  const int sum = only(loop, Instruction::reduce);
  if (sum == kNone || loop.inner.size() != 1 || loop.copies != 1) return kNone;
  if (!loop.outer[0].variable.atom() || !loop.inner[0].variable.atom()) return kNone;
  return loop.code[sum].fn == Fn::add && loop.code[sum].dtype == DType::f32 ? sum : kNone;
}

Loop substituted(Loop loop, const Substitution& variables) {
  for (Instruction& x : loop.code) x.expr = substitute(x.expr, variables);
  return loop;
}

// What the loop does with its sum, unless that needs the inner dimension again.
std::optional<Stage> after_sum(Loop loop, int sum, std::vector<Dimension> outer) {
  loop.code[sum] = {.kind = Instruction::anchor, .slot = 0};
  loop.outer = std::move(outer);
  loop.inner.clear();
  loop.sweep();
  auto is_plain = [](const Instruction& x) {
    return x.domain == kNone && (x.kind != Instruction::store || x.fn == Fn::none);
  };
  return std::ranges::all_of(loop.code, is_plain) ? std::optional(Stage{loop}) : std::nullopt;
}

// The expressions that a guard tests, if it does nothing else.
bool collect_margins(const Loop& loop, int guard, Index& margins) {
  if (guard == kNone) return true;
  const Instruction& x = loop.code[guard];
  if (x.kind == Instruction::holds) margins.push_back(x.expr);
  if (x.kind != Instruction::map || x.fn != Fn::bit_and) return x.kind == Instruction::holds;
  return collect_margins(loop, x.in[0], margins) && collect_margins(loop, x.in[1], margins);
}

// If the step is a plain matmul, its scale, bias and epilogue as one stage, over rows and columns.
std::optional<Stage> after_product(const Step& matmul) {
  const Loop& epilogue = matmul.loops[0];
  const Expr column = epilogue.outer[1].variable;
  if (matmul.shape[0] != 1 || matmul.prologue() || matmul.dequantizes() || matmul.is_sparse() ||
      !matmul.indexing.empty() || epilogue.gated || !column.atom() ||
      !epilogue.outer[0].variable.atom())
    return std::nullopt;
  auto accumulates = [](const Instruction& x) {
    return x.kind == Instruction::store && x.fn != Fn::none;
  };
  if (std::ranges::any_of(epilogue.code, accumulates)) return std::nullopt;
  return Stage{whole_epilogue(matmul)};
}

// Whether the loop ends with its only store, which puts 16 bits at that address for every point.
bool stores_only_at(const Loop& loop, Expr address) {
  const Instruction& store = loop.code.back();
  return only(loop, Instruction::store) != kNone && store.guard == kNone && is_half(store.dtype) &&
         store.expr == address;
}

class Matcher {
 public:
  explicit Matcher(std::span<const Step> parts) : parts_(parts) {}

  std::optional<Depthwise> run() {
    const size_t own = parts_[0].op == Op::matmul ? 1 : 0;
    if (own == parts_.size() || only_sum(parts_[own]) == kNone) return std::nullopt;
    if (own && !match_expansion(parts_[0])) return std::nullopt;
    if (!match_depthwise(parts_[own]) || reads_what_it_writes()) return std::nullopt;
    if (own && !read_through(parts_[0])) return std::nullopt;
    if (own + 1 == parts_.size()) return std::move(found_);
    const Step& next = parts_[own + 1];
    next.op == Op::matmul ? match_projection(next) : match_pool(next);
    if (reads_what_it_writes()) found_.pool = found_.projection = std::nullopt;
    return std::move(found_);
  }

 private:
  // The matmul must store one dense image, and treat all of its pixels alike.
  bool match_expansion(const Step& matmul) {
    std::optional<Stage> stage = after_product(matmul);
    if (!stage) return false;
    Loop& loop = stage->loop;
    const Dimension row = loop.outer[0], column = loop.outer[1];
    if (!stores_only_at(loop, row.variable * column.extent + column.variable)) return false;
    loop.outer = {column};
    loop.code.back().expr = column.variable;
    found_.expanded_slot = loop.code.back().slot;
    found_.activation = {loop, loop.code.back().in[0]};
    return std::ranges::none_of(
        loop.code, [&](const Instruction& x) { return x.expr.depends_on(row.variable); });
  }

  bool match_depthwise(const Step& step) {
    const Loop& given = step.loops[0];
    const int sum = only_sum(step);
    const Instruction& product = given.code[given.code[sum].in[0]];
    if (product.kind != Instruction::map || product.fn != Fn::mul) return false;
    const int pixel = product.in[0], weight = product.in[1];
    if (given.code[pixel].kind != Instruction::load ||
        given.code[weight].kind != Instruction::load || given.code[weight].guard != kNone)
      return false;
    if (!find_axes(given, pixel, weight)) return false;

    const Loop loop = substituted(given, {{given.outer[0].variable, flatten(at_, results_)},
                                          {given.inner[0].variable, flatten(tap_, window_)}});
    Instruction load = loop.code[weight];
    load.domain = kNone;
    if (!match_window(loop, pixel) || depends_on_any(load.expr, std::span(at_).first(3)))
      return false;
    const auto taps = dimensions(joined(tap_, {at_[3]}), joined(window_, {results_[3]}));
    found_.filter = {{.outer = taps, .code = {load}}, 0};
    if (!found_.expands())
      found_.activation = {
          {.outer = {taps.back()}, .code = {{.kind = Instruction::anchor, .slot = 0}}}, 0};
    std::optional<Stage> tail = after_sum(loop, sum, dimensions(at_, results_));
    if (tail) found_.tail = std::move(*tail);
    return tail.has_value();
  }

  // Cuts the loop's two flat dimensions into the four of the results and the two of the window.
  bool find_axes(const Loop& loop, int pixel, int weight) {
    Index used{loop.code[pixel].expr, loop.code[weight].expr};
    if (!collect_margins(loop, loop.code[pixel].guard, used)) return false;
    int next_id = kFirstDigitId;
    const Digits digits =
        split_into_digits({loop.outer[0].variable, loop.inner[0].variable}, used, next_id);
    auto extent = [](Expr digit) { return digit.atom()->a; };
    results_ = mapped(digits.of_variable[0], extent);
    window_ = mapped(digits.of_variable[1], extent);
    if (results_.size() == 3) results_.insert(results_.begin(), 1);
    if (results_.size() != 4 || window_.size() != 2 || !numel(window_).constant()) return false;
    at_ = axes_of(results_, kFirstAxisId);
    tap_ = axes_of(window_, kFirstTapId);
    return true;
  }

  bool match_window(const Loop& loop, int pixel) {
    const Instruction& load = loop.code[pixel];
    const auto affine = as_affine(load.expr, joined(at_, tap_));
    if (!affine || affine->strides[3] != 1) return false;
    found_.images = results_[0];
    found_.channels = results_[3];
    Index margins;
    collect_margins(loop, load.guard, margins);
    if (!match_axis(0, affine->strides, margins) || !match_axis(1, affine->strides, margins))
      return false;

    const Shape strides{affine->strides[0], affine->strides[4], affine->strides[5], 1};
    const Expr offset =
        affine->offset + found_.y.padding * strides[1] + found_.x.padding * strides[2];
    const Shape shape{found_.images, found_.y.size, found_.x.size, found_.channels};
    found_.image = {load.slot, load.dtype, shape, strides, offset};
    return margins.empty();
  }

  // Takes the margins that are this axis's edges out of `margins`. Without a test of its far edge,
  // the image counts as ending where the windows do.
  bool match_axis(int k, const Shape& strides, Index& margins) {
    const auto stride =
        strides[4 + k] == 0 ? std::nullopt : exact_quotient(strides[1 + k], strides[4 + k]);
    Depthwise::Axis& axis = k ? found_.x : found_.y;
    axis = {0, results_[1 + k], window_[k].hint(), stride ? stride->constant().value_or(0) : 0};
    const Expr unpadded = at_[1 + k] * axis.stride + tap_[k];
    auto take = [&](auto is_edge) {
      const auto found = std::ranges::find_if(margins, is_edge);
      if (found == margins.end()) return std::optional<Expr>();
      const Expr margin = *found;
      margins.erase(found);
      return std::optional(margin);
    };
    const auto near = take([&](Expr e) { return (unpadded - e).constant().has_value(); });
    const auto far = take([&](Expr e) { return !(unpadded + e).has_variables(); });
    axis.padding = near ? (unpadded - *near).hint() : 0;
    axis.size =
        (far ? unpadded + *far + 1 : (axis.results - 1) * axis.stride + axis.taps) - axis.padding;
    return axis.stride > 0 && axis.padding >= 0 && axis.padding < axis.taps;
  }

  // Each pixel of the image must be a row of the matmul's result. It becomes that row of x.
  bool read_through(const Step& matmul) {
    Operand& image = found_.image;
    const Operand& x = matmul.operand(Role::x);
    if (image.slot != found_.expanded_slot || found_.channels != matmul.shape[2] ||
        image.offset != 0)
      return false;
    for (int k = 0; k < 3; k++) {
      const auto rows = exact_quotient(image.strides[k], found_.channels);
      if (!rows) return false;
      image.strides[k] = *rows * x.strides[1];
    }
    image.shape[3] = x.shape[2];
    image = {x.slot, x.dtype, image.shape, image.strides, x.offset};
    return true;
  }

  // The step must sum each channel of each image of what the tail stores.
  void match_pool(const Step& step) {
    const int sum = only_sum(step);
    if (sum == kNone) return;
    const Loop& given = step.loops[0];
    const Shape outer{results_[0], results_[3]}, inner{results_[1], results_[2]};
    if (given.outer[0].extent != numel(outer) || given.inner[0].extent != numel(inner)) return;
    const Loop loop =
        substituted(given, {{given.outer[0].variable, flatten({at_[0], at_[3]}, outer)},
                            {given.inner[0].variable, flatten({at_[1], at_[2]}, inner)}});
    const Instruction& term = loop.code[loop.code[sum].in[0]];
    if (term.kind != Instruction::load || term.guard != kNone || !is_half(term.dtype)) return;
    for (const Instruction& x : found_.tail.loop.code) {
      if (x.kind != Instruction::store || x.slot != term.slot || x.expr != term.expr ||
          x.guard != kNone)
        continue;
      found_.pool = after_sum(loop, sum, dimensions({at_[0], at_[3]}, outer));
      if (found_.pool) found_.tail.result = x.in[0];
    }
  }

  // Each row of the matmul's x must be a pixel that the tail stores.
  void match_projection(const Step& matmul) {
    const Operand& x = matmul.operand(Role::x);
    const Instruction& store = found_.tail.loop.code.back();
    const Index pixel(at_.begin(), at_.end() - 1);
    const Shape pixels(results_.begin(), results_.end() - 1);
    const Expr row = flatten(pixel, pixels);
    // Any other matmul is left for a run in which it expands.
    if (!provably_le(matmul.shape[2], found_.channels) ||
        !provably_le(found_.channels, Depthwise::kMostChannelsToProject))
      return;
    std::optional<Stage> stage = after_product(matmul);
    if (!stage || x.shape != Shape{1, numel(pixels), found_.channels} || x.slot != store.slot ||
        !stores_only_at(found_.tail.loop, x.offset + row * x.strides[1] + at_[3]))
      return;
    const Dimension column = stage->loop.outer[1];
    stage->loop = substituted(stage->loop, {{stage->loop.outer[0].variable, row}});
    stage->loop.outer = joined(dimensions(pixel, pixels), {column});
    found_.projection = std::move(stage);
    found_.tail.result = store.in[0];
  }

  // In one kernel, nothing orders the stages of different threads.
  bool reads_what_it_writes() const {
    std::set<int> read, written;
    for (const Operand& x : parts_[0].operands) read.insert(x.slot);
    if (found_.projection) read.insert(parts_[found_.steps() - 1].operand(Role::w).slot);
    if (!found_.expands()) read.insert(found_.image.slot);
    std::vector<const Stage*> stages{&found_.activation, &found_.filter, &found_.tail};
    for (const auto* last : {&found_.pool, &found_.projection})
      if (*last) stages.push_back(&**last);
    for (const Stage* stage : stages) {
      for (const Instruction& x : stage->loop.code) {
        if (x.kind == Instruction::load) read.insert(x.slot);
        if (x.kind == Instruction::store) written.insert(x.slot);
      }
    }
    return std::ranges::any_of(written, [&](int slot) { return read.contains(slot); });
  }

  std::span<const Step> parts_;
  Depthwise found_;
  Shape results_, window_;  // [images, lines, pixels, channels], and [taps along y, along x].
  Index at_, tap_;          // Their variables.
};

}  // namespace

std::optional<Depthwise> match_depthwise(std::span<const Step> parts) {
  return Matcher(parts).run();
}

}  // namespace kiln
