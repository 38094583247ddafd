// A view is guessed from a few points of the loop, and then proved for all of them.
#include "engine/packings.h"

namespace kiln {
namespace {

constexpr int64_t kMaxProbes = 1 << 20, kMaxBoxes = 1 << 12;

// A loop that stores, at each point, an element of a weight or a constant.
class Packer {
 public:
  explicit Packer(const Loop& loop) : code_(loop.code), point_(loop.outer[0].variable) {}

  static bool fits(const Step& step) {
    if (step.op != Op::map || step.loops.size() != 1) return false;
    const Loop& loop = step.loops[0];
    const Instruction& last = loop.code.back();
    auto only_selects = [&](const Instruction& x) {
      using enum Instruction::Kind;
      return x.kind == holds || x.kind == constant || (x.kind == load && x.dtype == last.dtype) ||
             (x.kind == map &&
              (x.fn == Fn::select || (x.fn == Fn::bit_and && x.dtype == DType::b8)));
    };
    return loop.inner.empty() && loop.outer[0].variable.atom() && last.fn == Fn::none &&
           last.guard == kNone && last.expr == loop.outer[0].variable &&
           std::all_of(loop.code.begin(), loop.code.end() - 1, only_selects);
  }

  // The view of the loop's result that holds the `elements` of the weight that `load` reads.
  std::optional<Packing> view_of(int load, int64_t elements, int64_t points) const {
    auto address_at = [&](int64_t point) -> int64_t {
      Sizes at;
      at.bind(point_, point);
      const bool takes = point < points && source([&](Expr e) { return at(e) >= 0; }) == load;
      return takes ? at(code_[load].expr) : kNone;
    };
    // The conditions change only at multiples of `unit`.
    int64_t unit = 0;
    std::set<int64_t> steps{1};
    for (const Instruction& x : code_) {
      for (const Atom* atom : atoms_of(x.expr)) {
        if (atom->kind != Atom::kQuotient || !atom->b.constant()) continue;
        steps.insert(*atom->b.constant());
        if (x.kind == Instruction::holds) unit = std::gcd(unit, *atom->b.constant());
      }
    }
    Packing view;
    for (int64_t probes = 0; address_at(view.offset) != 0;
         view.offset += std::max<int64_t>(unit, 1))
      if (view.offset >= points || ++probes > kMaxProbes) return std::nullopt;

    std::map<int64_t, int64_t, std::greater<>>
        strides;  // From a stride of the weight to the view's.
    for (int64_t step : steps)
      if (const int64_t moved = address_at(view.offset + step); moved > 0)
        strides.emplace(moved, step);
    for (auto [moved, step] : strides) {
      if (elements % moved != 0) return std::nullopt;
      view.shape.push_back(std::exchange(elements, moved) / moved);
      view.strides.push_back(step);
    }
    return elements == 1 && holds(view, load, points) ? std::optional(view) : std::nullopt;
  }

  // How many points store an element of a weight, and not a constant. Splits the points into boxes,
  // with a side for each digit of a point, until all those of a box store from one source.
  std::optional<int64_t> loaded_points() const {
    std::vector<Expr> margins;
    for (const Instruction& x : code_)
      if (x.kind == Instruction::holds) margins.push_back(x.expr);
    int next_id = point_.atom()->id + 1;
    const Index digits = split_into_digits({point_}, margins, next_id).of_variable[0];
    const Shape radices = mapped(digits, [](Expr digit) { return digit.atom()->a; });

    struct Box {
      Ints first, extents;
    };
    std::vector<Box> boxes{{Ints(digits.size()), Sizes()(radices)}};
    int64_t count = 0;
    for (int64_t visited = 0; !boxes.empty(); visited++) {
      if (visited == kMaxBoxes) return std::nullopt;
      Box box = std::move(boxes.back());
      boxes.pop_back();
      const Shape shape(box.extents.begin(), box.extents.end());
      const Index axes = axes_of(shape, next_id);
      const Expr point =
          flatten({box.first.begin(), box.first.end()}, radices) + flatten(axes, radices);
      std::optional<Expr> undecided;
      const int load = source([&](Expr margin) {
        const std::optional<bool> known = prove(margin, point);
        if (!known) undecided = substitute(margin, {{point_, point}});
        return known;
      });
      if (load != kNone) count += Sizes()(numel(shape));
      if (load != kNone || !undecided) continue;
      const auto axis = std::ranges::find_first_of(axes, undecided->leaves());
      if (axis == axes.end()) return std::nullopt;
      const size_t k = axis - axes.begin();
      Box& lower = boxes.emplace_back(box);
      lower.extents[k] /= 2;
      box.first[k] += lower.extents[k];
      box.extents[k] -= lower.extents[k];
      boxes.push_back(std::move(box));
    }
    return count;
  }

 private:
  using Judge = std::function<std::optional<bool>(Expr margin)>;

