// Non-maximum suppression. Pass 0 writes, for each box, a bit for every later box that it overlaps
// too much. In pass 1 one block walks the boxes, 32 at a time, and gathers the rows of those it
// keeps.
//
// The generator defines T, THRESHOLD, box_at, result_at, `scratch` and the size `boxes`. The pass
// is `control.stages`.
#pragma once

constexpr int kSharedBytes = 0;

struct Box {
  T low[2], high[2];
  Box(const Args& a, Index i) {
    EACH(l, 2) low[l] = box_at(a, i)[l], high[l] = box_at(a, i)[2 + l];
  }
  T area() const { return rounded::mul(high[0] - low[0], high[1] - low[1]); }
  bool overlaps(const Box& other) const {
    T sides[2];
    EACH(l, 2)
      sides[l] = ::fmax(::fmin(high[l], other.high[l]) - ::fmax(low[l], other.low[l]), T(0));
    const T both = rounded::mul(sides[0], sides[1]);
    return both / (area() + other.area() - both) > THRESHOLD;
  }
};

// A box's row of bits. One more row follows the last box's, and marks the boxes suppressed so far.
inline u32* row_of(const Args& a, Index box) {
  return reinterpret_cast<u32*>(scratch(a)) + i64(box) * ceil_div(boxes(a), 32);
}

// A warp takes 32 words of a row.
inline void mark_overlaps(const Args& a) {
  const Index words = ceil_div(boxes(a), 32), spans = ceil_div(words, 32);
  const Index warp = Index(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
  const Index i = warp / spans, first = warp % spans * 32;
  const int lane = threadIdx.x % 32;
  if (i >= boxes(a)) return;
  const Box box(a, i);
  u32 mine = 0;
  for (Index word = larger(first, i / 32); word < smaller(first + 32, words); word++) {
    const Index j = word * 32 + lane;
    const u32 bits = __ballot_sync(~0u, j > i && j < boxes(a) && box.overlaps(Box(a, j)));
    if (word == first + lane) mine = bits;
  }
  if (first + lane >= words) return;
  row_of(a, i)[first + lane] = mine;
  if (i == 0) row_of(a, boxes(a))[first + lane] = 0;
}

inline void walk_boxes(const Args& a) {
  const Index words = ceil_div(boxes(a), 32);
  const int lane = threadIdx.x % 32;
  u32* const suppressed = row_of(a, boxes(a));
  auto diagonal = [&](Index word) {
    return word * 32 + lane < boxes(a) ? row_of(a, word * 32 + lane)[word] : 0;
  };
  u32 next = diagonal(0);
  for (Index word = 0; word < words; word++) {
    const u32 own = next;
    next = diagonal(word + 1);
    // Every warp works out which of these 32 boxes are suppressed, which saves a barrier.
    u32 gone = suppressed[word];
    EACH(l, 32) {
      const u32 bits = __shfl_sync(~0u, own, l);
      if (!(gone >> l & 1)) gone |= bits;
    }
    if (const Index i = word * 32 + threadIdx.x; threadIdx.x < 32 && i < boxes(a))
      *result_at(a, i) = !(gone >> lane & 1);
    for (Index later = word + 1 + threadIdx.x; later < words; later += THREADS) {
      u32 bits = suppressed[later];
      EACH(l, 32) bits |= gone >> l & 1 ? 0 : row_of(a, word * 32 + l)[later];
      suppressed[later] = bits;
    }
    __syncthreads();
  }
}

KERNEL(1) {
  a.control.release_if(kAtEntry);
  a.control.wait();
  a.control.stages == 0 ? mark_overlaps(a) : walk_boxes(a);
  a.control.finish();
}
