// Turns quantized weights into pairs of 16-bit operands, in registers.
//
// The generator defines:
//   Weight          the weights' type: Operand, i8, e4m3, or u8 for pairs of 4-bit values
//   GROUP           weights that share a scale, or 0 if they have no groups
//   TERMS           what each group has: 1 for a scale, 2 for a scale and an offset
//   groups_at       the address of such a term
//   GROUPS_ALIGNED  whether each column's scales and offsets are whole runs of 16 bytes
//   WEIGHT_DEPTH    depth(), as a constant
#pragma once

#include "epilogue.cuh"

constexpr int kPairsInWord = kSame<Weight, u8> ? 4 : 2 / sizeof(Weight);
constexpr int kTerms = GROUP ? WEIGHT_DEPTH / larger(GROUP, 1) * TERMS : 0;  // Of a column.
// Read as a bfloat16, the bits of a byte n mean n * 2^-133: the subnormals lead on to the first
// normals in equal steps, and fma never flushes them. So decode() can leave a 4-bit value as it is,
// and one fma in apply_terms() both centres and scales it.
constexpr bool kLeavesBytes = kSame<Weight, u8> && kSame<Operand, bf16> && GROUP > 0 && TERMS == 1;
// What decode() gives has to be multiplied by kUnit. With groups, apply_terms() does that.
// kUnitOfSums is the factor that is left for the finished sums.
constexpr float kUnit = kSame<Weight, i8> && kSame<Operand, bf16> ? 64 : 1;
constexpr float kUnitOfSums = kLeavesBytes ? 0x1p32f : GROUP ? 1 : kUnit;

// A word that holds x twice, as Operand.
inline u32 both(float x) { return pack(x, x, Operand{}); }
inline u32 plus(u32 pair, u32 other) { return fma_pairs(pair, both(1), other, Operand{}); }

// Decodes the weights of one word. An integer is placed in the last bits of a power of two, which
// is then subtracted. Unless `InOrder`, pair i of 4-bit values holds weights i and i + 4, which is
// quicker.
template <bool InOrder, class T = Weight>
void decode(u32 word, u32* pairs) {
  constexpr bool kIsF16 = kSame<Operand, f16>;
  constexpr u32 kPower = kIsF16 ? 0x64006400 : 0x43004300;
  if constexpr (kLeavesBytes) {  // The upper value of each byte stays 16 times too large.
    EACH(l, 4) {
      const u32 two = InOrder ? permute(word, 0, l * 0x0101) : word >> l / 2 * 8;
      const u32 ones = InOrder ? 0x00100001 : 0x00010001 << l % 2 * 4;
      pairs[l] = masked_xor(two, 15 * ones, 8 * ones);
    }
  } else if constexpr (kSame<T, u8>) {
    EACH(l, 4) {
      const u32 two = InOrder ? permute(word, word >> 4, 0x0400 + l * 0x0101) : word >> 4 * l;
      pairs[l] = plus(masked_xor(two, 0x000f000f, kPower | 0x00080008), kPower | 0x80088008);
    }
  } else if constexpr (kSame<T, i8> && kIsF16) {
    EACH(l, 2) pairs[l] = plus(permute(word ^ 0x80808080, kPower, l ? 0x5352 : 0x5150), 0xe480e480);
  } else if constexpr (kSame<T, i8>) {
    EACH(l, 2) {  // bfloat16's mantissa has no room for eight bits, so this scales a subnormal.
      const u32 bytes = permute(word ^ 0x80808080, 0, l ? 0x4342 : 0x4140);
      pairs[l] = fma_pairs(bytes, both(0x1p127f), both(-128 / kUnit), Operand{});
    }
  } else if constexpr (kSame<T, e4m3>) {
    EACH(l, 2) {
      const Pack<f16, 2> two{{halves_of_e4m3(word >> 16 * l)}};
      pairs[l] = kIsF16 ? two.words[0] : pack(two[0], two[1], Operand{});
    }
  } else {
    pairs[0] = word;
  }
}

// `terms` has the scale, and perhaps the offset, of the group that all the pairs lie in.
template <bool InOrder, int Count>
void apply_terms(const Operand* terms, u32* pairs) {
  constexpr u32 kNothing = 0x80008000;
  u32 scale = permute(terms[0].bits, 0, 0x1010);
  auto times = [&](float low, float high) {  // Powers of two, in bfloat16.
    return fma_pairs(scale, bit_cast<u32>(low) >> 16 | bit_cast<u32>(high), kNothing, Operand{});
  };
  if constexpr (kLeavesBytes) {
    constexpr float kLower = 0x1p101f, kUpper = kLower / 16, kMiddle = -8 / kUnitOfSums;
    const u32 even = times(kLower, InOrder ? kUpper : kLower), offset = times(kMiddle, kMiddle);
    const u32 odd = InOrder ? even : times(kUpper, kUpper);
    EACH(l, Count) pairs[l] = fma_pairs(pairs[l], l % 2 ? odd : even, offset, Operand{});
  } else {
    if (kUnit != 1) scale = times(kUnit, kUnit);
    const u32 offset = TERMS > 1 ? permute(terms[TERMS - 1].bits, 0, 0x1010) : kNothing;
    EACH(l, Count) pairs[l] = fma_pairs(pairs[l], scale, offset, Operand{});
  }
}

// Has `Threads` threads start to copy `Count` terms of each of `Columns` columns into shared
// memory. Zeros follow a column's last term. `first` and `Count` are multiples of 8.
// The terms of `earlier` columns, which are those of other matrices, come before column 0's.
template <int Columns, int Count, int Pitch, int Threads>
void fetch_terms(const Args& a, Operand* to, Index first_column, int first, Index earlier = 0) {
  constexpr int kAtOnce = GROUPS_ALIGNED ? 8 : 1;
#pragma unroll 4
  for (int i = threadIdx.x % Threads * kAtOnce; i < Columns * Count; i += Threads * kAtOnce) {
    const Index column = smaller<Index>(first_column + i / Count, columns(a) - 1);
    const bool exists = first + i % Count < kTerms;
    const int term = exists ? first + i % Count : 0;
    const Operand* from = groups_at(a, earlier + column, term / TERMS, term % TERMS);
    Operand* own = to + i / Count * Pitch + i % Count;
    GROUPS_ALIGNED ? copy_async<16>(own, from, exists) : void(*own = exists ? *from : Operand{});
  }
  commit_copies();
}
