#include "cuda/driver.h"

namespace kiln::cuda {

namespace {

constexpr int kOldestCuda = 12;

Library open_driver(std::span<const std::string> folders) {
  constexpr const char* kFiles[] = {"libcuda.so.1"};
  return {"the NVIDIA driver", kFiles, folders,
          "Install version 525 or later from https://www.nvidia.com/drivers, or run on the "
          "CPU with device=\"cpu\" or --device cpu."};
}

// The major version. Without a driver, kernels are only compiled, and any CUDA will do.
int newest_usable_cuda(std::span<const std::string> folders) try {
  const Library library = open_driver(folders);
  KILN_IMPORT(cuDriverGetVersion);
  int version = 0;
  return cuDriverGetVersion(&version) == CUDA_SUCCESS ? version / 1000 : INT32_MAX;
} catch (const PlatformError&) {
  return INT32_MAX;
}

}  // namespace

int Driver::version() const {
  int number = 0;
  check(cuDriverGetVersion(&number), "cuDriverGetVersion");
  return number;
}

void Driver::add_dependency(CUgraph graph, CUgraphNode before, CUgraphNode node,
                            bool overlaps) const {
  if (!has_dependent_launch()) {
    using Old = CUresult(CUgraph, const CUgraphNode*, const CUgraphNode*, size_t);
    static auto* const add = library.function<Old>("cuGraphAddDependencies");
    return check(add(graph, &before, &node, 1), "cuGraphAddDependencies");
  }
  CUgraphEdgeData edge{};
  if (overlaps) {
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
  }
  static KILN_IMPORT(cuGraphAddDependencies);
  check(cuGraphAddDependencies(graph, &before, &node, &edge, 1), "cuGraphAddDependencies");
}

std::span<const CUgraphNode> Driver::last_captured(CUstream stream) const {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  size_t count = 0;
  CUresult result{};
  if (has_dependent_launch()) {
    static KILN_IMPORT(cuStreamGetCaptureInfo);
    const CUgraphEdgeData* edges = nullptr;
    result = cuStreamGetCaptureInfo(stream, &status, nullptr, nullptr, &nodes, &edges, &count);
  } else {
    using Old = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                         const CUgraphNode**, size_t*);
    static auto* const get = library.function<Old>("cuStreamGetCaptureInfo_v2");
    result = get(stream, &status, nullptr, nullptr, &nodes, &count);
  }
  check(result, "cuStreamGetCaptureInfo");
  return {nodes, count};
}

const Driver& driver(std::span<const std::string> folders) {
  static const Driver loaded{open_driver(folders)};
  return loaded;
}

Library toolkit_library(std::string title, std::initializer_list<ToolkitFile> files,
                        std::span<const std::string> folders, std::string remedy) {
  const int newest = newest_usable_cuda(folders);
  std::vector<const char*> usable, others;
  for (const auto& [name, cuda] : files)
    (kOldestCuda <= cuda && cuda <= newest ? usable : others).push_back(name);
  return {std::move(title), usable, folders, std::move(remedy), others};
}

void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) fail<OutOfMemory>("CUDA is out of memory in {}", call);
  const char *name = nullptr, *meaning = nullptr;
  driver().cuGetErrorName(result, &name);
  driver().cuGetErrorString(result, &meaning);
  const bool refuses_code =
      result == CUDA_ERROR_INVALID_IMAGE || result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  fail<PlatformError>("the NVIDIA driver failed in {}: {} ({}){}", call,
                      meaning ? meaning : "unknown error", name ? name : "no name",
                      refuses_code ? ". It may be older than NVRTC; run `kiln doctor`." : "");
}

}  // namespace kiln::cuda
