// Turns a cluster into a step, by evaluating its members' nodes at their positions.
#include "plan/planner.h"

namespace kiln::planning {
namespace {

constexpr int kFirstInnerId = 2, kFirstPositionId = 100;

class Emitter {
 public:
  Emitter(const Cluster& cluster, const Grouping& grouping, const Layouts& layouts)
      : cluster_(cluster), grouping_(grouping), layouts_(layouts), loop_(cluster.frame) {}

  Step run(const std::vector<bool>& stored) {
    Value anchor = cluster_.anchor;
    if (anchor) describe(anchor);
    if (anchor && !has_epilogue(anchor->op)) return std::move(step_);
    if (anchor && stored[layouts_.place(anchor).buffer]) store_anchor();
    if (anchor && !loop_.gated) held_[anchor] = anchor_result(0);
    for (const Member& member : cluster_.members)
      emit_member(member, stored[layouts_.place(member.group->target).buffer]);
    loop_.sweep();
    step_.loops.push_back(std::move(loop_));
    return std::move(step_);
  }

 private:
  // An int below is an instruction's position in the loop's code, and stands for its result.

  void store_anchor() {
    for (int half = 0; half <= loop_.gated; half++)
      store(cluster_.anchor,
            loop_.gated ? paired_position(cluster_, half) : cluster_.anchor_position,
            anchor_result(half));
    stores_anchor_ = true;
  }

  void emit_member(const Member& member, bool is_stored) {
    const Group& group = *member.group;
    const bool is_per_row = numel(group.value->shape) == loop_.outer[0].extent;
    store_domain_ = cluster_.frame.inner.empty() || is_per_row ? kNone : 0;
    if (!step_.origin) step_.origin = group.target->origin;
    int guard = kNone;
    for (Expr margin : member.margins) guard = both(guard, not_negative(margin));
    if (group.scatters) return scatter(group.target, member.position, guard);

    const bool is_whole_target = group.value == group.target;
    const int result = is_whole_target ? compute(group.value, member.position, kNone)
                                       : evaluate(group.value, member.position, kNone);
    if (is_stored)
      store(group.target, at(group.destination, group.value->shape, member.position), result,
            guard);
    if (!is_whole_target || cluster_.is_paired) return;
    // Later members take it from a register, rounded as it would be in memory.
    held_[group.target] = as_stored(group.target, result);
    held_at_[group.target] = flatten(member.position, group.value->shape);
  }

  void describe(Value x) {
    static_cast<Attributes&>(step_) = *x;
    step_.op = x->op;
    step_.dtype = x->dtype;
    step_.shape = x->shape;
    step_.origin = x->origin;
    if (!x->bodies.empty()) return describe_control(x);
    const bool has_roles = x->roles.size() > 0;
    for (size_t k = 0; k < x->in.size(); k++)
      step_.operands.push_back(strided(x->in[k], has_roles ? x->roles[k] : Role::x));
    if (writes_result(x->op)) step_.operands.push_back(strided(x, Role::result));
  }

  void describe_control(Value x) {
    for (Value operand : x->in) {
      const bool carried = step_.slots.size() < x->bodies[0]->updates.size();
      step_.slots.push_back({layouts_.place(operand).buffer, true, carried});
    }
    for (Value result : cluster_.results) {
      step_.axes.push_back(result->axes[0]);
      step_.slots.push_back({layouts_.place(result).buffer, false, true});
    }
  }

  Operand strided(Value x, Role role) {
    const Index axes = axes_of(x->shape);
    const Place place = layouts_.locate(x, axes).value();
    const auto affine = as_affine(place.address, axes);
    ensure(affine.has_value(), "an operand at {} is not strided", place.address);
    return {slot(place.buffer, role == Role::result),
            x->dtype,
            x->shape,
            affine->strides,
            affine->offset,
            role};
  }

  int slot(int buffer, bool writes) {
    auto found = std::ranges::find(step_.slots, buffer, &Access::buffer);
    if (found == step_.slots.end()) found = step_.slots.insert(found, {buffer});
    (writes ? found->writes : found->reads) = true;
    return static_cast<int>(found - step_.slots.begin());
  }

