// A matmul of few rows, which is bound by reading its weights. Those are mma's 16-row operand, and
// are decoded in registers if they are codes. Each lane streams its own 16 bytes of two of them
// through shared memory, starting before the dependency wait.
//
// Beside what epilogue.cuh needs, the generator defines:
//   Code        the weights' type: Operand, i8, e4m3, or u8 for pairs of 4-bit codes
//   ROWS        of x, for a block. loop0(a, n) stores part n of them at held_rows()
//   DEPTH       depth(), and PITCH, the elements from one held row to the next
//   SPLIT       warps that share the depth of 16 columns
//   STAGES      steps that a lane has under way
//   GROUP       codes that share a scale, or 0; TERMS, 2 with an offset; and groups_at
//   GROUPS_ALIGNED  whether each column's scales and offsets are whole runs of 16 bytes
//   PULLS       whether to pull the weights that have no stage yet into L2
//   w_at, and PARTS, how many parts loop0 makes of ROWS rows
// tactics/thin.cpp mirrors the sizes in shared memory.
#pragma once

#include "epilogue.cuh"

constexpr int kTiles = THREADS / 32 / SPLIT, kColumns = 16 * kTiles;
constexpr int kRun = kSame<Code, u8> ? 32 : 16 / sizeof(Code);  // Weights in 16 bytes.
constexpr int kSteps = ceil_div(DEPTH, 4 * kRun * SPLIT);
constexpr bool kIsRagged = kSteps * 4 * kRun * SPLIT != DEPTH;
constexpr int kGroups = GROUP ? DEPTH / larger(GROUP, 1) : 0;
constexpr int kGroupPitch =
    (ceil_div(kGroups * TERMS, 8) | 1) * 8;  // Spreads columns over the banks.
constexpr int kSlabs = ceil_div(ROWS, 8);

struct Shared {
  char* const ring = reinterpret_cast<char*>(held_rows() + ROWS * PITCH);
  float* const sums = reinterpret_cast<float*>(ring + STAGES * THREADS * 32);
  Operand* const groups = reinterpret_cast<Operand*>(sums + THREADS / 2 * ROWS);

  char* run(int step, int half) const {
    return ring + ((step % STAGES * 2 + half) * THREADS + threadIdx.x) * 16;
  }
};

// Two of an Operand.
inline u32 both(float x) { return pack(x, x, Operand{}); }
inline u32 plus(u32 pair, u32 other) { return fma_pairs(pair, both(1), other, Operand{}); }

// The weights of one word, as pairs. Integers are placed in the last bits of a power of two, which
// is then taken away. Pair i of 4-bit codes holds weights i and i + 4, and so do the held rows.
template <class T>
void decode(u32 word, u32* pairs) {
  constexpr bool kIsF16 = kSame<Operand, f16>;
  constexpr u32 kPower = kIsF16 ? 0x64006400 : 0x43004300;
  if constexpr (kSame<T, u8>) {
    EACH(4)
    pairs[l] =
        plus(masked_xor(word >> 4 * l, 0x000f000f, kPower | 0x00080008), kPower | 0x80088008);
  } else if constexpr (kSame<T, i8> && kIsF16) {
    EACH(2) pairs[l] = plus(permute(word ^ 0x80808080, kPower, l ? 0x5352 : 0x5150), 0xe480e480);
  } else if constexpr (kSame<T, i8>) {
    // There is room for seven bits, and the eighth doubles what is taken away.
    EACH(2) {
      const u32 bytes = permute(word, 0, l ? 0x4342 : 0x4140);
      pairs[l] = plus(masked_xor(bytes, 0x007f007f, kPower),
                      masked_xor(bytes, 0x00800080, kPower | 0x80008000));
    }
  } else if constexpr (kSame<T, e4m3>) {
    EACH(2) {
      const Pack<f16, 2> two{{halves_of_e4m3(word >> 16 * l)}};
      pairs[l] = kIsF16 ? two.words[0] : pack(two[0], two[1], Operand{});
    }
  } else {
    pairs[0] = word;
  }
}

// A warp's share of the depth of 16 columns.
struct Stream {
  const Args& a;
  const Shared& shared;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int column = warp / SPLIT * 16 + lane / 4;  // In the block. The lane's other is 8 later.
  const int first = (warp % SPLIT * kSteps * 4 + lane % 4) * kRun;
  const char* weights[2];
  bool has_columns;  // A block past the last only keeps its multiprocessor as busy as the others.
  float sums[kSlabs][2][4] = {};  // Two chains hide the latency of mma.

  void aim(Index first_column) {
    has_columns = first_column < columns(a);
    EACH(2) {
      const Index own = smaller<Index>(first_column + column + 8 * l, columns(a) - 1);
      weights[l] = reinterpret_cast<const char*>(w_at(a, 0, own)) + first / kRun * 16;
    }
  }
  bool has(int step) const { return !kIsRagged || first + step * 4 * kRun < DEPTH; }

