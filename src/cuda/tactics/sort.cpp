// The tactics of kernels/sort.cuh, ranks.cuh, select.cuh and nms.cuh.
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

// Defines what all kinds of sort know of their operands.
void write_lines(Source& out) {
  const Step& step = out.task().step;
  const Operand& x = step.operand(Role::x);
  out.line("using T = {};", x.dtype);
  out.line("constexpr bool DESCENDING = {};", step.fn == Fn::max);
  out.size_function("along", x.shape[1]);
  out.size_function("after", step.shape[2]);
  out.size_function("lines", step.shape[0] * step.shape[2]);
  out.size_function("kept", step.shape[1]);
  out.uses(numel(x.shape) * 2);
  write_accessor(out, "x_at", x, 3);
  write_accessor(out, "result_at", step.operand(Role::result), 3);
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
    estimate = r.sort_launch + stages * (r.sort_stage + layout_.bytes() * r.sort_stage_byte +
                                         items * r.sort_stage_item);
    for (int64_t length = tile; length < sizes(along_); length *= 2) {
      const double still_kept = std::min(1.0, share * tile / static_cast<double>(length));
      estimate += r.sort_merge + items * r.sort_merge_item * still_kept;
    }
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    write_lines(out);
    out.line("constexpr int TILE = {}, HELD = {};", tile_, layout_.items);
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

class RankTactic : public Tactic {
 public:
  // Its keys fit in the shared memory of any GPU.
  static constexpr int kLongest = 4096;

  RankTactic(const Task& task, int held, int threads, const Sizes& sizes)
      : layout_{held, threads, std::max(byte_size(task.step.operand(Role::x).dtype), 4)},
        along_(task.step.operand(Role::x).shape[1]),
        blocks_(task.step.shape[0] * task.step.shape[2] * ceil_div(along_, Expr(32))) {
    family = "sort";
    name = fmt::format("sort by ranks of {} in {}", held, threads);
    estimate = microseconds(task.architecture.rates, sizes);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    write_lines(out);
    out.line("constexpr int HELD = {};", layout_.keys);
    return {out.finish("functions.cuh", "ranks.cuh", layout_.threads, layout_.bytes())};
  }

  bool accepts(const Task&, const Sizes& sizes) const override {
    return sizes(along_) <= layout_.keys && sizes(blocks_) <= INT32_MAX;
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    return {Launch(kernels[0], sizes, sizes(blocks_), layout_.bytes())};
  }

 private:
  double microseconds(const Rates& r, const Sizes& sizes) const {
    const double each = r.sort_block + 32 * layout_.keys * r.sort_pair;
    return r.sort_launch + static_cast<double>(sizes(blocks_)) * each +
           r.sort_run * layout_.keys / layout_.threads;
  }

  smem::Ranks layout_;
  Expr along_, blocks_;
};

class SelectTactic : public Tactic {
 public:
  // A lane holds a 32nd of the line, and the warp walks through it for each result.
  static constexpr int kLongest = 1024, kMostKept = 64;

  SelectTactic(const Task& task, int held, const Sizes& sizes)
      : held_(held), lines_(task.step.shape[0] * task.step.shape[2]) {
    family = "sort";
    name = fmt::format("sort by selection from {}", held);
    const Rates& r = task.architecture.rates;
    const double items = static_cast<double>(std::max<int64_t>(sizes(lines_), kLinesAtOnce)) * held;
    const auto rounds = static_cast<double>(sizes(task.step.shape[1]));
    estimate = r.sort_launch + rounds * (r.sort_round + items * r.sort_round_item);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    write_lines(out);
    out.line("constexpr int HELD = {};", held_);
    return {out.finish("functions.cuh", "select.cuh", 32 * kWarps)};
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    return sizes(task.step.operand(Role::x).shape[1]) <= held_ &&
           sizes(task.step.shape[1]) <= kMostKept;
  }

  std::vector<Launch> launches(const Task&, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    return {Launch(kernels[0], sizes, ceil_div(sizes(lines_), kWarps))};
  }

 private:
  static constexpr int kWarps = 4;
  static constexpr int kLinesAtOnce = 512;  // Fewer leave schedulers idle, and take no less time.
  int held_;
  Expr lines_;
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
  const int64_t along = sizes(task.step.operand(Role::x).shape[1]);
  if (along > RankTactic::kLongest) return tactics;
  const auto held = static_cast<int>(std::bit_ceil<uint64_t>(std::max<int64_t>(along, 32)));
  for (int threads : std::set{std::min(held, 1024), std::clamp(held / 4, 32, 512)}) {
    auto ranks = std::make_shared<RankTactic>(task, held, threads, sizes);
    if (ranks->accepts(task, sizes)) tactics.push_back(std::move(ranks));
  }
  auto selection = std::make_shared<SelectTactic>(task, held, sizes);
  if (held <= SelectTactic::kLongest && selection->accepts(task, sizes))
    tactics.push_back(std::move(selection));
  return tactics;
}

Tactics nms_tactics(const Task& task, const Sizes& sizes) {
  if (!task.step.calls<Nms>()) return {};
  return {std::make_shared<NmsTactic>(task, sizes)};
}

}  // namespace kiln::cuda
