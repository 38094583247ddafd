#include "cuda/codegen/repeats.h"

#include "cuda/codegen/source.h"

namespace kiln::cuda {
namespace {

constexpr size_t kMostInstructions = 48;
constexpr int kPointId = 5100, kFirstDigitId = 5101;
constexpr int64_t kPointsOfWarp = 256, kLongestPeriod = 16384;

bool can_be_copied(const Loop& loop) {
  auto is_irregular = [](const Instruction& x) {
    return x.kind == Instruction::position || (x.kind == Instruction::store && x.fn != Fn::none);
  };
  return loop.outer[0].variable.atom() && loop.code.size() <= kMostInstructions &&
         std::ranges::none_of(loop.code, is_irregular);
}

Dimension points(Expr extent) { return {Expr::variable(kPointId, extent), extent}; }

// The loop's code for each of `copies`, with equal instructions once.
Loop copied(const Loop& loop, const Dimension& outer, const std::vector<Substitution>& copies) {
  Loop result = loop;
  result.outer = {outer};
  result.code.clear();
  for (const Substitution& copy : copies) {
    std::vector<int> moved_to;
    for (Instruction x : loop.code) {
      for (int& operand : x.in) operand = moved_to[operand];
      if (x.guard != kNone) x.guard = moved_to[x.guard];
      x.expr = substitute(x.expr, copy);
      moved_to.push_back(static_cast<int>(std::ranges::find(result.code, x) - result.code.begin()));
      if (moved_to.back() == result.code.size()) result.code.push_back(std::move(x));
    }
  }
  return result;
}

// How far apart a thread's points lie: if possible, a multiple of what the addresses divide by.
std::optional<int64_t> period_of(const Loop& loop, int count) {
  auto fits = [&](int64_t period) {
    return period <= kLongestPeriod && loop.outer[0].extent % (period * count) == 0;
  };
  if (!fits(kPointsOfWarp)) return std::nullopt;
  std::set<int64_t> divisors;
  for (const Instruction& x : loop.code)
    for (const Atom* atom : atoms_of(x.expr))
      if (atom->kind == Atom::kQuotient && atom->b.constant()) divisors.insert(atom->b.hint());
  int64_t period = kPointsOfWarp;
  for (int64_t divisor : divisors)
    if (divisor <= kLongestPeriod && fits(std::lcm(period, divisor)))
      period = std::lcm(period, divisor);
  return period;
}

// A loop whose addresses are written over the digits of its outer variable.
struct ByDigits {
  explicit ByDigits(const Loop& original) : loop(original) {
    int next_id = kFirstDigitId;
    const Digits split = split_into_digits(
        {loop.outer[0].variable}, mapped(loop.code, std::mem_fn(&Instruction::expr)), next_id);
    digits = split.of_variable[0];
    extents = mapped(digits, [](Expr digit) { return digit.atom()->a; });
    for (Instruction& x : loop.code) x.expr = substitute(x.expr, split.substitution);
  }

  // Each point takes a box with these sides, which divide the extents.
  Loop in_boxes(const Shape& sides) const {
    Shape boxes = extents;
    for (size_t d = 0; d < digits.size(); d++) boxes[d] = extents[d] / sides[d];
    const Dimension outer = points(numel(boxes));
    const Index box = unflatten(outer.variable, boxes);
    return copied(loop, outer, mapped(sequence(0, numel(sides).hint()), [&](int64_t k) {
                    const Index within = unflatten(k, sides);
                    Substitution copy;
                    for (size_t d = 0; d < digits.size(); d++)
                      copy.emplace_back(digits[d], box[d] * sides[d] + within[d]);
                    return copy;
                  }));
  }

