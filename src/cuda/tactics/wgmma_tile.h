// What the kernels built on wgmma share on the host: tiles and the instruction.
#pragma once

#include "cuda/codegen/contraction.h"
#include "cuda/side_job.h"
#include "cuda/tactics/tensor_view.h"

namespace kiln::cuda {

using smem::kMaxStages;

// The constants of kernels/wgmma_tile.cuh.
struct WgmmaTile {
  int rows = 0, columns = 0;
  bool swap = false;
  int groups = 1, teams = 1, split = 1, multicast = 1;
  bool splits_floats = false;  // Into parts: see kernels/wgmma_float32.cuh.
  bool defers = false;         // Its epilogue: see kernels/wgmma_deferring.cuh.
  int staging_warps = 1;

  // The same tile, with the weights as wgmma's 64-row operand.
  WgmmaTile swapped() const;
  // Two warpgroups share each tile.
  WgmmaTile cooperative() const { return with(&WgmmaTile::groups, 2); }
  // Two warpgroups alternate tiles: one multiplies while the other stores.
  WgmmaTile ping_pong() const { return with(&WgmmaTile::teams, 2); }
  // The blocks of a cluster share each tile's depth.
  WgmmaTile split_by(int blocks) const { return with(&WgmmaTile::split, blocks); }
  // The two blocks of a cluster have the same columns, and each fetches half of their weights.
  WgmmaTile multicasting() const { return with(&WgmmaTile::multicast, 2); }
  // Each tile's epilogue runs while the next tile is multiplied.
  WgmmaTile deferring() const;

  int mma_rows() const { return swap ? columns : rows; }
  int mma_columns() const { return swap ? rows : columns; }
  int accumulators() const { return rows * columns / 128 / groups; }
  int64_t tiles_down(int64_t all) const { return round_up(ceil_div(all, rows), multicast); }
  int threads() const;
  smem::Tile layout(const Step& step) const;
  std::string name() const;
  // Includes write_contraction.
  void write(Source& out) const;

 private:
  WgmmaTile with(int WgmmaTile::* field, int value) const;
};

// A tile for one warpgroup.
inline WgmmaTile tile_of(int rows, int columns) { return {.rows = rows, .columns = columns}; }

// How a kernel of kernels/wgmma_block.cuh runs its tiles.
struct WgmmaBlock : WgmmaTile {
  WgmmaBlock(const WgmmaTile& tile, int depth) : WgmmaTile(tile), depth(depth) {}

  int depth;  // Slices of x in a stage.
  bool sparse = false;
  int spread = 1;  // Slices of x for each slice of the weights. More than 1 if those are quantized.
  int most_cuts = 1;  // Of the depth of the last tiles: see kernels/last_wave.cuh.
  int stages = 0, resident = 1;
  Release release = kAfterWait;

  bool decodes_by_warps() const { return spread > 1 && rows <= 16; }
  // Among how many blocks each tile of the last wave is shared.
  int64_t cuts(int64_t tiles, int64_t blocks) const {
    const int64_t last = tiles > blocks ? tiles % blocks : 0;
    return last ? std::min<int64_t>(blocks / last, most_cuts) : 1;
  }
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
  // Of such a launch.
  Tiling tiling(const Task& task, const Sizes& sizes, int64_t tiles) const;
};

// The choices that are worth trying.
std::vector<WgmmaBlock> dense_shapes();
std::vector<WgmmaBlock> gathering_shapes();
std::vector<WgmmaBlock> float32_shapes();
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

// Part of wgmma_tactics.
Tactics halo_tactics(const Task& task, const Sizes& sizes);

// Whether the step's operands are of a type and alignment that wgmma and TMA take.
bool suits_wgmma(const Task& task);

}  // namespace kiln::cuda
