#include "cuda/codegen/pair_stage.h"

#include "cuda/codegen/body.h"

namespace kiln::cuda {

void write_pair_stage(Source& out, std::string_view name, const Depthwise::Stage& stage,
                      bool stores) {
  const size_t last = stage.loop.outer.size() - 1;
  std::vector<int> widths(last + 1, 1);
  widths[last] = 2;
  const VectorLoop vectors(stage.loop, widths);
  auto moves = [&](const Instruction& x) {
    for (size_t k = 0; k < last; k++)
      for (Expr digit : vectors.axes[k].digits)
        if (x.expr.depends_on(digit)) return true;
    return false;
  };
  Body of_pair(out, vectors), of_point(out, vectors), rest(out, vectors);
  std::vector<int> loads_of_pair, loads_of_point;
  for (int i = 0; i < vectors.loop.code.size(); i++) {
    const Instruction& x = vectors.loop.code[i];
    if (!rest.is_plain_load(i) || !vectors.vector_bytes(i) || x.guard != kNone) continue;
    (moves(x) ? loads_of_point : loads_of_pair).push_back(i);
    rest.assume(i);
  }
  auto declare = [&](const std::vector<int>& loads) {
    for (int i : loads) out.line("{} {};", rest.pack_type(i), rest.name_of(i));
  };

  out.line("struct {} {{", name);
  declare(loads_of_pair);
  out.line("void load(const Args& a, Index pair) {{");
  of_pair.enter(vectors.axes[last], "pair");
  for (int i : loads_of_pair) of_pair.fill(i);
  out.line("}}");

  out.line("struct Point {{");
  out.line("Index at{};", fmt::join(sequence(0, std::ssize(widths)), ", at"));
  declare(loads_of_point);
  out.line("void load(const Args& a) {{");
  for (size_t k = 0; k <= last; k++) of_point.enter(vectors.axes[k], fmt::format("at{}", k));
  for (int i : loads_of_point) of_point.fill(i);
  out.line("}}");
  out.line("}};");

  out.line("void apply(const Args& a, const Point& point, const f32* x, f32* y) const {{");
  for (size_t k = 0; k <= last; k++) {
    out.line("const Index at{0} = point.at{0};", k);
    rest.enter(vectors.axes[k], fmt::format("at{}", k));
  }
  for (int i : loads_of_point) out.line("const auto& {0} = point.{0};", rest.name_of(i));
  if (stores) rest.store_all("");
  if (stage.result != kNone) out.line("EACH(l, 2) y[l] = {};", rest.value(stage.result));
  out.line("}}");
  out.line("}};");
}

}  // namespace kiln::cuda
