// How each kernel lays out its dynamic shared memory. Offsets and sizes are in bytes.
//
// Both the host and NVRTC compile this file, so it is C++17 and includes nothing. A kernel takes
// its offsets from its layout, and its tactic launches it with the same layout's `bytes`. Each
// kernel also defines kSharedBytes, which Source::finish compares with the tactic's at compile
// time.
#pragma once

namespace kiln::smem {

// For a size that grows with the problem, and may be far more than any GPU has.
using Size = long long;

template <class T>
constexpr T padded(T n, int unit) {
  return (n + unit - 1) / unit * unit;
}
constexpr int either(int a, int b) { return a < b ? b : a; }  // For two uses of the same memory.
// A pitch that is an odd number of 16-byte units spreads rows over the banks.
constexpr int odd_pitch(int row_bytes) { return (row_bytes / 16 | 1) * 16; }

constexpr int kBarrierBytes = 8;
constexpr int kSliceBytes = 128;  // A row of a TMA box.

// scan.cuh: a total for each warp.
struct Scan {
  int threads;

  constexpr int bytes() const { return threads / 32 * 8; }
};

// sort.cuh: a key and a position for each item.
struct Sort {
  int items, element_bytes;

  constexpr int item_bytes() const { return element_bytes == 8 ? 16 : 8; }
  constexpr int bytes() const { return items * item_bytes(); }
};

// ranks.cuh: the keys of a line, and a count for each thread.
struct Ranks {
  int keys, threads, key_bytes;

  constexpr int counts_start() const { return keys * key_bytes; }
  constexpr int bytes() const { return counts_start() + threads * 4; }
};

// stem.cuh: the members of its struct Shared.
struct Stem {
  int columns, warps, element_bytes, result_bytes;
  Size depth, patch_elements;
  bool is_direct;

  constexpr Size steps() const { return padded(depth * element_bytes, 32) / 32; }
  constexpr Size weight_pitch() const { return steps() * 32 + 16; }
  constexpr int staged_pitch() const { return is_direct ? 1 : odd_pitch(columns * result_bytes); }
  constexpr Size offsets() const { return steps() * 32 / element_bytes; }
  constexpr Size bytes() const {
    const Size weights = columns * weight_pitch(), staged = warps * 16 * staged_pitch();
    const Size affine = columns * 8, patch = patch_elements * element_bytes;
    return padded(weights + staged + affine + offsets() * 4 + patch, 16);
  }
};

// depthwise.cuh: stages with lines of x. A line has the pixels of four strips. For a
// projection, two lines of the depthwise results follow.
struct Depthwise {
  int pixels, depth, lines, stages;
  int results, channels;  // Of a strip, if they are projected.

  constexpr int pitch() const { return odd_pitch(padded(depth, 16) * 2); }
  constexpr int line_bytes() const { return 4 * padded(pixels, 4) * pitch(); }
  constexpr int stage_bytes() const { return lines * line_bytes(); }
  constexpr int results_start() const { return stages * stage_bytes(); }
  constexpr int result_pitch() const { return odd_pitch(padded(channels, 16) * 2); }
  constexpr int result_line_bytes() const { return 4 * padded(results, 4) * result_pitch(); }
  constexpr int bytes() const { return results_start() + 2 * result_line_bytes(); }
};

// thin.cuh: room for a prologue's reductions; each warp's stages of weights, and their barriers;
// the rows of x; the warps' sums; and the scales and offsets of quantized weights.
struct Thin {
  static constexpr int kReductionBytes = 1024, kStageBytes = 16 * kSliceBytes;
  int rows, columns, warps, stages;
  int run;  // Weights in 16 bytes.
  Size depth;
  Size terms;  // Scales and offsets of a column.

  // Gaps within and between rows keep the lanes that read together to different banks.
  template <class T>
  static constexpr T with_gaps(T k, int run) {
    return run > 8 ? k + k / 64 * 8 : k;
  }
  constexpr Size elements_in_row() const { return padded(with_gaps(depth, run), 64) + run; }
  constexpr Size terms_in_column() const { return padded(terms, 8) | 8; }

  constexpr int rows_start() const {
    const int all = warps * stages;
    return kReductionBytes + all * kStageBytes + padded(all * kBarrierBytes, 128);
  }
  constexpr Size sums_start() const { return rows_start() + rows * elements_in_row() * 2; }
  constexpr Size terms_start() const { return sums_start() + warps * rows * 16 * 4; }
  constexpr Size bytes() const {
    return terms_start() + (terms ? columns * terms_in_column() * 2 : 0);
  }
};

// flash.cuh: the queries; what other blocks of the cluster send; and stages with keys and values.
// In the end the warps' partial results take the place of the stages, or the result that of all.
struct Flash {
  static constexpr int kPartBytes = 32;  // Of a partial result for four columns.
  int head, element_bytes, rows, key_warps, keys, cluster;

