// LSTM, GRU and plain recurrent layers. The input's part of all steps and both directions is one
// matmul, and the rest of a layer is one recurrence.
#include "aten/families.h"
#include "ir/recurrence.h"

namespace kiln::aten {
namespace {

// The largest weights of a direction into which a projection is folded. Beyond this they may not
// fit on the chip, and each step would then read more than the layer has.
constexpr int64_t kMostFoldedBytes = 8 << 20;

// Even where TF32 is allowed, cuDNN 9 computes small products in float32. On an H200 it used TF32
// in each product that had at least so many rows and terms. Any that may have fewer stays float32
// here.
constexpr int64_t kTf32Rows = 17, kTf32InputTerms = 128, kTf32GatedTerms = 250,
                  kTf32PlainTerms = 512;

Rounding rounding_for(const Call& c, Expr rows, Expr terms, int64_t tf32_terms) {
  Rounding rounding = c.context.options.for_recurrence(terms);
  rounding.tf32 &= provably_le(kTf32Rows, rows) && provably_le(tf32_terms, terms);
  return rounding;
}

Cell cell_of(const Call& c) {
  if (c.op.starts_with("lstm")) return Cell::lstm;
  if (c.op.starts_with("gru")) return Cell::gru;
  return c.op.starts_with("rnn_tanh") ? Cell::tanh : Cell::relu;
}

// Of one direction. The last three are optional.
struct Weights {
  Val input, hidden, input_bias, hidden_bias, projection;

  // All that is simply added to the gates.
  Val outer_bias(Cell cell) const {
    if (!hidden_bias) return input_bias ? input_bias.widen() : Val();
    Val added = hidden_bias.widen();
    if (cell == Cell::gru)
      added = added.slice(0, 0, hidden.size(1) * 2)
                  .padded_view(added.shape(), axes_of(added.shape()), 0);
    return input_bias ? input_bias.widen() + added : added;
  }

  // A GRU's reset gate multiplies this part.
  Val inner_bias(Cell cell) const {
    if (cell != Cell::gru || !hidden_bias) return {};
    return hidden_bias.widen().slice(0, hidden.size(1) * 2, hidden.size(1));
  }

  Direction spelled_out(Cell cell, Rounding rounding, bool is_reversed) const {
    return {cell, hidden.node(), inner_bias(cell).node(), projection.node(), rounding, is_reversed};
  }
};

bool is_zero(Val x) { return x.node()->op == Op::constant && x.node()->value.real() == 0; }

Vals operands(const Call& c, const Args& given) {
  return mapped(given, [&](const Arg& x) { return x ? c.as(x, c.dtype()) : Val(); });
}

// One layer, with the weights of each direction. Each part of a state is [B, D, H].
class Layer {
 public:
  Layer(const Call& c, std::vector<Weights> weights)
      : c_(c), b_(c.builder()), cell_(cell_of(c)), weights_(std::move(weights)) {}

  // x[.., .., features] -> [.., .., D, G * H]
  Val from_input(Val x) const {
    const Val w = concat(mapped(weights_, std::mem_fn(&Weights::input)), 0);
    const Vals biases = mapped(weights_, [&](const Weights& own) { return own.outer_bias(cell_); });
    const Val rows = x.reshape({1, x.size(0) * x.size(1), x.size(2)});
    const Val all = {b_, b_.matmul(rows.node(), w.unsqueeze(0).node(),
                                   biases[0] ? concat(biases, 0).node() : nullptr,
                                   rounding_for(c_, rows.size(1), x.size(2), kTf32InputTerms))};
    return all.reshape({x.size(0), x.size(1), directions(), weights_[0].input.size(0)});
  }

  // Gives the outputs[T, B, D, H] for x[T, B, D, G * H], and leaves the last state in `state`.
  Val run(Val x, Vals& state) const {
    if (!weights_[0].projection) {
      const Val outputs =
          recur(x, stack(mapped(weights_, std::mem_fn(&Weights::hidden)), 0), state);
      state[0] = last_of(outputs);
      return outputs;
    }
    return folds_projection(x) ? run_folded(x, state) : run_spelled_out(x, state);
  }

 private:
  int64_t directions() const { return std::ssize(weights_); }
  // Of the products of a step, for x[T, B, ...].
  Rounding rounding(Val x) const {
    return rounding_for(c_, x.size(1), weights_[0].hidden.size(1),
                        gates_of(cell_) > 1 ? kTf32GatedTerms : kTf32PlainTerms);
  }

  // a[D, M, K] b[D, N, K]^T
  Val product(Val a, Val b, Rounding how) const {
    return {b_, b_.matmul(a.node(), b.node(), nullptr, how)};
  }

  // Gives the outputs, and leaves an LSTM's last memory in `state`.
  Val recur(Val x, Val w, Vals& state) const {
    const Vals biases = mapped(weights_, [&](const Weights& own) { return own.inner_bias(cell_); });
    Value bias = biases[0] ? stack(biases, 0).node() : nullptr;
    const Val all(
        b_, recurrence(b_, cell_, x.node(), w.node(), bias, stack(state, 0).node(), rounding(x)));
    if (cell_ == Cell::lstm) state[1] = all.select(0, x.size(0));
    return all.slice(0, 0, x.size(0));
  }

