// The families of tactics. Only this list and a family's own files know it by name.
#pragma once

#include "cuda/tactic.h"

namespace kiln::cuda {

struct NamedFamily {
  const char* name;  // The first word of its tactics' names, by which users can ask for it.
  Family propose;
};

// Of two tactics with equal estimates, that of the earlier family ranks first.
inline constexpr NamedFamily kFamilies[] = {
    {"loops", loop_tactics},  {"scan", scan_tactics},   {"tiled", tiled_tactics},
    {"wgmma", wgmma_tactics}, {"flash", flash_tactics}, {"cublaslt", cublaslt_tactics},
    {"cudnn", cudnn_tactics}, {"sort", sort_tactics},   {"nms", nms_tactics},
    {"cufft", cufft_tactics}, {"user", user_tactics},   {"stem", stem_tactics},
    {"thin", thin_tactics},   {"nccl", nccl_tactics},
};

}  // namespace kiln::cuda
