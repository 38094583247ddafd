// How much room a row of 16-bit elements gets, if it is not to start just anywhere.
#pragma once

#include "base/common.h"

namespace kiln {

// Whole vectors of 16 bytes. If it takes little more, whole pairs of 32-byte sectors, so that a
// kernel which fetches a slice of each row touches no sector twice.
constexpr int64_t aligned_length(int64_t length) {
  const int64_t roomy = round_up(length, 32);
  return 8 * roomy <= 9 * length ? roomy : round_up(length, 8);
}

}  // namespace kiln
