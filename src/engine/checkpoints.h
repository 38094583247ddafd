// Finds the files of a checkpoint that is stored in shards.
#pragma once

#include "base/common.h"

namespace kiln {

// `path` is a file, an index such as model.safetensors.index.json, or a folder of safetensors
// files. Throws InputError if a shard is missing, or if a folder holds several checkpoints.
std::vector<std::string> checkpoint_files(const std::string& path);

}  // namespace kiln