  // Whether `margin` >= 0, if that is the same for all values of `point`.
  std::optional<bool> prove(Expr margin, Expr point) const {
    const Expr there = substitute(margin, {{point_, point}});
    if (provably_le(0, there)) return true;
    return provably_lt(there, 0) ? std::optional(false) : std::nullopt;
  }

  // Proves that each element of the view is that element of the weight.
  bool holds(const Packing& view, int load, int64_t points) const {
    const Shape shape(view.shape.begin(), view.shape.end());
    const Index index = axes_of(shape, point_.atom()->id + 1);
    const Expr point = view.offset + dot(index, {view.strides.begin(), view.strides.end()});
    return provably_lt(point, points) &&
           source([&](Expr margin) { return prove(margin, point); }) == load &&
           substitute(code_[load].expr, {{point_, point}}) == flatten(index, shape);
  }

  // The value of the condition that instruction i computes, if it is known.
  std::optional<bool> truth(int i, const Judge& judge) const {
    if (i == kNone) return true;
    const Instruction& x = code_[i];
    if (x.kind == Instruction::holds) return judge(x.expr);
    if (x.fn != Fn::bit_and) return std::nullopt;
    const std::optional<bool> a = truth(x.in[0], judge), b = truth(x.in[1], judge);
    return a == false || b == false ? false : a && b ? a : std::nullopt;
  }

  // The load whose value is stored, if that is known.
  int source(const Judge& judge) const {
    for (int i = code_.back().in[0];;) {
      const Instruction& x = code_[i];
      if (x.kind == Instruction::load) return truth(x.guard, judge) == true ? i : kNone;
      const auto takes_first = x.fn == Fn::select ? truth(x.in[0], judge) : std::nullopt;
      if (!takes_first) return kNone;
      i = x.in[*takes_first ? 1 : 2];
    }
  }

  const std::vector<Instruction>& code_;
  Expr point_;
};

class PackingFinder {
 public:
  explicit PackingFinder(const Plan& plan)
      : plan_(plan), readers_(plan.buffers.size()), writers_(plan.buffers.size()) {
    for (const auto* steps : {&plan.prepare, &plan.run}) {
      for (const Step& step : *steps) {
        for (const Access& slot : step.slots) {
          readers_[slot.buffer] += slot.reads;
          writers_[slot.buffer] += slot.writes;
        }
      }
    }
  }

  // One for each weight that this step of `prepare` reads, or none unless all of them have one.
  std::vector<Packing> packings_in(int position) {
    const Step& step = plan_.prepare[position];
    if (!Packer::fits(step)) return {};
    const Loop& loop = step.loops[0];
    const int target = step.slots[loop.code.back().slot].buffer;
    const Buffer& packed = plan_.buffers[target];
    if (packed.storage != Storage::prepared || writers_[target] != 1 ||
        packed.dtype != loop.code.back().dtype)
      return {};

    std::vector<Packing> packings;
    int64_t viewed = 0;
    for (int load = 0; load < loop.code.size(); load++) {
      if (loop.code[load].kind != Instruction::load) continue;
      const int from = step.slots[loop.code[load].slot].buffer;
      const Buffer& weight = plan_.buffers[from];
      if (weight.storage != Storage::weight || readers_[from] != 1 ||
          weight.dtype != packed.dtype ||
          std::ranges::count(packings, weight.position, &Packing::weight) > 0)
        return {};
      const int64_t elements = Sizes()(weight.elements);
      const std::optional<Packing>& view = view_of(loop, load, elements);
      if (!view) return {};
      packings.push_back(
          {weight.position, position, target, view->shape, view->strides, view->offset});
      viewed += elements;
    }
    // What the views leave out must be padding. If it were a second copy of some elements, a write
    // to a view would miss it.
    if (viewed != points_of(loop) && viewed != loaded_points(loop)) return {};
    return packings;
  }

 private:
  static int64_t points_of(const Loop& loop) { return Sizes()(loop.outer[0].extent); }

  // These two remember their answers, since a model's layers repeat.
  const std::optional<Packing>& view_of(const Loop& loop, int load, int64_t elements) {
    const auto [known, is_new] = views_.try_emplace({loop.text(), load, elements});
    if (is_new) known->second = Packer(loop).view_of(load, elements, points_of(loop));
    return known->second;
  }
  std::optional<int64_t> loaded_points(const Loop& loop) {
    const auto [known, is_new] = loaded_points_.try_emplace(loop.text());
    if (is_new) known->second = Packer(loop).loaded_points();
    return known->second;
  }

  const Plan& plan_;
  Ints readers_, writers_;  // By buffer: how many steps do so.
  std::map<std::tuple<std::string, int, int64_t>, std::optional<Packing>> views_;
  std::map<std::string, std::optional<int64_t>> loaded_points_;
};

}  // namespace

std::vector<Packing> packings_of(const Plan& plan) {
  PackingFinder finder(plan);
  std::vector<Packing> all;
  for (int i = 0; i < plan.prepare.size(); i++) all = joined(std::move(all), finder.packings_in(i));
  return all;
}

}  // namespace kiln
