// All steps of an LSTM, a GRU or a plain recurrent layer. The weights stay in registers and shared
// memory. recurrence_layout.h says how the work is divided. In each step the warps multiply, and
// then each thread sums the gates of its cells, a cell being one unit of one row.
//
// The generator defines:
//  - T of the result and W of the weights, the layout L, and one of the macros EXCHANGE_IN_*;
//  - UNITS, DIRECTIONS, IS_RELU, ON_TENSOR_CORES and IS_QUICK;
//  - the sizes steps, batch and jobs, a job being what a team does;
//  - x_at, w_at, state_at, result_at, bias_of, and for a grid its scratch.
#pragma once

#include "recurrence_exchange.cuh"
#include "recurrence_product.cuh"

constexpr int kSharedBytes = L.bytes();
constexpr bool kIsLstm = L.gates == 4, kIsGru = L.gates == 3;

// A division would branch, and the gates would then wait for each other. One step of Newton's
// method makes the reciprocal as good.
inline float sigmoid(float x) {
  if (IS_QUICK) return quick::sigmoid(x);
  const float total = 1 + fn::exp(-x), guess = quick_reciprocal(total);
  return guess == 0 ? 0 : fmaf(guess, fmaf(-total, guess, 1), guess);
}

struct alignas(kIsLstm ? 16 : 4) Gates {
  float of[L.gates];
};

// What a team works on.
struct Job {
  Job(const Args& a, Index number)
      : direction(number % DIRECTIONS),
        first_unit(blockIdx.x % L.blocks * L.units),
        first_row(number / DIRECTIONS * L.rows),
        last_step(steps(a) - 1) {}

  Index time_of(Index step) const { return direction ? last_step - step : step; }

  int direction, first_unit;
  Index first_row, last_step;
};

// A block numbers its cells row by row. A cell beyond the end of the block, the batch or
// the units repeats the work of the last one, and stores nothing.
class Cell {
 public:
  static constexpr int kCount = L.rows * L.units;

  void start(const Args& a, const Job& job, int number) {
    const int own = smaller(number, kCount - 1);
    const Index row = job.first_row + own / L.units;
    const int unit = job.first_unit + own % L.units;
    is_unit_ = unit < UNITS;
    is_stored_ = number < kCount && is_unit_ && row < batch(a);
    first_sum_ = own / L.units * L.sums_in_row() + own % L.units * L.gates;
    row_ = smaller(row, batch(a) - 1);
    unit_ = smaller(unit, UNITS - 1);
    bias_ = bias_of(a, job.direction, unit_);
    kept_ = widen(state_at(a, kIsLstm, row_, job.direction)[unit_]);
    if (steps(a) > 0) fetch(a, job, 0);
  }

  // Starts to load the input's part of a step. Nothing waits for it before that step.
  void fetch(const Args& a, const Job& job, Index step) {
    constexpr int kStepsAhead = 4;
    const T* now = x_at(a, job.time_of(step), row_, job.direction) + unit_;
    EACH(k, L.gates) from_input_[k] = now[k * UNITS];
    const Index later = job.time_of(smaller<Index>(step + kStepsAhead, job.last_step));
    EACH(k, L.gates) prefetch_to_l2(x_at(a, later, row_, job.direction) + unit_ + k * UNITS);
  }

  // Takes a step, and gives its output. That is 0 beyond the units, since products read those too.
  float advance(const float* sums) {
    Gates from_state = *reinterpret_cast<const Gates*>(sums + first_sum_);
    EACH(split, L.splits - 1) {
      const int offset = (split + 1) * L.rows * L.sums_in_row();
      const Gates more = *reinterpret_cast<const Gates*>(sums + first_sum_ + offset);
      EACH(k, L.gates) from_state.of[k] += more.of[k];
    }
    const float output = next_output(from_state);
    return is_unit_ ? output : 0;
  }

  void store(const Args& a, const Job& job, Index time, float value) const {
    if (is_stored_) result_at(a, time, row_, job.direction)[unit_] = narrow<T>(value);
  }
  float memory() const { return kept_; }

 private:
  float next_output(const Gates& from_state) {
    auto gate = [&](int k) { return widen(from_input_[k]) + from_state.of[k]; };
    if constexpr (kIsLstm) {
      kept_ = sigmoid(gate(1)) * kept_ + sigmoid(gate(0)) * fn::tanh(gate(2));
      return sigmoid(gate(3)) * fn::tanh(kept_);
    } else if constexpr (kIsGru) {
      const float recalled = from_state.of[2] + bias_;
      const float fresh = fn::tanh(widen(from_input_[2]) + sigmoid(gate(0)) * recalled);
      return kept_ = cast<T>(fresh + sigmoid(gate(1)) * (kept_ - fresh));
    } else {
      return IS_RELU ? max_or_nan(gate(0), 0) : fn::tanh(gate(0));
    }
  }

