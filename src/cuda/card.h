// The figures in which the GPUs of one architecture differ.
#pragma once

#include <cstdint>

namespace kiln::cuda {

struct Card {
  int multiprocessors = 0;
  int64_t l2_bytes = 0;
  int64_t bandwidth = 0;  // Of its memory at best, in bytes a microsecond.
  int clock = 0;          // At most, in cycles a microsecond.
  // How many float16 products a multiprocessor adds to float32 sums in a cycle, at best.
  int tensor_rate = 0;

  bool operator==(const Card&) const = default;
};

}  // namespace kiln::cuda
