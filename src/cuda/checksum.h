// Checksums of GPU memory. See kernels/checksum.cuh.
#pragma once

#include "cuda/backend.h"

namespace kiln::cuda {

// One for each region. It waits for the stream.
std::vector<uint64_t> checksums(std::span<const std::string_view> regions, const Options& options,
                                const Allocator& allocate, Stream stream);

}  // namespace kiln::cuda
