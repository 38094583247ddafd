// Matmul and convolution for any GPU, type and alignment.
//
// Beside what epilogue.cuh needs, the generator defines:
//   TILE_M, TILE_N      a block's share of the result
//   SLICE, STAGES       bytes of depth in a pipeline stage, and how many stages there are
//   WARPS_M             with tensor cores, how many warps lie along the rows; else 0
//   PROMOTES            each mma's sums are added in float32, since Ada keeps few bits of e4m3's
//   X_VECTOR, W_VECTOR  how many elements of depth each operand has in one aligned run
//   x_at, w_at          the address of such a run, or null where it is padding
//   GROUPED             for a grouped matmul, with what row_groups.cuh needs. The batch that w_at
//                       takes is then the group.
//   DEPTH_MAJOR         if its weights have their columns innermost
//   DECODES             if its weights are quantized, with what tiled_decoding.cuh needs
#pragma once

#include "epilogue.cuh"
#include "smem.h"
#ifdef GROUPED
#include "row_groups.cuh"
#endif
#ifdef DECODES
#include "tiled_decoding.cuh"
#endif

constexpr int kSliceDepth = SLICE / sizeof(Operand);
constexpr kiln::smem::Tiled kLayout{TILE_M, TILE_N, SLICE, STAGES, sizeof(Sum)};
constexpr int kSharedBytes = kLayout.bytes(), kStageBytes = kLayout.stage_bytes();
constexpr int kPitch = kLayout.pitch(), kSumPitch = kLayout.sums_in_row();

template <int Rows, int Vector, class Locate>
void fetch(const Args& a, char* to, Index first_row, Index all_rows, Index first_k, Locate locate) {
  constexpr int kRuns = kSliceDepth / Vector, kBytes = Vector * sizeof(Operand);
  static_assert(THREADS % kRuns == 0);
  const int run = threadIdx.x % kRuns;
  const Index k = first_k + run * Vector;
  EACH(l, ceil_div(Rows * kRuns, THREADS)) {
    const int row = l * (THREADS / kRuns) + threadIdx.x / kRuns;
    if (Rows * kRuns % THREADS != 0 && row >= Rows) break;
    const Operand* from = locate(first_row + row, k);
    const bool valid = from && first_row + row < all_rows && k < depth(a);
    char* target = to + row * kPitch + run * kBytes;
    if constexpr (kBytes >= 4) {
      copy_async<kBytes>(target, valid ? static_cast<const void*>(from) : a.p0, valid);
    } else {
      using Run = typename Choose<kBytes == 1, u8, u16>::Type;
      *reinterpret_cast<Run*>(target) = valid ? *reinterpret_cast<const Run*>(from) : 0;
    }
  }
}

// For weights whose neighbours in memory are other columns. Neighbouring threads take those, and
// each collects 16 bytes of its own column's depth.
template <class Locate>
void fetch_across(const Args& a, char* to, Index first_column, Index first_k, Locate locate) {
  constexpr int kRun = 16 / sizeof(Operand), kAll = TILE_N * SLICE / 16;
  struct alignas(16) Run {
    Operand at[kRun];
  };
#pragma unroll 4
  for (int i = threadIdx.x; i < kAll; i += THREADS) {
    const int column = i % TILE_N, run = i / TILE_N;
    Run own{};
    EACH(l, kRun) {
      const Index k = first_k + run * kRun + l;
      if (first_column + column < columns(a) && k < depth(a))
        own.at[l] = *locate(first_column + column, k);
    }
    *reinterpret_cast<Run*>(to + column * kPitch + run * 16) = own;
  }
}

// Each warp has a rectangle of 16x8 fragments.
template <class T, int WarpsM>
struct Multiplier {
  static constexpr int kRows = TILE_M / WarpsM, kColumns = TILE_N / (THREADS / 32 / WarpsM);
  const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % WarpsM * kRows,
            column = threadIdx.x / 32 / WarpsM * kColumns;
  Accumulator sums[kRows / 16][kColumns / 8][4] = {};

