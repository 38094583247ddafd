#include "cuda/codegen/channel_map.h"

#include "cuda/codegen/body.h"

namespace kiln::cuda {
namespace {

// For each instruction but the store, whether it depends on the map's argument.
std::vector<bool> needing_argument(const ChannelMap& map) {
  std::vector<bool> needs;
  for (int i = 0; i + 1 < map.code.size(); i++)
    needs.push_back(map.code[i].kind == Instruction::anchor ||
                    std::ranges::any_of(map.dependencies(i), [&](int j) -> bool { return needs[j]; }));
  return needs;
}

}  // namespace

void write_channel_map(Source& out, std::string_view name, const ChannelMap& map, int width) {
  const VectorLoop vectors(map, {1, width});
  const std::vector<bool> needs_argument = needing_argument(map);
  Body body(out, vectors);
  out.line("inline auto {}(const Args& a, Index image, Index vector) {{", name);
  body.enter(vectors.axes[0], "image");
  body.enter(vectors.axes[1], "vector");
  for (int i = 0; i < needs_argument.size(); i++)
    if (!needs_argument[i]) body.value(i);
  out.line("return [=](const f32* x, f32* y) {{");
  out.line("EACH(l, {}) y[l] = {};", width, body.value(map.code.back().in[0]));
  out.line("}};");
  out.line("}}");
}

double cycles_of(const ChannelMap& map) {
  constexpr double kUnpackAndPack = 6, kFunction = 14, kOther = 1.5;
  const std::vector<bool> needs_argument = needing_argument(map);
  double cycles = kUnpackAndPack;
  for (size_t i = 0; i < needs_argument.size(); i++) {
    const Instruction& x = map.code[i];
    const bool is_function = x.kind == Instruction::map && (x.fn < Fn::floor || x.fn == Fn::div);
    if (needs_argument[i] && x.kind != Instruction::anchor) cycles += is_function ? kFunction : kOther;
  }
  return cycles;
}

}  // namespace kiln::cuda
