// What the attention kernels share: masks, and the running softmax.
//
// Beside what attention_rows.cuh needs, the generator defines:
//   SCALE, CAP                the op's attributes
//   SPELLED                   the model spelled out its softmax. A false mask then replaces even a
//                             NaN score, and a row with no visible key gives NaN, not 0
//   MASK, Mask, MASK_BY_KEY   whether there is one, its type, and whether all rows share it
//   MASK_IN_PAIRS             its rows are of even length, and start at even elements
//   TRIMS                     look for the last key that the mask lets through
//   MMA_TOTALS                tensor cores add up the weights, as products with a column of ones
//   SINKS, sink_at            whether the op has that operand
#pragma once

#include "attention_rows.cuh"

constexpr bool kAddsMask = MASK && !kSame<Mask, b8>;
// A score is this factor times a product, or under a soft cap times a tanh.
constexpr float kFactor = CAP ? CAP : SCALE;
// The factor is folded into the exponential, unless a mask is added before that, or the factor is
// not positive and so changes which score is largest.
constexpr bool kScalesFirst = kAddsMask || !(kFactor > 0);
constexpr float kFactorLeft = kScalesFirst ? 1 : kFactor, kToBase2 = quick::kLog2E * kFactorLeft;
// A fused multiply-add would round the peak's part of the exponent. Float32 would show that, and an
// added mask can be so large that the peak would not cancel.
constexpr bool kSubtractsFirst = kScalesFirst || !kIsHalf<T>;
// For a boolean mask that all rows share, each lane reads one key in 32 and the warp votes. Most
// steps then find nothing to hide.
constexpr bool kVotesOnMask = MASK_BY_KEY && !kAddsMask;

// Weights are taken relative to a row's peak, which moves only when a score exceeds it by more than
// the slack. Most steps then rescale nothing. All of these are powers of 2.
//
// Only the peak's own weight rounds to 16 bits with no error, and that shows in a row which one key
// dominates. So the slack is small, unless the total is that of the rounded weights.
constexpr float kSlack = !kIsHalf<T> ? 0 : !MMA_TOTALS ? 2 : kSame<T, f16> ? 14 : 24;
// Weights above 1 could let the sums of the largest bfloat16 values overflow. So there the peak is
// set this far above the score, and no score may exceed it.
constexpr float kHeadroom = kSame<T, bf16> ? kSlack : 0;
constexpr float kRaise = smaller(kHeadroom / kToBase2, 0x1p100f);  // The same as a score.
// Beyond this, the rounding of a peak's part of the exponent could let weights overflow.
constexpr float kVast = 0x1p20f / kToBase2;

inline float minus_infinity() { return bit_cast<float>(0xff800000u); }

// Applies an element of the mask to a score. An i32 holds a float, which replaces the score if its
// last bit is set, and is added to it otherwise.
template <class Element>
float masked(float score, Element x) {
  if constexpr (kSame<Element, b8>) {
    return x ? score : SPELLED ? minus_infinity() : score + minus_infinity();
  } else if constexpr (kSame<Element, i32>) {
    return bit_cast<float>(x & ~1) + (x & 1 ? 0 : score);
  } else {
    return score + x;
  }
}

// The running softmax of the two rows that a thread has of a warp's 16. Scores and results are in
// fragments of 8 columns, as fragments.cuh describes them.
struct Softmax {
  float peak[2] = {minus_infinity(), minus_infinity()};  // Near the largest score so far.
  float total[2] = {};  // Of this thread's columns alone, until `gather_totals`.
  KeyRange visible[2];  // By the causal mask and the spans.
  KeyRange clear;       // What is visible to all 16 rows.
  const Mask* mask[2];
  bool needs_mask;  // For any of the 16 rows, by their spans.

  static int own_row(int first_row, int half) {
    return first_row + threadIdx.x % 32 / 4 + half * 8;
  }

  void start(const Rows& rows, int first_row) {
    EACH(l, 2) {
      const int row = own_row(first_row, l);
      visible[l] = {0, rows.causal_end(row)};
      if constexpr (MASK) mask[l] = mask_at(rows.a, rows.batch, rows.head(row), rows.query(row));
    }
    clear = {0, rows.causal_end(first_row)};
  }

  // This follows the dependency wait.
  void read_spans(const Rows& rows, int first_row) {
    if constexpr (SPANS) {
      i32 flags = 0;
      EACH(l, 2) {
        const int row = own_row(first_row, l);
        visible[l] = rows.span(row);
        if (MASK) flags |= span_at(rows.a, rows.batch, rows.head(row), rows.query(row))[2];
      }
      clear = {most_in_warp(larger(visible[0].begin, visible[1].begin)),
               least_in_warp(smaller(visible[0].end, visible[1].end))};
      needs_mask = MASK && __any_sync(~0u, flags);
    }
  }

  // The weight of what was summed relative to `from`, now that the peak is `to`.
  static float rescaling(float from, float to) {
    return from == minus_infinity() ? 0 : quick_exp2((from - to) * kToBase2);
  }

