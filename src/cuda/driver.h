// The CUDA driver, opened on first use.
#pragma once

#include <cuda.h>

#include "base/system.h"

namespace kiln::cuda {

struct Driver {
  Library library;
  KILN_IMPORT(cuInit);
  KILN_IMPORT(cuDriverGetVersion);
  KILN_IMPORT(cuGetErrorName);
  KILN_IMPORT(cuGetErrorString);
  KILN_IMPORT(cuDeviceGetCount);
  KILN_IMPORT(cuDeviceGetName);
  KILN_IMPORT(cuDeviceGetAttribute);
  KILN_IMPORT(cuDevicePrimaryCtxRetain);
  KILN_IMPORT(cuCtxGetCurrent);
  KILN_IMPORT(cuCtxPushCurrent);
  KILN_IMPORT(cuCtxPopCurrent);
  KILN_IMPORT(cuMemGetInfo);
  KILN_IMPORT(cuMemHostAlloc);
  KILN_IMPORT(cuMemcpyAsync);
  KILN_IMPORT(cuMemcpyDtoHAsync);
  KILN_IMPORT(cuMemsetD8Async);
  KILN_IMPORT(cuMemsetD32Async);
  KILN_IMPORT(cuModuleLoadData);
  KILN_IMPORT(cuModuleGetFunction);
  KILN_IMPORT(cuFuncSetAttribute);
  KILN_IMPORT(cuLaunchKernelEx);
  KILN_IMPORT(cuStreamCreate);
  KILN_IMPORT(cuStreamSynchronize);
  KILN_IMPORT(cuStreamIsCapturing);
  KILN_IMPORT(cuStreamBeginCapture);
  KILN_IMPORT(cuStreamEndCapture);
  KILN_IMPORT(cuThreadExchangeStreamCaptureMode);
  KILN_IMPORT(cuGraphCreate);
  KILN_IMPORT(cuGraphAddKernelNode);
  KILN_IMPORT(cuGraphKernelNodeSetAttribute);
  KILN_IMPORT(cuGraphInstantiate);
  KILN_IMPORT(cuGraphExecKernelNodeSetParams);
  KILN_IMPORT(cuGraphLaunch);
  KILN_IMPORT(cuGraphExecDestroy);
  KILN_IMPORT(cuGraphDestroy);
  KILN_IMPORT(cuTensorMapEncodeTiled);
  KILN_IMPORT(cuTensorMapEncodeIm2col);
  KILN_IMPORT(cuTensorMapReplaceAddress);

  // Of the newest CUDA that it supports: 12030 for 12.3.
  int version() const;
  // Whether a kernel of a graph can start before the one before it has ended.
  bool has_dependent_launch() const { return version() >= 12030; }
  // These two take the older entry points where the driver lacks that.
  void add_dependency(CUgraph graph, CUgraphNode before, CUgraphNode node, bool overlaps) const;
  // The nodes that the next one of a capture will follow.
  std::span<const CUgraphNode> last_captured(CUstream stream) const;
};

// `folders` is searched by the first call that succeeds.
const Driver& driver(std::span<const std::string> folders = {});

// A file of a library of NVIDIA's, and the major version of the CUDA that it comes with.
struct ToolkitFile {
  const char* name;
  int cuda;
};
// Takes a file that is newer than the driver, or older than CUDA 12, only if there is no other.
Library toolkit_library(std::string title, std::initializer_list<ToolkitFile> files,
                        std::span<const std::string> folders, std::string remedy);

void check(CUresult result, const char* call);
// KILN_CU(cuInit, 0) throws a PlatformError if the call fails.
#define KILN_CU(function, ...) \
  ::kiln::cuda::check(::kiln::cuda::driver().function(__VA_ARGS__), #function)

inline CUdeviceptr on_device(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

// While it lives, this thread may do things that another's stream capture would forbid.
class OutsideCapture {
 public:
  OutsideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCapture() { driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace kiln::cuda
