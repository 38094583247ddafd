// A matmul of few rows, which is bound by reading its weights. Those are mma's 16-row operand, and
// are decoded in registers if they are codes. They start to come before the dependency wait.
//
// Beside what thin_rows.cuh and thin_stream.cuh need, the generator defines:
//   loop0(a, n)  which stores part n of the rows of x at HeldRows
//   PARTS        how many parts it makes of ROWS rows, and COPIES if it computes nothing
#pragma once

#include "thin_stream.cuh"

constexpr int kSharedBytes = kLayout.bytes();
constexpr int kSumsStart = kLayout.sums_start(), kTermsStart = kLayout.terms_start();
constexpr int kHeldTerms = ceil_div(larger(kTerms, 1), 8) * 8;
constexpr int kTermPitch = kLayout.terms_in_column();
constexpr bool kGroupsRepeat = kSlice % larger(GROUP, 1) == 0;  // They lie alike in all slices.
constexpr int kSlabs = ceil_div(ROWS, 8);

// As [warp of the split][row][column].
inline float* held_sums() { return reinterpret_cast<float*>(shared_memory() + kSumsStart); }
inline Operand* held_terms() { return reinterpret_cast<Operand*>(shared_memory() + kTermsStart); }

// A warp's share of the depth of 16 columns. Each lane takes two neighbouring runs of a slice.
struct Product {
  const Stream& stream;
  const int quad = threadIdx.x % 32 / 4, part = threadIdx.x % 4;
  const int column = stream.warp / SPLIT * 16 + quad;  // In the block. The lane's other is 8 later.
  const u32 first = stream.first_slice * kSlice + part * 2 * kRun;
  // Offsets in shared memory, for the first step.
  const u32 x = kept(HeldRows::offset(quad, first));
  const u32 runs[2] = {kept(stream.run(quad, 2 * part)), kept(stream.run(quad, 2 * part + 1))};
  const u32 terms = kept(column * kTermPitch + (kGroupsRepeat ? term_of(first) : 0));
  u32 xs[kRun / 8][4] = {};       // Lanes that have no row leave these alone.
  float sums[kSlabs][2][4] = {};  // Two chains hide the latency of mma.

  static u32 term_of(u32 position) { return position / larger(GROUP, 1) * TERMS; }

  void add(int step, int run) {
    const u32 further = step * kSlice + (GROUP % (2 * kRun) ? run * kRun : 0);
    const bool exists = DEPTH % kSlice == 0 || first + step * kSlice + run * kRun < DEPTH;
    u32 w[2][kRun / 2];
    UNROLL for (int half = 0; half < 2; half++) {
      Pack<u32, 4> codes;
      codes.load<16>(shared_memory() + runs[run] + Stream::stage(step) + half * 8 * 128);
      EACH(4) decode<false>(codes.words[l], w[half] + l * kPairsInWord);
      if constexpr (GROUP > 0) {
        const u32 term = !exists ? column * kTermPitch
                                 : terms + term_of(kGroupsRepeat ? further : first + further);
        apply_terms<false, kRun / 2>(held_terms() + term + 8 * half * kTermPitch, w[half]);
      }
    }
    const char* const own = shared_memory() + x + step * 2 * with_gaps(kSlice) + run * 2 * kRun;
    UNROLL for (int slab = 0; slab < kSlabs; slab++) {
      UNROLL for (int i = 0; i < kRun / 8; i++) {
        if (!exists) EACH(4) xs[i][l] = 0;
        load_if(quad < ROWS && exists, xs[i], own + slab * 16 * kRowPitch + i * 16);
        EACH(2) {
          const int k = 4 * i + 2 * l;
          const u32 left[4] = {w[0][k], w[1][k], w[0][k + 1], w[1][k + 1]};
          mma(sums[slab][l], left, xs[i][2 * l], xs[i][2 * l + 1], Operand{});
        }
      }
    }
  }

  void write() const {
    EACH(4 * kSlabs) {
      const int row = l / 4 * 8 + part * 2 + l % 2;
      if (row < ROWS)
        held_sums()[(stream.warp % SPLIT * ROWS + row) * kColumns + column + l / 2 % 2 * 8] =
            (sums[l / 4][0][l % 4] + sums[l / 4][1][l % 4]) * kUnitOfSums;
    }
  }
};

inline Stream stream_of_warp(const Args& a, Index first_of_block) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), first_slice = warp % SPLIT * kSteps;
  const Index first_column = first_of_block + warp / SPLIT * 16;
  const int steps = kSlices % SPLIT ? smaller(kSteps, kSlices - first_slice) : kSteps;
  // A block past the last only keeps its multiprocessor as busy as the others.
  return {{a, first_column, first_slice, first_column < columns(a) ? steps : 0}};
}

// Registers that it leaves let the next kernels start. A single step is unrolled, and needs more.
KERNEL((THREADS > 256 ? 2 : 4 - (kSteps == 1)) - (sizeof(Piece) > 32)) {
  a.control.release_if(kAtEntry);
  const u32 down = ceil_div(rows(a), ROWS);
  const Index first_row = blockIdx.x % down * ROWS, first_column = blockIdx.x / down * kColumns;
  const Stream stream = stream_of_warp(a, first_column);
  if (!CONSTANT_WEIGHTS || !CONSTANT_AFFINE) a.control.wait_for_inputs();
  if (GROUP > 0)
    fetch_terms<kColumns, kHeldTerms, kTermPitch, THREADS>(a, held_terms(), first_column, 0);
  const Affine affine = Affine::of(a, 0, first_column + threadIdx.x % kColumns);
  stream.start(PULLS && first_row == 0);

  constexpr int kAcross = kColumns / Piece::kColumns;
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * Piece::kColumns;
  Piece piece;
  auto load_piece = [&] {
    if (row < ROWS) piece.load(a, 0, first_row + row, first_column + column);
  };
  // A prologue fetches its own constants before it waits.
  if (COPIES) a.control.wait_for_inputs(), load_piece();
#pragma unroll 1
  for (int part = 0; part < PARTS; part++) {
    loop0(a, blockIdx.x % down * PARTS + part);
    if (GROUP > 0) Stream::wait_for_earlier_copies();
    __syncthreads();
  }
  if (!COPIES) load_piece();
  a.control.look_ahead();

  Product product{stream};
#pragma unroll 1
  for (int step = 0; step < stream.steps; step++) {
    stream.wait(step);
    EACH(2) product.add(step, l);
    stream.free(step);
  }
  a.control.release_if(kBeforeEpilogue);
  product.write();
  __syncthreads();
  float* const sums = held_sums();
  UNROLL for (int first = 0; first < ROWS * kColumns; first += THREADS) {
    const int i = first + threadIdx.x;
    if (i >= ROWS * kColumns) break;
    float sum = sums[i];
    EACH(SPLIT - 1) sum += sums[(l + 1) * ROWS * kColumns + i];
    sums[i] = cast<Result>(affine(sum));
  }
  __syncthreads();
  if (row < ROWS)
    piece.finish(a, 0, first_row + row, first_column + column, sums + row * kColumns + column);
  a.control.finish();
}
