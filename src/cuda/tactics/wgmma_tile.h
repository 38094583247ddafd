// What the kernels built on wgmma share on the host: tiles and the instruction.
#pragma once

#include "cuda/codegen/contraction.h"
#include "cuda/tactics/tensor_view.h"

namespace kiln::cuda {

using smem::kMaxStages;

// The constants of kernels/wgmma_tile.cuh.
struct WgmmaTile {
  int rows = 0, columns = 0;
  bool swap = false;
  int groups = 1, teams = 1, split = 1, twins = 1;

  int mma_rows() const { return swap ? columns : rows; }
  int mma_columns() const { return swap ? rows : columns; }
  int accumulators() const { return rows * columns / 128 / groups; }
  int64_t tiles_down(int64_t all) const { return round_up(ceil_div(all, rows), twins); }
  int threads() const;
  smem::Tile layout(const Step& step) const;
  std::string name() const;
  // Includes write_contraction.
  void write(Source& out) const;
};

// How a kernel of kernels/wgmma_block.cuh runs its tiles.
struct WgmmaBlock : WgmmaTile {
  int depth = 1;  // Slices of x in a stage.
  bool sparse = false;
  int spread = 1;  // Slices of x for each of the weights, which are codes if this is more than 1.
  int stages = 0, resident = 1;
  Release release = kAfterWait;

  bool decodes_by_warps() const { return spread > 1 && rows <= 16; }
  // Whether it can serve the step's epilogue, and makes sense for this many tiles.
  bool suits(const Task& task, int64_t tiles) const;
  // The bytes of shared memory left for operands if `blocks` share a multiprocessor.
  int room(const Step& step, int blocks) const;
  // The end of a tactic's name: what is chosen at run time.
  std::string settings() const;
  // `operand_bytes` is what the body's operands take with kMaxStages.
  Kernel finish(Source& out, std::string_view body, int operand_bytes, int maps) const;
  // The number of blocks is a multiple of `period`, which divides `tiles`.
  Launch launch(const Task& task, const Kernel& kernel, const Sizes& sizes, int64_t tiles,
                int operand_bytes, int64_t period = 1) const;
};

// Those worth trying.
std::vector<WgmmaBlock> dense_shapes();
std::vector<WgmmaBlock> sparse_shapes();
std::vector<WgmmaBlock> decoding_shapes(int spread);
std::vector<Release> releases(bool one_tile_each);

struct WgmmaForm {
  bool a_in_registers = false;  // As four words.
  bool transposes_b = false;    // It lies with its depth outermost.
};
// Defines `name(d, u64 a, u64 b)`: d[64 x columns] += a b^T over 32 bytes of depth.
void write_wgmma(Source& out, std::string_view name, DType operand, int columns,
                 WgmmaForm form = {});

// Defines `sparse_wgmma(float* d, u64 a, u64 b, u32 positions, int selector)`, over 64 bytes of b.
void write_sparse_wgmma(Source& out, DType operand, int columns);
// Whether the step needs sums that are finer than wgmma's own.
inline bool promotes(const Step& step) {
  return step.full_precision && step.operand(Role::x).dtype == DType::e4m3;
}

// Part of wgmma_tactics.
Tactics halo_tactics(const Task& task, const Sizes& sizes);

// Whether the step's operands are of a type and alignment that wgmma and TMA take.
bool suits_wgmma(const Task& task);

}  // namespace kiln::cuda
