// Engines that are built from one model prepare many of its weights alike, and can keep one copy.
#pragma once

#include "plan/plan.h"

namespace kiln {

// By prepared buffer: a key that is equal, also between plans, where the same steps make the buffer
// from weights of the same names. One that is changed in place has none, since preparing it again
// would disturb the calls of another engine.
std::map<int, std::string> keys_of_prepared(const Plan& plan,
                                            std::span<const std::string> weight_names);

}  // namespace kiln
