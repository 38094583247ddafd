// A recurrence on the CPU.
#include "base/parallel.h"
#include "host/tensor.h"

namespace kiln::host {
namespace {

template <class T>
T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// One direction, for one row of the batch.
template <class T>
class Row {
 public:
  Row(const Job& job, int64_t row, int64_t direction)
      : job_(job),
        x_(job, Role::x),
        result_(job, Role::result),
        row_(row),
        direction_(direction),
        units_(result_.shape[3]),
        bias_(units_) {
    const Tensor state(job, Role::state), bias(job, Role::bias);
    output_ = read(state, 0);
    memory_ = read(state, state.shape[0] - 1);
    if (bias.data) bias.load(direction * bias.strides[0], bias_.data(), units_);
  }

  // `columns` is the transpose of this direction's weights.
  void run(const std::vector<T>& columns) {
    const int64_t steps = x_.shape[0];
    for (int64_t k = 0; k < steps; k++) {
      const int64_t time = direction_ ? steps - 1 - k : k;
      const std::vector<T> from_input = read(x_, time), from_state = product(columns);
      for (int64_t unit = 0; unit < units_; unit++)
        output_[unit] = next_output(unit, &from_input[unit], &from_state[unit]);
      write(time, output_);
      output_ = read(result_, time);  // Rounded.
    }
    if (job_.step.cell == Cell::lstm) write(steps, memory_);
  }

 private:
  int64_t start(const Tensor& x, int64_t time) const {
    return time * x.strides[0] + row_ * x.strides[1] + direction_ * x.strides[2];
  }
  std::vector<T> read(const Tensor& x, int64_t time) const {
    std::vector<T> values(x.shape[3]);
    x.load(start(x, time), values.data(), x.shape[3]);
    return values;
  }
  void write(int64_t time, const std::vector<T>& values) const {
    store_run(result_.dtype, result_.data, start(result_, time), values.data(), units_);
  }

  std::vector<T> product(const std::vector<T>& columns) const {
    const DType factor_type = job_.step.operand(Role::w).dtype;
    const int64_t gates = x_.shape[3];
    std::vector<double> sums(gates);
    for (int64_t k = 0; k < units_; k++) {
      const double factor = Scalar(double{output_[k]}).to(factor_type).real();
      for (int64_t j = 0; j < gates; j++) sums[j] += factor * columns[k * gates + j];
    }
    return {sums.begin(), sums.end()};
  }

  T next_output(int64_t unit, const T* from_input, const T* from_state) {
    auto gate = [&](int k) { return from_input[k * units_] + from_state[k * units_]; };
    const Cell cell = job_.step.cell;
    if (cell == Cell::tanh) return std::tanh(gate(0));
    if (cell == Cell::relu) return gate(0) < 0 ? 0 : gate(0);
    if (cell == Cell::gru) {
      const T recalled = from_state[2 * units_] + bias_[unit];
      const T fresh = std::tanh(from_input[2 * units_] + sigmoid(gate(0)) * recalled);
      return fresh + sigmoid(gate(1)) * (output_[unit] - fresh);
    }
    memory_[unit] = sigmoid(gate(1)) * memory_[unit] + sigmoid(gate(0)) * std::tanh(gate(2));
    return sigmoid(gate(3)) * std::tanh(memory_[unit]);
  }

  const Job& job_;
  Tensor x_, result_;
  int64_t row_, direction_, units_;
  std::vector<T> bias_, output_, memory_;
};

template <class T>
void recur(const Job& job) {
  const Tensor w(job, Role::w);
  const int64_t directions = w.shape[0], gates = w.shape[1], units = w.shape[2];
  std::vector<std::vector<T>> columns(directions, std::vector<T>(gates * units));
  for (int64_t d = 0; d < directions; d++) {
    const std::vector<T> rows = w.rows<T>(d * w.strides[0], 0, gates);
    for (int64_t i = 0; i < gates * units; i++) columns[d][i % units * gates + i / units] = rows[i];
  }
  const int threads = job.step.flops(job.sizes) > 1e7 ? job.threads : 1;
  parallel_for(job.sizes(job.step.shape[1]) * directions, threads, [&](int64_t k) {
    Row<T>(job, k / directions, k % directions).run(columns[k % directions]);
  });
}

}  // namespace

void run_recurrence(const Job& job) {
  job.step.dtype == DType::f64 ? recur<double>(job) : recur<float>(job);
}

}  // namespace kiln::host