  Loop loop;
  Index digits;
  Shape extents;
};

// The slots of which a loop loads more than L1 holds.
std::set<int> large_slots(const ByDigits& split) {
  constexpr int64_t kSmall = 128 << 10;
  std::set<int> slots;
  for (const Instruction& x : split.loop.code)
    if (x.kind == Instruction::load && x.expr.range().max >= kSmall / byte_size(x.dtype))
      slots.insert(x.slot);
  return slots;
}

// At each point.
double bytes_loaded(const Loop& loop, const std::set<int>& slots) {
  double bytes = 0;
  for (const Instruction& x : loop.code) {
    if (x.kind != Instruction::load || !slots.contains(x.slot)) continue;
    const Expr count = x.domain == kNone ? 1 : loop.inner[x.domain].extent;
    bytes += static_cast<double>(count.hint() * byte_size(x.dtype));
  }
  return bytes;
}

// A digit, other than the last, along which some load is dense.
struct Across {
  size_t digit;
  int count;  // Elements in 16 bytes.
};

std::optional<Across> find_across(const Loop& loop, const Index& digits) {
  for (const Instruction& x : loop.code) {
    if (x.kind != Instruction::load || byte_size(x.dtype) == 1) continue;
    const auto affine = as_affine(x.expr, digits);
    if (!affine || affine->strides.back() == 0 || affine->strides.back() == 1) continue;
    const size_t digit = std::ranges::find(affine->strides, Expr(1)) - affine->strides.begin();
    const int count = static_cast<int>(kAlignment) / byte_size(x.dtype);
    if (digit < digits.size() && digits[digit].atom()->a % count == 0 &&
        alignment_of(x.expr - digits[digit], count) == count)
      return Across{digit, count};
  }
  return std::nullopt;
}

}  // namespace

std::optional<Loop> repeated(const Loop& loop, int count) {
  const std::optional<int64_t> period = can_be_copied(loop) ? period_of(loop, count) : std::nullopt;
  if (!period) return std::nullopt;
  const Dimension outer = points(loop.outer[0].extent / count);
  const Expr first = outer.variable / *period * (*period * count) + outer.variable % *period;
  return copied(loop, outer, mapped(sequence(0, count), [&](int64_t k) {
                  return Substitution{{loop.outer[0].variable, first + k * *period}};
                }));
}

std::optional<Loop> with_shared_loads(const Loop& loop) {
  constexpr double kWorthwhile = 0.8;  // Of the bytes that are left.
  if (!can_be_copied(loop)) return std::nullopt;
  const ByDigits split(loop);
  // In a pointwise loop, the last digit is for a thread's lanes.
  const int usable = static_cast<int>(split.digits.size()) - loop.inner.empty();
  Shape sides(split.digits.size(), 1);
  std::optional<Loop> best;
  const std::set<int> slots = large_slots(split);
  double least = bytes_loaded(loop, slots);
  // Each round doubles the side that leaves the fewest bytes to load.
  for (int round = 0; round < 2; round++) {
    const Shape before = sides;
    least *= 2 * (round == 0 ? kWorthwhile : 1);
    for (int d = 0; d < usable; d++) {
      Shape wider = before;
      wider[d] = wider[d] * 2;
      if (split.extents[d] % wider[d] != 0) continue;
      Loop boxes = split.in_boxes(wider);
      if (const double bytes = bytes_loaded(boxes, slots); bytes < least)
        std::tie(best, least, sides) = std::tie(boxes, bytes, wider);
    }
    if (sides == before) return std::nullopt;
  }
  return best;
}

std::optional<Loop> transposed(const Loop& loop) {
  if (!loop.inner.empty() || !can_be_copied(loop)) return std::nullopt;
  const ByDigits split(loop);
  const Index& digits = split.digits;
  if (digits.size() < 2) return std::nullopt;
  const std::optional<Across> across = find_across(split.loop, digits);
  Shape extents = split.extents;
  if (!across || extents.back() % 4 != 0) return std::nullopt;

  // Both digits are cut again, and their low parts walk a patch.
  const size_t last = digits.size() - 1;
  const int64_t down = alignment_of(extents[across->digit] / across->count, 16);
  const int64_t along = alignment_of(extents[last], 64);
  extents[across->digit] = extents[across->digit] / (across->count * down);
  extents[last] = extents[last] / along;
  extents.insert(extents.end(), {down, along});
  const Dimension outer = points(numel(extents));
  Index at = unflatten(outer.variable, extents);
  at[across->digit] = (at[across->digit] * down + at[last + 1]) * across->count;
  at[last] = at[last] * along + at[last + 2];
  return copied(split.loop, outer, mapped(sequence(0, across->count), [&](int64_t k) {
                  Substitution copy;
                  for (size_t d = 0; d <= last; d++)
                    copy.emplace_back(digits[d], at[d] + (d == across->digit ? k : 0));
                  return copy;
                }));
}

}  // namespace kiln::cuda