  void fetch(int step) const {
    const bool valid = has(step) && has_columns;
    if (step < kSteps)
      EACH(2) copy_async<16>(shared.run(step, l), valid ? weights[l] + step * 64 : origin(), valid);
    commit_copies();
  }
  const char* origin() const { return reinterpret_cast<const char*>(w_at(a, 0, 0)); }
  void pull() const {
#pragma unroll 1
    for (int step = STAGES + lane % 4; step < kSteps && has(step); step += 4)
      EACH(2) prefetch_to_l2(weights[l] + step * 64);
  }

  void unpack(int step, int half, u32 (&pairs)[kRun / 2]) const {
    Pack<u32, 4> run;
    run.load<16>(shared.run(step, half));
    EACH(4) decode<Code>(run.words[l], pairs + l * kRun / 8);
    if constexpr (GROUP > 0) {
      const int group = has(step) ? (first + step * 4 * kRun) / larger(GROUP, 1) : 0;
      const Operand* terms = shared.groups + (column + 8 * half) * kGroupPitch + group * TERMS;
      const u32 scale = permute(terms[0].bits, 0, 0x1010);
      const u32 offset = TERMS > 1 ? permute(terms[TERMS - 1].bits, 0, 0x1010) : 0x80008000;
      EACH(kRun / 2) pairs[l] = fma_pairs(pairs[l], scale, offset, Operand{});
    }
  }

  void multiply(int step) {
    u32 w[2][kRun / 2];
    EACH(2) unpack(step, l, w[l]);
    UNROLL for (int slab = 0; slab < kSlabs; slab++) {
      const int row = slab * 8 + lane / 4;
      Pack<Operand, kRun> x;
      x.load<16>(held_rows() + row * PITCH + first + step * 4 * kRun, row < ROWS && has(step));
      EACH(kRun / 4) {
        const u32 left[4] = {w[0][2 * l], w[1][2 * l], w[0][2 * l + 1], w[1][2 * l + 1]};
        mma(sums[slab][l % 2], left, x.words[2 * l], x.words[2 * l + 1], Operand{});
      }
    }
  }

  // As [warp of the split][row][column].
  void write() const {
    EACH(4 * kSlabs) {
      const int row = l / 4 * 8 + lane % 4 * 2 + l % 2;
      if (row < ROWS)
        shared.sums[(warp % SPLIT * ROWS + row) * kColumns + column + l / 2 % 2 * 8] =
            sums[l / 4][0][l % 4] + sums[l / 4][1][l % 4];
    }
  }
};

inline void load_groups(const Args& a, const Shared& shared, Index first_column) {
  constexpr int kEach = larger(kGroups * TERMS, 1), kAtOnce = GROUPS_ALIGNED ? 8 : 1;
#pragma unroll 4
  for (int i = threadIdx.x * kAtOnce; i < kColumns * kEach; i += THREADS * kAtOnce) {
    const Index column = smaller<Index>(first_column + i / kEach, columns(a) - 1);
    Operand* to = shared.groups + i / kEach * kGroupPitch + i % kEach;
    const Operand* from = groups_at(a, column, i % kEach / TERMS, i % TERMS);
    GROUPS_ALIGNED ? copy_async<16>(to, from, true) : void(*to = *from);
  }
  commit_copies();
}

KERNEL(THREADS <= 256 ? 4 : 2) {
  a.control.release_if(kAtEntry);
  const Shared shared;
  const u32 down = ceil_div(rows(a), ROWS);
  const Index first_row = blockIdx.x % down * ROWS, first_column = blockIdx.x / down * kColumns;
  Stream stream{a, shared};
  stream.aim(first_column);
  if (!CONSTANT_WEIGHTS || !CONSTANT_AFFINE) a.control.wait_for_inputs();
  if (GROUP > 0 && stream.has_columns) load_groups(a, shared, first_column);
  EACH(STAGES) stream.fetch(l);
  if (PULLS && first_row == 0 && stream.has_columns) stream.pull();
  const Affine affine = Affine::of(a, 0, first_column + threadIdx.x % kColumns);

#pragma unroll 1
  for (int part = 0; part < PARTS; part++) {
    loop0(a, blockIdx.x % down * PARTS + part);
    if (GROUP > 0) wait_for_copies<STAGES>();
    __syncthreads();
  }
  constexpr int kAcross = kColumns / Piece::kColumns;
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross * Piece::kColumns;
  Piece piece;
  if (row < ROWS) piece.load(a, 0, first_row + row, first_column + column);

#pragma unroll 2
  for (int step = 0; step < kSteps; step++) {
    wait_for_copies<STAGES - 1>();
    stream.multiply(step);
    stream.fetch(step + STAGES);
  }
  a.control.release_if(kBeforeEpilogue);
  stream.write();
  __syncthreads();
  for (int i = threadIdx.x; i < ROWS * kColumns; i += THREADS) {
    float sum = shared.sums[i];
    EACH(SPLIT - 1) sum += shared.sums[(l + 1) * ROWS * kColumns + i];
    shared.sums[i] = cast<Result>(affine(sum));
  }
  __syncthreads();
  if (row < ROWS)
    piece.finish(a, 0, first_row + row, first_column + column,
                 shared.sums + row * kColumns + column);
  a.control.finish();
}