  // Appends an instruction, in the innermost dimension that it depends on, unless it has an equal.
  int add(Instruction x) {
    loop_.code.push_back(x);
    const int id = static_cast<int>(loop_.code.size()) - 1;
    if (x.kind != Instruction::reduce) {
      for (int j : loop_.dependencies(id)) x.domain = std::max(x.domain, loop_.code[j].domain);
      for (int k = 0; const Dimension& d : loop_.inner) {
        if (d.variable.atom() && x.expr.depends_on(d.variable)) x.domain = k;
        k++;
      }
    }
    loop_.code.back() = x;
    const auto first = std::ranges::find(loop_.code, x) - loop_.code.begin();
    if (first != id) loop_.code.pop_back();
    return static_cast<int>(first);
  }

  DType type_of(int i) const { return compute_type(loop_.code[i].dtype); }
  int constant(Scalar value, DType dtype) {
    return add({.kind = Instruction::constant, .dtype = dtype, .value = value.to(dtype)});
  }
  int cast(int x, DType dtype) {
    if (loop_.code[x].dtype == dtype || type_of(x) == dtype) return x;
    return add({.kind = Instruction::cast, .dtype = dtype, .in = {x}});
  }
  int as_stored(Value x, int result) { return is_half(x->dtype) ? cast(result, x->dtype) : result; }
  int anchor_result(int half) {
    Value x = cluster_.anchor;
    const int sum =
        add({.kind = Instruction::anchor, .dtype = compute_type(x->dtype), .slot = half});
    return x->exact || stores_anchor_ ? cast(sum, x->dtype) : sum;
  }
  int select(int condition, int a, int b) {
    if (condition == kNone) return a;
    return add({Instruction::map, type_of(a), Fn::select, {condition, a, b}});
  }
  // Conditions are kNone where they always hold.
  int both(int a, int b) {
    if (a == kNone || b == kNone || a == b) return std::max(a, b);
    return add({Instruction::map, DType::b8, Fn::bit_and, {a, b}});
  }
  int not_negative(Expr e) {
    if (provably_le(0, e)) return kNone;
    return add({.kind = Instruction::holds, .dtype = DType::b8, .expr = e});
  }
  int within(Expr index, Expr extent) {
    return both(not_negative(index), not_negative(extent - 1 - index));
  }

  void store(Value target, const Index& index, int value, int guard = kNone, Fn fn = Fn::none) {
    const Place place = layouts_.locate(target, index).value();
    loop_.code.push_back({.kind = Instruction::store,
                          .dtype = target->dtype,
                          .fn = fn,
                          .in = {value},
                          .guard = guard,
                          .expr = place.address,
                          .slot = slot(place.buffer, true),
                          .domain = store_domain_});
  }

  // Puts the positions that x takes from its operands into `index`. Returns whether all are valid.
  int read_positions(Value x, const Index& element, int guard, Index& index) {
    int valid = guard;
    for (size_t k = 0; k < x->axes.size(); k++) {
      const Expr extent = x->in[0]->shape[x->axes[k]];
      const int value = evaluate(x->positions()[k], element, guard);
      const auto [known, is_new] =
          sites_.try_emplace({value, guard, extent.hash()}, static_cast<int>(sites_.size()));
      if (is_new) step_.indexing.push_back(x->origin);
      const int site = known->second;
      const Expr variable = Expr::variable(kFirstPositionId + site, max(extent, 1));
      index[x->axes[k]] = variable;
      valid = both(valid, add({.kind = Instruction::position,
                               .dtype = DType::b8,
                               .in = {value},
                               .guard = guard,
                               .expr = variable,
                               .extent = extent,
                               .site = site}));
    }
    return valid;
  }

  void scatter(Value x, const Index& element, int guard) {
    Index index = at(x->index, x->updates()->shape, element);
    const int valid = read_positions(x, element, kNone, index);
    slot(layouts_.place(x).buffer, false);
    store(x, index, evaluate(x->updates(), element, kNone), both(guard, valid), x->fn);
  }

