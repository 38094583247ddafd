#include "ir/recurrence.h"

namespace kiln {
namespace {

// Up to this many steps are written out. More make a loop, which the host has to drive.
constexpr int64_t kMostUnrolled = 64;

Value with_axis(Builder& b, Value x, int64_t axis) {
  Shape shape = x->shape;
  shape.insert(shape.begin() + axis, 1);
  return b.reshape(x, shape);
}

// x[B, K] w[N, K]^T, in the compute type.
Value product(Builder& b, Value x, Value w, Rounding rounding) {
  Value rows = with_axis(b, b.narrow(x, w->dtype), 0);
  return b.widen(pick(b, b.matmul(rows, with_axis(b, w, 0), nullptr, rounding), 0, 0));
}

}  // namespace

Value pick(Builder& b, Value x, int64_t axis, Expr position) {
  Shape shape = x->shape;
  shape.erase(shape.begin() + axis);
  Index index = axes_of(shape);
  index.insert(index.begin() + axis, position);
  return b.view(x, shape, index);
}

Value stacked(Builder& b, const Values& parts, int64_t axis) {
  return b.concat(mapped(parts, [&](Value x) { return with_axis(b, x, axis); }), axis);
}

Value recurrence(Builder& b, Cell cell, Value x, Value w, Value bias, Value state,
                 Rounding rounding) {
  Node node;
  node.op = Op::recurrence;
  node.cell = cell;
  node.dtype = x->dtype;
  node.shape = state->shape;
  node.shape[0] = x->shape[0] + state->shape[0] - 1;
  node.tf32 = rounding.tf32 && x->dtype == DType::f32;
  node.full_precision = rounding.full_precision && x->dtype == DType::f32;
  node.set_operand(Role::x, x);
  node.set_operand(Role::w, w);
  node.set_operand(Role::bias, bias);
  node.set_operand(Role::state, state);
  return b.add_node(std::move(node));
}

Values Direction::step(Builder& b, Value x, const Values& state) const {
  const DType type = x->dtype;
  const Expr units = state.back()->shape[1];
  Value from_input = b.widen(x), from_state = product(b, state[0], w, rounding);
  Value sum = b.add(from_input, from_state);
  auto gate = [&](Value all, int k) { return b.slice(all, 1, units * k, units); };
  auto sigmoid = [&](int k) { return b.map(Fn::sigmoid, {gate(sum, k)}); };
  auto tanh = [&](Value v) { return b.map(Fn::tanh, {v}); };

  if (cell == Cell::tanh) return {b.narrow(tanh(sum), type)};
  if (cell == Cell::relu) return {b.narrow(b.map(Fn::max, {sum, b.constant(0, sum->dtype)}), type)};
  if (cell == Cell::gru) {
    Value recalled = bias ? b.add(gate(from_state, 2), bias) : gate(from_state, 2);
    Value fresh = tanh(b.add(gate(from_input, 2), b.mul(sigmoid(0), recalled)));
    return {b.narrow(b.add(fresh, b.mul(sigmoid(1), b.sub(b.widen(state[0]), fresh))), type)};
  }
  Value memory = b.add(b.mul(sigmoid(1), b.widen(state[1])), b.mul(sigmoid(0), tanh(gate(sum, 2))));
  Value output = b.mul(sigmoid(3), tanh(memory));
  if (projection) output = product(b, output, projection, rounding);
  return {b.narrow(output, type), b.narrow(memory, type)};
}

Value Direction::run(Builder& b, Value x, Values& state) const {
  const Expr steps = x->shape[0];
  if (const auto count = steps.constant(); count && *count <= kMostUnrolled) {
    Values outputs(*count);
    for (int64_t k = 0; k < *count; k++) {
      const int64_t time = is_reversed ? *count - 1 - k : k;
      state = step(b, pick(b, x, 0, time), state);
      outputs[time] = state[0];
    }
    return stacked(b, outputs, 0);
  }
  Value blank = b.constant(0, x->dtype, joined({steps}, state[0]->shape));
  const Body body = b.begin_body(joined(state, {blank}));
  Value time = is_reversed ? b.sub(b.index(steps - 1), body.iteration) : body.iteration;
  auto at_time = [](const Shape& shape) { return joined({0}, axes_of(shape)); };
  const Shape gates{x->shape[1], x->shape[2]};
  Values next = step(b, b.gather(x, gates, at_time(gates), {0}, {time}),
                     {body.carried.begin(), body.carried.end() - 1});
  next.push_back(b.scatter(body.carried.back(), next[0], at_time(next[0]->shape), {0}, {time}));
  state = b.end_loop(body, next, steps);
  Value outputs = state.back();
  state.pop_back();
  return outputs;
}

}  // namespace kiln
