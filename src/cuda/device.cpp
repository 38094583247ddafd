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

int attribute(CUdevice_attribute which, int ordinal) {
  int value = 0;
  KILN_CU(cuDeviceGetAttribute, &value, which, ordinal);
  return value;
}

// For a figure that only guides estimates. It is 0 if the driver does not tell it.
int64_t figure(CUdevice_attribute which, int ordinal) {
  int value = 0;
  return driver().cuDeviceGetAttribute(&value, which, ordinal) == CUDA_SUCCESS ? value : 0;
}

Architecture describe(int ordinal, const std::string& name, bool is_integrated) {
  const int capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, ordinal) +
                         attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, ordinal);
  if (capability < 75)
    fail<PlatformError>("{} is an sm_{} GPU, but Kiln needs sm_75 or later", name, capability);
  Architecture gpu = Architecture::typical(capability);
  gpu.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, ordinal);
  gpu.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, ordinal);
  auto take = []<class T>(T& typical, int64_t told) {
    if (told > 0) typical = static_cast<T>(told);
  };
  take(gpu.threads, figure(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, ordinal));
  take(gpu.l2_bytes, figure(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, ordinal));
  take(gpu.clock, figure(CU_DEVICE_ATTRIBUTE_CLOCK_RATE, ordinal) / 1000);
  // The bus moves its width twice in a cycle. An integrated GPU does not own its memory's clock.
  const int64_t kilohertz = figure(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE, ordinal);
  const int64_t bus_bytes = figure(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH, ordinal) / 8;
  const int64_t gigabytes_a_second = 2 * kilohertz * bus_bytes / 1'000'000;
  if (!is_integrated) take(gpu.bandwidth, gigabytes_a_second * 1000);
  // No attribute tells that a GeForce adds to float32 sums at half the rate of its siblings.
  if (gpu.tensor_rate <= 512) gpu.tensor_rate = name.find("GeForce") == name.npos ? 512 : 256;
  return gpu.on(gpu);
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
  is_integrated_ = figure(CU_DEVICE_ATTRIBUTE_INTEGRATED, ordinal) != 0;
  architecture_ = hardware_ = describe(ordinal, name_, is_integrated_);
  if (const char* other = std::getenv("KILN_STAND_IN"); other && *other) {
    try {
      architecture_ = hardware_.standing_in_for(other);
    } catch (const InputError& error) {
      fail<InputError>("KILN_STAND_IN is set, but {}", error.what());
    }
  }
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

int64_t Device::free_bytes() const {
  size_t free = 0, total = 0;
  KILN_CU(cuMemGetInfo, &free, &total);
  // The driver counts the host's file cache as used, though the system would give it up.
  return std::max(static_cast<int64_t>(free), is_integrated_ ? available_memory() : 0);
}

CUfunction Device::function(const std::string& image, int shared_bytes, bool prefers_l1, int room) {
  const std::scoped_lock lock(mutex_);
  Function& known = functions_[image + static_cast<char>(prefers_l1 ? 0 : room)];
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
            room);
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
