// A stand-in for the driver of two GPUs, an sm_80 or sm_90, and an sm_86. Their memory is the
// host's, and their streams run at once. To use anything of one in the context of the other ends
// the process.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "clock.h"
#include "stream.h"
#include "threads.h"

struct CUctx_st {};
struct CUfunc_st : emulator::Owned {
  void (*entry)(const void*);
  int argument_bytes;
  unsigned threads, shared_limit = 48 << 10;
};
struct CUgraphNode_st {
  CUgraph graph;
  size_t number;
  std::function<void(unsigned cluster)> work;
  unsigned cluster = 1;
};
struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  CUgraphNode last = nullptr;
};
struct CUgraphExec_st : emulator::Owned {
  CUgraph source;
  std::deque<CUgraphNode_st> nodes;
};
struct CUstream_st : emulator::Owned {
  CUgraph capture = nullptr;
};
struct CUevent_st : emulator::Owned {};

namespace {

const bool kHopper = std::getenv("KILN_EMULATOR_HOPPER");
const int kCapability[] = {kHopper ? 90 : 80, 86};
const int kSharedBytes[] = {(kHopper ? 227 : 163) << 10, 99 << 10};
constexpr CUresult kInvalid = CUDA_ERROR_INVALID_VALUE;
constexpr unsigned kCooperative = 0;  // In place of the size of a cluster.

unsigned processors() { return std::atoi(std::getenv("KILN_EMULATOR_PROCESSORS")); }

// KILN_EMULATOR_DRIVER makes it an older driver, such as 12020.
int driver_version() {
  const char* version = std::getenv("KILN_EMULATOR_DRIVER");
  return version ? std::atoi(version) : CUDA_VERSION;
}

void require_edge_data() {
  if (driver_version() < 12030) emulator::trap("this driver lacks the entry points of CUDA 12.3");
}

CUctx_st primaries[std::size(kCapability)];
thread_local std::vector<CUcontext> contexts;

struct Allocation : emulator::Owned {
  size_t bytes;
};
std::mutex allocating;
auto& allocations = *new std::map<CUdeviceptr, Allocation, std::greater<>>;

void check_memory(CUdeviceptr address) {
  const std::scoped_lock lock(allocating);
  const auto found = allocations.lower_bound(address);
  if (found != allocations.end() && address - found->first < found->second.bytes)
    found->second.check("memory");
}

// The default streams are those of the current context.
bool is_default(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

void check_stream(CUstream stream) {
  is_default(stream) ? void(emulator::Owned()) : stream->check("a stream");
}

template <class T, class Value>
CUresult give(T* to, Value value) {
  if (to) *to = std::move(value);
  return CUDA_SUCCESS;
}

CUresult submit(CUstream stream, std::function<void()> work) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  emulator::enqueue(stream, std::move(work));
  return CUDA_SUCCESS;
}

// Nothing if the driver would refuse the launch.
template <class Shape>
std::function<void(unsigned cluster)> kernel_work(CUfunction f, const Shape& s, void** arguments) {
  if (s.gridDimX == 0 || s.gridDimY * s.gridDimZ * s.blockDimY * s.blockDimZ != 1 ||
      (f->threads && s.blockDimX != f->threads) || s.blockDimX > 1024 ||
      s.sharedMemBytes > f->shared_limit)
    return nullptr;
  f->check("a kernel");
  const char* first = static_cast<const char*>(arguments[0]);
  for (int at = 0; at + sizeof(CUdeviceptr) <= f->argument_bytes; at += sizeof(CUdeviceptr))
    check_memory(*reinterpret_cast<const CUdeviceptr*>(first + at));
  return [f, s, bytes = std::vector<char>(first, first + f->argument_bytes)](unsigned cluster) {
    if (cluster == kCooperative) {
      cluster = s.gridDimX;
      if (cluster > processors()) emulator::trap("a cooperative launch has too many blocks");
    } else if (cluster > 8 || s.gridDimX % cluster) {
      emulator::trap("the grid has no such clusters");
    }
    // Arguments may be aligned to this much.
    alignas(64) char arguments[4096];
    std::memcpy(arguments, bytes.data(), bytes.size());
    emulator::pass_time_of_kernel(s.gridDimX);
    emulator::run_grid(f->entry, arguments, {s.gridDimX, s.blockDimX, cluster, s.sharedMemBytes});
  };
}

void* on_host(CUdeviceptr address) { return reinterpret_cast<void*>(address); }
bool is_capturing(CUstream stream) { return !is_default(stream) && stream->capture; }

}  // namespace

