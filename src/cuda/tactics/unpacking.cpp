// A matmul of many rows is bound by arithmetic. So its quantized weights are decoded once, into
// scratch memory, for a tactic that takes plain weights.
#include "cuda/codegen/contraction.h"

namespace kiln::cuda {
namespace {

struct Unpacked {
  Unpacked(const Task& original, const Sizes& sizes) : step(original.step) {
    const Shape shape{1, step.shape[2], step.operand(Role::x).shape[2]};
    LoopDraft loop(numel(shape));
    const Index at = unflatten(loop.outer[0].variable, shape);
    const int weight = loop.weight(step, 0, at[1], at[2]);
    step.set_operand(Role::group_scales, {});
    const DType dtype = step.operand(Role::x).dtype;
    step.set_operand(Role::w, {original.scratch_slot(), dtype, shape, dense_strides(shape)});
    loop.store(step.operand(Role::w), loop.outer[0].variable, weight);
    decoder =
        generate_loops(original, std::array<Loop, 1>{loop}, sizes, numel(shape).hint() >= 1 << 28);
    bytes = numel(shape).hint() * byte_size(dtype);
  }
  Task task(const Task& original) const {
    return {step, original.roles, original.architecture, original.library_dirs};
  }

  Step step;
  LoopKernel decoder;
  int64_t bytes;
};

class AfterUnpacking : public Tactic {
 public:
  AfterUnpacking(std::shared_ptr<const Tactic> rest, std::shared_ptr<const Unpacked> unpacked,
                 const Rates& rates)
      : rest_(std::move(rest)), unpacked_(std::move(unpacked)) {
    static_cast<Tactic&>(*this) = *rest_;
    name += ", unpacked";
    estimate +=
        rates.unpacking_launch + static_cast<double>(unpacked_->bytes) / rates.unpacking_bandwidth;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    return joined({unpacked_->decoder.kernel}, rest_->generate(unpacked_->task(task), wide));
  }
  bool accepts(const Task& task, const Sizes& sizes) const override {
    return rest_->accepts(unpacked_->task(task), sizes);
  }
  int64_t scratch_bytes(const Task&, const Sizes&) const override { return unpacked_->bytes; }
  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const int64_t blocks = sizes(unpacked_->decoder.blocks);
    return joined({Launch(kernels[0], sizes, blocks, kernels[0].shared_limit)},
                  rest_->launches(unpacked_->task(task), kernels.subspan(1), sizes));
  }

 private:
  std::shared_ptr<const Tactic> rest_;
  std::shared_ptr<const Unpacked> unpacked_;
};

}  // namespace

Tactics after_unpacking(const Task& task, const Sizes& sizes, Family family) {
  const auto unpacked = std::make_shared<const Unpacked>(task, sizes);
  return mapped(family(unpacked->task(task), sizes), [&](const auto& rest) {
    return std::shared_ptr<const Tactic>(
        std::make_shared<AfterUnpacking>(rest, unpacked, task.architecture.rates));
  });
}

}  // namespace kiln::cuda
