// A matmul of few rows, as in decoding, whose time goes to reading its weights.
//
// A block has ROWS rows and kColumns columns of the result. Each warp takes 16 of the columns, and
// SPLIT warps share the depth of the same columns. The block
//   1. starts to stream its weights, if possible before the dependency wait (thin_stream.cuh);
//   2. puts its rows of x in shared memory, by a copy or by computing a norm (thin_rows.cuh);
//   3. multiplies, and decodes quantized weights in registers as it goes (thin_product.cuh);
//   4. adds up the sums of the warps that shared the depth, and runs the epilogue.
//
// Beside what those files need, the generator defines:
//   loop0(a, n)  which stores the nth part of the rows of x at HeldRows
//   PARTS        how many such parts a block's rows have
//   COPIES       whether loop0 is a plain copy, and not the step's prologue
#pragma once

#include "thin_product.cuh"

constexpr int kSharedBytes = kLayout.bytes();
constexpr int kHeldTerms = ceil_div(larger(kTerms, 1), 8) * 8;
constexpr int kBlockSums = ROWS * kColumns;

inline Stream stream_of_warp(const Args& a, Index first_column_of_block) {
  // The shuffle tells the compiler that all lanes have the same value.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int first_slice = warp % SPLIT * kSteps;
  const Index first_column = first_column_of_block + warp / SPLIT * 16;
  const int steps = kSlices % SPLIT ? smaller(kSteps, kSlices - first_slice) : kSteps;
  // The launch may have spare blocks, which only keep their multiprocessors occupied.
  const bool has_columns = first_column < columns(a);
  return {{a, first_column, first_slice, has_columns ? steps : 0}};
}

// Fills shared memory with the rows of x of the nth tile down.
inline void hold_rows(const Args& a, u32 n) {
#pragma unroll 1
  for (int part = 0; part < PARTS; part++) {
    loop0(a, n * PARTS + part);
    if (GROUP > 0) Stream::wait_for_earlier_copies();  // Those of the scales and offsets.
    __syncthreads();
  }
}

// Leaves the block's results, as [row][column], in the place of the first warp's sums. A thread
// stays in one column, which is that of its `affine`.
inline void join_warps(float* sums, const Affine& affine) {
  UNROLL for (int first = 0; first < kBlockSums; first += THREADS) {
    const int i = first + threadIdx.x;
    if (i >= kBlockSums) break;
    float sum = sums[i];
    EACH(other, SPLIT - 1) sum += sums[(other + 1) * kBlockSums + i];
    sums[i] = cast<Result>(affine(sum));
  }
}

// A thread's piece of the block's results, and the operands of its epilogue. Threads whose row is
// past the last have none.
struct OwnPiece {
  static constexpr int kInRow = kColumns / Piece::kColumns;
  const Index first_row, first_column;  // Of the block.
  const int row = threadIdx.x / kInRow;
  const int column = threadIdx.x % kInRow * Piece::kColumns;

  void load(const Args& a, Piece& piece) const {
    if (row < ROWS) piece.load(a, 0, first_row + row, first_column + column);
  }
  void finish(const Args& a, Piece& piece, const float* results) const {
    if (row < ROWS)
      piece.finish(a, 0, first_row + row, first_column + column, results + row * kColumns + column);
  }
};

// The kernel takes few registers, so that the next ones can start beside it. It needs more if its
// loop has a single step, which is unrolled, if it works out its weights' addresses itself, or if
// its epilogue holds many operands.
#ifdef BY_TMA
constexpr bool kHasLongStep = kSteps == 1;
#else
constexpr bool kHasLongStep = true;
#endif
constexpr int kResident = (THREADS > 256 ? 2 : 4 - kHasLongStep) - (sizeof(Piece) > 32);

KERNEL(kResident) {
  a.control.release_if(kAtEntry);
  const u32 tiles_down = ceil_div(rows(a), ROWS);
  const Index first_row = blockIdx.x % tiles_down * ROWS;
  const Index first_column = blockIdx.x / tiles_down * kColumns;

  // Constants can be fetched while the kernel before still runs.
  const Stream stream = stream_of_warp(a, first_column);
  if (!CONSTANT_WEIGHTS || !CONSTANT_AFFINE) a.control.wait_for_inputs();
  if (GROUP > 0)
    fetch_terms<kColumns, kHeldTerms, kTermPitch, THREADS>(a, held_terms(), first_column, 0);
  const Affine affine = Affine::of(a, 0, first_column + threadIdx.x % kColumns);
  stream.start(PULLS && first_row == 0);

  // The epilogue's operands can be loaded once the dependency wait is over. A prologue does that
  // wait itself, after it has fetched its own constants.
  const OwnPiece own{first_row, first_column};
  Piece piece;
  if (COPIES) {
    a.control.wait_for_inputs();
    own.load(a, piece);
  }
  hold_rows(a, blockIdx.x % tiles_down);
  if (!COPIES) own.load(a, piece);
  a.control.look_ahead();

  Product product{stream};
#pragma unroll 1
  for (int step = 0; step < stream.steps; step++) {
    stream.wait(step);
    EACH(run, 2) product.add(step, run);
    stream.free(step);
  }
  a.control.release_if(kBeforeEpilogue);

  product.store_sums();
  __syncthreads();
  join_warps(held_sums(), affine);
  __syncthreads();
  own.finish(a, piece, held_sums());
  a.control.finish();
}
