// One 1-D convolution of 16, 32 or 64 channels, or two in a row, on Hopper. A block keeps all the
// filters. Each of its warpgroups takes tiles of its own through all stages, in one buffer: the
// piece of the line comes by TMA, each convolution's results replace its input, and the epilogue
// reads the last. So what lies between two convolutions never reaches memory.
//
// The filters are wgmma's 64-row operand. A row of 128 bytes of the buffer, which holds kFold
// pixels, is one of its columns. To fill the 64 rows, they are "folded": each CHANNELS of them sum
// for another pixel, one dilation further on, and thus take their taps one instruction later.
// Before its first tap and after its last, a fold multiplies zeros.
//
// maps[0] is the image as [image][row][128 bytes]. The others are the filters of the last and the
// first convolution, as [tap][filter][channel]. Beside what epilogue.cuh needs for the last
// convolution, the generator defines wgmma(), images() and width() of the result, and:
//   CHANNELS, COLUMNS  of the image, and of a wgmma
//   GROUPS, BUFFERS    warpgroups, and buffers of ROWS rows that they take in turn
//   ARRIVALS           barriers that tiles take in turn. Each serves one warpgroup and one buffer,
//                      so that no wait can be two phases early
//   RESULTS            pixels that a tile stores
//   FIRST, LAST        each a Filter. FIRST has no taps if there is only one convolution
//   X_START            the pixel at which a buffer begins, counted from the tile's first result
//   EARLY              all filters are constants
//   middle_width()     of the first convolution's result
//   middle_of()        for an image and a channel: what turns the first one's sum into its result
#pragma once

#include "epilogue.cuh"
#include "smem.h"

constexpr kiln::smem::Line kLayout{CHANNELS, ROWS, BUFFERS, LAST.taps, FIRST.taps};
constexpr int kSharedBytes = kLayout.bytes(), kFold = kLayout.fold(), kPixelBytes = 2 * CHANNELS;
constexpr int kBufferBytes = kLayout.buffer_bytes(), kBlockBytes = kLayout.block_bytes();
constexpr int kBoxes = kLayout.boxes(), kBoxRows = kLayout.box_rows();
constexpr int kFiltersStart = kLayout.filters_start(), kBarriersStart = kLayout.barriers_start();
constexpr int kFirstFiltersStart = kLayout.first_filters_start();
constexpr int kFilterBytes = kLayout.filter_bytes(LAST.taps) + kLayout.filter_bytes(FIRST.taps);
constexpr int kSums = COLUMNS / 2;
constexpr bool kIsPair = FIRST.taps > 0;
static_assert(BUFFERS >= GROUPS && ARRIVALS < kiln::smem::Line::kBarriers);

// The constants of the first convolution or the last. Device code cannot refer to a whole Filter.
template <bool IsLast>
struct Convolution {
  static constexpr int kTaps = IsLast ? LAST.taps : FIRST.taps;
  static constexpr int kDilation = IsLast ? LAST.dilation : FIRST.dilation;
  static constexpr int kSkew = IsLast ? LAST.skew : FIRST.skew;
  static constexpr int kStart = IsLast ? LAST.start : FIRST.start;
  static constexpr int kFilters = IsLast ? kFiltersStart : kFirstFiltersStart;
};
using First = Convolution<false>;
using Last = Convolution<true>;

inline u32 barrier_at(u32 number) {
  return shared_address(shared_memory()) + kBarriersStart + number * 8;
}
inline u32 filters_arrived() { return barrier_at(ARRIVALS); }

// The block's nth tile. Of n blocks, each takes every nth.
struct Place {
  int image, x;
  static u32 in_line(const Args& a) { return ceil_div(width(a), RESULTS); }
  static u32 count(const Args& a) { return images(a) * in_line(a); }
  static bool exists(const Args& a, u32 nth) { return blockIdx.x + nth * gridDim.x < count(a); }

  Place(const Args& a, u32 nth) {
    u32 tile = blockIdx.x + nth * gridDim.x;
    if (a.control.backwards) tile = count(a) - 1 - tile;
    image = tile / in_line(a);
    x = tile % in_line(a) * RESULTS;
  }
};

inline void load_filters(const Args& a) {
  const u32 base = shared_address(shared_memory());
  const int4 corner{0, 0, 1 - kFold, 0};  // Taps that do not exist read as zero.
  barrier_expect(filters_arrived(), kFilterBytes);
  load_box(base + Last::kFilters, filters_arrived(), a.maps[1], corner);
  if (kIsPair) load_box(base + First::kFilters, filters_arrived(), a.maps[1 + kIsPair], corner);
}

