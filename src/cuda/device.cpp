#include "cuda/device.h"

namespace kiln::cuda {
namespace {

// Host memory that kernels reach at the same address.
void* mapped_memory(size_t bytes) {
  const OutsideCapture outside;
  void* start = nullptr;
  KILN_CU(cuMemHostAlloc, &start, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
  return start;
}

}  // namespace

Device& Device::get(int ordinal) {
  static std::mutex mutex;
  static std::map<int, Device*> devices;  // They outlive every static that holds an engine.
  const std::scoped_lock lock(mutex);
  Device*& device = devices[ordinal];
  if (!device) device = new Device(ordinal);
  return *device;
}

Device::Device(int ordinal) {
  KILN_CU(cuInit, 0);
  int count = 0;
  KILN_CU(cuDeviceGetCount, &count);
  if (ordinal < 0 || ordinal >= count)
    fail<InputError>("there is no GPU number {}: this process sees {}", ordinal, count);
  char name[256];
  KILN_CU(cuDeviceGetName, name, sizeof name, ordinal);
  name_ = name;
  auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    KILN_CU(cuDeviceGetAttribute, &value, which, ordinal);
    return value;
  };
  const int capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (capability < 75)
    fail<PlatformError>("{} is an sm_{} GPU, but Kiln needs sm_75 or later", name_, capability);
  architecture_ = {capability, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                   attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
                   capability == 90};
  KILN_CU(cuDevicePrimaryCtxRetain, &context_, ordinal);
}

Device::Scope::Scope(const Device& device) {
  CUcontext current = nullptr;
  KILN_CU(cuCtxGetCurrent, &current);
  pushed_ = current != device.context_;
  if (pushed_) KILN_CU(cuCtxPushCurrent, device.context_);
}

Device::Scope::~Scope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

void Device::LastScope::enter(const Device& device) noexcept {
  try {
    scope_.emplace(device);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): at exit, or in a forked child.
  }
}

CUfunction Device::function(const std::string& image, int shared_bytes, bool prefers_l1) {
  const std::scoped_lock lock(mutex_);
  Function& known = functions_[image + (prefers_l1 ? "1" : "0")];
  if (shared_bytes <= known.shared_bytes) return known.handle;
  const OutsideCapture outside;
  if (!known.handle) {
    CUmodule module = nullptr;
    KILN_CU(cuModuleLoadData, &module, image.c_str());
    KILN_CU(cuModuleGetFunction, &known.handle, module, "kernel");
  }
  // Kernels can share a multiprocessor only if they divide its memory alike.
  if (!prefers_l1)
    KILN_CU(cuFuncSetAttribute, known.handle, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            100);
  KILN_CU(cuFuncSetAttribute, known.handle, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
          shared_bytes);
  known.shared_bytes = shared_bytes;
  return known.handle;
}

std::string Device::image_of(CUfunction function) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, known] : functions_)
    if (known.handle == function) return key.substr(0, key.size() - 1);
  fail<InternalError>("a kernel was never loaded");
}

FaultWord Device::new_fault_word() {
  constexpr size_t kWords = 1024;
  const std::scoped_lock lock(mutex_);
  if (free_words_.empty()) {
    free_words_ = {static_cast<uint32_t*>(mapped_memory(kWords * sizeof(uint32_t))), kWords};
    std::ranges::fill(free_words_, 0);
  }
  return std::exchange(free_words_, free_words_.subspan(1)).data();
}

Address Device::lasting_copy(const std::string& bytes) {
  const std::scoped_lock lock(mutex_);
  auto known = lasting_.find(bytes);
  if (known == lasting_.end()) {
    auto* copy = static_cast<char*>(mapped_memory(bytes.size()));
    known = lasting_.emplace(copy, std::ranges::copy(bytes, copy).out).first;
  }
  return reinterpret_cast<Address>(const_cast<char*>(known->data()));
}

CUgraph Device::capture(const std::function<void(CUstream)>& enqueue) {
  const std::scoped_lock lock(capturing_);
  if (!capture_stream_) KILN_CU(cuStreamCreate, &capture_stream_, CU_STREAM_NON_BLOCKING);
  KILN_CU(cuStreamBeginCapture, capture_stream_, CU_STREAM_CAPTURE_MODE_RELAXED);
  CUgraph graph = nullptr;
  try {
    enqueue(capture_stream_);
  } catch (...) {
    if (driver().cuStreamEndCapture(capture_stream_, &graph) == CUDA_SUCCESS)
      driver().cuGraphDestroy(graph);
    throw;
  }
  KILN_CU(cuStreamEndCapture, capture_stream_, &graph);
  return graph;
}

}  // namespace kiln::cuda
