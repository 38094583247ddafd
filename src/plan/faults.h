// How a step reports an index out of range, and what the user is then told.
#pragma once

#include "plan/plan.h"

namespace kiln {

// A word that the host can read. It stays 0 until a step writes a `fault_code` there.
using FaultWord = volatile uint32_t*;

// `site` is a position in the step's `indexing`. Those from kLastSite on share its code.
constexpr int kLastSite = 1023;
constexpr uint32_t fault_code(int step, int site = 0) {
  return (step + 1) * (kLastSite + 1) + std::min(site, kLastSite);
}

// Names the op and the model's line, for each code that these steps can write.
std::map<uint32_t, std::string> fault_messages(std::span<const Step> steps);

// If the word holds a code of these steps, clears it and throws InputError.
void report_fault(FaultWord word, std::span<const Step> steps);

}  // namespace kiln
