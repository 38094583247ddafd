// Brings the quantized weights of a grouped matmul into a stage of tiled.cuh, as plain operands.
//
// The generator defines Weight, GROUP, TERMS and groups_at, as for decoding.cuh. The depth that
// w_at takes counts elements of Weight.
#pragma once

constexpr int kWeightsInByte = kSame<Weight, u8> ? 2 : 1;
constexpr int kWeightsInRun = 16 / sizeof(Operand);  // Once they are decoded.

inline float value_in(u8 pair, int which) { return ((pair >> 4 * which & 15) ^ 8) - 8; }
template <class T>
float value_in(T byte, int) {
  return widen(byte);
}

// The quantized values of a run, with the scale and the offset of their group.
struct CodedRun {
  static constexpr int kBytes = kWeightsInRun / kWeightsInByte;
  struct alignas(smaller(W_VECTOR, kBytes)) {
    Weight at[kBytes];
  } values{};
  Operand terms[2] = {};

  void load(const Args& a, Index matrix, Index column, Index k) {
    if (column >= columns(a) || k >= depth(a)) return;
    const Weight* from = w_at(a, matrix, column, k / kWeightsInByte);
    values = *reinterpret_cast<const decltype(values)*>(from);
    EACH(l, TERMS) terms[l] = *groups_at(a, matrix * columns(a) + column, k / GROUP, l);
  }

  void decode(char* to) const {
    float weights[kWeightsInRun];
    EACH(l, kWeightsInRun) {
      weights[l] =
          fmaf(value_in(values.at[l / kWeightsInByte], l % 2), widen(terms[0]), widen(terms[1]));
    }
    store<16>(reinterpret_cast<Operand*>(to), weights);
  }
};

// All of a thread's loads come first, so that their latencies overlap.
template <int Pitch>
void fetch_decoded(const Args& a, char* to, Index matrix, Index first_column, Index first_k) {
  constexpr int kRuns = SLICE / 16, kApart = THREADS / kRuns, kRounds = ceil_div(TILE_N, kApart);
  const int run = threadIdx.x % kRuns, first = threadIdx.x / kRuns;
  auto exists = [&](int round) { return TILE_N % kApart == 0 || first + round * kApart < TILE_N; };
  CodedRun coded[kRounds];
  EACH(l, kRounds) {
    if (exists(l))
      coded[l].load(a, matrix, first_column + first + l * kApart, first_k + run * kWeightsInRun);
  }
  EACH(l, kRounds) {
    if (exists(l)) coded[l].decode(to + (first + l * kApart) * Pitch + run * 16);
  }
}
