// Stands in for cuFFT, with the transform as it is defined.
#include <algorithm>
#include <complex>
#include <cstring>
#include <deque>
#include <numbers>

#include "cuda/vendor/cufft_api.h"
#include "stream.h"

namespace {

constexpr size_t kWorkspace = 1024;
constexpr auto kInvalid = static_cast<cufftResult>(4);

struct Plan : emulator::Owned {
  long long length = 0, batch = 0;
  cufftType type = CUFFT_C2C;
  void* workspace = nullptr;
  CUstream stream = nullptr;
};
std::deque<Plan> plans;

template <class T>
cufftResult execute(const Plan plan, cufftType type, void* from, void* to, int direction) {
  plan.check("a cuFFT plan");
  if (plan.type != type || !plan.workspace || from == to) return kInvalid;
  emulator::enqueue(plan.stream, [=] {
    std::memset(plan.workspace, 0xff, kWorkspace);
    const long long n = plan.length;
    for (long long i = 0; i < plan.batch * n; i++) {
      const auto* line = static_cast<const std::complex<T>*>(from) + i / n * n;
      std::complex<double> sum;
      for (long long j = 0; j < n; j++)
        sum += std::complex<double>(line[j]) *
               std::polar(1.0, direction * 2 * std::numbers::pi * (i % n * j % n) / n);
      static_cast<std::complex<T>*>(to)[i] = sum;
    }
  });
  return CUFFT_SUCCESS;
}

}  // namespace

cufftResult cufftCreate(cufftHandle* handle) {
  *handle = static_cast<int>(plans.size());
  plans.emplace_back();
  return CUFFT_SUCCESS;
}
cufftResult cufftDestroy(cufftHandle handle) {
  plans[handle].check("a cuFFT plan");
  return CUFFT_SUCCESS;
}
cufftResult cufftSetAutoAllocation(cufftHandle, int) { return CUFFT_SUCCESS; }
cufftResult cufftMakePlanMany64(cufftHandle handle, int rank, long long* lengths, long long*,
                                long long, long long, long long*, long long, long long,
                                cufftType type, long long batch, size_t* workspace_bytes) {
  plans[handle] = {{}, lengths[0], batch, type};
  *workspace_bytes = kWorkspace;
  return rank == 1 && lengths[0] > 0 && batch > 0 ? CUFFT_SUCCESS : kInvalid;
}
cufftResult cufftSetWorkArea(cufftHandle handle, void* workspace) {
  plans[handle].workspace = workspace;
  return CUFFT_SUCCESS;
}
cufftResult cufftSetStream(cufftHandle handle, CUstream stream) {
  plans[handle].stream = stream;
  return CUFFT_SUCCESS;
}
cufftResult cufftExecC2C(cufftHandle handle, void* from, void* to, int direction) {
  return execute<float>(plans[handle], CUFFT_C2C, from, to, direction);
}
cufftResult cufftExecZ2Z(cufftHandle handle, void* from, void* to, int direction) {
  return execute<double>(plans[handle], CUFFT_Z2Z, from, to, direction);
}