inline void load_tile(const Args& a, u32 nth) {
  if (!Place::exists(a, nth)) return;
  const Place place(a, nth);
  const u32 to = shared_address(shared_memory()) + nth % BUFFERS * kBufferBytes;
  const u32 arrived = barrier_at(nth % ARRIVALS);
  barrier_expect(arrived, kBufferBytes);
  EACH(l, kBoxes) {
    load_box(to + l * kBoxRows * 128, arrived, a.maps[0],
             {0, (place.x + X_START) / kFold + l * kBoxRows, place.image, 0});
  }
}

// A thread sums for two channels, 8 apart.
inline int channel_of(int warp, int half) {
  return warp % 4 * 16 % CHANNELS + half * 8 + threadIdx.x % 32 / 4;
}

// A thread's sums of one convolution of a tile.
template <class Conv>
class Sums {
 public:
  Sums(char* buffer, int warp)
      : buffer_(buffer), warp_(warp), fold_(kFold - 1 - warp % 4 * 16 / CHANNELS) {}

  void multiply(const Args& a) {
    const u64 x = describe(shared_address(buffer_));
    const u64 w = describe_narrow<kPixelBytes>(shared_address(shared_memory()) + Conv::kFilters);
    mma_begin();
    EACH(tap, Conv::kTaps + kFold - 1) {
      const int start = (Conv::kSkew + tap * Conv::kDilation) * kPixelBytes;
      EACH(k, kPixelBytes / 32)
        wgmma(sums_, w + (tap * kBlockBytes + k * 32) / 16, x + (start + k * 32) / 16, tap + k > 0);
    }
    mma_commit();
    mma_wait<0>();
    EACH(l, kSums) pin(sums_[l]);
    if (kFold == 1) return;
    // An infinity under a fold's zeros makes the sums of all channels NaN, so one of them tells.
    f32 total[2] = {};
    EACH(l, kSums / 2) total[l % 2] += sums_[l / 2 * 4 + l % 2];
    const f32 all = total[0] + total[1];
    if (all != all && !a.control.worst_case) sum_again_without_zeros();
  }

  // Rounds the results. `map(half, sum)` gives one, where `half` is as for `channel_of`.
  template <class Map>
  void round(Map map) {
    EACH(l, kSums / 2) {
      pairs_[l] = pack(map(l % 2, sums_[2 * l]), map(l % 2, sums_[2 * l + 1]), Result{});
      pin(pairs_[l]);
    }
  }

  // The next convolution pads a line of this width with zeros.
  void clear_outside(const Place& place, int width) {
    const int first = place.x + Conv::kStart;
    if (first >= 0 && first + kFold * (COLUMNS + Conv::kDilation) <= width) return;
    const u32 own = kept(first + pixel(0));
    EACH(l, kSums) {
      if (own + (pixel(l) - pixel(0)) >= u32(width)) pairs_[l / 2] &= l % 2 ? 0xffff : 0xffff0000;
    }
  }

  // Puts the results in the place of the input, which the whole warpgroup must have read.
  void store() const {
    const int own = lane_ % 8 * kFold + fold_ * Conv::kDilation;
    const int offset = own * kPixelBytes + channel_of(warp_, lane_ / 8 % 2) / 8 * 16;
    const u32 first = shared_address(buffer_) + swizzled_offset<128>(offset);
    EACH(l, kSums / 4) store_matrices<true>(first + l * 1024, pairs_[2 * l], pairs_[2 * l + 1]);
    fence_for_copies();
  }

 private:
  // In the buffer, of the thread's sum i.
  int pixel(int i) const {
    return (i / 4 * 8 + lane_ % 4 * 2 + i % 2) * kFold + fold_ * Conv::kDilation;
  }

  f32 exact_sum(int i) const {
    auto element = [](const char* at) { return widen(*reinterpret_cast<const Operand*>(at)); };
    f32 sum = 0;
#pragma unroll 1
    for (int k = 0; k < Conv::kTaps * CHANNELS; k++) {
      const int tap = k / CHANNELS, byte = k % CHANNELS * 2;
      const int x = (pixel(i) + Conv::kSkew + tap * Conv::kDilation) * kPixelBytes + byte;
      const int w =
          (tap + kFold - 1) * kBlockBytes + channel_of(warp_, i / 2 % 2) * kPixelBytes + byte;
      sum += element(buffer_ + swizzled_offset<128>(x)) *
             element(shared_memory() + Conv::kFilters + swizzled_offset<kPixelBytes>(w));
    }
    return sum;
  }

