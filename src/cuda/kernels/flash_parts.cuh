// Ends flash.cuh's attention where the blocks that share out the keys form no cluster: joins the
// parts that they left in scratch memory. A block has the rows that SPLIT of them had.
#pragma once

#include "flash_join.cuh"

constexpr int kSharedBytes = 0;

KERNEL(1) {
  const Rows rows(a, Run::of_block(a, blockIdx.x, kRows), kRows);
  const Joiner joiner{rows};
  a.control.wait();
  for (int i = threadIdx.x; i < joiner.count; i += THREADS) {
    auto part = [&](int rank) { return joiner.stored(blockIdx.x * SPLIT + rank, i); };
    joiner.write_result(i, Part::join<SPLIT>(part));
  }
  a.control.finish();
}