  Index row_;
  int unit_, first_sum_;
  bool is_unit_, is_stored_;
  float bias_, kept_;  // A GRU keeps its output, and an LSTM its memory.
  T from_input_[L.gates];
};

// Writes the outputs that the first step reads, and the zeros that follow the units in all buffers.
inline void place_initial_outputs(const Args& a, const Job& job) {
  for (int k = threadIdx.x; k < L.buffers() * kPlaces; k += THREADS) {
    const int buffer = k / kPlaces, place = k % kPlaces;
    if (buffer > 0 && piece_at(place) < L.pieces()) continue;  // Other blocks write there.
    const Index row = smaller<Index>(job.first_row + row_at(place), batch(a) - 1);
    float values[L.units_in_piece()];
    EACH(l, L.units_in_piece()) {
      const int unit = piece_at(place) * L.units_in_piece() + l;
      values[l] = unit < UNITS ? widen(state_at(a, 0, row, job.direction)[unit]) : 0;
    }
    Piece piece;
    piece.set(values);
    EACH(l, 4) piece.words[l] = as_factor(piece.words[l]);
    piece.store<16>(output_buffer(buffer) + place * L.kPieceBytes);
  }
}

// Packs the outputs of a warp's cells into pieces, and sends them. `number` is the lane's cell.
inline void hand_on(const Exchange& exchange, Index step, int number, float output) {
  constexpr int kWarpPieces = 32 / L.units_in_piece(), kUnitsInWord = 4 / sizeof(W);
  u32 word = bit_cast<u32>(output);
  if constexpr (kUnitsInWord == 2) {
    word =
        pack(output, __shfl_xor_sync(~0u, output, 1), typename Choose<kIsHalf<W>, W, f16>::Type{});
  }
  word = as_factor(word);
  // Neighbouring lanes send neighbouring pieces to the same block.
  const int lane = threadIdx.x % 32, first_lane = lane % kWarpPieces * L.units_in_piece();
  Piece piece;
  EACH(l, 4) piece.words[l] = __shfl_sync(~0u, word, first_lane + l * kUnitsInWord);
  const int first = number - lane + first_lane;
  const int unit = blockIdx.x % L.blocks * L.units + first % L.units;
  if (first < Cell::kCount)
    exchange.send(step, place_of(first / L.units, unit / L.units_in_piece()), piece,
                  lane / kWarpPieces);
}

inline float* sum_buffer(u32 step) {
  return reinterpret_cast<float*>(shared_memory() + L.sums_start() +
                                  step % L.buffers() * L.sum_bytes());
}

inline void run_job(const Args& a, Index number) {
  constexpr int kCells = L.thread_cells();
  const Job job(a, number);
  const Exchange exchange(a, number);
  place_initial_outputs(a, job);
  const Weights weights(a, job.direction, job.first_unit);
  Cell cells[kCells];
  EACH(k, kCells) cells[k].start(a, job, k * THREADS + threadIdx.x);
  exchange.begin();

  _Pragma("unroll 1") for (Index step = 0; step <= job.last_step; step++) {
    const bool is_last = step == job.last_step;
    float* const sums = sum_buffer(step);
    weights.multiply(exchange.receive(step, is_last), sums);
    __syncthreads();
    if (Cell::kCount < THREADS && threadIdx.x / 32 * 32 >= Cell::kCount) continue;
    float outputs[kCells];
    EACH(k, kCells) outputs[k] = cells[k].advance(sums);
    if (!is_last) {
      EACH(k, kCells) hand_on(exchange, step + 1, k * THREADS + threadIdx.x, outputs[k]);
      EACH(k, kCells) cells[k].fetch(a, job, step + 1);
    }
    EACH(k, kCells) cells[k].store(a, job, job.time_of(step), outputs[k]);
  }
  if constexpr (kIsLstm)
    EACH(k, kCells) cells[k].store(a, job, steps(a), cells[k].memory());
  exchange.end();
}

KERNEL(1) {
  a.control.release_if(kAtEntry);
  a.control.wait();
  const Index team = blockIdx.x / L.blocks;
  if constexpr (L.exchange == kiln::smem::Exchange::grid) {
    // All blocks of a cooperative launch run at once, so there may be fewer teams than jobs.
    for (Index job = team; job < jobs(a); job += gridDim.x / L.blocks) run_job(a, job);
  } else {
    run_job(a, team);
  }
  a.control.finish();
}
