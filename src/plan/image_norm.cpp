#include "plan/image_norm.h"

#include "plan/pattern.h"

namespace kiln {
namespace {

using enum Instruction::Kind;

bool has_two_sums(const Step& step) {
  return step.op == Op::map && step.loops.size() == 1 && step.indexing.empty() &&
         step.loops[0].inner.size() == 1 && LoopPattern(step.loops[0]).all(reduce).size() == 2;
}

// The first loop stores sum(x) and sum((x - pivot)^2) at its own point.
struct Chunks {
  int x = kNone;
  int totals_slot = kNone, squares_slot = kNone;
};

std::optional<Chunks> match_chunks(const Loop& loop) {
  const LoopPattern code(loop);
  const std::vector<int> stores = code.all(store);
  auto is_at_point = [&](int i) { return code[i].expr == loop.outer[0].variable; };
  if (stores.size() != 2 || !std::ranges::all_of(stores, is_at_point)) return std::nullopt;
  const Instruction &totals = code[stores[0]], &squares = code[stores[1]];
  const int x = code.term(totals.in[0]);
  int deviation = code.root(code.term(squares.in[0]));
  if (!code.is(x, load)) return std::nullopt;
  if (code[x].guard != kNone) deviation = code.operand(deviation, Fn::select, 1);
  if (code.operand(deviation, Fn::sub, 0) != x) return std::nullopt;
  return Chunks{x, totals.slot, squares.slot};
}

// The second has sum(total), and sum(max(squares - surplus, 0) + n * apart * apart), where `apart`
// is total / n - mean. Gives the load of a chunk's total.
int match_groups(const Loop& loop, const Chunks& chunks, ImageNorm& norm) {
  const LoopPattern code(loop);
  for (int i : code.all(store))
    if (code[i].domain != kNone) return kNone;
  norm.total = code.all(reduce)[0];
  norm.squares = code.all(reduce)[1];
  const int total = code.term(norm.total), term = code.term(norm.squares);
  const int own = code.operand(code.operand(term, Fn::add, 0), Fn::max, 0);
  const int squares = code.operand(own, Fn::sub, 0), between = code.operand(term, Fn::add, 1);
  const int apart = code.operand(between, Fn::mul, 1);
  norm.mean = code.operand(apart, Fn::sub, 1);
  const bool fits = code.is(total, load) && code[total].slot == chunks.totals_slot &&
                    code.is(squares, load) && code[squares].slot == chunks.squares_slot &&
                    code[squares].expr == code[total].expr &&
                    code.operand(code.operand(between, Fn::mul, 0), Fn::mul, 1) == apart &&
                    code.operand(code.operand(apart, Fn::sub, 0), Fn::div, 0) == total &&
                    code.operand(norm.mean, Fn::div, 0) == norm.total;
  return fits && code[norm.mean].domain == kNone ? total : kNone;
}

// Whether the guard says that `pixel` < `pixels`, perhaps by comparing their lines.
bool is_end_of_image(const Instruction& guard, Expr pixel, Expr pixels) {
  if (guard.kind != holds) return false;
  Shape widths{1};
  for (const Atom* x : atoms_of(guard.expr))
    if (x->kind == Atom::kQuotient && !x->b.has_variables()) widths.push_back(x->b);
  return std::ranges::any_of(widths, [&](Expr width) {
    const std::optional<Expr> lines = exact_quotient(pixels, width);
    return lines && guard.expr == *lines - 1 - pixel / width;
  });
}

// Whether the first loop's points are [image][chunk][channel], and its chunks cover each image.
bool covers_images(const Loop& loop, const Instruction& x, const StoredMatrix& matrix,
                   const ImageNorm& norm, Expr chunks) {
  const Shape shape{norm.images, chunks, norm.channels};
  if (loop.outer[0].extent != numel(shape)) return false;
  const Index at = unflatten(loop.outer[0].variable, shape);
  const Expr length = loop.inner[0].extent, pixel = at[1] * length + loop.inner[0].variable;
  if (x.expr != matrix.address(at[0] * norm.pixels + pixel, at[2])) return false;
  return x.guard == kNone ? chunks * length == norm.pixels
                          : is_end_of_image(loop.code[x.guard], pixel, norm.pixels);
}

// Whether each point of the second loop reads all chunks of one group.
bool covers_groups(const Loop& loop, const Instruction& total, const ImageNorm& norm, Expr chunks) {
  const Index group =
      unflatten(loop.outer[0].variable, {norm.images, norm.channels / norm.group_size});
  const Index term = unflatten(loop.inner[0].variable, {chunks, norm.group_size});
  return total.expr == flatten({group[0], term[0], group[1] * norm.group_size + term[1]},
                               {norm.images, chunks, norm.channels});
}

// What the run's first step stores: a row for each pixel.
struct Images {
  StoredMatrix matrix;
  Expr rows, channels;
};

std::optional<Images> images_of_epilogue(const Step& step, int slot) {
  const bool is_one_matrix =
      step.op == Op::conv ? step.window.groups == 1 : step.op == Op::matmul && step.shape[0] == 1;
  if (!is_one_matrix || step.prologue()) return std::nullopt;
  const Loop& epilogue = step.loops[0];
  const std::optional<StoredMatrix> matrix = stored_matrix(epilogue, slot);
  if (!matrix) return std::nullopt;
  return Images{*matrix, epilogue.outer[0].extent, epilogue.outer[1].extent};
}

// A pointwise loop has one flat dimension, so the channels are taken from how far apart the terms
// of a chunk lie.
std::optional<Images> images_of_loop(const Step& step, const Instruction& x, Expr term) {
  if (step.loops.size() != 1 || !step.loops[0].inner.empty() || !term.atom()) return std::nullopt;
  Loop loop = step.loops[0];
  const Expr channels = substitute(x.expr, {{term, 1}}).hint() - x.expr.hint();
  if (channels.hint() <= 0 || !loop.outer[0].variable.atom()) return std::nullopt;
  const std::optional<Expr> rows = exact_quotient(loop.outer[0].extent, channels);
  if (!rows) return std::nullopt;
  const Index at = axes_of({*rows, channels});
  for (Instruction& each : loop.code)
    each.expr = substitute(each.expr, {{loop.outer[0].variable, at[0] * channels + at[1]}});
  loop.outer = {{at[0], *rows}, {at[1], channels}};
  const std::optional<StoredMatrix> matrix = stored_matrix(loop, x.slot);
  if (!matrix || matrix->pitch != channels) return std::nullopt;
  return Images{*matrix, *rows, channels};
}

}  // namespace

std::optional<ImageNorm> match_image_norm(std::span<const Step> parts) {
  if (parts.size() != ImageNorm::kSteps || !has_two_sums(parts[1]) || !has_two_sums(parts[2]))
    return std::nullopt;
  const Step& source = parts[0];
  const Loop &first = parts[1].loops[0], &second = parts[2].loops[0];
  const std::optional<Chunks> chunks = match_chunks(first);
  if (!chunks) return std::nullopt;
  const Instruction& x = first.code[chunks->x];
  const std::optional<Images> stored = source.op == Op::map
                                           ? images_of_loop(source, x, first.inner[0].variable)
                                           : images_of_epilogue(source, x.slot);
  if (!stored) return std::nullopt;
  ImageNorm norm{.store = stored->matrix.store, .channels = stored->channels.hint()};
  const int total = match_groups(second, *chunks, norm);
  if (total == kNone) return std::nullopt;

  // The loops have only flat sizes, so each size of a group is tried.
  for (norm.group_size = 1; norm.group_size <= norm.channels; norm.group_size++) {
    if (norm.channels % norm.group_size != 0) continue;
    const auto images = exact_quotient(second.outer[0].extent, norm.channels / norm.group_size);
    const auto count = exact_quotient(second.inner[0].extent, norm.group_size);
    const auto pixels = images ? exact_quotient(stored->rows, *images) : std::nullopt;
    if (!count || !pixels || (source.op == Op::conv && *images != source.shape[0])) continue;
    std::tie(norm.images, norm.pixels) = std::tie(*images, *pixels);
    if (covers_images(first, x, stored->matrix, norm, *count) &&
        covers_groups(second, second.code[total], norm, *count))
      return norm;
  }
  return std::nullopt;
}

}  // namespace kiln
