// A matmul of few rows, which is bound by reading its weights. Those are mma's 16-row operand, and
// are decoded in registers if they are codes. Each lane streams its own 16 bytes of two of them
// through shared memory, starting before the dependency wait.
//
// Beside what epilogue.cuh and decoding.cuh need, the generator defines:
//   ROWS        of x, for a block. loop0(a, n) stores part n of them at held_rows(), in the
//               order in which decode() gives weights
//   DEPTH       depth(), and PITCH, the elements from one held row to the next
//   SPLIT       warps that share the depth of 16 columns
//   STAGES      steps that a lane has under way
//   PULLS       whether to pull the weights that have no stage yet into L2
//   w_at, and PARTS, how many parts loop0 makes of ROWS rows
// tactics/thin.cpp mirrors the sizes in shared memory.
#pragma once

#include "decoding.cuh"

constexpr int kTiles = THREADS / 32 / SPLIT, kColumns = 16 * kTiles;
constexpr int kRun = 8 * kPairsInWord;  // Weights in 16 bytes.
constexpr int kSteps = ceil_div(DEPTH, 4 * kRun * SPLIT);
constexpr bool kIsRagged = kSteps * 4 * kRun * SPLIT != DEPTH;
constexpr int kHeldTerms = ceil_div(larger(kTerms, 1), 8) * 8;
constexpr int kGroupPitch = kHeldTerms | 8;  // Spreads columns over the banks.
constexpr int kSlabs = ceil_div(ROWS, 8);

struct Shared {
  char* const ring = reinterpret_cast<char*>(held_rows() + ROWS * PITCH);
  float* const sums = reinterpret_cast<float*>(ring + STAGES * THREADS * 32);
  Operand* const groups = reinterpret_cast<Operand*>(sums + THREADS / 2 * ROWS);

  char* run(int step, int half) const {
    return ring + ((step % STAGES * 2 + half) * THREADS + threadIdx.x) * 16;
  }
};

// A warp's share of the depth of 16 columns.
struct Stream {
  const Args& a;
  const Shared& shared;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int column = warp / SPLIT * 16 + lane / 4;  // In the block. The lane's other is 8 later.
  const int first = (warp % SPLIT * kSteps * 4 + lane % 4) * kRun;
  const char* weights[2];
  bool has_columns;  // A block past the last only keeps its multiprocessor as busy as the others.
  float sums[kSlabs][2][4] = {};  // Two chains hide the latency of mma.

  void aim(Index first_column) {
    has_columns = first_column < columns(a);
    EACH(2) {
      const Index own = smaller<Index>(first_column + column + 8 * l, columns(a) - 1);
      weights[l] = reinterpret_cast<const char*>(w_at(a, 0, own)) + first / kRun * 16;
    }
  }
  bool has(int step) const { return !kIsRagged || first + step * 4 * kRun < DEPTH; }

  void fetch(int step) const {
    const bool valid = has(step) && has_columns;
    if (step < kSteps)
      EACH(2) copy_async<16>(shared.run(step, l), valid ? weights[l] + step * 64 : origin(), valid);
    commit_copies();
  }
  const char* origin() const { return reinterpret_cast<const char*>(w_at(a, 0, 0)); }
  void pull() const {
#pragma unroll 1
    for (int step = STAGES + lane % 4; step < kSteps && has(step); step += 4)
      EACH(2) prefetch_to_l2(weights[l] + step * 64);
  }

  void unpack(int step, int half, u32 (&pairs)[kRun / 2]) const {
    Pack<u32, 4> run;
    run.load<16>(shared.run(step, half));
    EACH(4) decode<false>(run.words[l], pairs + l * kPairsInWord);
    if constexpr (GROUP > 0) {
      const int group = has(step) ? (first + step * 4 * kRun) / larger(GROUP, 1) : 0;
      apply_terms<kRun / 2>(shared.groups + (column + 8 * half) * kGroupPitch + group * TERMS,
                            pairs);
    }
  }

  void multiply(int step) {
    u32 w[2][kRun / 2];
    EACH(2) unpack(step, l, w[l]);
    UNROLL for (int slab = 0; slab < kSlabs; slab++) {
      const int row = slab * 8 + lane / 4;
      Pack<Operand, kRun> x;
      x.load<16>(held_rows() + row * PITCH + first + step * 4 * kRun, row < ROWS && has(step));
      EACH(kRun / 4) {
        const u32 left[4] = {w[0][2 * l], w[1][2 * l], w[0][2 * l + 1], w[1][2 * l + 1]};
        mma(sums[slab][l % 2], left, x.words[2 * l], x.words[2 * l + 1], Operand{});
      }
    }
  }

  // As [warp of the split][row][column].
  void write() const {
    EACH(4 * kSlabs) {
      const int row = l / 4 * 8 + lane % 4 * 2 + l % 2;
      if (row < ROWS)
        shared.sums[(warp % SPLIT * ROWS + row) * kColumns + column + l / 2 % 2 * 8] =
            (sums[l / 4][0][l % 4] + sums[l / 4][1][l % 4]) * kUnitOfSums;
    }
  }
};

KERNEL(THREADS <= 256 ? 4 : 2) {
  a.control.release_if(kAtEntry);
  const Shared shared;
  const u32 down = ceil_div(rows(a), ROWS);
  const Index first_row = blockIdx.x % down * ROWS, first_column = blockIdx.x / down * kColumns;
  Stream stream{a, shared};
  stream.aim(first_column);
  if (!CONSTANT_WEIGHTS || !CONSTANT_AFFINE) a.control.wait_for_inputs();
  if (GROUP > 0 && stream.has_columns)
    fetch_terms<kColumns, kHeldTerms, kGroupPitch, THREADS>(a, shared.groups, first_column, 0);
  EACH(STAGES) stream.fetch(l);
  if (PULLS && first_row == 0 && stream.has_columns) stream.pull();
  const Affine affine = Affine::of(a, 0, first_column + threadIdx.x % kColumns);

#pragma unroll 1
  for (int part = 0; part < PARTS; part++) {
    loop0(a, blockIdx.x % down * PARTS + part);
    if (GROUP > 0) wait_for_copies<STAGES>();
    __syncthreads();
  }
  constexpr int kAcross = kColumns / Piece::kColumns;
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * Piece::kColumns;
  Piece piece;
  if (row < ROWS) piece.load(a, 0, first_row + row, first_column + column);

#pragma unroll 2
  for (int step = 0; step < kSteps; step++) {
    wait_for_copies<STAGES - 1>();
    stream.multiply(step);
    stream.fetch(step + STAGES);
  }
  a.control.release_if(kBeforeEpilogue);
  stream.write();
  __syncthreads();
  for (int i = threadIdx.x; i < ROWS * kColumns; i += THREADS) {
    float sum = shared.sums[i];
    EACH(SPLIT - 1) sum += shared.sums[(l + 1) * ROWS * kColumns + i];
    shared.sums[i] = cast<Result>(affine(sum));
  }
  __syncthreads();
  if (row < ROWS)
    piece.finish(a, 0, first_row + row, first_column + column,
                 shared.sums + row * kColumns + column);
  a.control.finish();
}
