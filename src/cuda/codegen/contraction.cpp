#include "cuda/codegen/contraction.h"

#include "cuda/codegen/body.h"
#include "cuda/side_job.h"
#include "ir/packed_weights.h"

namespace kiln::cuda {
namespace {

// Defines Factors, the constants that are the same for all rows, and gives their loads.
std::vector<int> write_factors(Source& out, const VectorLoop& vectors) {
  Body body(out, vectors);
  std::vector<int> loads;
  out.line("struct Factors {{");
  for (int i = 0; i < vectors.loop.code.size(); i++) {
    const Instruction& x = vectors.loop.code[i];
    auto moves_it = [&](Expr digit) { return x.expr.depends_on(digit); };
    if (!body.is_plain_load(i) || x.guard != kNone || !out.task().is_constant(x.slot) ||
        !vectors.vector_bytes(i) || std::ranges::any_of(vectors.axes[0].digits, moves_it))
      continue;
    loads.push_back(i);
    out.line("{} {};", body.pack_type(i), body.name_of(i));
  }
  out.line("void load(const Args& a, Index vector) {{");
  body.enter(vectors.axes[1], "vector");
  for (int i : loads) body.fill(i);
  out.line("}}");
  out.line("}};");
  return loads;
}

void write_tail(Source& out, int width, size_t loads_ahead) {
  const Loop& loop = out.task().step.loops[0];
  const VectorLoop vectors(loop, {1, width});
  auto open = [&](Body& body, const char* name, const char* more) {
    out.line("void {}(const Args& a, Index row, Index vector{}) {{", name, more);
    body.enter(vectors.axes[0], "row");
    body.enter(vectors.axes[1], "vector");
  };
  Body early(out, vectors), late(out, vectors);
  std::vector<int> ahead;
  // In an epilogue with quantized values, rows share the float32 scales of their columns. Loading
  // those for each row would take most of the registers, and of L1's time.
  const bool has_quantized = std::ranges::any_of(loop.code, [](const Instruction& x) {
    return (x.kind == Instruction::load || x.kind == Instruction::store) && is_quantized(x.dtype);
  });
  const std::vector<int> factors = has_quantized ? write_factors(out, vectors) : std::vector<int>();
  if (!has_quantized) out.line("struct Factors {{ void load(const Args&, Index) {{}} }};");
  out.line("struct Tail {{");
  for (int i = 0; i < loop.code.size() && ahead.size() < loads_ahead; i++) {
    const Instruction& x = loop.code[i];
    if (has_quantized && x.kind == Instruction::load && out.task().is_constant(x.slot)) continue;
    // One for all lanes, such as a position in a cache or a pixel of an upsampled image.
    const bool is_single = x.kind == Instruction::load && !vectors.vector_bytes(i) &&
                           (x.expr.constant() || out.task().step.op == Op::conv) &&
                           !out.task().is_constant(x.slot);
    if (!early.is_plain_load(i) ||
        !(vectors.vector_bytes(i) || (is_single && !vectors.varies_along(i))))
      continue;
    ahead.push_back(i);
    late.assume(i);
    out.line("{} {};", is_single ? short_name(compute_type(x.dtype)) : early.pack_type(i),
             early.name_of(i));
  }
  open(early, "load", "");
  for (int i : ahead) early.fill(i);
  out.line("}}");
  open(late, "finish", ", const Wide<Result>* x, const Factors& factors, Wide<Result>* stored");
  for (int i : factors) {
    late.assume(i);
    out.line("const auto& {0} = factors.{0};", late.name_of(i));
  }
  late.store_all("");
  if (const SideJob* job = out.task().side_job; job && job->watched != kNone)
    late.copy_stored(job->watched, "stored");
  out.line("}}");
  out.line("}};");
}

// Defines term(a, group, row, column, k) of a convolution, if its filters have gaps.
void write_term(Source& out, const Contraction& c) {
  const Step& step = out.task().step;
  const char* head = "Wide<Result> term(const Args& a, Index i0, Index i1, Index i2, Index i3)";
  out.line("constexpr bool GAPS = {};", step.gaps);
  if (!step.gaps) return out.line("{};", head);

  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  const Window& window = step.window;
  const Index i = axes_of({c.batches, c.rows, c.columns, c.depth});
  const Index tap =
      joined({i[0] * c.columns + i[2]}, unflatten(i[3], {w.shape.begin() + 1, w.shape.end()}));
  Index source = unflatten(i[1], {step.shape.begin(), step.shape.end() - 1});
  source.push_back(i[0] * w.shape.back() + tap.back());
  auto element = [&](const Operand& of, const Index& at) {
    return fmt::format("widen({}[{}])", out.pointer(of.slot, of.dtype),
                       out.index(of.offset + dot(at, of.strides)));
  };
  out.line("inline {} {{", head);
  for (size_t k = 0; k < window.stride.size(); k++) {
    Expr& at = source[k + 1];
    at = at * window.stride[k] + tap[k + 1] * window.dilation[k] - window.padding[k];
    out.line("if ({0} < 0 || {0} >= {1}) return 0;", out.index(at), out.index(x.shape[k + 1]));
  }
  out.line("const Wide<Result> weight = {};", element(w, tap));
  out.line("if (weight == 0 && fn::bitcast(weight) < 0) return 0;");
  out.line("return weight * {};", element(x, source));
  out.line("}}");
}

}  // namespace

Contraction::Contraction(const Step& step) : operand(step.operand(Role::x).dtype) {
  const Shape &shape = step.shape, &b = step.operand(Role::w).shape;
  if (step.op != Op::conv) {
    std::tie(batches, rows, columns, depth) =
        std::tie(shape[0], shape[1], shape[2], step.operand(Role::x).shape[2]);
    return;
  }
  batches = step.window.groups;
  rows = numel({shape.begin(), shape.end() - 1});
  columns = shape.back() / batches;
  depth = numel({b.begin() + 1, b.end()});
}

Expr grouped_weight_address(const Step& step, Expr group, Expr column, Expr k) {
  const Operand& w = step.operand(Role::w);
  const Index columns = unflatten(column, {w.shape.begin() + 1, w.shape.end() - 1});
  return dot(joined(joined({group}, columns), {k}), w.strides);
}

Expr groups_in_use(const Step& step) { return min(step.operand(Role::w).shape[0], step.shape[1]); }

Expr weights_read(const Step& step) {
  Shape shape = step.operand(Role::w).shape;
  if (step.op == Op::grouped_matmul) shape[0] = groups_in_use(step);
  return numel(shape);
}

bool has_adjacent_taps(const Operand& w) {
  if (!numel({w.shape.begin() + 1, w.shape.end()}).constant()) return false;
  const Shape dense = dense_strides(w.shape);
  for (size_t axis = 1; axis + 1 < dense.size(); axis++)
    if (w.shape[axis] != 1 && w.strides[axis] != dense[axis]) return false;
  return true;
}

void write_window(Source& out) {
  const Step& step = out.task().step;
  const bool convolves = step.op == Op::conv;
  const Window w = convolves ? step.window : Window{{1, 1}, {0, 0}, {1, 1}};
  const Shape filter = convolves ? step.operand(Role::w).shape : Shape(4, 1);
  const Shape result = convolves ? step.shape : Shape(4, 1);
  const size_t x = w.stride.size() - 1, y = x - 1;  // Among the spatial axes.
  out.line("constexpr int CHANNELS = {};", filter.back());
  out.line("constexpr int2 TAPS{{{}, {}}};", filter[x + 1], filter[y + 1]);
  for (const auto& [name, each] :
       {std::pair{"STRIDE", w.stride}, {"PADDING", w.padding}, {"DILATION", w.dilation}})
    out.line("constexpr int2 {}{{{}, {}}};", name, each[x], each[y]);
  out.size_function("images", numel({result.begin(), result.end() - 3}));
  out.size_function("height", result[y + 1]);
  out.size_function("width", result[x + 1]);
}

int LoopDraft::add(Instruction x) {
  code.push_back(std::move(x));
  return static_cast<int>(code.size()) - 1;
}

int LoopDraft::load(const Operand& x, Expr address, int domain) {
  return add({.kind = Instruction::load,
              .dtype = x.dtype,
              .expr = x.offset + address,
              .slot = x.slot,
              .domain = domain});
}

int LoopDraft::store(const Operand& x, Expr address, int value) {
  return add({.kind = Instruction::store,
              .dtype = x.dtype,
              .in = {value},
              .expr = x.offset + address,
              .slot = x.slot,
              .domain = code[value].domain});
}

int LoopDraft::converted(int value, DType dtype) {
  if (compute_type(code[value].dtype) == dtype) return value;
  return add(
      {.kind = Instruction::cast, .dtype = dtype, .in = {value}, .domain = code[value].domain});
}

int LoopDraft::weight(const Step& step, Expr batch, Expr column, Expr k, int domain) {
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  auto apply = [&](Fn fn, int a, int b) {
    return add({.kind = Instruction::map,
                .dtype = compute_type(code[a].dtype),
                .fn = fn,
                .in = {a, b},
                .domain = domain});
  };
  auto number = [&](Expr e) {
    return converted(
        add({.kind = Instruction::index, .dtype = DType::i64, .expr = e, .domain = domain}),
        DType::i8);
  };
  const int count = weights_per_element(x.dtype, w.dtype);
  int value = load(w, grouped_weight_address(step, batch, column, k / count), domain);
  if (count == 2) {
    const int byte = converted(value, DType::i8),
              raised = apply(Fn::shl, byte, number(4 - k % 2 * 4));
    value = apply(Fn::shr, raised, number(4));
  }
  value = converted(value, compute_type(step.dtype));
  if (!step.has_groups()) return value;
  const Operand& groups = step.operand(Role::group_scales);
  const Expr group = k / (x.shape[2] / groups.shape[1]);
  if (step.op == Op::grouped_matmul) column = batch * step.shape[2] + column;
  for (int64_t term = 0; term < groups.shape[2].hint(); term++) {
    const int other = load(groups, dot({column, group, term}, groups.strides), domain);
    value = apply(term ? Fn::add : Fn::mul, value, other);
  }
  return converted(value, x.dtype);
}

Loop flat_epilogue(const Step& step, bool adds_bias,
                   const std::function<int(LoopDraft&, Expr row, Expr column)>& sum) {
  const Loop& original = step.loops[0];
  const Shape extents = mapped(original.outer, std::mem_fn(&Dimension::extent));
  LoopDraft loop(numel(extents));
  const Index at = unflatten(loop.outer[0].variable, extents);
  Substitution point;
  for (int k : {0, 1})
    if (original.outer[k].variable.atom()) point.emplace_back(original.outer[k].variable, at[k]);

  auto result = [&](int half) {
    const Expr column = original.gated ? at[1] + (at[1] / kGateRun + half) * kGateRun : at[1];
    int value = sum(loop, at[0], column);
    auto apply = [&](Fn fn, const Operand& x) {
      if (!x) return;
      const int operand = loop.load(x, column * x.strides[0]);
      value = loop.add({Instruction::map, x.dtype, fn, {value, operand}});
    };
    apply(Fn::mul, step.operand(Role::scale));
    if (adds_bias) apply(Fn::add, step.operand(Role::bias));
    return value;
  };
  std::vector<int> moved_to;
  for (Instruction x : original.code) {
    for (int& operand : x.in) operand = moved_to[operand];
    if (x.guard != kNone) x.guard = moved_to[x.guard];
    x.expr = substitute(x.expr, point);
    moved_to.push_back(x.kind == Instruction::anchor ? result(x.slot) : loop.add(x));
  }
  return loop;
}

void write_accessor(Source& out, std::string_view name, const Operand& x, size_t axes) {
  Index index = axes_of(x.shape);
  std::fill(index.begin() + static_cast<ptrdiff_t>(axes), index.end(), 0);
  out.uses(x.offset + dot(axes_of(x.shape), x.strides));
  out.line("inline {}* {}(const Args& a, Index i{}) {{ return {} + ({}); }}", x.dtype, name,
           fmt::join(sequence(0, static_cast<int64_t>(axes)), ", Index i"),
           out.pointer(x.slot, x.dtype), out.index(x.offset + dot(index, x.strides)));
}

bool suits_decoding(const Step& step) {
  const Operand& x = step.operand(Role::x);
  if (!is_half(x.dtype) || !x.shape[2].constant()) return false;
  return !step.has_groups() || x.shape[2] / step.operand(Role::group_scales).shape[1] % 32 == 0;
}

void write_decoding(Source& out) {
  const Step& step = out.task().step;
  const Expr depth = step.operand(Role::x).shape[2];
  out.line("using Weight = {};", step.operand(Role::w).dtype);
  out.line("constexpr int WEIGHT_DEPTH = {};", depth);
  if (step.has_groups()) {
    const Operand& groups = step.operand(Role::group_scales);
    out.line("constexpr int GROUP = {}, TERMS = {};", depth / groups.shape[1], groups.shape[2]);
    const Operand lines{
        groups.slot, groups.dtype, {groups.shape[0], 1}, {groups.strides[0], 1}, groups.offset};
    out.line("constexpr bool GROUPS_ALIGNED = {};", lines.has_aligned_rows() &&
                                                        groups.strides[1] == groups.shape[2] &&
                                                        groups.shape[1] * groups.shape[2] % 8 == 0);
    write_accessor(out, "groups_at", groups, 3);
  } else {
    out.line("constexpr int GROUP = 0, TERMS = 1, GROUPS_ALIGNED = 0;");
    out.line("const Operand* groups_at(const Args&, Index, Index, Index);");
  }
}

void write_contraction(Source& out, size_t loads_ahead) {
  const Task& task = out.task();
  const Step& step = task.step;
  const Contraction c(step);
  const Operand &bias = step.operand(Role::bias), &scale = step.operand(Role::scale);
  const bool gated = step.loops[0].gated;
  const int width = static_cast<int>(alignment_of(c.columns, 8));
  auto is_constant = [&](const Operand& x) { return !x || task.is_constant(x.slot); };
  // A grouped matmul cannot fetch its weights early: an earlier kernel says which it needs.
  const bool has_constant_weights =
      is_constant(step.operand(Role::w)) && step.op != Op::grouped_matmul;

  out.line("using Operand = {};", c.operand);
  out.line("using Result = {};", step.dtype);
  out.line("constexpr bool CONVOLVES = {}, GATED = {}, HAS_BIAS = {}, HAS_SCALE = {};",
           step.op == Op::conv, gated, bool(bias), bool(scale));
  out.line("constexpr bool CONSTANT_WEIGHTS = {}, CONSTANT_AFFINE = {};", has_constant_weights,
           is_constant(bias) && is_constant(scale));
  out.line("constexpr int TAIL_WIDTH = {};", width);
  out.size_function("batches", c.batches);
  out.size_function("rows", c.rows);
  out.size_function("columns", c.columns);
  out.size_function("depth", c.depth);
  out.uses(c.batches * c.rows * c.columns);
  for (const auto& [name, x] : {std::pair{"bias_at", &bias}, {"scale_at", &scale}}) {
    if (*x) write_accessor(out, name, *x, 1);
    if (!*x) out.line("const Wide<Result>* {}(const Args&, Index);", name);
  }
  write_term(out, c);
  write_tail(out, width, loads_ahead);

  const SideJob* job = task.side_job;
  out.line("constexpr bool WATCHES = {};", job && job->watched != kNone);
  out.line("constexpr int JOB_REGISTERS = {};", job ? job->registers : 0);
  if (!job) return;
  out.line(R"(#define SIDE_JOB "{}")", job->file);
  job->write(out);
}

}  // namespace kiln::cuda
