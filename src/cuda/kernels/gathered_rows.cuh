// Fetches each row of a grouped matmul's x from where an index says. TMA cannot gather, so two
// other warps of the producer's warpgroup copy the rows, swizzled as TMA would.
//
// The generator defines source(a), and source_of_row(a, row): where the row begins in it. For an
// index that is out of range, that reports a fault and gives -1.
#pragma once

static_assert(kBorrowsRegisters && DEPTH == 1 && !RAGGED && TILE_M % 64 == 0);

// One warp's rows of a tile: four of every eight. Eight lanes copy a row's slice.
class GatheredRows {
 public:
  static constexpr int kWarps = 2;

  // Each lane looks up one row of every 64. Rows past the group's end, or of no group, are zeros.
  GatheredRows(const Args& a, const Place& place, int warp) : a_(a), first_row_(warp * 4) {
    EACH(i, TILE_M / 64) {
      const int row = place.row + i * 64 + lane_ / 4 * 8 + first_row_ + lane_ % 4;
      const Index start = row < place.end ? source_of_row(a, row) : -1;
      starts_[i] = place.has_matrix(a) ? start : -1;
    }
  }

  void copy(int step, char* stage) const {
    const int row = first_row_ + lane_ / 8, piece = lane_ % 8;
    const Operand* const from = source(a_) + step * kSlice + piece * (kSlice / 8);
    char* const to = stage + row * 128 + (piece ^ row) * 16;
    EACH(i, TILE_M / 8) {
      const int holder = i % 8 * 4 + lane_ / 8;
      const Index start =
          shuffled(starts_[i / 8], [&](u32 word) { return __shfl_sync(~0u, word, holder); });
      copy_async<16>(to + i * 8 * 128, from + larger<Index>(start, 0), start >= 0);
    }
    commit_copies();
  }

 private:
  const Args& a_;
  const int first_row_, lane_ = threadIdx.x % 32;
  Index starts_[TILE_M / 64];
};

template <>
struct Roles<Shared> : PlainRoles {
  static constexpr int kFillers = 1 + GatheredRows::kWarps;

  // A warp reports a stage once it has begun the next one, so two are under way at a time.
  static void help(const Args& a, Shared shared, int helper) {
    if (helper >= GatheredRows::kWarps) return;
    const u32 count = Place::count(a);
    Ring ring{0, 1};
    int previous = -1;
    auto report_previous = [&] {
      fence_for_copies();
      __syncwarp();
      if (threadIdx.x % 32 == 0 && previous >= 0) barrier_arrive(shared.full(previous));
    };
    for (u32 tile = blockIdx.x; tile < count; tile += gridDim.x) {
      const GatheredRows rows(a, Place(a, tile), helper);
#pragma unroll 1
      for (int step = 0; step < steps(a); step++, ring.advance(a.control.stages)) {
        barrier_wait(shared.empty(ring.stage), ring.phase);
        rows.copy(step, shared_memory() + (shared.x(ring.stage) - shared.base));
        wait_for_copies<1>();
        report_previous();
        previous = ring.stage;
      }
    }
    wait_for_copies<0>();
    report_previous();
  }
};
