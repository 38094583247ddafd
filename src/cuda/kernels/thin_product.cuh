// One warp's part of thin.cuh's product: 16 columns, over the warp's share of the depth.
//
// The weights are mma's left operand, whose 16 rows they fill, and the few rows of x are its right
// operand. So the fragments are transposed: a quad holds columns `quad` and `quad + 8` of the
// result. A sum may take the depth in any order, as long as both operands agree. Each lane
// therefore takes two neighbouring runs of each slice, with plain 16-byte loads.
#pragma once

#include "fragments.cuh"
#include "thin_stream.cuh"

constexpr int kSumsStart = kLayout.sums_start(), kTermsStart = kLayout.terms_start();
constexpr int kTermPitch = kLayout.terms_in_column();
// Whether groups of quantized weights start at the same places in every slice.
constexpr bool kGroupsRepeat = kSlice % larger(GROUP, 1) == 0;
constexpr bool kRunsShareGroup = GROUP % (2 * kRun) == 0;  // A lane's two runs of a slice.
constexpr int kSlabs = ceil_div(ROWS, 8);                  // Of 8 rows of x.

// As [warp of the split][row][column].
inline float* held_sums() { return reinterpret_cast<float*>(shared_memory() + kSumsStart); }
// The scales and offsets of quantized weights, as [column][group][TERMS].
inline Operand* held_terms() { return reinterpret_cast<Operand*>(shared_memory() + kTermsStart); }

// A run of each of a lane's two columns, as pairs of Operand.
using Weights = u32[2][kRun / 2];

struct Product {
  const Stream& stream;
  const int quad = quad_of_lane();
  const int part = place_in_quad();                    // Which quarter of each slice it takes.
  const int column = stream.warp / SPLIT * 16 + quad;  // The first of its two, in the block.
  const u32 first_depth = stream.first_slice * kSlice + part * 2 * kRun;

  // Where the lane reads in the first step: bytes of shared memory, and an index of held_terms().
  const u32 x_offset = kept(HeldRows::offset(quad, first_depth));
  const u32 run_offsets[2] = {kept(stream.offset_of_run(quad, 2 * part)),
                              kept(stream.offset_of_run(quad, 2 * part + 1))};
  const u32 first_term = kept(column * kTermPitch + (kGroupsRepeat ? term_of(first_depth) : 0));

  u32 x[kRun / 8][4] = {};           // A run of row `quad`. It stays zero if there is no such row.
  SumFragment sums[kSlabs][2] = {};  // Two chains of sums hide the latency of mma.

  static u32 term_of(u32 depth) { return depth / larger(GROUP, 1) * TERMS; }

  // Adds the products of the lane's first or second run in a step.
  void add(int step, int run) {
    const u32 depth_moved = step * kSlice + (kRunsShareGroup ? 0 : run * kRun);
    const bool exists = DEPTH % kSlice == 0 || first_depth + step * kSlice + run * kRun < DEPTH;
    Weights weights;
    EACH(half, 2) {
      load_weights(weights[half], step, run, half);
      if constexpr (GROUP > 0) dequantize(weights[half], half, depth_moved, exists);
    }
    multiply(weights, step, run, exists);
  }

  // Leaves the warp's sums in held_sums().
  void store_sums() const {
    EACH(n, 4 * kSlabs) {
      const int slab = n / 4, i = n % 4;
      const int row = slab * 8 + part * 2 + column_in_pair(i);
      if (row < ROWS) {
        const float sum = (sums[slab][0][i] + sums[slab][1][i]) * kUnitOfSums;
        const int held_row = stream.warp % SPLIT * ROWS + row;
        held_sums()[held_row * kColumns + column + half_of(i) * 8] = sum;
      }
    }
  }

 private:
  void load_weights(u32* pairs, int step, int run, int half) const {
    Pack<u32, 4> packed;
    packed.load<16>(shared_memory() + run_offsets[run] + Stream::offset_of_stage(step) +
                    half * 8 * kiln::smem::kSliceBytes);
    EACH(word, 4) decode<false>(packed.words[word], pairs + word * kPairsInWord);
  }

  // A run past the depth has no group. It takes the column's first, and meets zeros in x.
  void dequantize(u32* pairs, int half, u32 depth_moved, bool exists) const {
    const u32 term =
        !exists ? column * kTermPitch
                : first_term + term_of(kGroupsRepeat ? depth_moved : first_depth + depth_moved);
    apply_terms<false, kRun / 2>(held_terms() + term + 8 * half * kTermPitch, pairs);
  }

  void multiply(const Weights& weights, int step, int run, bool exists) {
    const char* const x_run =
        shared_memory() + x_offset + step * 2 * with_gaps(kSlice) + run * 2 * kRun;
    EACH(slab, kSlabs) {
      EACH(piece, kRun / 8) {  // Of 8 elements, which make two instructions.
        if (!exists)
          EACH(word, 4) x[piece][word] = 0;
        load_if(quad < ROWS && exists, x[piece], x_run + slab * 16 * kRowPitch + piece * 16);
        EACH(chain, 2) {
          const int k = 4 * piece + 2 * chain;
          const LeftFragment left = {weights[0][k], weights[1][k], weights[0][k + 1],
                                     weights[1][k + 1]};
          mma(sums[slab][chain], left, x[piece][2 * chain], x[piece][2 * chain + 1], Operand{});
        }
      }
    }
  }
};
