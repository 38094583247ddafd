// What the attention kernels share: where a block works, masks, and the running softmax.
//
// The heads that share a key head are worked on together: row r of a problem is query r / group of
// its head r % group. The generator defines:
//   T, HEAD, SCALE, CAUSAL       the operands' type and last size, and the op's attributes
//   SPELLED                      the model spelled out its softmax. A false mask then replaces even
//   a
//                                NaN score, and a row with no visible key gives NaN, not 0
//   MASK, Mask, MASK_BY_KEY      whether there is one, its type, and whether all rows share it
//   TRIMS                        look for the last key that the mask lets through
//   batches, key_heads, group, queries, keys; q_at, k_at, v_at, mask_at, result_at
#pragma once

constexpr bool kAddsMask = MASK && !kSame<Mask, b8>;
// The scale is folded into the exponential, unless a mask is added before that, or the scale is not
// positive and so changes which score is largest.
constexpr bool kScalesFirst = kAddsMask || !(SCALE > 0);
constexpr float kToBase2 = quick::kLog2E * (kScalesFirst ? 1 : SCALE);
// For a boolean mask that all rows share, each lane reads one key in 32 and the warp votes. Most
// steps then find nothing to hide.
constexpr bool kVotesOnMask = MASK_BY_KEY && !kAddsMask;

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

// A block's rows, which are consecutive rows of one batch and key head.
struct Rows {
  const Args& a;
  Index batch, key_head, first, end;

  Rows(const Args& a, Index block, int count) : a(a) {
    const Index all = queries(a) * group(a), runs = ceil_div(all, count);
    const Index problems = batches(a) * key_heads(a);
    // Under a causal mask the last rows have most to do, so they go first.
    const Index run = CAUSAL ? runs - 1 - quotient(block, problems) : block % runs;
    const Index problem = CAUSAL ? block % problems : quotient(block, runs);
    batch = quotient(problem, key_heads(a));
    key_head = problem - batch * key_heads(a);
    first = run * count;
    end = smaller(first + count, all);
  }
  // A row past the end stands for the last one.
  Index query(int i) const { return quotient(smaller(first + i, end - 1), group(a)); }
  Index head(int i) const { return key_head * group(a) + smaller(first + i, end - 1) % group(a); }
  bool has(int i) const { return first + i < end; }
  Index visible_keys() const { return CAUSAL ? smaller(keys(a), query(end - first) + 1) : keys(a); }
};

// One past the last key that a mask shared by all rows lets through.
inline Index last_wanted(const Rows& rows, Index end, char* scratch) {
  const Mask* mask = mask_at(rows.a, rows.batch, rows.head(0), 0);
  Index last[1] = {0};
#pragma unroll 8
  for (Index key = threadIdx.x; key < end; key += THREADS)
    if (widen(mask[key])) last[0] = key + 1;
  fold<1, THREADS>(last, scratch, [](Index x, Index y) { return larger(x, y); });
  __syncthreads();
  return rows.a.control.worst_case ? end : last[0];
}

// The running softmax of the two rows that a thread has of a warp's 16. Scores and results are in
// fragments of 8 columns, as fragments.cuh describes them.
struct Softmax {
  float peak[2] = {minus_infinity(), minus_infinity()};  // The largest score so far.
  float total[2] = {};  // Of this thread's columns alone, until `gather_totals`.
  Index query[2];
  const Mask* mask[2];

  void start(const Rows& rows, int first_row) {
    EACH(l, 2) {
      const int row = first_row + threadIdx.x % 32 / 4 + l * 8;
      query[l] = rows.query(row);
      if constexpr (MASK) mask[l] = mask_at(rows.a, rows.batch, rows.head(row), query[l]);
    }
  }

  // The weight of what was summed relative to `from`, now that the peak is `to`.
  static float rescaling(float from, float to) {
    return from == minus_infinity() ? 0 : quick_exp2((from - to) * kToBase2);
  }

