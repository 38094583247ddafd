// Memory and streams of a target, which is the host or a GPU.
#pragma once

#include "base/common.h"

namespace kiln {

using Stream = void*;
using Address = std::byte*;
using Addresses = std::vector<Address>;  // By buffer.
// Target memory, for use on the caller's current stream. It is freed with its last owner.
using Memory = std::shared_ptr<std::byte>;
using Allocator = std::function<Memory(int64_t bytes)>;

}  // namespace kiln