emulator::Owned::Owned() {
  if (contexts.empty()) trap("no context is current");
  owner = contexts.back();
}

void emulator::Owned::check(const char* what) const {
  if (Owned().owner != owner) trap((std::string(what) + " of another GPU is used").c_str());
}

void emulator::enqueue(CUstream stream, std::function<void()> work) {
  check_stream(stream);
  if (!is_capturing(stream)) return work();
  CUgraph graph = stream->capture;
  graph->last = &graph->nodes.emplace_back(graph, graph->nodes.size(),
                                           [work = std::move(work)](unsigned) { work(); });
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return give(version, driver_version()); }
CUresult cuGetErrorName(CUresult error, const char** name) {
  thread_local std::string text;
  return give(name, (text = std::to_string(error)).c_str());
}
CUresult cuGetErrorString(CUresult, const char** text) {
  return give(text, "refused in emulation");
}

CUresult cuDeviceGetCount(int* count) { return give(count, std::ssize(primaries)); }
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  std::strncpy(name, "Emulated GPU", size);
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return give(value, kCapability[device] / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return give(value, kCapability[device] % 10);
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return give(value, processors());
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return give(value, kSharedBytes[device]);
    // The first GPU tells no more, and the second has the memory and the clock of an RTX 3060.
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE:
      return device == 1 ? give(value, 3 << 20) : kInvalid;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
      return device == 1 ? give(value, 1'777'000) : kInvalid;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE:
      return device == 1 ? give(value, 7'501'000) : kInvalid;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH:
      return device == 1 ? give(value, 192) : kInvalid;
    default:
      return kInvalid;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return give(context, &primaries[device]);
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return give(context, contexts.empty() ? nullptr : contexts.back());
}
CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}
CUresult cuCtxPopCurrent(CUcontext* context) {
  cuCtxGetCurrent(context);
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  give(free, size_t{1} << 30);
  return give(total, size_t{1} << 30);
}
CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  return give(memory, std::malloc(bytes));
}
CUresult cuMemFreeHost(void* memory) {
  std::free(memory);
  return CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr* memory, size_t bytes) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (bytes > size_t{1} << 30) return CUDA_ERROR_OUT_OF_MEMORY;
  *memory = reinterpret_cast<CUdeviceptr>(std::aligned_alloc(256, bytes + -bytes % 256));
  const std::scoped_lock lock(allocating);
  return give(&allocations[*memory].bytes, bytes);
}
CUresult cuMemFree(CUdeviceptr memory) {
  check_memory(memory);
  const std::scoped_lock lock(allocating);
  allocations.erase(memory);
  return cuMemFreeHost(on_host(memory));
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  check_memory(to);
  check_memory(from);
  return submit(stream, [=] { std::memcpy(on_host(to), on_host(from), bytes); });
}
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  check_memory(from);
  return submit(stream, [=] { std::memcpy(to, on_host(from), bytes); });
}
CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  check_memory(to);
  return submit(stream, [=] { std::fill_n(static_cast<unsigned*>(on_host(to)), count, value); });
}
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t bytes, CUstream stream) {
  check_memory(to);
  return submit(stream, [=] { std::memset(on_host(to), value, bytes); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* path) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  void* library = dlopen(static_cast<const char*>(path), RTLD_NOW);
  if (!library) emulator::trap(dlerror());
  return give(module, static_cast<CUmodule>(library));
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  auto number = [&](const char* name) { return *static_cast<const int*>(dlsym(module, name)); };
  return give(function,
              new CUfunc_st{{},
                            reinterpret_cast<void (*)(const void*)>(dlsym(module, "entry")),
                            number("kArgumentBytes"),
                            static_cast<unsigned>(number("kThreads"))});
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  return value > kSharedBytes[function->owner - primaries] ? kInvalid
                                                           : give(&function->shared_limit, value);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction f, void** arguments, void**) {
  unsigned cluster = 1;
  for (const CUlaunchAttribute& x : std::span(config->attrs, config->numAttrs)) {
    if (x.id != CU_LAUNCH_ATTRIBUTE_COOPERATIVE && !kHopper) return CUDA_ERROR_NOT_SUPPORTED;
    if (x.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) cluster = kCooperative;
    if (x.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = x.value.clusterDim.x;
  }
  const auto work = kernel_work(f, *config, arguments);
  return work ? submit(config->hStream, [=] { work(cluster); }) : kInvalid;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) { return give(stream, new CUstream_st); }
CUresult cuStreamSynchronize(CUstream stream) {
  check_stream(stream);
  return is_capturing(stream) ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}
CUresult cuCtxSynchronize() { return contexts.empty() ? CUDA_ERROR_INVALID_CONTEXT : CUDA_SUCCESS; }
CUresult cuEventCreate(CUevent* event, unsigned) { return give(event, new CUevent_st); }
CUresult cuEventDestroy(CUevent event) {
  delete event;
  return CUDA_SUCCESS;
}
CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->check("an event");
  return cuStreamWaitEvent(stream, event, 0);
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent, unsigned) {
  check_stream(stream);
  return CUDA_SUCCESS;
}
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  if (is_default(stream) && contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  return give(status, is_capturing(stream) ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                           : CU_STREAM_CAPTURE_STATUS_NONE);
}
CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  return is_default(stream) || stream->capture ? kInvalid : give(&stream->capture, new CUgraph_st);
}
extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                              cuuint64_t*, CUgraph* graph, const CUgraphNode** last,
                                              size_t* count) {
  if (is_capturing(stream)) {
    give(graph, stream->capture);
    give(last, &stream->capture->last);
    give(count, stream->capture->last ? 1 : 0);
  }
  return cuStreamIsCapturing(stream, status);
}
CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                CUgraph* graph, const CUgraphNode** last, const CUgraphEdgeData**,
                                size_t* count) {
  require_edge_data();
  return cuStreamGetCaptureInfo_v2(stream, status, id, graph, last, count);
}
CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  if (!is_capturing(stream)) return kInvalid;
  *graph = stream->capture;
  return give(&stream->capture, nullptr);
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }

