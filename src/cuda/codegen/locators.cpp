#include "cuda/codegen/locators.h"

#include "cuda/codegen/body.h"
#include "cuda/codegen/row_groups.h"

namespace kiln::cuda {
namespace {

// Where element k of a row lies, and what must not be negative for it to be there.
struct Location {
  Expr address;
  std::vector<Expr> margins;
};

Location locate(const Step& step, Role role, Expr batch, Expr row, Expr k) {
  const Operand& x = step.operand(role);
  auto address = [&](const Index& index) { return x.offset + dot(index, x.strides); };
  if (is_grouped(step) && role == Role::w)
    return {x.offset + grouped_weight_address(step, batch, row, k)};
  if (step.op != Op::conv) return {address({batch, row, k})};
  const Shape& filter = step.operand(Role::w).shape;
  const Index tap = unflatten(k, {filter.begin() + 1, filter.end()});
  if (role == Role::w) return {address(joined({batch * Contraction(step).columns + row}, tap))};

  Index index = unflatten(row, {step.shape.begin(), step.shape.end() - 1});
  std::vector<Expr> margins;
  const Window& w = step.window;
  for (size_t axis = 0; axis < w.stride.size(); axis++) {
    Expr& i = index[axis + 1];
    i = i * w.stride[axis] + tap[axis] * w.dilation[axis] - w.padding[axis];
    for (Expr margin : {i, x.shape[axis + 1] - 1 - i})
      if (!provably_le(0, margin)) margins.push_back(margin);
  }
  index.push_back(batch * filter.back() + tap.back());
  return {address(index), margins};
}

void write_locator(Source& out, const char* name, Role role) {
  const Step& step = out.task().step;
  const Contraction c(step);
  const Operand& x = step.operand(role);
  Loop loop;
  const Expr batches = is_grouped(step) ? x.shape[0] : c.batches;
  for (Expr extent : {batches, role == Role::w ? c.columns : c.rows, c.depth})
    loop.outer.push_back({Expr::variable(static_cast<int>(loop.outer.size()), extent), extent});
  const Location location =
      locate(step, role, loop.outer[0].variable, loop.outer[1].variable, loop.outer[2].variable);
  loop.code.push_back({.kind = Instruction::index, .dtype = DType::i64, .expr = location.address});
  for (Expr margin : location.margins)
    loop.code.push_back({.kind = Instruction::holds, .dtype = DType::b8, .expr = margin});

  const VectorLoop vectors(loop, {1, 1, 1});
  Body body(out, vectors);
  out.line("inline const {}* {}(const Args& a, Index batch, Index row, Index k) {{", x.dtype, name);
  for (int k = 0; const char* number : {"batch", "row", "k"}) body.enter(vectors.axes[k++], number);
  std::string inside = "true";
  for (int i = 1; i < loop.code.size(); i++) inside += " && " + body.value(i);
  const std::string offset = body.value(0);
  out.line("return {} ? {} + {} : nullptr;", inside, out.pointer(x.slot, x.dtype), offset);
  out.line("}}");
}

}  // namespace

int64_t run_length(const Step& step, Role role) {
  const Operand& x = step.operand(role);
  if (x.strides.back() != 1) return 1;
  int64_t length =
      alignment_of(step.operand(Role::w).shape.back(), kAlignment / byte_size(x.dtype));
  for (size_t axis = 0; axis + 1 < x.shape.size(); axis++)
    length = alignment_of(x.strides[axis], length);
  return alignment_of(x.offset, length);
}

void write_locators(Source& out) {
  write_locator(out, "x_at", Role::x);
  write_locator(out, "w_at", Role::w);
}

}  // namespace kiln::cuda
