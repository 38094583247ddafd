// Launches a user's kernel. Like a library's, it knows nothing of dependent launch.
#include "cuda/vendor/flat_call.h"

namespace kiln::cuda {
namespace {

// The operand that the result starts as.
int initial_of(const Step& step) {
  const int last_input = static_cast<int>(step.operands.size()) - 2;
  return step.calls<UserKernel>()->starts_from_last ? last_input : kNone;
}

bool can_launch(const UserLaunch<int64_t>& launch, int shared_limit) {
  const auto &grid = launch.grid, &block = launch.block;
  const int64_t threads = block[0] * block[1] * block[2];
  return std::ranges::min(block) >= 1 && threads >= 1 && threads <= 1024 &&
         std::ranges::min(grid) >= 0 && grid[0] <= INT32_MAX && grid[1] <= UINT16_MAX &&
         grid[2] <= UINT16_MAX && launch.shared_bytes >= 0 && launch.shared_bytes <= shared_limit;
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
    const int64_t shared = UserLaunch(step.index).shared_bytes.range().max;
    kernels.push_back({
        .source = "// " + text_of(step.callee),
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
    const UserLaunch launch(sizes(step.index));
    if (!can_launch(launch, kernel.shared_limit))
      fail<InputError>(
          "this GPU cannot launch the {} with (grid, block, shared bytes) = ({}, {}, {})",
          title_of(step.callee), fmt::join(launch.grid, ", "), fmt::join(launch.block, ", "),
          launch.shared_bytes);
    CUlaunchConfig config{};
    std::tie(config.gridDimX, config.gridDimY, config.gridDimZ) = std::tuple_cat(launch.grid);
    std::tie(config.blockDimX, config.blockDimY, config.blockDimZ) = std::tuple_cat(launch.block);
    config.sharedMemBytes = launch.shared_bytes;

    // Each parameter has 8 bytes, of which the driver takes the first as many as it needs.
    Ints slots, words;
    for (const auto& [tensor, number] : launch.parameters) {
      slots.push_back(tensor < 0 ? kNone : places[tensor].slot);
      words.push_back(number + (tensor < 0 ? 0 : places[tensor].bytes));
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
