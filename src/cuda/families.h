// The families of tactics. Only this list and a family's own files know it by name.
#pragma once

#include "cuda/tactic.h"

namespace kiln::cuda {

// Each gives the tactics of its family that can run the task at these sizes, or none.
Tactics loop_tactics(const Task& task, const Sizes& sizes);
Tactics scan_tactics(const Task& task, const Sizes& sizes);
Tactics recurrence_tactics(const Task& task, const Sizes& sizes);
Tactics sort_tactics(const Task& task, const Sizes& sizes);
Tactics user_tactics(const Task& task, const Sizes& sizes);
Tactics nms_tactics(const Task& task, const Sizes& sizes);
Tactics nccl_tactics(const Task& task, const Sizes& sizes);
Tactics cufft_tactics(const Task& task, const Sizes& sizes);
Tactics tiled_tactics(const Task& task, const Sizes& sizes);
Tactics thin_tactics(const Task& task, const Sizes& sizes);
Tactics stem_tactics(const Task& task, const Sizes& sizes);
Tactics wgmma_tactics(const Task& task, const Sizes& sizes);
Tactics gathering_tactics(const Task& task, const Sizes& sizes);  // Those of wgmma for a run.
Tactics flash_tactics(const Task& task, const Sizes& sizes);
Tactics wgmma_flash_tactics(const Task& task, const Sizes& sizes);       // Part of flash_tactics.
Tactics persistent_flash_tactics(const Task& task, const Sizes& sizes);  // The same.
Tactics cublaslt_tactics(const Task& task, const Sizes& sizes);
Tactics cudnn_tactics(const Task& task, const Sizes& sizes);
Tactics depthwise_tactics(const Task& task, const Sizes& sizes);
Tactics line_tactics(const Task& task, const Sizes& sizes);
Tactics norm_tactics(const Task& task, const Sizes& sizes);

struct NamedFamily {
  const char* name;  // The first word of its tactics' names, by which users can ask for it.
  Family propose;
};

// Of two tactics with equal estimates, that of the earlier family ranks first.
inline constexpr NamedFamily kFamilies[] = {
    {"loops", loop_tactics},          {"scan", scan_tactics},   {"tiled", tiled_tactics},
    {"wgmma", wgmma_tactics},         {"flash", flash_tactics}, {"cublaslt", cublaslt_tactics},
    {"cudnn", cudnn_tactics},         {"sort", sort_tactics},   {"nms", nms_tactics},
    {"cufft", cufft_tactics},         {"user", user_tactics},   {"stem", stem_tactics},
    {"thin", thin_tactics},           {"nccl", nccl_tactics},   {"recurrence", recurrence_tactics},
    {"depthwise", depthwise_tactics}, {"line", line_tactics},   {"norm", norm_tactics},
};

// Those of them that are also asked about runs of steps.
inline constexpr NamedFamily kFamiliesOfRuns[] = {{"depthwise", depthwise_tactics},
                                                  {"wgmma", gathering_tactics},
                                                  {"line", line_tactics},
                                                  {"norm", norm_tactics}};

}  // namespace kiln::cuda