  constexpr int depth() const { return padded(head, 16); }
  // Swizzled rows spread over the banks with no padding.
  constexpr bool swizzles() const { return element_bytes == 2 && depth() % 64 == 0; }
  constexpr int result_pitch() const { return odd_pitch(depth() * element_bytes); }
  constexpr int pitch() const { return swizzles() ? depth() * 2 : result_pitch(); }
  constexpr int stage_bytes() const { return 2 * key_warps * keys * pitch(); }
  constexpr int floats_in_partial_row() const { return depth() + 4; }  // With its peak and total.

  constexpr int inbox_start() const { return rows * pitch(); }
  // Its barrier is in the last 16 bytes.
  constexpr int inbox_bytes() const {
    return cluster > 1 ? padded(rows * head / 4 * kPartBytes + 16, 128) : 0;
  }
  constexpr int stages_start() const { return inbox_start() + inbox_bytes(); }
  constexpr int bytes(int stages) const {
    const int partials = key_warps > 1 ? key_warps * rows * floats_in_partial_row() * 4 : 0;
    return either(stages_start() + either(stages * stage_bytes(), partials), rows * result_pitch());
  }
};

// wgmma_flash.cuh: stages with keys and values, and 16 values that are all ones, whose place the
// result takes in the end; then a barrier for each stage; then a count of each stage's readers.
struct WgmmaFlash {
  int head, rows, keys, stages;
  bool has_ones;

  constexpr int ones_bytes() const { return has_ones ? 16 * kSliceBytes : 0; }
  constexpr int slices() const { return padded(head * 2, kSliceBytes) / kSliceBytes; }
  constexpr int stage_bytes() const { return 2 * slices() * keys * kSliceBytes; }
  constexpr int result_pitch() const { return odd_pitch(head * 2); }

  constexpr int ones_start() const { return stages * stage_bytes(); }
  constexpr int barriers_start() const {
    return either(ones_start() + ones_bytes(), rows * result_pitch());
  }
  constexpr int readers_start() const { return barriers_start() + stages * kBarrierBytes; }
  constexpr int bytes() const { return readers_start() + stages * 8; }
};

// persistent_flash.cuh: the queries; slots with a tile of keys or values; 16 values that are all
// ones; the scores of the block that has the other half of the head; the range of keys that the
// queries see; and barriers: two for each slot, two for the queries, one for each warpgroup, and
// two for each warp's scores.
struct PersistentFlash {
  int columns, rows, keys, slots;
  bool has_ones, swaps_scores;

  constexpr int row_bytes() const { return padded(columns * 2, kSliceBytes); }
  constexpr int query_bytes() const { return rows * row_bytes(); }
  constexpr int slot_bytes() const { return keys * row_bytes(); }
  constexpr int ones_start() const { return query_bytes() + slots * slot_bytes(); }
  constexpr int inbox_start() const { return ones_start() + (has_ones ? 16 * kSliceBytes : 0); }
  constexpr int range_start() const { return inbox_start() + (swaps_scores ? rows * keys * 4 : 0); }
  constexpr int barriers_start() const { return range_start() + 16; }
  constexpr int bytes() const {
    return barriers_start() + (2 * slots + 2 + rows / 64 + rows / 8) * kBarrierBytes;
  }
};

// The kernels of wgmma_block.cuh have their operands first, as a Pipeline or a Halo, and then a
// Tile. Each launch chooses its number of stages.
constexpr int kMaxStages = 24;

// wgmma_tile.cuh: the sums that other blocks of the cluster send; a chunk of the result for each
// warp; two tiles' scales and biases for each warpgroup; and barriers.
struct Tile {
  static constexpr int kBarriers = 2 * kMaxStages + 4;
  int rows, columns;
  bool swap;
  int warpgroups, split, owners, chunk, result_bytes;
  bool has_affine;
  int staging_warps;  // That share a chunk.

  constexpr int staged_rows() const { return swap ? chunk * 8 : 16; }
  constexpr int staged_columns() const { return swap ? 16 * staging_warps : chunk * 8; }
  constexpr int pitch() const { return odd_pitch(staged_columns() * result_bytes); }
  constexpr bool holds_affine() const { return has_affine && !swap; }