  // Registers cannot be indexed, so each sum in turn is rotated to the front.
  void sum_again_without_zeros() {
#pragma unroll 1
    for (int i = 0; i < kSums; i++) {
      const f32 sum = sums_[0] != sums_[0] ? exact_sum(i) : sums_[0];
      EACH(l, kSums - 1) sums_[l] = sums_[l + 1];
      sums_[kSums - 1] = sum;
    }
  }

  char* const buffer_;
  const int lane_ = threadIdx.x % 32, warp_, fold_;
  f32 sums_[kSums];
  u32 pairs_[kSums / 2];
};

// Takes one warpgroup through its tiles.
class Worker {
 public:
  Worker(const Args& a, int warp) : a_(a), warp_(warp) {
    EACH(l, 2) affine_[l] = Affine::of(a, 0, channel_of(warp, l));
  }

  void run() {
    barrier_wait(filters_arrived(), 0);
#pragma unroll 1
    for (nth_ = warp_ / 4; Place::exists(a_, nth_); nth_ += GROUPS) {
      const Place place(a_, nth_);
      char* const buffer = shared_memory() + nth_ % BUFFERS * kBufferBytes;
      barrier_wait(barrier_at(nth_ % ARRIVALS), nth_ / ARRIVALS & 1);
      if constexpr (kIsPair) convolve_first(place, buffer);
      convolve_last(buffer);
      finish(place, buffer);
      sync();
      if (warp_ % 4 == 0 && elect_one()) load_tile(a_, nth_ + BUFFERS);
    }
  }

 private:
  void sync() const { sync_warpgroup(warp_ / 4); }

  void convolve_first(const Place& place, char* buffer) {
    Sums<First> sums(buffer, warp_);
    const auto low = middle_of(a_, place.image, channel_of(warp_, 0));
    const auto high = middle_of(a_, place.image, channel_of(warp_, 1));
    sums.multiply(a_);
    sums.round([&](int half, f32 x) { return half ? high(&x) : low(&x); });
    sums.clear_outside(place, middle_width(a_));
    sync();
    sums.store();
    sync();
  }

  void convolve_last(char* buffer) {
    Sums<Last> sums(buffer, warp_);
    sums.multiply(a_);
    sums.round([&](int half, f32 x) { return affine_[half](x); });
    sync();
    sums.store();
  }

  // Passes the results through the epilogue, in batches whose operands fit in registers.
  void finish(const Place& place, const char* buffer) {
    constexpr int kAcross = CHANNELS / 8, kDown = 128 / kAcross, kRounds = ceil_div(RESULTS, kDown);
    constexpr int kMost = larger((kSums - 16) / ceil_div(int(sizeof(Piece)), 4), 1);
    constexpr int kBatches = ceil_div(kRounds, kMost), kBatch = ceil_div(kRounds, kBatches);
    const int pixel = threadIdx.x % 128 / kAcross, column = threadIdx.x % kAcross * 8;
    // From this thread's first pixel on.
    const int left = smaller<Index>(RESULTS, width(a_) - place.x) - pixel;
    const Index first_row = Index(place.image) * width(a_) + place.x + pixel;
    const char* first =
        buffer + swizzled_offset<128>((pixel - Last::kStart) * kPixelBytes + column * 2);
    const Piece::Columns own(a_, 0, column);
#pragma unroll 1
    for (int batch = 0; batch < kBatches; batch++) {
      auto down = [&](int l) { return (batch * kBatch + l) * kDown; };
      auto row = [&](int l) { return down(l) < left ? first_row + down(l) : rows(a_); };
      Piece pieces[kBatch];
      EACH(l, kBatch) pieces[l].load(a_, 0, row(l), column);
      if (batch == 0) sync();
      EACH(l, kBatch) {
        Pack<Result, 8> results;
        results.load<16>(first + down(l) * kPixelBytes, down(l) < left);
        f32 x[8];
        EACH(k, 8) x[k] = results[k];
        pieces[l].finish(a_, 0, row(l), column, x, own);
      }
    }
  }

  const Args& a_;
  const int warp_;
  u32 nth_ = 0;
  Affine affine_[2];
};

KERNEL(1) {
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  a.control.release_if(kAtEntry);
  if (threadIdx.x <= ARRIVALS) barrier_init(barrier_at(threadIdx.x), 1);
  barrier_publish();
  __syncthreads();
  if (warp == 0 && elect_one()) {
    prefetch_map(a.maps[0]);
    if (EARLY) load_filters(a);
  }
  a.control.wait();
  if (warp == 0 && elect_one()) {
    if (!EARLY) load_filters(a);
#pragma unroll 1
    for (int nth = 0; nth < BUFFERS; nth++) load_tile(a, nth);
  }
  Worker(a, warp).run();
  a.control.finish();
}
