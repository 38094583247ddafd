// The products of tiled.cuh for types that the GPU's tensor cores do not take.
#pragma once

// A thread has every 16th column of every kDown-th row.
struct Multiplier {
  static constexpr int kDown = THREADS / 16, kRows = TILE_M / kDown, kColumns = TILE_N / 16;
  static constexpr int kRun = 16 / sizeof(Operand);
  static_assert(kDown % 8 == 0);  // So all of a thread's rows are swizzled alike.
  // Small tiles serve small results, for which cuBLAS splits each sum. To be as accurate in
  // float32, they sum each slice by itself, and keep what adding it to the total rounds off
  // (Kahan).
  static constexpr bool kCompensates = kSame<Operand, f32> && kRows * kColumns <= 8;
  using Sums = Sum[kRows][kColumns];
  const u32 row = threadIdx.x / 16, column = threadIdx.x % 16;
  Sums totals = {}, lost = {};

  void run(const Args&, const Place& place, Feed& feed) {
#pragma unroll 1
    for (int steps = place.steps(); steps > 0; steps--) {
      add(feed.stage());
      feed.next_stage();
      feed.fetch();
    }
  }

  void add(u32 stage) {
    if constexpr (!kCompensates) return add_to(totals, stage);
    Sums slice = {};
    add_to(slice, stage);
    EACH(i, kRows)
      EACH(l, kColumns) {
        const Sum before = totals[i][l];
        totals[i][l] += slice[i][l];
        lost[i][l] += before - totals[i][l] + slice[i][l];
      }
  }
  void add_to(Sums& sums, u32 stage) const {
#pragma unroll 2
    for (u32 k = 0; k < SLICE; k += 16) {
      const char* x = shared_memory() + stage + swizzled<TILE_M>(row, k);
      const char* w = shared_memory() + stage + kXBytes + swizzled<TILE_N>(column, k);
      Pack<Operand, kRun> xs, ws[kColumns];
      EACH(l, kColumns) ws[l].load<16>(w + l * 16 * kLineBytes);
      EACH(i, kRows) {
        xs.load<16>(x + i * kDown * kLineBytes);
        EACH(j, kRun) {
          EACH(l, kColumns) sums[i][l] = fn::add(sums[i][l], fn::mul(xs[j], ws[l][j]));
        }
      }
    }
  }

  template <int Pitch>
  void write(Sum* to) const {
    EACH(i, kRows) {
      EACH(l, kColumns) {
        const bool corrects = kCompensates && lost[i][l] - lost[i][l] == 0;  // It is finite.
        to[(row + i * kDown) * Pitch + column + l * 16] =
            corrects ? totals[i][l] + lost[i][l] : totals[i][l];
      }
    }
  }
};