  constexpr int partial_bytes() const { return (split - 1) * (4 * rows * columns / owners); }
  constexpr int affine_start() const {
    return partial_bytes() + 4 * warpgroups / staging_warps * staged_rows() * pitch();
  }
  constexpr int barriers_start() const {
    return affine_start() + (holds_affine() ? warpgroups * 2 * columns * 8 : 0);
  }
  constexpr int bytes() const { return barriers_start() + kBarriers * kBarrierBytes; }
};

// wgmma_pipeline.cuh: the weights, if the block keeps them, or else a grouped matmul's list of
// groups; stages with slices of x, and of the weights unless those are kept; and the scales and
// offsets of quantized weights.
struct Pipeline {
  int rows, columns, depth, spread;
  bool sparse;
  int kept_steps;
  int terms;       // Scales and offsets of a column.
  int spare_rows;  // At the end of each stage, for the last parts of split floats.
  int listed;      // The most groups that a grouped matmul has.

  constexpr int x_bytes() const { return depth * rows * kSliceBytes; }
  constexpr int value_bytes() const {
    return depth * columns * kSliceBytes / (sparse ? 2 : spread);
  }
  // The values of sparse weights are followed by their positions.
  constexpr int weight_bytes() const { return value_bytes() + (sparse ? depth * columns * 8 : 0); }
  constexpr int fetched_bytes() const { return x_bytes() + (kept_steps ? 0 : weight_bytes()); }
  constexpr int stage_bytes() const { return fetched_bytes() + spare_rows * kSliceBytes; }
  constexpr int kept_bytes() const { return kept_steps * weight_bytes(); }
  constexpr int terms_in_column() const { return terms | 8; }  // Spreads columns over the banks.
  constexpr int terms_bytes() const { return terms ? columns * terms_in_column() * 2 : 0; }
  constexpr int stages_start() const {
    return listed ? padded((listed + 2) * 8, 1024) : kept_bytes();
  }
  constexpr int bytes(int stages) const {
    return stages_start() + stages * stage_bytes() + terms_bytes();
  }
};

// patch.cuh: a slice of the channels of a tile's pixels and their halo, with a row for each pixel.
// wgmma reads 8 consecutive rows. So with a stride, the pixels of a line are dealt into phases.
struct Patch {
  static constexpr int kLongestBox = 256;  // TMA's limit along each axis.
  int lines, pixels;                       // Of the tile.
  int halo_y, halo_x;                      // How far a window reaches past its first pixel.
  int stride_y, stride_x;
  int row_bytes;

  constexpr int height() const { return (lines - 1) * stride_y + halo_y + 1; }
  constexpr int phases() const { return halo_x < stride_x ? halo_x + 1 : stride_x; }
  constexpr int phase_width() const { return pixels + halo_x / stride_x; }
  // A phase of one long line comes in several boxes, which lie end to end.
  constexpr int boxes() const { return (phase_width() - 1) / (kLongestBox / stride_x / 8 * 8) + 1; }
  constexpr int box_width() const {
    return boxes() == 1 ? phase_width() : padded(phase_width(), 8 * boxes()) / boxes();
  }
  constexpr bool is_possible() const {
    return height() == 1 || (height() <= kLongestBox && boxes() == 1);
  }

  constexpr int box_bytes() const { return height() * box_width() * row_bytes; }
  constexpr int fetched_bytes() const { return phases() * boxes() * box_bytes(); }
  constexpr int phase_bytes() const { return padded(boxes() * box_bytes(), 1024); }
  constexpr int bytes() const { return phases() * phase_bytes(); }
};

// patch.cuh: stages with a patch each; then stages of weights.
struct Halo {
  Patch patch;
  int columns, depth, x_stages;

  constexpr int weight_bytes() const { return padded(depth * columns * patch.row_bytes, 1024); }
  constexpr int bytes(int stages) const {
    return x_stages * patch.bytes() + stages * weight_bytes();
  }
};

// line.cuh: buffers with a piece of a line each; the filters of each convolution, as a block for
// each tap, between blocks of zeros; and barriers.
struct Line {
  static constexpr int kBarriers = 32;
  int channels, rows, buffers;
  int taps, first_taps;  // Of the last convolution, and of the one before it or 0.

  constexpr int fold() const { return 64 / channels; }
  constexpr int block_bytes() const { return channels * channels * 2; }
  constexpr int blocks(int count) const { return count ? count + 2 * (fold() - 1) : 0; }
  constexpr int filter_bytes(int count) const { return blocks(count) * block_bytes(); }
  constexpr int boxes() const { return (rows - 1) / Patch::kLongestBox + 1; }
  constexpr int box_rows() const { return padded(rows, 8 * boxes()) / boxes(); }
  constexpr int buffer_bytes() const { return boxes() * box_rows() * kSliceBytes; }

  constexpr int filters_start() const { return buffers * buffer_bytes(); }
  constexpr int first_filters_start() const {
    return filters_start() + padded(filter_bytes(taps), 1024);
  }
  constexpr int barriers_start() const { return first_filters_start() + filter_bytes(first_taps); }
  constexpr int bytes() const { return barriers_start() + kBarriers * kBarrierBytes; }
};

}  // namespace kiln::smem