  // x[index], from a register, from memory, or computed. It is needed only where `guard` holds.
  int evaluate(Value x, const Index& index, int guard) {
    const bool is_held = held_.contains(x);
    if (is_held && (!cluster_.recomputes || held_at_[x] == flatten(index, x->shape)))
      return held_[x];
    if (x == cluster_.anchor) {
      const Expr column = flatten(index, x->shape) % (2 * kGateRun);
      return anchor_result(column.hint() >= kGateRun);
    }
    for (const Known& known : known_[x])
      if (known.index == index && known.guard == guard) return known.result;
    const int result = is_held                      ? as_stored(x, compute(x, index, guard))
                       : grouping_.in_memory[x->id] ? load(x, index, guard)
                                                    : compute(x, index, guard);
    known_[x].push_back({index, guard, result});
    return result;
  }

  int load(Value x, const Index& index, int guard) {
    const Place place = layouts_.locate(x, index).value();
    if (guard != kNone && guard == row_end_ && std::ranges::equal(index, x->shape, provably_within))
      guard = kNone;
    return add({.kind = Instruction::load,
                .dtype = x->dtype,
                .guard = guard,
                .expr = place.address,
                .slot = slot(place.buffer, false)});
  }

  // x[index] from its operands, even if x is stored.
  int compute(Value x, const Index& index, int guard) {
    switch (x->op) {
      case Op::constant:
        return constant(x->value, x->dtype);
      case Op::index:
        return add({.kind = Instruction::index,
                    .dtype = DType::i64,
                    .expr = at(x->index[0], x->shape, index)});
      case Op::map:
        return map(x, mapped(x->in, [&](Value v) { return evaluate(v, index, guard); }));
      case Op::cast: {
        const int operand = evaluate(x->in[0], index, guard);
        if (x->quantizes())
          return add({.kind = Instruction::cast,
                      .dtype = x->dtype,
                      .fn = x->fn,
                      .in = {operand},
                      .exact = x->exact});
        const bool soft = !x->exact && is_half(x->dtype) && x->in[0]->dtype == DType::f32;
        return soft ? operand : cast(operand, x->dtype);
      }
      case Op::copy:
        return evaluate(x->in[0], index, guard);
      case Op::view:
        return evaluate(x->in[0], at(x->index, x->shape, index), guard);
      case Op::pad:
        return pad(x, index, guard);
      case Op::concat:
        return concat(x, index, guard);
      case Op::gather:
        return gather(x, index, guard);
      case Op::reduce:
        return reduce(x, index);
      default:
        fail<InternalError>("a loop cannot compute {}", name_of(x->op));
    }
  }

  std::optional<Expr> as_index(int i) const {
    const Instruction& x = loop_.code[i];
    if (x.kind != Instruction::index && (x.kind != Instruction::constant || x.dtype != DType::i64))
      return std::nullopt;
    const Expr e = x.kind == Instruction::index ? x.expr : x.value.integer();
    return e.range().min >= -kMaxSize && e.range().max <= kMaxSize ? std::optional(e)
                                                                   : std::nullopt;
  }

  // A comparison of two indices becomes a test of the loop's variables. That is often decided here,
  // or later once for a whole vector.
  int map(Value x, const std::vector<int>& in) {
    if (x->is(Fn::select) && loop_.code[in[0]].kind == Instruction::constant)
      return in[loop_.code[in[0]].value.integer() ? 1 : 2];
    if ((x->is(Fn::lt) || x->is(Fn::le)) && as_index(in[0]) && as_index(in[1])) {
      const Expr margin = *as_index(in[1]) - *as_index(in[0]) - x->is(Fn::lt);
      const bool always = provably_le(0, margin);
      return always || provably_lt(margin, 0) ? constant(always, DType::b8) : not_negative(margin);
    }
    return add({.kind = Instruction::map,
                .dtype = compute_type(x->dtype),
                .fn = x->fn,
                .in = in,
                .exact = x->exact});
  }

  // Whether the pad only lengthens rows to a whole number of vectors.
  static bool fills_vectors(Value x) {
    Shape shape = x->in[0]->shape;
    if (shape.empty() || x->index != axes_of(x->shape)) return false;
    shape.back() = ceil_div(shape.back(), Expr(8)) * 8;
    return shape == x->shape;
  }