CUresult cuGraphCreate(CUgraph* graph, unsigned) { return give(graph, new CUgraph_st); }
CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                              const CUDA_KERNEL_NODE_PARAMS* params) {
  auto work = kernel_work(params->func, *params, params->kernelParams);
  return work ? give(node, &graph->nodes.emplace_back(graph, graph->nodes.size(), work)) : kInvalid;
}
CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID which,
                                       const CUkernelNodeAttrValue* value) {
  if (which == CU_LAUNCH_ATTRIBUTE_COOPERATIVE) return give(&node->cluster, kCooperative);
  if (!kHopper || which != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return CUDA_ERROR_NOT_SUPPORTED;
  return give(&node->cluster, value->clusterDim.x);
}
// Nodes run in the order in which they were added.
CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                const CUgraphEdgeData* edge, size_t) {
  require_edge_data();
  return (*from)->number + 1 == (*to)->number && (kHopper || edge->type == 0) ? CUDA_SUCCESS
                                                                              : kInvalid;
}
#undef cuGraphAddDependencies  // The name itself is that of the form without edge data.
extern "C" CUresult cuGraphAddDependencies(CUgraph, const CUgraphNode* from, const CUgraphNode* to,
                                           size_t) {
  return (*from)->number + 1 == (*to)->number ? CUDA_SUCCESS : kInvalid;
}
CUresult cuGraphInstantiate(CUgraphExec* exec, CUgraph graph, unsigned long long) {
  return give(exec, new CUgraphExec_st{{}, graph, graph->nodes});
}
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                        const CUDA_KERNEL_NODE_PARAMS* params) {
  if (contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT;
  auto work = kernel_work(params->func, *params, params->kernelParams);
  return !work || node->graph != exec->source ? kInvalid
                                              : give(&exec->nodes[node->number].work, work);
}
CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  exec->check("a graph");
  check_stream(stream);
  if (is_capturing(stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  emulator::pass_idle_time();
  for (const CUgraphNode_st& node : exec->nodes) node.work(node.cluster);
  return CUDA_SUCCESS;
}
CUresult cuGraphExecDestroy(CUgraphExec exec) {
  delete exec;
  return CUDA_SUCCESS;
}
CUresult cuGraphDestroy(CUgraph graph) {
  delete graph;
  return CUDA_SUCCESS;
}
