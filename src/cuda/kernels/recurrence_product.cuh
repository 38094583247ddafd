// The product of a block's weights and the last outputs, for recurrence.cuh.
//
// The order in which a sum takes its terms is free. So of each chunk a lane simply takes the piece
// at its place in the quad, both from the weights and from the outputs, and needs no ldmatrix.
#pragma once

#include "fragments.cuh"

// 16 bytes of weights, or of outputs in the type of the weights.
using Piece = Pack<W, L.units_in_piece()>;

inline Piece load_piece(const void* from, bool guard = true) {
  Piece piece;
  piece.load<16>(from, guard);
  return piece;
}

// A word of a piece, as the products take it.
inline u32 as_factor(u32 word) {
  if constexpr (kSame<W, f32> && ON_TENSOR_CORES) return round_to_tf32(word);
  return word;
}

// A lane's part of a tile's chunk: a piece for each of its two gates. For tensor cores their words
// are interleaved instead, so that each piece is a LeftFragment.
struct Pair {
  Piece of[2];
};

// A warp's tiles and chunks of the weights. A block numbers its gates unit by unit. Quad q of a
// warp has the gates 2q and 2q + 1 of each tile.
class Weights {
  static constexpr int kTiles = L.warp_tiles(), kChunks = L.warp_chunks(), kHeld = L.held_chunks;

 public:
  Weights(const Args& a, int direction, int first_unit) {
    // Shared memory comes first, while there are registers to spare.
    EACH(tile, kTiles) {
      for (int chunk = kHeld; chunk < kChunks; chunk++) {
        const Pair pair = fetch(a, direction, first_unit, tile, chunk);
        EACH(half, 2) pair.of[half].store<16>(place_of(tile, chunk, half));
      }
    }
    EACH(tile, kTiles)
      EACH(chunk, kHeld) held_[tile][chunk] = fetch(a, direction, first_unit, tile, chunk);
  }

  // Writes the warp's part of sums[split][row][gate].
  void multiply(const char* outputs, float* sums) const {
    outputs += first_chunk() * L.rows * L.kChunkBytes + place_in_quad() * L.kPieceBytes;
    sums += split() * L.rows * L.sums_in_row() + first_gate();
    if constexpr (ON_TENSOR_CORES) {
      multiply_fragments<W>(outputs, sums);
    } else {
      multiply_numbers(outputs, sums);
    }
  }

 private:
  static int split() { return threadIdx.x / 32 % L.splits; }
  static int first_chunk() { return split() * kChunks; }
  static int first_gate() { return threadIdx.x / 32 / L.splits * kTiles * 16 + 2 * quad_of_lane(); }

  static Pair fetch(const Args& a, int direction, int first_unit, int tile, int chunk) {
    const int k = (4 * (first_chunk() + chunk) + place_in_quad()) * L.units_in_piece();
    Pair pair;
    EACH(half, 2) {
      const int gate = first_gate() + 16 * tile + half;
      const int unit = smaller(first_unit + gate / L.gates, UNITS - 1);
      const Piece piece =
          load_piece(w_at(a, direction, gate % L.gates * UNITS + unit) + k, k < UNITS);
      EACH(l, 4) {
        const int to = ON_TENSOR_CORES ? 2 * l + half : 4 * half + l;
        pair.of[to / 4].words[to % 4] = as_factor(piece.words[l]);
      }
    }
    return pair;
  }

  // Only the thread itself reads it.
  static char* place_of(int tile, int chunk, int half) {
    const int number = ((chunk - kHeld) * kTiles + tile) * 2 + half;
    return shared_memory() + L.weights_start() + (number * THREADS + threadIdx.x) * L.kPieceBytes;
  }

  Piece piece(int tile, int chunk, int half) const {
    return chunk < kHeld ? held_[tile][chunk].of[half] : load_piece(place_of(tile, chunk, half));
  }

  static void store_pair(float* sums, int row, int tile, float first, float second) {
    *reinterpret_cast<float2*>(sums + row * L.sums_in_row() + 16 * tile) = {first, second};
  }

  // The weights are the left operand, so that a fragment has only 8 rows of the batch.
  template <class Factor>
  void multiply_fragments(const char* outputs, float* sums) const {
    constexpr int kGroups = ceil_div(L.rows, 8);
    // An mma waits for the one before it into the same sums, so few sums are split in two.
    constexpr int kChains = kTiles * kGroups < 4 ? 2 : 1;
    SumFragment all[kTiles][kGroups][kChains] = {};
    outputs += quad_of_lane() % L.rows * L.kChunkBytes;
    EACH(chunk, kChunks) {
      Piece right[kGroups];
      EACH(group, kGroups)
        right[group] = load_piece(outputs + (chunk * L.rows + 8 * group) * L.kChunkBytes);
      EACH(k, 2)
        EACH(tile, kTiles) {
          const Piece left = piece(tile, chunk, k);
          EACH(group, kGroups) {
            const u32* words = right[group].words + 2 * k;
            mma(all[tile][group][k % kChains], left.words, words[0], words[1], Factor{});
          }
        }
    }
    EACH(tile, kTiles)
      EACH(group, kGroups) {
        SumFragment& own = all[tile][group][0];
        if (kChains > 1)
          EACH(i, 4) own[i] += all[tile][group][kChains - 1][i];
        EACH(i, 2) {
          const int row = 8 * group + 2 * place_in_quad() + i;
          if (row < L.rows) store_pair(sums, row, tile, own[i], own[i + 2]);
        }
      }
  }

  void multiply_numbers(const char* outputs, float* sums) const {
    float all[kTiles][L.rows][2] = {};
    EACH(chunk, kChunks) {
      Piece right[L.rows];
      EACH(row, L.rows) right[row] = load_piece(outputs + (chunk * L.rows + row) * L.kChunkBytes);
      EACH(tile, kTiles)
        EACH(half, 2) {
          const Piece left = piece(tile, chunk, half);
          EACH(k, L.units_in_piece())
            EACH(row, L.rows)
              all[tile][row][half] = fmaf(left[k], right[row][k], all[tile][row][half]);
        }
    }
    EACH(tile, kTiles)
      EACH(row, L.rows) {
        float (&pair)[2] = all[tile][row];
        EACH(half, 2)
          EACH(bit, 2) pair[half] += __shfl_xor_sync(~0u, pair[half], 1 << bit);
        if (place_in_quad() == row % 4) store_pair(sums, row, tile, pair[0], pair[1]);
      }
  }

  Pair held_[kTiles][kHeld];
};
