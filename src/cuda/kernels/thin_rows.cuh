// The rows of x that thin.cuh holds in shared memory.
//
// Beside what decoding.cuh needs, the generator defines ROWS, DEPTH, and the SPLIT and STAGES of
// thin_stream.cuh.
#pragma once

#include "decoding.cuh"
#include "smem.h"

constexpr int kRun = 8 * kPairsInWord;  // Weights in 16 bytes.
constexpr int kSlice = 8 * kRun;        // Weights in 128 bytes.
constexpr int kColumns = 16 * THREADS / 32 / SPLIT;

using Layout = kiln::smem::Thin;
constexpr Layout kLayout{ROWS, kColumns, THREADS / 32, STAGES, kRun, DEPTH, kTerms};
constexpr int kRowsStart = kLayout.rows_start(), kRowPitch = kLayout.elements_in_row();
constexpr u32 with_gaps(u32 k) { return Layout::with_gaps(k, kRun); }

// Stands for a pointer to dense rows, so that a generated loop can store to it as to any tensor.
struct HeldRows {
  u32 position = 0;  // row * DEPTH + k

  HeldRows operator+(Index offset) const { return {position + u32(offset)}; }
  static u32 offset(u32 row, u32 k) { return kRowsStart + 2 * (row * kRowPitch + with_gaps(k)); }
};

// Stores 8 elements of a row, in the order in which decode() gives the weights that they meet.
template <int Bytes>
void store(HeldRows to, const float (&x)[8]) {
  float ordered[8];
  EACH(l, 8) ordered[l] = x[kSame<Weight, u8> ? l / 2 + l % 2 * 4 : l];
  const u32 row = ROWS > 1 ? to.position / DEPTH : 0;
  char* const place = shared_memory() + HeldRows::offset(row, to.position - row * DEPTH);
  store<16>(reinterpret_cast<Operand*>(place), ordered);
}
