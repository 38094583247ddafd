#include "plan/line_pair.h"

#include "plan/runs.h"
#include "plan/whole_epilogue.h"

namespace kiln {
namespace {

constexpr int kFirstAxisId = 6100;

// The loop over the axes of an image, whose elements its outer dimensions count in order.
Loop over_axes(Loop loop, const Shape& shape) {
  const Index at = unflatten(flatten(axes_of(shape, kFirstAxisId), shape),
                             mapped(loop.outer, std::mem_fn(&Dimension::extent)));
  Substitution point;
  for (size_t k = 0; k < at.size(); k++)
    if (loop.outer[k].variable.atom()) point.emplace_back(loop.outer[k].variable, at[k]);
  for (Instruction& x : loop.code) x.expr = substitute(x.expr, point);
  return loop;
}

// Whether a loop over the image's axes ends with its only store, which fills that image.
bool only_fills(const Loop& loop, const Operand& image) {
  const Instruction& store = loop.code.back();
  return std::ranges::count(loop.code, Instruction::store, &Instruction::kind) == 1 &&
         store.kind == Instruction::store && store.slot == image.slot && store.guard == kNone &&
         store.fn == Fn::none && store.dtype == image.dtype &&
         store.expr == image.offset + dot(axes_of(image.shape, kFirstAxisId), image.strides);
}

// Whether the convolution takes the first step's result only as its image, and writes nothing that
// the first step reads.
bool are_otherwise_apart(const Step& first, const Step& conv) {
  auto buffer_of = [&](const auto& x) {
    return x.slot == kNone ? kNone : conv.slots[x.slot].buffer;
  };
  const int image = buffer_of(conv.operand(Role::x));
  auto takes_image = [&](const Instruction& x) {
    return x.kind != Instruction::anchor && buffer_of(x) == image;
  };
  auto is_overwritten = [&](const Access& own) {
    return std::ranges::any_of(conv.slots,
                               [&](const Access& x) { return x.buffer == own.buffer && x.writes; });
  };
  return std::ranges::count(conv.operands, image, buffer_of) == 1 &&
         std::ranges::none_of(conv.loops[0].code, takes_image) &&
         std::ranges::none_of(first.slots, is_overwritten);
}

}  // namespace

bool is_narrow_line(const Step& step) {
  if (step.op != Op::conv || step.shape.size() != 4 || step.gaps || step.loops[0].gated)
    return false;
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  const Window& window = step.window;
  return is_half(x.dtype) && step.dtype == x.dtype && x.shape[1] == 1 && step.shape[1] == 1 &&
         w.shape[1] == 1 && window.padding[0] == 0 && window.stride[1] == 1 && window.groups == 1 &&
         contains(Shape{16, 32, 64}, x.shape[3]) && provably_le(step.shape[3], x.shape[3]);
}

std::optional<Loop> match_line_pair(std::span<const Step> parts) {
  if (parts.size() != 2 || !std::ranges::all_of(parts, is_narrow_line)) return std::nullopt;
  const Operand &x = parts[0].operand(Role::x), &image = parts[1].operand(Role::x);
  if (parts[0].shape != image.shape || x.shape[3] != image.shape[3] || x.dtype != image.dtype)
    return std::nullopt;
  Loop loop = over_axes(whole_epilogue(parts[0]), image.shape);
  if (!only_fills(loop, image)) return std::nullopt;
  loop.code.back().expr = 0;
  const Index axes = axes_of(image.shape, kFirstAxisId);
  const Expr pixel = axes[2];
  auto moves = [&](const Instruction& each) { return pixel.atom() && each.expr.depends_on(pixel); };
  if (std::ranges::any_of(loop.code, moves)) return std::nullopt;
  loop.outer = {{axes[0], image.shape[0]}, {axes[3], image.shape[3]}};
  return loop;
}

int buffer_within_line_pair(const Step& first, const Step& second) {
  const bool matches = is_narrow_line(first) && is_narrow_line(second) && first.indexing.empty() &&
                       second.indexing.empty() && are_otherwise_apart(first, second) &&
                       match_line_pair(as_one_step(std::array{first, second}).parts);
  return matches ? second.slots[second.operand(Role::x).slot].buffer : kNone;
}

}  // namespace kiln
