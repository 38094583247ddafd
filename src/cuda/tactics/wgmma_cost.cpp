// The constants are a least-squares fit to the tuner's times on an H100, over CNNs and
// transformers. Those of decoding are counts of instructions, and have not been fitted.
#include "cuda/tactics/wgmma_cost.h"

namespace kiln::cuda {
namespace {

// Of several limits the tightest counts most, but those near it count too.
double soft_max(std::initializer_list<double> limits) {
  double sum = 0;
  for (double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

}  // namespace

Load::Load(const Task& task, const Sizes& sizes)
    : processors(task.architecture.multiprocessors),
      constant_weights(task.is_constant(task.step.operand(Role::w).slot)) {
  const Step& step = task.step;
  const Loop& tail = step.loops[0];
  const Shape& filter = step.operand(Role::w).shape;
  auto bytes = [&](const Shape& shape) {
    return static_cast<double>(sizes(numel(shape)) * byte_size(step.operand(Role::x).dtype));
  };
  const DType code = step.operand(Role::w).dtype;
  weight_bytes = static_cast<double>(sizes(numel(filter)) * byte_size(code));
  is_ragged = sizes(filter.back()) * byte_size(code) % kSliceBytes != 0;
  if (step.dequantizes()) decoding = (code == DType::i8 ? 56 : 72) + (step.has_groups() ? 20 : 0);
  double activations = bytes(step.operand(Role::x).shape) + bytes(step.shape);
  for (const Instruction& x : tail.code) {
    const double cost = x.kind != Instruction::map ? 1.3 : arity(x.fn) == 1 ? 12.5 : 1.8;
    epilogue += tail.gated ? cost / 2 : cost;
    if (x.kind == Instruction::load && !task.is_constant(x.slot)) activations += bytes(step.shape);
  }
  other_bytes = activations > 24e6 ? activations : activations / 2.4;  // Those fit in L2.
}

double estimate(const Load& load, const Flow& flow, const WgmmaBlock& v) {
  const auto blocks = static_cast<double>(flow.tiles * v.split);
  const auto steps = static_cast<double>(flow.steps);
  const double usable = v.split > 2 ? load.processors * 0.9 : load.processors;
  const double waves = std::ceil(blocks / usable), share = std::min(blocks / load.processors, 1.0);
  const double resident = std::min<double>(v.resident, waves);

  const double kept = v.sparse ? 0.56 : 1;
  // Weights that arrive while the previous kernel runs cost nothing, if there is room beside it.
  const double fetched = flow.keeps_weights ? steps : steps * waves;
  const double held = flow.keeps_weights ? 1 : std::min(1.0, v.stages / fetched);
  const double early = load.constant_weights ? std::min(1.0, held * (1.5 - share)) : 0;
  // Parts of cache lines that all blocks read again and again are slow to come.
  const double crowding = load.is_ragged && !flow.keeps_weights && waves > 1 ? 1.9 : 1;
  const double weights = crowding * (1 - early) * fetched / steps / waves * v.depth * kSliceBytes *
                         v.columns * kept / v.spread;
  const double bytes = flow.x_bytes + weights, requested = flow.x_bytes + weights / v.twins;

  // In cycles, for one stage.
  const double n = v.mma_columns(), instructions = kept * flow.filled * v.depth * v.mma_rows() / 16;
  double tensor = instructions * n / 2, reading = instructions * (16 + n / 4);
  if (v.spread > 1) {
    const double decoding = v.depth * v.groups * (load.decoding + (v.decodes_by_warps() ? n : 48));
    // A warpgroup that is alone leaves the tensor cores idle between its turns.
    tensor = std::max(tensor + (v.groups > 1 ? 0 : 60 * v.depth * !v.decodes_by_warps()), decoding);
  }
  const bool refills = v.stages < (flow.has_halo ? steps : steps * waves);
  const double latency = refills ? 1320 / std::max(v.stages - 0.93, 0.3) / resident : 0;
  const double issue = (100 + std::max(tensor, reading) / v.groups) / resident;
  const double loop =
      steps * soft_max({tensor + 36, reading + bytes / 178, requested / 58, latency, issue});

  const double store = 460 + v.accumulators() * load.epilogue / v.split * (v.swap ? 1.1 : 1) *
                                 (v.groups > 1 ? 1.5 : 1);
  const double turns = v.teams * resident;
  const double each =
      turns > 1 ? soft_max({loop, (loop + 1.2 * store) / std::pow(turns, 0.6)}) : loop + store;
  const double busy = ((waves - 1) * each + loop + store) / 1780;
  const double memory = (kept * load.weight_bytes * (1 - early) + load.other_bytes) / 3.04e6;
  const double exchange = v.split > 1 ? 0.49 + v.accumulators() * v.groups * 0.021 : 0;
  const double pairing = v.twins > 1 ? 0.4 : 0;  // A cluster starts later than a block.
  return 0.88 + 0.74 * share + pairing + exchange +
         std::cbrt(std::pow(busy, 3) + std::pow(memory, 3)) + (v.release == kAfterWait ? 0 : 0.01);
}

}  // namespace kiln::cuda
