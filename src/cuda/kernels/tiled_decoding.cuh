// A fetcher of tiled.cuh for quantized weights. They wait in registers while the slice before them
// is multiplied, and reach the stage as plain operands. So a block decodes each weight once.
//
// The generator defines Weight, GROUP, TERMS and groups_at, as for decoding.cuh, and:
//   DECODED_RUN    how many weights a thread loads at a time. They lie in one group.
//   DECODES_PAIRS  if decoding.cuh serves this type of operand on this GPU
// The depth that w_depth takes counts elements of Weight.
#pragma once

#include "tiled_fetch.cuh"
#ifdef DECODES_PAIRS
#include "decoding.cuh"
#else
constexpr float kUnitOfSums = 1;
#endif

constexpr int kWeightsInByte = kSame<Weight, u8> ? 2 : 1;
constexpr int kWeightsInChunk = 16 / sizeof(Operand);  // Once they are decoded.

inline float value_in(u8 pair, int which) { return ((pair >> 4 * which & 15) ^ 8) - 8; }
template <class T>
float value_in(T byte, int) {
  return widen(byte);
}

// The quantized values of a run, with the scale and the offset of their group.
struct CodedRun {
  static constexpr int kBytes = DECODED_RUN / kWeightsInByte, kAtOnce = smaller(W_VECTOR, kBytes);
  Run<kAtOnce> values[kBytes / kAtOnce];
  Operand terms[2];

  void load(const Args& a, const Weight* from, Index column, Index k, bool is_valid) {
    EACH(l, kBytes / kAtOnce) values[l].load(from + l * kAtOnce, is_valid);
    terms[0] = terms[1] = {};
    if constexpr (GROUP > 0) {
      if (is_valid)
        EACH(l, TERMS) terms[l] = *groups_at(a, column, k / larger(GROUP, 1), l);
    }
  }

  // Writes 16 bytes of operands.
  void decode_chunk(int chunk, char* to) const {
    constexpr int kCoded = kWeightsInChunk / kWeightsInByte;
    const char* bytes = reinterpret_cast<const char*>(values) + chunk * kCoded;
#ifdef DECODES_PAIRS
    u32 words[kCoded / 4];
    memcpy(words, bytes, kCoded);
    Pack<Operand, 8> weights;
    EACH(l, kCoded / 4) decode<true>(words[l], weights.words + l * kPairsInWord);
    if constexpr (GROUP > 0) apply_terms<true, 4>(terms, weights.words);
    weights.store<16>(to);
#else
    Weight coded[kCoded];
    memcpy(coded, bytes, kCoded);
    float weights[kWeightsInChunk];
    EACH(l, kWeightsInChunk)
      weights[l] =
          fmaf(value_in(coded[l / kWeightsInByte], l % 2), widen(terms[0]), widen(terms[1]));
    store<16>(reinterpret_cast<Operand*>(to), weights);
#endif
  }
};

class DecodingFetcher {
  using Own = Runs<WSide, DECODED_RUN>;
  // Registers hold only one slice, so those after it are at least brought into L2.
  static constexpr int kAhead = larger(2 * kSliceDepth, 256 * kWeightsInByte);
  CodedRun held_[Own::kCount];

 public:
  void aim(const Args&, const Place&) {}
  void go_to(const Args&, const Place&) {}
  void start(const Args& a, const Place& slice, u32) {
    const Index k = slice.first_k + Own::depth_in_slice();
    // The terms of a grouped matmul's matrices follow each other.
    const Index first = slice.matrix * columns(a) + slice.column + Own::first_row();
    EACH(l, Own::kCount) {
      const Spot row = Own::row(a, slice, l);
      const bool exists = Own::has(l) && row.exists;
      auto source = [&](Index at) {
        return w_start(a) + row.offset + w_depth(a, quotient<Index>(at, kWeightsInByte));
      };
      held_[l].load(a, source(k), first + l * Own::kApart, k, exists && k < slice.end_k);
      if (exists && k + kAhead < slice.end_k) prefetch_to_l2(source(k + kAhead));
    }
  }
  void land(u32 stage) {
    EACH(l, Own::kCount) {
      EACH(chunk, DECODED_RUN / kWeightsInChunk) {
        if (Own::has(l)) held_[l].decode_chunk(chunk, Own::in_stage(stage, l, chunk * 16));
      }
    }
  }
};