  int pad(Value x, const Index& index, int guard) {
    const Index source = at(x->index, x->shape, index);
    int inside = kNone;
    for (size_t k = 0; k < source.size(); k++)
      inside = both(inside, within(source[k], x->in[0]->shape[k]));
    const int outer_end = std::exchange(row_end_, fills_vectors(x) ? inside : kNone);
    const int value = evaluate(x->in[0], source, both(guard, inside));
    row_end_ = outer_end;
    const Instruction& made = loop_.code[value];
    // A load whose guard fails gives zero by itself.
    if (made.kind == Instruction::load && x->value.to(x->dtype) == Scalar(0).to(x->dtype) &&
        made.guard == both(guard, inside))
      return value;
    return select(inside, value, constant(x->value, x->dtype));
  }

  int concat(Value x, Index index, int guard) {
    Expr& along = index[x->axes[0]];
    // Both elements of a pair exist, so their loads need no guard, which would differ between the
    // lanes of a vector.
    if (forms_pairs(*x) && along.has_variables()) {
      const int is_second = not_negative(std::exchange(along, 0) - 1);
      const int first = evaluate(x->in[0], index, guard);
      return select(is_second, evaluate(x->in[1], index, guard), first);
    }
    int result = kNone;
    for (Value part : x->in) {
      const Expr length = part->shape[x->axes[0]];
      if (!provably_lt(along, 0) && !provably_le(length, along) && length != 0) {
        const int inside = within(along, length);
        const int value = evaluate(part, index, both(guard, inside));
        result = result == kNone ? value : select(inside, value, result);
      }
      along = along - length;
    }
    return result == kNone ? constant(0, x->dtype) : result;
  }

  int gather(Value x, const Index& index, int guard) {
    Index source = at(x->index, x->shape, index);
    const int valid = read_positions(x, index, guard, source);
    const Scalar missing = is_float(x->dtype) ? Scalar(std::nan("")) : Scalar(0);
    return select(valid, evaluate(x->in[0], source, valid), constant(missing, x->dtype));
  }

  int reduce(Value x, Index index) {
    // Grouping has shown that the index is the same all over the inner dimensions.
    Substitution zeros;
    for (const Dimension& d : loop_.inner)
      if (d.variable.atom()) zeros.emplace_back(d.variable, 0);
    for (Expr& e : index) e = substitute(e, zeros);

    Value operand = x->in[0];
    Ints axes = x->axes;
    std::ranges::sort(axes);
    if (!is_arg_reduction(x->fn)) axes = layouts_.reading_order(operand, axes);
    const Shape sizes = mapped(axes, [&](int64_t axis) { return operand->shape[axis]; });
    const Expr extent = numel(sizes);
    const int over = static_cast<int>(std::ranges::find(loop_.inner, extent, &Dimension::extent) -
                                      loop_.inner.begin());
    if (over == loop_.inner.size())
      loop_.inner.push_back({Expr::variable(kFirstInnerId + over, extent), extent});
    const Index digits = unflatten(loop_.inner[over].variable, sizes);
    for (size_t k = 0; k < axes.size(); k++) index[axes[k]] = digits[k];
    const int value = extent == 0 ? constant(0, operand->dtype) : evaluate(operand, index, kNone);
    return add({.kind = Instruction::reduce,
                .dtype = compute_type(x->dtype),
                .fn = x->fn,
                .in = {value},
                .over = over});
  }

  struct Known {
    Index index;
    int guard, result;
  };

  const Cluster& cluster_;
  const Grouping& grouping_;
  const Layouts& layouts_;
  Loop loop_;
  Step step_;
  std::unordered_map<Value, int> held_;      // Members' results.
  std::unordered_map<Value, Expr> held_at_;  // Their row-major positions.
  int store_domain_ = kNone;
  // Under a pad that `fills_vectors`, its guard. That differs between the lanes of a vector, so a
  // load that stays inside its tensor is faster without it.
  int row_end_ = kNone;
  bool stores_anchor_ = false;
  std::unordered_map<Value, std::vector<Known>> known_;
  std::map<std::tuple<int, int, uint64_t>, int> sites_;  // By position, guard and extent.
};

}  // namespace

Step emit_step(const Cluster& cluster, const Grouping& grouping, const Layouts& layouts,
               const std::vector<bool>& stored) {
  return Emitter(cluster, grouping, layouts).run(stored);
}

}  // namespace kiln::planning
