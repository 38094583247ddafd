// Runs a Loop, one instruction at a time over a block of points.
#pragma once

#include "plan/backend.h"

namespace kiln::host {

// A step, with all that running it takes.
struct Job {
  const Step& step;
  const Sizes& sizes;
  Addresses slots;
  std::function<void(int site)> fault;
  int threads = 1;
};

void run_loop(const Job& job, const Loop& loop);

// Part of a matmul's or convolution's result, in the compute type. Its rows are dense.
struct Tile {
  const void* values;
  int64_t first_row, rows, first_column, columns;
};
void run_epilogue(const Job& job, const Tile& tile);

void run_contraction(const Job& job);
void run_attention(const Job& job);
void run_recurrence(const Job& job);
void run_scan(const Job& job);
void run_sort(const Job& job);
void run_call(const Job& job);

}  // namespace kiln::host
