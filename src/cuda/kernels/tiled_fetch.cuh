// Brings slices of an operand from global memory into the stages of tiled.cuh.
//
// An element's offset is the sum of one for its row and one for its depth, and so are its
// coordinates in a convolution's image. The generator defines:
//   X_VECTOR, W_VECTOR  how many elements of depth each operand has in one aligned run
//   x_start, w_start    the addresses that offsets count from
//   x_row, x_depth      give the two offsets, and write the coordinates
//   w_row, w_depth      the same without coordinates. For a grouped matmul the batch is the group.
//   AXES, x_extents     the axes along which a window may leave the image, and their sizes
// If taps share a slice of x, the depth runs over the window's other axes and the channels.
//
// A fetcher is told of each tile by `aim`, and of each slice by `go_to`. It fills a stage with
// `start` and, just before the barrier that makes the stage visible, `land`.
#pragma once

#include "tiled_tile.cuh"

// What a row, or a position in the depth, adds to the place of an element.
struct Spot {
  Index offset, at[larger(AXES, 1)];
  bool exists;
};

struct XSide {
  static constexpr int kRows = kLayout.x_rows(), kVector = X_VECTOR, kStart = 0;
  static constexpr u32 row_in_stage(u32 i) { return i; }
  static const Operand* start(const Args& a) { return x_start(a); }

  static Spot row(const Args& a, const Place& place, int i) {
    const Index row = place.row + i - LINE_PADDING;
    Spot spot{};
    spot.offset = x_row(a, place.batch, row, spot.at);
    spot.exists = LINE_TAPS > 1 ? i < kZerosStart && Bits<Index>(row) < Bits<Index>(rows(a))
                                : (!kIsGrouped && rows(a) % TILE_M == 0) || row < place.end_of_rows;
    // A coordinate that is far outside says the same, and saves a register.
    if (AXES > 0 && !spot.exists) spot.at[0] = Index(1) << (8 * sizeof(Index) - 2);
    spot.exists |= AXES > 0;
    return spot;
  }
  static Spot depth(const Args& a, Index k) {
    Spot spot{};
    spot.offset = x_depth(a, k, spot.at);
    return spot;
  }
  static bool is_inside(const Args& a, const Spot& row, const Spot& depth) {
    Index extents[larger(AXES, 1)];
    x_extents(a, extents);
    bool inside = true;
    EACH(l, AXES) inside &= Bits<Index>(row.at[l] + depth.at[l]) < Bits<Index>(extents[l]);
    return inside;
  }
};

// The weights of each tap follow those of the one before.
struct WSide {
  static constexpr int kRows = kLayout.w_rows(), kVector = W_VECTOR, kStart = kXBytes;
  static constexpr u32 row_in_stage(u32 i) { return row_of_column(i); }
  static auto start(const Args& a) { return w_start(a); }

  static Spot row(const Args& a, const Place& place, u32 i) {
    const Index tap = LINE_TAPS > 1 ? i / TILE_N : 0,
                column = place.column + Index(i) - tap * TILE_N;
    return {
        w_row(a, place.matrix, column, tap), {}, columns(a) % TILE_N == 0 || column < columns(a)};
  }
  static Spot depth(const Args& a, Index k) { return {w_depth(a, k)}; }
  static bool is_inside(const Args&, const Spot&, const Spot&) { return true; }
};

// A thread's runs of a slice. They are at the same depth, in every kApart-th row.
template <class Side, int Length = Side::kVector>
struct Runs {
  static constexpr int kBytes = Length * sizeof(Operand), kInRow = SLICE / kBytes;
  static constexpr int kApart = THREADS / kInRow, kCount = ceil_div(Side::kRows, kApart);
  static_assert(THREADS % kInRow == 0);

  static u32 first_row() { return threadIdx.x / kInRow; }
  static int depth_in_slice() { return threadIdx.x % kInRow * Length; }
  static bool has(int i) {
    return (i + 1) * kApart <= Side::kRows || i * kApart + first_row() < Side::kRows;
  }
  static Spot row(const Args& a, const Place& place, int i) {
    return Side::row(a, place, first_row() + i * kApart);
  }
  // `byte` counts from the start of the run.
  static u32 offset(u32 stage, int i, u32 byte = 0) {
    const u32 first =
        swizzled<Side::kRows>(Side::row_in_stage(first_row()), threadIdx.x % kInRow * kBytes);
    const u32 by = swizzled<Side::kRows>(Side::row_in_stage(i * kApart), byte);
    return moved(stage + first, by) + Side::kStart;
  }
  static char* in_stage(u32 stage, int i, u32 byte = 0) {
    return shared_memory() + offset(stage, i, byte);
  }
  static u32 address(u32 stage, int i) {
    return shared_address(shared_memory()) + offset(stage, i);
  }
};

// Where a thread's runs are in memory. What depends on their rows is worked out once for a tile.
template <class Side>
class Locator {
 public:
  using Own = Runs<Side>;

  void aim(const Args& a, const Place& place) {
    EACH(l, Own::kCount) rows_[l] = Own::row(a, place, l);
  }
  void go_to(const Args& a, const Place& slice) {
    const Index k = slice.first_k + Own::depth_in_slice();
    depth_ = Side::depth(a, k);
    depth_.exists = k < slice.end_k;
  }

  // A sum that may wrap keeps the compiler from holding each row's offset in 64 bits.
  const Operand* source(const Args& a, int i) const {
    return Side::start(a) + fn::add(depth_.offset, rows_[i].offset);
  }
  // Otherwise the run is zeros.
  bool is_valid(const Args& a, int i) const {
    return depth_.exists & rows_[i].exists & Side::is_inside(a, rows_[i], depth_);
  }

 private:
  Spot rows_[Own::kCount], depth_;
};

// With cp.async.
template <class Side>
struct AsyncFetcher : Locator<Side> {
  using Own = Runs<Side>;

  void start(const Args& a, const Place& slice, u32 stage) {
    EACH(l, Own::kCount) {
      copy_async_if<Own::kBytes>(slice.has_slice() && Own::has(l), Own::address(stage, l),
                                 this->source(a, l), this->is_valid(a, l));
    }
  }
  void land(u32) {}
};

template <int Bytes>
struct alignas(Bytes) Run {
  using Word = typename Choose<Bytes == 1, u8, typename Choose<Bytes == 2, u16, u32>::Type>::Type;
  Word words[Bytes / sizeof(Word)];

  void load(const void* from, bool is_valid) {
    *this = {};
    if (is_valid) *this = *static_cast<const Run*>(from);
  }
  void store(void* to) const { *static_cast<Run*>(to) = *this; }
};

// For Turing, which has no cp.async, and for runs that are too short for it. A slice waits in
// registers while another is multiplied.
template <class Side>
struct RegisterFetcher : Locator<Side> {
  using Own = Runs<Side>;
  Run<Own::kBytes> held[Own::kCount];

  void start(const Args& a, const Place&, u32) {
    EACH(l, Own::kCount) held[l].load(this->source(a, l), Own::has(l) && this->is_valid(a, l));
  }
  void land(u32 stage) {
    EACH(l, Own::kCount) {
      if (Own::has(l)) held[l].store(Own::in_stage(stage, l));
    }
  }
};