  // The output of each direction's last step.
  Val last_of(Val outputs) const {
    Vals parts{outputs.select(0, outputs.size(0) - 1).select(1, 0)};
    if (directions() == 2) parts.push_back(outputs.select(0, 0).select(1, 1));
    return stack(parts, 1);
  }

  // In true float32 the folded form has three times eager's error. Any coarser rounding hides that.
  bool folds_projection(Val x) const {
    const Weights& w = weights_[0];
    const Rounding of_input =
        rounding_for(c_, x.size(0) * x.size(1), w.input.size(1), kTf32InputTerms);
    const bool is_coarse =
        is_half(x.dtype()) || (x.dtype() == DType::f32 && (of_input.tf32 || rounding(x).tf32));
    const Expr bytes = x.size(3) * w.projection.size(1) * byte_size(x.dtype());
    return is_coarse && provably_le(bytes, kMostFoldedBytes);
  }

  // An output m is projected by p before it meets w, and (m p^T) w^T = m (w p)^T. So the steps need
  // no projection, and all outputs are projected afterwards. The initial output comes projected
  // already, so its part of the gates is added to the input's.
  Val run_folded(Val x, Vals& state) const {
    const Val w = stack(mapped(weights_, std::mem_fn(&Weights::hidden)), 0);
    const Val p = stack(mapped(weights_, std::mem_fn(&Weights::projection)), 0);
    const Expr steps = x.size(0), batch = x.size(1);
    if (!is_zero(state[0])) {
      const Val from_initial = product(state[0].move_axis(1, 0), w, rounding(x)).move_axis(0, 1);
      const Val time = x.positions(0);
      const Val is_first = eq(time, x.positions(2) * time.like_size(steps - 1));
      x = (x.widen() + where(is_first, from_initial.widen(), 0)).narrow(x.dtype());
    }
    state[0] = x.like(0).broadcast(state[1].shape());

    const Val wide = recur(x, product(w, transposed(p), {.full_precision = true}), state);
    const Val rows = wide.move_axis(2, 0).reshape({directions(), steps * batch, p.size(2)});
    const Val outputs = product(rows, p, rounding(x))
                            .reshape({directions(), steps, batch, p.size(1)})
                            .move_axis(0, 2);
    state[0] = last_of(outputs);
    return outputs;
  }

  Val run_spelled_out(Val x, Vals& state) const {
    Values outputs;
    std::vector<Values> finals(state.size());
    for (int64_t k = 0; k < directions(); ++k) {
      Values own = mapped(state, [&](Val part) { return part.select(1, k).node(); });
      const Direction direction = weights_[k].spelled_out(cell_, rounding(x), k == 1);
      outputs.push_back(direction.run(b_, x.select(2, k).node(), own));
      for (size_t part = 0; part < own.size(); ++part) finals[part].push_back(own[part]);
    }
    state = mapped(finals, [&](const Values& parts) { return Val(b_, stacked(b_, parts, 1)); });
    return {b_, stacked(b_, outputs, 2)};
  }

  const Call& c_;
  Builder& b_;
  Cell cell_;
  std::vector<Weights> weights_;
};

// Of each layer in turn, and in it of each direction.
std::vector<Weights> weights_of(const Call& c, int64_t count) {
  const Vals all = operands(c, c["params"].list());
  const int64_t each = std::ssize(all) / count;
  const bool has_biases = c["has_biases"].flag();
  return mapped(sequence(0, count), [&](int64_t k) {
    const Vals w = sublist(all, k * each, (k + 1) * each);
    return Weights{w[0], w[1], has_biases ? w[2] : Val(), has_biases ? w[3] : Val(),
                   each % 2 == 1 ? w.back() : Val()};
  });
}

// Where the rows of a packed sequence lie among steps[T, B, D]. Each direction meets a sequence
// first and its padding afterwards, so for the backward one the sequences end at the last step.
class Packing {
 public:
  Packing(Val batch_sizes, Expr rows, Expr batch, int64_t directions) {
    Builder& b = batch_sizes.builder();
    const Expr steps = batch_sizes.size(0);
    const Val member = iota(b, batch).placed(1, 3), backward = iota(b, directions).placed(2, 3);
    const Val lengths = (member < batch_sizes.placed(0, 3)).cast(DType::i64).sum({0});
    const Val shift = backward * (lengths.like_size(steps) - lengths);
    const Val ends = batch_sizes.scan(Fn::add, 0), starts = ends - batch_sizes;

    const Val time = iota(b, steps).placed(0, 3) - shift;
    is_inside_ = (time >= 0) & (time < lengths);
    row_ = where(is_inside_, starts.placed(0, 3).take_along(0, maximum(time, 0)) + member, 0);
    last_ = where(eq(backward, 0), lengths - 1, shift);

    const Val row = iota(b, rows), own_time = insertion_points(ends, row, true);
    member_ = (row - starts.take_along(0, own_time)).unsqueeze(1);
    step_ = own_time.unsqueeze(1) + shift.squeeze({0}).take_along(0, member_);
  }

