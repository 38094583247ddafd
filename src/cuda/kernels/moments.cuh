// The statistics of a group or instance norm, gathered from an epilogue's results as they are
// stored. A thread keeps its columns, so it gathers over all its tiles of an image. Then each warp
// fills one entry of a table for its columns, and a loop joins the entries in a fixed order.
//
// The generator defines:
//   RUN                         neighbouring channels that are in one group, and are counted as one
//   SHARES                      warps or blocks that have different rows of a tile
//   norm_images(), entries()    of each image
//   mean_at(), squares_at()     the table, by image, entry and run
//   count_at()                  by image and entry
#pragma once

// A tile among those that have the same columns. Each of n `takers` takes every nth.
struct Turn {
  u32 tile, takers, in_image;

  u32 image() const { return tile / in_image; }
  bool leaves_image() const { return tile % in_image + takers >= in_image; }
  // It is the same for all of a taker's tiles of an image, and no other taker has it.
  u32 entry(int share) const;
};

#ifdef SIDE_JOB
inline u32 Turn::entry(int share) const { return tile % in_image % takers * SHARES + share; }

// Of one thread's TAIL_WIDTH columns. Deviations are taken from the mean so far, as in Welford's
// method, so nothing cancels however far that is from zero.
struct Moments {
  static constexpr int kRuns = TAIL_WIDTH / RUN;
  float count = 0, mean[kRuns] = {};
  // The sums of the deviations from `mean` and of their squares.
  float excess[kRuns] = {}, squares[kRuns] = {};

  void add(const float* x) {
    EACH(l, kRuns) mean[l] = count == 0 ? x[l * RUN] : mean[l];
    EACH(l, TAIL_WIDTH) {
      const float deviation = x[l] - mean[l / RUN];
      excess[l / RUN] += deviation;
      squares[l / RUN] += deviation * deviation;
    }
    count += RUN;
  }

  // Makes `mean` true again. It follows each few rows.
  void settle() {
    constexpr float kLargest = 3.4028234e38f;  // Squares that have overflowed stay infinite.
    const float share = quick_reciprocal(larger(count, 1.f));
    EACH(l, kRuns) {
      const float shift = excess[l] * share;
      mean[l] += shift;
      squares[l] -= fn::min(excess[l] * shift, kLargest);
      excess[l] = 0;
    }
  }

  void store(const Args& a, Index image, Index entry, Index column) const {
    if (column == 0) *count_at(a, image, entry) = count;
    EACH(l, kRuns) {
      *mean_at(a, image, entry, column / RUN + l) = mean[l];
      *squares_at(a, image, entry, column / RUN + l) = squares[l];
    }
  }

  // Joins the lanes that lie `Across` apart, stores the results, and starts anew. Lane 0 has the
  // columns from `first` on. Lanes after the last multiple of `Across` must have seen nothing.
  template <int Across>
  void hand_in(const Args& a, Index image, Index entry, Index first) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int step = Across; step < 32 / Across * Across; step *= 2)
        join(smaller(lane + step, 31));
    const Index column = first + lane * TAIL_WIDTH;
    if (lane < Across && column < columns(a)) store(a, image, entry, column);
    *this = {};
  }

 private:
  // Chan's formula for two sets.
  void join(int lane) {
    const float more = __shfl_sync(~0u, count, lane);
    const float share = count == 0 ? 1 : more * quick_reciprocal(count + more);
    const float weight = count * share;
    EACH(l, kRuns) {
      const float apart = __shfl_sync(~0u, mean[l], lane) - mean[l];
      mean[l] += apart * share;
      squares[l] += __shfl_sync(~0u, squares[l], lane) + apart * weight * apart;
    }
    count += more;
  }
};
#else
inline u32 Turn::entry(int) const { return 0; }

// For a kernel that has no such job.
struct Moments {
  void add(const Sum*) {}
  void settle() {}
  template <int Across>
  void hand_in(const Args&, Index, Index, Index) {}
};
#endif
