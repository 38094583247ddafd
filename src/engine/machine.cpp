#include "engine/machine.h"

#include "cuda/device.h"
#include "cuda/launcher.h"

namespace kiln {
namespace {

class Host final : public Machine {
 public:
  Memory allocate(int64_t bytes) override {
    constexpr std::align_val_t kLine{64};
    auto* start = static_cast<Address>(operator new(bytes, kLine, std::nothrow));
    if (!start) fail<OutOfMemory>("the host has no room for {} more bytes", bytes);
    return {start, [](Address each) { operator delete(each, kLine); }};
  }
  Memory allocate_pinned(int64_t bytes) override { return allocate(bytes); }
  std::shared_ptr<uint32_t> allocate_fault_word() override { return std::make_shared<uint32_t>(); }
  int64_t free_bytes() override { return kInfinite; }
  void copy(void* to, const void* from, int64_t bytes, Stream) override {
    if (bytes) std::memcpy(to, from, bytes);
  }
  void set(Address to, uint64_t value, Stream) override { std::memcpy(to, &value, sizeof value); }
};

class Gpu final : public Machine {
 public:
  explicit Gpu(cuda::Device& device) : device_(device) {}

  Memory allocate(int64_t bytes) override {
    const Entered entered(device_);
    CUdeviceptr start = 0;
    cuda::check(cuMemAlloc(&start, std::max<int64_t>(bytes, 1)), "cuMemAlloc");
    return {reinterpret_cast<Address>(start),
            [this](Address each) { quietly([&] { cuMemFree(cuda::on_device(each)); }); }};
  }

  Memory allocate_pinned(int64_t bytes) override {
    const Entered entered(device_);
    void* start = nullptr;
    KILN_CU(cuMemHostAlloc, &start, std::max<int64_t>(bytes, 1), 0);
    return {static_cast<Address>(start),
            [this](Address each) { quietly([&] { cuMemFreeHost(each); }); }};
  }

  // It is never freed, since a caller's CUDA graph may write it after the engine is gone.
  std::shared_ptr<uint32_t> allocate_fault_word() override {
    const cuda::Device::Scope scope(device_);
    return {const_cast<uint32_t*>(device_.new_fault_word()), [](uint32_t*) {}};
  }

  int64_t free_bytes() override {
    if (device_.is_integrated()) return kInfinite;
    const Entered entered(device_);
    return device_.free_bytes();
  }

  void copy(void* to, const void* from, int64_t bytes, Stream stream) override {
    if (bytes == 0) return;
    const cuda::Device::Scope scope(device_);
    KILN_CU(cuMemcpyAsync, cuda::on_device(to), cuda::on_device(from), bytes, raw(stream));
  }

  void set(Address to, uint64_t value, Stream stream) override {
    const cuda::Device::Scope scope(device_);
    for (int64_t word : {0, 1})
      KILN_CU(cuMemsetD32Async, cuda::on_device(to + 4 * word),
              static_cast<uint32_t>(value >> 32 * word), 1, raw(stream));
  }

  bool is_capturing(Stream stream) const override {
    const cuda::Device::Scope scope(
        device_);  // The per-thread stream is that of the current context.
    return cuda::is_being_captured(raw(stream));
  }

  void wait(Stream stream) override {
    const Entered entered(device_);
    KILN_CU(cuStreamSynchronize, raw(stream));
  }

  void wait_for_all_streams() override {
    const Entered entered(device_);
    cuda::check(cuCtxSynchronize(), "cuCtxSynchronize");
  }

  bool is_per_thread(Stream stream) const override { return stream == CU_STREAM_PER_THREAD; }

  Stream side_of(Stream stream) override {
    const std::scoped_lock lock(mutex_);
    CUstream& side = sides_[stream];
    if (side) return side;
    const Entered entered(device_);
    KILN_CU(cuStreamCreate, &side, CU_STREAM_NON_BLOCKING);
    return side;
  }

  void order(Stream later, Stream earlier) override {
    const cuda::Device::Scope scope(device_);
    CUevent event = nullptr;
    cuda::check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    const std::shared_ptr<CUevent_st> owner(event, cuEventDestroy);
    cuda::check(cuEventRecord(event, raw(earlier)), "cuEventRecord");
    cuda::check(cuStreamWaitEvent(raw(later), event, 0), "cuStreamWaitEvent");
  }

 private:
  struct Entered {
    explicit Entered(const cuda::Device& device) : scope(device) {}
    cuda::Device::Scope scope;
    cuda::OutsideCapture outside;
  };

  static CUstream raw(Stream stream) { return static_cast<CUstream>(stream); }

  // The driver may be gone: at exit, after a fault, or in a forked child.
  void quietly(const std::function<void()>& free) const noexcept {
    try {
      const Entered entered(device_);
      free();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  cuda::Device& device_;
  const Library& library = cuda::driver().library;
  KILN_IMPORT(cuCtxSynchronize);
  KILN_IMPORT(cuMemAlloc);
  KILN_IMPORT(cuMemFree);
  KILN_IMPORT(cuMemFreeHost);
  KILN_IMPORT(cuEventCreate);
  KILN_IMPORT(cuEventDestroy);
  KILN_IMPORT(cuEventRecord);
  KILN_IMPORT(cuStreamWaitEvent);
  std::mutex mutex_;
  std::map<Stream, CUstream> sides_;
};

}  // namespace

Machine& Machine::host() {
  static auto& host = *new Host;
  return host;
}

Machine& Machine::gpu(int ordinal, std::span<const std::string> library_dirs) {
  static std::mutex mutex;
  static auto& all = *new std::map<int, Gpu>;
  cuda::driver(library_dirs);
  const std::scoped_lock lock(mutex);
  return all.try_emplace(ordinal, cuda::Device::get(ordinal)).first->second;
}

void Machine::fetch(Address to, const Source& from, int64_t bytes, Stream stream) {
  if (!from.file) return copy(to, from.address, bytes, stream);
  constexpr int64_t kPiece = 32 << 20;
  for (int64_t at = 0; at < bytes; at += kPiece) {
    const int64_t count = std::min(kPiece, bytes - at);
    copy(to + at, from.address + at, count, stream);
    from.file->release(
        {reinterpret_cast<const char*>(from.address + at), static_cast<size_t>(count)});
  }
}

}  // namespace kiln