  // gates[rows, D, G * H] -> [T, B, D, G * H]. In the padding an LSTM's input gate is shut and its
  // forget gate open, so its last memory is that of the sequence's end.
  Val spread(Val gates, Cell cell) const {
    constexpr double kSaturating = 30000;  // It fits float16.
    Val filler = gates.like(0);
    if (cell == Cell::lstm) {
      const Val column = iota(gates.builder(), gates.size(2));
      const Val is_input_gate = column < column.like_size(gates.size(2) / 4);
      filler = where(is_input_gate, gates.like(-kSaturating), kSaturating);
    }
    return where(is_inside_.unsqueeze(3), gates.unsqueeze(0).take_along(1, row_.unsqueeze(3)),
                 filler);
  }

  // outputs[T, B, D, H] -> [rows, D, H]
  Val packed(Val outputs) const {
    const Shape shape{step_.size(0), outputs.size(2), outputs.size(3)};
    const Index i = axes_of(shape);
    return gather(outputs, shape, {0, 0, i[1], i[2]}, {0, 1},
                  {step_.unsqueeze(2), member_.unsqueeze(2)});
  }

  // outputs[T, B, D, H] -> [B, D, H]
  Val last_of(Val outputs) const { return outputs.take_along(0, last_.unsqueeze(3)).squeeze({0}); }

 private:
  Val is_inside_, row_;  // [T, B, D]
  Val last_;             // [1, B, D]
  Val step_, member_;    // [rows, D] and [rows, 1]
};

Args layers(const Call& c) {
  const int64_t depth = c["num_layers"].integer(), directions = c["bidirectional"].flag() ? 2 : 1;
  const Vals initial = operands(c, c["hx"].list());
  const std::vector<Weights> weights = weights_of(c, depth * directions);
  const bool is_batch_first = c["batch_first"].flag();
  const double dropout = c["train"].flag() ? c["dropout"].real() : 0;
  Val x = c.as(c[0], c.dtype());
  const bool is_packed = c["batch_sizes"].is_tensor();
  const Expr steps = (is_packed ? c["batch_sizes"].val() : x).size(is_batch_first ? 1 : 0);
  const Expr batch = is_packed ? initial[0].size(1) : x.size(is_batch_first ? 0 : 1);
  c.builder().require_le(1, steps, "a recurrent layer takes at least one step");
  std::optional<Packing> packing;
  if (is_packed) packing.emplace(c["batch_sizes"].val(), x.size(0), batch, directions);

  std::vector<Vals> finals(initial.size());
  for (int64_t first = 0; first < depth * directions; first += directions) {
    if (first > 0 && dropout > 0)
      x = dropped(c, x.widen(), dropout, x.shape()).first.narrow(x.dtype());
    const Layer layer(c, sublist(weights, first, first + directions));
    // The matmul takes the rows as they lie, so a batch-first input needs no copy.
    Val gates = packing ? packing->spread(layer.from_input(x.unsqueeze(0)).squeeze({0}), cell_of(c))
                        : layer.from_input(x);
    if (first == 0 && is_batch_first) gates = gates.move_axis(0, 1);
    Vals state = mapped(initial, [&](Val all) {
      return all.slice(0, first, directions)
          .move_axis(0, 1)
          .broadcast({batch, directions, all.size(2)});
    });
    const Val outputs = layer.run(gates, state);
    const Expr width = outputs.size(3) * directions;
    x = packing ? packing->packed(outputs).reshape({x.size(0), width})
                : outputs.reshape({steps, batch, width});
    if (packing) state[0] = packing->last_of(outputs);
    for (size_t part = 0; part < state.size(); ++part)
      finals[part].push_back(state[part].move_axis(1, 0));
  }
  Args results{is_batch_first ? x.move_axis(0, 1) : x};
  // Under autocast, eager may leave the memory in float32.
  for (int k = 1; const Vals& all : finals)
    results.emplace_back(c.as(concat(all, 0), c.dtype(k++)));
  return results;
}

// PyTorch runs these on plain matmuls, not in cuDNN.
Arg single_step(const Call& c) {
  const Vals given = operands(c, sublist(c.args, 2, 6));
  const Weights w{given[0], given[1], given[2], given[3]};
  const Cell cell = cell_of(c);
  const Val x = linear(c, c.as(c[0], c.dtype()), w.input, w.outer_bias(cell));
  const Direction direction =
      w.spelled_out(cell, c.context.options.for_matmul(w.hidden.size(1)), false);
  const Args state =
      mapped(direction.step(c.builder(), x.node(), nodes_of(operands(c, c["hx"].list()))),
             [&](Value part) { return Arg(Val(c.builder(), part)); });
  return state.size() == 1 ? state[0] : state;
}

}  // namespace

void add_recurrent(Rules& rules) {
  rules.add("lstm gru rnn_tanh rnn_relu", layers);
  rules.add("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", single_step);
}

}  // namespace kiln::aten