  // A thread's part of the mask for N fragments.
  template <int N>
  struct Masks {
    Wide<Mask> values[MASK_BY_KEY ? 1 : 2][kVotesOnMask ? ceil_div(N, 4) : N * 2];
  };
  // Loads early what `hide` needs. With spans the mask is seldom needed, and gets no registers.
  template <int N>
  void load_ahead(const Args& a, Masks<N>& masks, Index first_key) const {
    if constexpr (!SPANS) load(a, masks, first_key);
  }
  template <int N>
  void load(const Args& a, Masks<N>& masks, Index first_key) const {
    if constexpr (kVotesOnMask) {
      EACH(l, ceil_div(N, 4)) {
        const int i = l * 32 + threadIdx.x % 32;
        masks.values[0][l] =
            i >= N * 8 || first_key + i >= keys(a) || widen(mask[0][first_key + i]);
      }
    } else if constexpr (MASK_IN_PAIRS) {
      struct alignas(2 * sizeof(Mask)) Pair {
        Mask at[2];
      };
      UNROLL for (int half = 0; half < (MASK_BY_KEY ? 1 : 2); half++) EACH(l, N) {
        const Index key = first_key + l * 8 + threadIdx.x % 4 * 2;
        const Pair pair = key < keys(a) ? *reinterpret_cast<const Pair*>(mask[half] + key) : Pair{};
        EACH(k, 2) masks.values[half][l * 2 + k] = widen(pair.at[k]);
      }
    } else if constexpr (MASK) {
      UNROLL for (int half = 0; half < (MASK_BY_KEY ? 1 : 2); half++) EACH(l, N * 2) {
        const Index key = first_key + l / 2 * 8 + threadIdx.x % 4 * 2 + l % 2;
        masks.values[half][l] = key < keys(a) ? widen(mask[half][key]) : 0;
      }
    }
  }

  template <int N>
  static void apply(const Masks<N>& masks, float (*scores)[4]) {
    if constexpr (MASK && !kVotesOnMask) {
      UNROLL for (int i = 0; i < N; i++) EACH(l, 4) {
        const auto x = masks.values[MASK_BY_KEY ? 0 : l / 2][i * 2 + l % 2];
        scores[i][l] = masked(scores[i][l], x);
      }
    }
    if constexpr (kVotesOnMask) {
      UNROLL for (int word = 0; word < ceil_div(N, 4); word++) {
        const u32 shown = __ballot_sync(~0u, masks.values[0][word]);
        if (shown == ~0u) continue;
        const u32 mine = shown >> threadIdx.x % 4 * 2;
        EACH(l, smaller(N - word * 4, 4) * 4) {
          float& score = scores[word * 4 + l / 4][l % 4];
          score = masked(score, b8(mine >> (l / 4 * 8 + l % 2) & 1));
        }
      }
    }
  }

  // Turns products into scores: applies the cap and the mask, and hides what is not `visible`.
  template <int N>
  void hide(const Args& a, float (&scores)[N][4], const Masks<N>& masks, Index first_key) const {
    EACH(l, N * 4) {
      float& x = scores[l / 4][l % 4];
      if constexpr (CAP != 0)
        x = kIsHalf<T> ? quick_tanh(x * (SCALE / CAP)) : fn::tanh(x * (SCALE / CAP));
      if (kScalesFirst) x *= kFactor;
    }
    if constexpr (!SPANS) {
      apply(masks, scores);
    } else if (needs_mask) {
      constexpr int kAtOnce = kVotesOnMask ? N : N % 4 ? 2 : 4;
      EACH(l, N / kAtOnce) {
        Masks<kAtOnce> some;
        load(a, some, first_key + l * kAtOnce * 8);
        apply(some, scores + l * kAtOnce);
      }
    }
    if (first_key + N * 8 <= clear.end && (!SPANS || clear.begin <= first_key)) return;
    const int column = threadIdx.x % 4 * 2;
    UNROLL for (int half = 0; half < 2; half++) {
      const int begin = larger<Index>(visible[half].begin - first_key, 0) - column;
      const int end = smaller<Index>(visible[half].end - first_key, N * 8) - column;
      EACH(l, N * 2) {
        const int key = l / 2 * 8 + l % 2;
        if (key >= end || (SPANS && key < begin))
          scores[l / 2][half * 2 + l % 2] = minus_infinity();
      }
    }
  }

  template <int N>
  static float top_of(const float (&scores)[N][4], int half) {
    float tops[2] = {scores[0][half * 2], scores[0][half * 2 + 1]};
    UNROLL for (int i = 1; i < N; i++) EACH(l, 2) tops[l] = fmaxf(tops[l], scores[i][half * 2 + l]);
    return fmaxf(tops[0], tops[1]);
  }
  // Whether `exponentiate` subtracts this peak. Otherwise `raise_peaks` does.
  static bool is_ordinary(float peak) {
    return kSubtractsFirst ? peak != minus_infinity() : fabsf(peak) < kVast;
  }