  static void load(u32 (&x)[4], const char* from) {
    load_matrices(x, from);
    if constexpr (kSame<T, f32>)
      EACH(l, 4) x[l] = round_to_tf32(x[l]);
  }
  static void multiply(Accumulator (&to)[4], const u32 (&x)[4], u32 first, u32 second) {
    if constexpr (!PROMOTES) return mma(to, x, first, second, T{});
    Accumulator part[4] = {};
    mma(part, x, first, second, T{});
    EACH(l, 4) to[l] += part[l];
  }
  void add(const char* x, const char* w) {
    x += (row + lane % 16) * kPitch + lane / 16 * 16;
    w += (column + lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
    UNROLL for (int k = 0; k < SLICE; k += 32) {
      u32 xs[kRows / 16][4], ws[4];
      EACH(l, kRows / 16) load(xs[l], x + l * 16 * kPitch + k);
      UNROLL for (int j = 0; j < kColumns / 8; j += 2) {
        load(ws, w + j * 8 * kPitch + k);
        EACH(l, kRows / 16) {
          multiply(sums[l][j], xs[l], ws[0], ws[1]);
          multiply(sums[l][j + 1], xs[l], ws[2], ws[3]);
        }
      }
    }
  }
  void write(Sum* to) const {
    to += (row + lane / 4) * kSumPitch + column + lane % 4 * 2;
    UNROLL for (int i = 0; i < kRows / 16; i++) {
      UNROLL for (int j = 0; j < kColumns / 8; j++) {
        EACH(l, 4) to[(i * 16 + l / 2 * 8) * kSumPitch + j * 8 + l % 2] = sums[i][j][l];
      }
    }
  }
};

// Without tensor cores, a thread has every 16th column of every kDown-th row.
template <class T>
struct Multiplier<T, 0> {
  static constexpr int kDown = THREADS / 16, kRows = TILE_M / kDown, kColumns = TILE_N / 16;
  static constexpr int kRun = 16 / sizeof(T);
  const int row = threadIdx.x / 16, column = threadIdx.x % 16;
  // Small tiles serve small results, for which cuBLAS splits each sum. To be as accurate in
  // float32, they sum each slice by itself, and keep what adding it to the total rounds off
  // (Kahan).
  static constexpr bool kCompensates = kSame<T, f32> && kRows * kColumns <= 8;
  using Sums = Sum[kRows][kColumns];
  Sums totals = {}, lost = {};

