// The tactics of kernels/sort.cuh and kernels/nms.cuh.
#include <bit>

#include "cuda/codegen/contraction.h"
#include "cuda/families.h"

namespace kiln::cuda {
namespace {

void write_scratch(Source& out) {
  out.line("inline u8* scratch(const Args& a) {{ return {}; }}",
           out.pointer(out.task().scratch_slot(), DType::u8));
}

Launch pass_of(const Kernel& kernel, const Sizes& sizes, int pass, int64_t blocks) {
  Launch launch(kernel, sizes, blocks, pass == 0 ? kernel.shared_limit : 0);
  launch.control.stages = pass;
  return launch;
}

class SortTactic : public Tactic {
 public:
  SortTactic(const Task& task, int tile, const Sizes& sizes)
      : tile_(tile),
        layout_{std::max(tile, 256), byte_size(task.step.operand(Role::x).dtype)},
        lines_(task.step.shape[0] * task.step.shape[2]),
        along_(task.step.operand(Role::x).shape[1]),
        kept_(task.step.shape[1]) {
    family = "sort";
    name = fmt::format("sort in tiles of {}", tile);
    const double items = static_cast<double>(sizes(lines_ * along_)), levels = std::log2(tile);
    const double share = static_cast<double>(sizes(kept_)) / tile;
    const Rates& r = task.architecture.rates;
    const double stages = levels * (levels + 1) / 2;
    estimate = r.sort_launch + stages * (r.sort_stage + items * r.sort_stage_item);
    for (int64_t length = tile; length < sizes(along_); length *= 2) {
      const double still_kept = std::min(1.0, share * tile / static_cast<double>(length));
      estimate += r.sort_merge + items * r.sort_merge_item * still_kept;
    }
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Step& step = task.step;
    Source out(task, wide);
    out.line("using T = {};", step.operand(Role::x).dtype);
    out.line("constexpr bool DESCENDING = {};", step.fn == Fn::max);
    out.line("constexpr int TILE = {}, HELD = {};", tile_, layout_.items);
    out.size_function("along", along_);
    out.size_function("after", step.shape[2]);
    out.size_function("lines", lines_);
    out.size_function("kept", kept_);
    out.uses(lines_ * along_ * 2);
    write_accessor(out, "x_at", step.operand(Role::x), 3);
    write_accessor(out, "result_at", step.operand(Role::result), 3);
    write_scratch(out);
    const int threads = std::min(layout_.items / 2, 1024);
    return {out.finish("functions.cuh", "sort.cuh", threads, layout_.bytes())};
  }

  int64_t scratch_bytes(const Task&, const Sizes& sizes) const override {
    return sizes(along_) <= tile_ ? 0 : 2 * sizes(lines_ * along_) * layout_.item_bytes();
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const int64_t lines = sizes(lines_), along = sizes(along_);
    if (along >= UINT32_MAX)
      fail<Unsupported>("a sort is {} long, but the GPU sorts fewer than 2^32 elements", along);
    std::vector<Launch> passes{pass_of(
        kernels[0], sizes, 0, ceil_div(lines * ceil_div(along, tile_), layout_.items / tile_))};
    for (int64_t length = tile_; length < along; length *= 2) {
      const int64_t items = lines * ceil_div(along, length) * std::min(length, sizes(kept_));
      passes.push_back(pass_of(kernels[0], sizes, static_cast<int>(passes.size()),
                               ceil_div(items, kernels[0].threads)));
    }
    return passes;
  }

 private:
  int tile_;
  smem::Sort layout_;
  Expr lines_, along_, kept_;
};

class NmsTactic : public Tactic {
 public:
  NmsTactic(const Task& task, const Sizes& sizes) : boxes_(task.step.shape[0]) {
    family = name = "nms";
    const Rates& r = task.architecture.rates;
    estimate = r.nms_launch + static_cast<double>(sizes(boxes_)) / r.nms_walk;
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Operand& boxes = task.step.operand(Role::x);
    Source out(task, wide);
    out.line("using T = {};", boxes.dtype);
    out.line("#define THRESHOLD {}", literal(task.step.value, boxes.dtype));
    out.size_function("boxes", boxes_);
    out.uses(warps());
    write_accessor(out, "box_at", boxes, 1);
    write_accessor(out, "result_at", task.step.operand(Role::result), 1);
    write_scratch(out);
    Kernel kernel = out.finish("functions.cuh", "nms.cuh", kThreads);
    kernel.prefers_l1 = true;
    return {kernel};
  }

  int64_t scratch_bytes(const Task&, const Sizes& sizes) const override {
    return (sizes(boxes_) + 1) * ceil_div(sizes(boxes_), 32) * 4;
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    return {pass_of(kernels[0], sizes, 0, ceil_div(sizes(warps()), kThreads / 32)),
            pass_of(kernels[0], sizes, 1, 1)};
  }

 private:
  static constexpr int kThreads = 256;
  Expr warps() const { return boxes_ * ceil_div(boxes_, Expr(1024)); }
  Expr boxes_;
};

}  // namespace

Tactics sort_tactics(const Task& task, const Sizes& sizes) {
  if (task.step.op != Op::sort) return {};
  const auto length = static_cast<uint64_t>(
      std::clamp<int64_t>(sizes(task.step.operand(Role::x).shape[1]), 8, 2048));
  const auto whole = static_cast<int>(std::bit_ceil(length));
  Tactics tactics{std::make_shared<SortTactic>(task, whole, sizes)};
  if (whole > 512) tactics.push_back(std::make_shared<SortTactic>(task, 512, sizes));
  return tactics;
}

Tactics nms_tactics(const Task& task, const Sizes& sizes) {
  if (!task.step.calls<Nms>()) return {};
  return {std::make_shared<NmsTactic>(task, sizes)};
}

}  // namespace kiln::cuda
