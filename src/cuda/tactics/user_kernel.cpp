// Launches a user's kernel. Like a library's, it knows nothing of dependent launch.
#include "ir/user_kernel.h"

#include "cuda/vendor/flat_call.h"

namespace kiln::cuda {
namespace {

// The operand that the result starts as.
int initial_of(const Step& step) {
  const int64_t before = step.value.integer();
  return before ? static_cast<int>(std::ssize(step.operands) - 1 - before) : kNone;
}

class UserTactic : public FlatCall {
 public:
  UserTactic(const Task& task, const Sizes& sizes) : FlatCall(task, sizes, initial_of(task.step)) {
    family = name = "user";
    estimate = 5;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    std::vector<Kernel> kernels = FlatCall::generate(task, wide);
    const Step& step = task.step;
    const int64_t shared = step.index[kSharedBytes].range().max;
    kernels.push_back({
        .source = "// " + step.name,
        .shared_limit = static_cast<int>(std::min<int64_t>(shared, task.architecture.shared_bytes)),
        .prefers_l1 = true,
    });
    return kernels;
  }

 private:
  Launch::VendorCall call(const Task& task, std::span<const Kernel> kernels, const Sizes& sizes,
                          const std::vector<Place>& places) const override {
    const Step& step = task.step;
    const Kernel& kernel = kernels.back();
    const Ints n = sizes(step.index);
    const std::string title = step.name.substr(0, step.name.find('\n'));
    const int64_t threads = n[kBlock] * n[kBlock + 1] * n[kBlock + 2];
    if (threads < 1 || threads > 1024 || n[kGrid] > INT32_MAX || n[kGrid + 1] > UINT16_MAX ||
        n[kGrid + 2] > UINT16_MAX || n[kSharedBytes] > kernel.shared_limit ||
        std::any_of(n.begin(), n.begin() + kFirstParameter, [](int64_t x) { return x < 0; }))
      fail<InputError>("this GPU cannot launch the {} with (grid, block, shared bytes) = ({})",
                       title, fmt::join(n.begin(), n.begin() + kFirstParameter, ", "));
    CUlaunchConfig config{};
    std::tie(config.gridDimX, config.gridDimY, config.gridDimZ) = std::tie(n[0], n[1], n[2]);
    std::tie(config.blockDimX, config.blockDimY, config.blockDimZ) = std::tie(n[3], n[4], n[5]);
    config.sharedMemBytes = n[kSharedBytes];

    // Each parameter has 8 bytes, of which the driver takes the first as many as it needs.
    Ints slots, words;
    for (size_t k = kFirstParameter; k < n.size(); k += 2) {
      slots.push_back(n[k] < 0 ? kNone : places[n[k]].slot);
      words.push_back(n[k + 1] + (n[k] < 0 ? 0 : places[n[k]].bytes));
    }
    return [=, function = kernel.function](const Addresses& memory, CUstream stream) {
      if (config.gridDimX == 0 || config.gridDimY == 0 || config.gridDimZ == 0) return;
      Ints values = words;
      std::vector<void*> parameters;
      for (size_t k = 0; k < values.size(); k++) {
        if (slots[k] != kNone) values[k] += static_cast<int64_t>(on_device(memory[slots[k]]));
        parameters.push_back(&values[k]);
      }
      CUlaunchConfig placed = config;
      placed.hStream = stream;
      KILN_CU(cuLaunchKernelEx, &placed, function, parameters.data(), nullptr);
    };
  }
};

}  // namespace

Tactics user_tactics(const Task& task, const Sizes& sizes) {
  if (!is_user_kernel(task.step)) return {};
  return {std::make_shared<UserTactic>(task, sizes)};
}

}  // namespace kiln::cuda