  void add(const char* x, const char* w) {
    if constexpr (!kCompensates) return add_to(totals, x, w);
    Sums slice = {};
    add_to(slice, x, w);
    EACH(i, kRows)
      EACH(l, kColumns) {
        const Sum before = totals[i][l];
        totals[i][l] += slice[i][l];
        lost[i][l] += before - totals[i][l] + slice[i][l];
      }
  }
  void add_to(Sums& sums, const char* x, const char* w) const {
#pragma unroll 2
    for (int k = 0; k < SLICE; k += 16) {
      Pack<T, kRun> xs, ws[kColumns];
      EACH(l, kColumns) ws[l].template load<16>(w + (column + l * 16) * kPitch + k);
      UNROLL for (int i = 0; i < kRows; i++) {
        xs.template load<16>(x + (row + i * kDown) * kPitch + k);
        UNROLL for (int j = 0; j < kRun; j++) {
          EACH(l, kColumns) sums[i][l] = fn::add(sums[i][l], fn::mul(xs[j], ws[l][j]));
        }
      }
    }
  }
  void write(Sum* to) const {
    UNROLL for (int i = 0; i < kRows; i++) {
      EACH(l, kColumns) {
        const bool corrects = kCompensates && lost[i][l] - lost[i][l] == 0;  // It is finite.
        to[(row + i * kDown) * kSumPitch + column + l * 16] =
            corrects ? totals[i][l] + lost[i][l] : totals[i][l];
      }
    }
  }
};

KERNEL(1) {
  a.control.release_if(kAtEntry);
  char* const memory = shared_memory();
#ifdef GROUPED
  a.control.wait();  // An earlier kernel writes the offsets.
  const Index across = ceil_div(columns(a), TILE_N), block = blockIdx.x, batch = 0;
  Index count;
  const RowTile tile = find_row_tile<TILE_M>(a, block / across, count);
  if (block / across >= count) return a.control.finish();
  const RowTile::Corner corner = tile.corner<TILE_M, TILE_N>(across, block % across);
  const Index row = corner.row, column = corner.column, matrix = tile.group;
  const Index steps = matrix < groups(a) ? ceil_div(depth(a), kSliceDepth) : 0;
  auto end_of_rows = [&] { return tile.end; };
  // The epilogue skips a row past the edge, so the next group's rows are moved there.
  auto own_row = [&](Index i) { return i < tile.end ? i : rows(a); };
#else
  const Index across = ceil_div(columns(a), TILE_N), down = ceil_div(rows(a), TILE_M);
  const Index block = blockIdx.x, batch = block / across / down;
  const Index row = block / across % down * TILE_M, column = block % across * TILE_N;
  const Index steps = ceil_div(depth(a), kSliceDepth);
  const Index& matrix = batch;
  auto end_of_rows = [&] { return rows(a); };
  auto own_row = [](Index i) { return i; };
#endif
  auto start = [&](Index step) {
    char* stage = memory + step % STAGES * kStageBytes;
    if (step < steps) {
      fetch<TILE_M, X_VECTOR>(a, stage, row, end_of_rows(), step * kSliceDepth,
                              [&](Index i, Index k) { return x_at(a, batch, i, k); });
#ifdef DECODES
      fetch_decoded<kPitch>(a, stage + TILE_M * kPitch, matrix, column, step * kSliceDepth);
#elif defined DEPTH_MAJOR
      fetch_across(a, stage + TILE_M * kPitch, column, step * kSliceDepth,
                   [&](Index i, Index k) { return w_at(a, matrix, i, k); });
#else
      fetch<TILE_N, W_VECTOR>(a, stage + TILE_M * kPitch, column, columns(a), step * kSliceDepth,
                              [&](Index i, Index k) { return w_at(a, matrix, i, k); });
#endif
    }
    commit_copies();
  };

#ifndef GROUPED
  a.control.wait();
#endif
  constexpr int kAcross = TILE_N / Piece::kColumns;
  const int piece_column = threadIdx.x % kAcross * Piece::kColumns;
  Affine affine[Piece::kColumns];
  auto load_affine = [&] {
    EACH(l, Piece::kColumns) affine[l] = Affine::of(a, batch, column + piece_column + l);
  };
  constexpr bool kHasSpareRegisters = TILE_M * TILE_N <= 32 * THREADS;
  if (kHasSpareRegisters) load_affine();

  Multiplier<Operand, WARPS_M> multiplier;
#pragma unroll 1
  for (Index step = 1 - STAGES; step < steps; step++) {
    wait_for_copies<STAGES - 2>();
    if (step >= 0) __syncthreads();
    start(step + STAGES - 1);
    if (step < 0) continue;
    const char* stage = memory + step % STAGES * kStageBytes;
    multiplier.add(stage, stage + TILE_M * kPitch);
  }

  if (!kHasSpareRegisters) load_affine();
  Sum* const sums = reinterpret_cast<Sum*>(memory);
  __syncthreads();
  multiplier.write(sums);
  __syncthreads();
  constexpr int kDown = THREADS / kAcross, kAtOnce = smaller(ceil_div(TILE_M, kDown), 4);
#pragma unroll 1
  for (int first = threadIdx.x / kAcross; first < TILE_M; first += kAtOnce * kDown) {
    Piece pieces[kAtOnce];
    EACH(l, kAtOnce)
      pieces[l].load(a, batch, own_row(row + first + l * kDown), column + piece_column);
    UNROLL for (int k = 0; k < kAtOnce; k++) {
      const int i = first + k * kDown;
      Wide<Result> x[Piece::kColumns];
      EACH(l, Piece::kColumns)
        x[l] = cast<Result>(affine[l](sums[i * kSumPitch + piece_column + l]));
      pieces[k].finish(a, batch, own_row(row + i), column + piece_column, x);
    }
  }
  a.control.finish();
}
