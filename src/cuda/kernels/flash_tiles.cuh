// How flash.cuh keeps queries, keys and values in shared memory, and how they get there. A tile has
// a row for each of them, in pieces of 16 bytes.
#pragma once

#include "fragments.cuh"
#include "smem.h"
#include "softmax.cuh"

constexpr int kRows = ROW_WARPS * SLABS * 16;
constexpr kiln::smem::Flash kLayout{HEAD, sizeof(T), kRows, KEY_WARPS, KEYS, CLUSTER};
constexpr int kDepth = kLayout.depth(), kPitch = kLayout.pitch();
constexpr bool kSwizzles = kLayout.swizzles();

// What a warp holds in registers, for each of its slabs of 16 rows.
constexpr int kSumFragments = ceil_div(kColumns, 16) * 2;
using Scores = SumFragment[SLABS][KEYS / 8];
using Sums = SumFragment[SLABS][kSumFragments + MMA_TOTALS];

// A thread's piece of a tile, and the pieces that lie at fixed distances from it.
class Place {
 public:
  // If the compiler saw the offset's bits, it would hold a register for each sum below.
  Place(u32 row, u32 byte) : own_(kept(row * kPitch + (kSwizzles ? byte ^ row % 8 * 16 : byte))) {}

  // `rows` is a multiple of 8, and `bytes` has no bit of the own byte.
  template <class Byte>
  Byte* in(Byte* tile, int rows, int bytes) const {
    const int mixed = kSwizzles ? bytes % 128 : 0;
    return tile + (own_ ^ mixed) + (rows * kPitch + bytes - mixed);
  }

 private:
  u32 own_;
};

// The block's copy of `Count` rows of `Width` elements into a tile. Rows that do not exist become
// zero, as does the padding after `Width`.
template <int Count, int Width>
class Fetch {
 public:
  // Starts the copy. `locate(i, j)` gives the address of row i + j, where j is a constant. It need
  // not check that the row exists.
  template <class Locate>
  static void start(char* tile, int existing, Locate locate) {
    each_piece(tile, existing, locate,
               [&](int, char* to, const T* from, bool valid) { copy_async<16>(to, from, valid); });
  }

  // The same in two parts, for work that goes between them. Without cp.async the rows wait in
  // registers meanwhile.
  template <class Locate>
  void take_off(char* tile, int existing, Locate locate) {
    if constexpr (ASYNC_COPY) return start(tile, existing, locate);
    each_piece(tile, existing, locate, [&](int number, char*, const T* from, bool valid) {
      held_[number] = valid ? *reinterpret_cast<const uint4*>(from) : uint4{};
    });
  }
  void land(char* tile) const {
    if constexpr (ASYNC_COPY) return;
    auto nowhere = [](int, int) { return static_cast<const T*>(nullptr); };
    each_piece(tile, 0, nowhere, [&](int number, char* to, const T*, bool) {
      *reinterpret_cast<uint4*>(to) = held_[number];
    });
  }

 private:
  // Up to 8 neighbouring threads take neighbouring pieces of a row. Each thread keeps its place in
  // such a run of pieces, so its addresses differ only by constants.
  static constexpr int kPiece = 16 / sizeof(T), kPieces = ceil_div(Width, 16) * 16 / kPiece;
  static constexpr int kAcross = kPieces > 4 ? 8 : kPieces, kDown = THREADS / kAcross;
  static constexpr int kRuns = ceil_div(kPieces, kAcross), kRounds = ceil_div(Count, kDown);
  static_assert(kDown % 8 == 0);

  template <class Locate, class Visit>
  static void each_piece(char* tile, int existing, Locate locate, Visit visit) {
    const u32 own_row = threadIdx.x / kAcross, own_piece = threadIdx.x % kAcross;
    const Place place(own_row, own_piece * 16);
    EACH(round, kRounds) {
      const int row = own_row + round * kDown;
      if (Count % kDown != 0 && row >= Count) break;
      const T* const from = locate(own_row, round * kDown) + own_piece * kPiece;
      EACH(run, kRuns) {
        const int first = run * kAcross;
        const bool is_inside = (first + kAcross) * kPiece <= Width;
        if (!is_inside && first + own_piece >= kPieces) break;
        const bool valid = row < existing && (is_inside || (first + own_piece) * kPiece < Width);
        visit(round * kRuns + run, place.in(tile, round * kDown, first * 16), from + first * kPiece,
              valid);
      }
    }
  }

  uint4 held_[ASYNC_COPY ? 1 : kRounds * kRuns];
};