  // Loads ahead what `hide` needs of the mask.
  template <int N>
  struct Masks {
    Wide<Mask> values[MASK_BY_KEY ? 1 : 2][kVotesOnMask ? ceil_div(N, 4) : N * 2];
  };
  template <int N>
  void load(const Args& a, Masks<N>& masks, Index first_key) const {
    if constexpr (kVotesOnMask) {
      EACH(l, ceil_div(N, 4)) {
        const int i = l * 32 + threadIdx.x % 32;
        masks.values[0][l] =
            i >= N * 8 || first_key + i >= keys(a) || widen(mask[0][first_key + i]);
      }
    } else if constexpr (MASK) {
      UNROLL for (int half = 0; half < (MASK_BY_KEY ? 1 : 2); half++) EACH(l, N * 2) {
        const Index key = first_key + l / 2 * 8 + threadIdx.x % 4 * 2 + l % 2;
        masks.values[half][l] = key < keys(a) ? widen(mask[half][key]) : 0;
      }
    }
  }

  // Applies the mask, and hides the keys that lie past the last or that the causal mask excludes.
  // `all_visible` is how many keys every row of the warp may see, were it not for the mask.
  template <int N>
  void hide(const Args& a, float (&scores)[N][4], const Masks<N>& masks, Index first_key,
            Index all_visible) const {
    UNROLL for (int i = 0; i < N; i++) EACH(l, 4) {
      if (kScalesFirst) scores[i][l] *= SCALE;
      if constexpr (MASK && !kVotesOnMask) {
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
    if (first_key + N * 8 <= all_visible) return;
    UNROLL for (int half = 0; half < 2; half++) {
      const Index end = CAUSAL ? smaller(keys(a), query[half] + 1) : keys(a);
      const int room = smaller<Index>(end - first_key, N * 8) - int(threadIdx.x % 4 * 2);
      EACH(l, N * 2) {
        if (l / 2 * 8 + l % 2 >= room) scores[l / 2][half * 2 + l % 2] = minus_infinity();
      }
    }
  }

  // Turns scores into weights, and gives the factors by which earlier sums must shrink.
  template <int N>
  void add(float (&scores)[N][4], float (&shrink)[2]) {
    UNROLL for (int half = 0; half < 2; half++) {
      float top = peak[half];
      EACH(l, N) top = fmaxf(top, fmaxf(scores[l][half * 2], scores[l][half * 2 + 1]));
      EACH(l, 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, 1 << l));
      shrink[half] = rescaling(peak[half], top);
      peak[half] = top;
      if (top == minus_infinity()) top = 0;
      float sum = total[half] * shrink[half];
      // An added mask can be so large that a fused multiply-add would not cancel it.
      const float offset = -top * kToBase2;
      EACH(l, N * 2) {
        float& x = scores[l / 2][half * 2 + l % 2];
        x = quick_exp2(kScalesFirst ? (x - top) * kToBase2 : fmaf(x, kToBase2, offset));
        sum += x;
      }
      total[half] = sum;
    }
  }

  void gather_totals() {
    EACH(l, 4) total[l % 2] += __shfl_xor_sync(~0u, total[l % 2], 1 << l / 2);
  }
  static float normalizer(const Args& a, float total) {
    return total == 0 && (!SPELLED || keys(a) == 0) ? 0 : 1 / total;
  }
};

// Two fragments of weights, as the left operand of the product with the values.
inline void pack_weights(u32 (&to)[4], const float (&first)[4], const float (&second)[4]) {
  EACH(l, 2) {
    to[l] = pack(first[2 * l], first[2 * l + 1], T{});
    to[l + 2] = pack(second[2 * l], second[2 * l + 1], T{});
  }
}

// Writes a warp's 16 rows of the result in whole 16-byte pieces, by way of shared memory.
template <int Pitch, int N>
void store_rows(const Rows& rows, int first_row, const Softmax& softmax, const float (&sums)[N][4],
                char* staged) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  UNROLL for (int half = 0; half < 2; half++) {
    const float scale = Softmax::normalizer(rows.a, softmax.total[half]);
    u32* to = reinterpret_cast<u32*>(staged + (lane / 4 + half * 8) * Pitch) + lane % 4;
    EACH(l, HEAD / 8)
      to[l * 4] = pack(sums[l][half * 2] * scale, sums[l][half * 2 + 1] * scale, T{});
  }
  __syncwarp();
  EACH(l, ceil_div(HEAD * 2, 32)) {
    const int piece = l * 32 + lane, i = piece / (HEAD / 8), column = piece % (HEAD / 8) * 8;
    const int row = first_row + i;
    if (i < 16 && rows.has(row))
      *reinterpret_cast<uint4*>(result_at(rows.a, rows.batch, rows.head(row), rows.query(row)) +
                                column) =
          *reinterpret_cast<const uint4*>(staged + i * Pitch + column * 2);
  }
}