  bool exceeds(float score, int half) const {
    return (score - peak[half]) * kToBase2 > kSlack - kHeadroom;
  }
  // Whether this thread's scores need `raise_peaks`.
  template <int N>
  bool is_outgrown(const float (&scores)[N][4]) const {
    bool any = false;
    EACH(half, 2) any |= exceeds(top_of(scores, half), half) || !is_ordinary(peak[half]);
    return any;
  }

  // Gives the factors by which earlier sums must shrink. The whole warp calls it, but what becomes
  // of a row depends on that row's scores alone.
  template <int N>
  void raise_peaks(float (&scores)[N][4], float (&shrink)[2]) {
    EACH(half, 2) {
      float top = top_of(scores, half);
      EACH(l, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << l));
      top = exceeds(top, half) ? top + kRaise : peak[half];
      shrink[half] = rescaling(peak[half], top);
      peak[half] = top;
      total[half] *= shrink[half];
    }
    auto is_vast = [&](int half) {
      return !is_ordinary(peak[half]) && peak[half] != minus_infinity();
    };
    if (kSubtractsFirst || !__any_sync(~0u, is_vast(0) || is_vast(1))) return;
    EACH(l, N * 4) scores[l / 4][l % 4] -= is_vast(l % 4 / 2) ? peak[l % 4 / 2] : 0;
  }

  // Turns a fragment of scores into weights.
  void exponentiate(float (&scores)[4]) {
    EACH(i, 4) {
      const float base = is_ordinary(peak[i / 2]) ? peak[i / 2] : 0;
      float& x = scores[i];
      x = quick_exp2(kSubtractsFirst ? (x - base) * kToBase2 : fmaf(x, kToBase2, -base * kToBase2));
      if (!MMA_TOTALS) total[i / 2] += x;
    }
  }

  // With MMA_TOTALS they are the last fragment of the sums.
  template <int N>
  void gather_totals(const float (&sums)[N][4]) {
    if constexpr (MMA_TOTALS) {
      EACH(half, 2) total[half] = sums[N - 1][half * 2];
    } else {
      EACH(l, 4) total[l % 2] += __shfl_xor_sync(~0u, total[l % 2], 1 << l / 2);
    }
  }
  // The factor that turns a row's sums into its result.
  static float normalizer(const Rows& rows, int row, float peak, float total) {
    if constexpr (SINKS) {
      const float sink = *sink_at(rows.a, rows.batch, rows.head(row), rows.query(row));
      const float own = peak * kFactorLeft, top = fmaxf(own, sink);
      const float kept = quick::exp(own - top), all = total * kept + quick::exp(sink - top);
      return !SPELLED && top == minus_infinity() && total == 0 && sink == sink ? 0 : kept / all;
    }
    return total == 0 && (!SPELLED || keys(rows.a) == 0) ? 0 : 1 / total;
  }
  float normalizer(const Rows& rows, int first_row, int half) const {
    return normalizer(rows, own_row(first_row, half), peak[half], total[half]);
  }
};

// Makes sums relative to their rows' new peaks.
template <int N>
void rescale(float (&sums)[N][4], const float (&shrink)[2]) {
  EACH(l, N * 4) sums[l / 4][l % 4] *= shrink[l % 4 / 2];
}

// Two fragments of weights, as the left operand of the product with the values.
template <class T>
void pack_weights(u32 (&to)[4], const float (&first)[4], const float (&second)[4]) {
  EACH(l, 2) {
    to[l] = pack(first[2 * l], first[2 * l + 1], T{});
    to[l + 2] = pack(second[2 * l], second[2 * l + 1], T{});
  }
}

// Writes a warp's 16 rows of the result in whole 16-byte pieces, by way of shared memory.
template <int Pitch, int N>
void store_rows(const Rows& rows, int first_row, const Softmax& softmax, const float (&sums)[N][4],
                char* staged) {
  constexpr int kPieces = kColumns * sizeof(T) / 16;  // In a row.
  const int lane = threadIdx.x % 32;
  __syncwarp();
  UNROLL for (int half = 0; half < 2; half++) {
    const float scale = softmax.normalizer(rows, first_row, half);
    T* to = reinterpret_cast<T*>(staged + (lane / 4 + half * 8) * Pitch) + lane % 4 * 2;
    EACH(l, kColumns / 8) {
      const float pair[2] = {sums[l][half * 2] * scale, sums[l][half * 2 + 1] * scale};
      store<2 * sizeof(T)>(to + l * 8, pair);
    }
  }
  __syncwarp();
  EACH(l, ceil_div(16 * kPieces, 32)) {
    const int i = (l * 32 + lane) / kPieces, piece = (l * 32 + lane) % kPieces, row = first_row + i;
    if (i >= 16 || !rows.has(row)) continue;
    T* const to = rows.result(row);
    reinterpret_cast<uint4*>(to)[piece] = reinterpret_cast<const uint4*>(staged + i * Pitch)[piece];
  }
}
