// The variants of kernels/tiled.cuh, and what they need of a step and of a GPU.
#pragma once

#include "cuda/codegen/row_groups.h"
#include "cuda/kernels/tiled_layout.h"

namespace kiln::cuda {

// The type in which the kernel adds products.
inline DType sum_type(const Step& step) {
  return step.operand(Role::x).dtype == DType::i8 ? DType::i32 : compute_type(step.dtype);
}

// How a tile is multiplied.
enum class TiledForm { scalar, tensor_cores, split_floats };

// A tile, and how a block's warps divide it. Without tensor cores, only their number matters.
struct TiledShape {
  int rows, columns;
  int warps_m, warps_n = 1, warps_k = 1;
  bool swap = false;

  int warps() const { return warps_m * warps_n * warps_k; }
  int threads() const { return 32 * warps(); }
  int warp_rows() const { return rows / warps_m; }
  int warp_columns() const { return columns / warps_n; }
  int sums_of_thread() const { return rows * columns * warps_k / threads(); }
};

// What all variants need to know of a step, at the sizes that they are proposed for.
struct TiledProblem {
  TiledProblem(const Task& task, const Sizes& sizes);

  // Whether runs of this many elements come by cp.async, or else through registers.
  bool copies_async(int run) const { return gpu.has_async_copy() && run * element_bytes >= 4; }

  const Step& step;
  const Architecture& gpu;
  Sizes sizes;
  int64_t batches, rows, columns, depth;
  int element_bytes, sum_bytes;
  int x_run, w_run;    // Elements that a thread fetches at a time.
  int piece;           // Columns that the epilogue takes at a time.
  int taps;            // That can share their pixels.
  int padded_axes[2];  // Without and with that.
  bool has_fixed_depth, decodes, has_early_weights, suits_tma;
  bool has_short_epilogue;                // Few instructions, for whole vectors.
  int epilogue_loads;                     // Of what is not constant, such as a residual.
  double x_bytes, w_bytes, result_bytes;  // In memory. The last are all that the epilogue moves.
  double weight_size;                     // Of a weight in memory, over that of an operand.
  double epilogue_instructions;           // For each result.
};

struct TiledVariant : TiledShape {
  TiledForm form = TiledForm::tensor_cores;
  int slice = 0, stages = 0;
  int taps = 1, split = 1;
  int resident = 1;  // How many blocks fit on a multiprocessor.
  bool persists = false, uses_tma = false;
  Release release = kAtEntry;

  int turn_bytes() const { return (form == TiledForm::split_floats ? 64 : 32) * warps_k; }
  bool is_direct(const TiledProblem& p) const {
    return form != TiledForm::scalar && !swap && warps_k == 1 &&
           warp_columns() % (4 * p.piece) == 0;
  }
  // Whether the epilogue is unrolled. A thread then loads the operands of all its pieces at once.
  bool unrolls_epilogue(const TiledProblem& p) const {
    return p.has_short_epilogue && (p.epilogue_loads == 0 || sums_of_thread() <= 96);
  }
  smem::TiledStages layout(const TiledProblem& p) const;
  // How many runs of x, and of the weights, each thread fetches for a stage.
  int x_runs(const TiledProblem& p) const;
  int w_runs(const TiledProblem& p) const;

  int64_t tiles(const TiledProblem& p) const;  // That have work.
  int64_t steps(const TiledProblem& p) const;
};

// The variants that can run the problem in this form.
std::vector<TiledVariant> tiled_variants(const TiledProblem& p, TiledForm form);

double tiled_microseconds(const TiledProblem& p, const TiledVariant& v);

}  // namespace kiln::cuda
