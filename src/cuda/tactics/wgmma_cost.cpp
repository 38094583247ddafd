#include "cuda/tactics/wgmma_cost.h"

namespace kiln::cuda {
namespace {

// Of several limits the tightest counts most, but those near it count too.
double soft_max(std::initializer_list<double> limits) {
  double sum = 0;
  for (double limit : limits) sum += limit * limit * limit * limit;
  return std::sqrt(std::sqrt(sum));
}

class Model {
 public:
  Model(const Load& load, const Flow& flow, const WgmmaBlock& v)
      : r_(load.rates), load_(load), flow_(flow), v_(v), steps_(static_cast<double>(flow.steps)) {
    const auto blocks = static_cast<double>(flow.tiles * v.split);
    const double usable = v.split > 2 ? load.processors * r_.wgmma_cluster_fit : load.processors;
    waves_ = std::ceil(blocks / usable);
    occupied_ = std::min(blocks / load.processors, 1.0);
    resident_ = std::min<double>(v.resident, waves_);
    density_ = v.sparse ? r_.wgmma_sparse : 1;
    weight_stages_ = flow.keeps_weights ? steps_ : steps_ * waves_;
    // Weights that arrive while the previous kernel runs cost nothing, if there is room beside it.
    const double held = flow.keeps_weights ? 1 : std::min(1.0, v.stages / weight_stages_);
    early_ = load.constant_weights ? std::min(1.0, held * (r_.wgmma_early_room - occupied_)) : 0;
  }

  double microseconds() const {
    const double busy = busy_cycles() / r_.wgmma_clock;
    const double memory =
        (density_ * load_.weight_bytes * (1 - early_) + load_.other_bytes) / r_.wgmma_bandwidth;
    const double launch = r_.wgmma_launch + load_.setup + r_.wgmma_full_launch * occupied_ +
                          (v_.multicast > 1 ? r_.wgmma_cluster_launch : 0);
    const double exchange =
        v_.split > 1 ? r_.wgmma_exchange + v_.accumulators() * v_.groups * r_.wgmma_exchanged_sum
                     : 0;
    return launch + exchange + std::cbrt(std::pow(busy, 3) + std::pow(memory, 3)) +
           (v_.release == kAfterWait ? 0 : kTieBreak);
  }

 private:
  // Of a multiprocessor, for all of its tiles.
  double busy_cycles() const {
    const double loop = steps_ * stage_cycles(), store = store_cycles();
    // Warpgroups that take turns hide each other's epilogues, except for the last.
    const double turns = v_.teams * resident_;
    const double in_turns =
        (loop + r_.wgmma_overlapped_store * store) / std::pow(turns, r_.wgmma_overlap);
    if (v_.defers) return deferring_cycles(loop, store);
    const double each = turns > 1 ? soft_max({loop, in_turns}) : loop + store;
    return (waves_ - 1) * each + loop + store;
  }

  // See kernels/wgmma_deferring.cuh and last_wave.cuh.
  double deferring_cycles(double loop, double store) const {
    const double hidden = r_.wgmma_deferred_store * store;
    const double each = soft_max({loop + r_.wgmma_deferred_stall * store, hidden});
    const auto cuts = static_cast<double>(v_.cuts(flow_.tiles, std::lround(load_.processors)));
    return (waves_ - 1) * each + loop / cuts + (cuts > 1 ? cuts * r_.wgmma_cut : 0) + store;
  }

  // What a stage fetches of the weights once the kernel has begun, on average.
  double late_weight_bytes() const {
    // Parts of cache lines that all blocks read again and again are slow to come.
    const bool is_slow = load_.is_ragged && !flow_.keeps_weights && waves_ > 1;
    return (is_slow ? r_.wgmma_ragged_weights : 1) * (1 - early_) * weight_stages_ / steps_ /
           waves_ * v_.depth * flow_.row_bytes * v_.columns * density_ / v_.spread;
  }

  // See kernels/wgmma_float32.cuh. Each slab of 64 rows takes 12 instructions.
  double float32_stage_cycles() const {
    const double products = 6 * v_.mma_columns() * (flow_.filled > 0.5 ? 1 : 0.5);
    return soft_max({v_.mma_rows() / 64.0 * (products + r_.wgmma_split_floats), latency_cycles()});
  }

  double stage_cycles() const {
    if (v_.splits_floats) return float32_stage_cycles();
    // An instruction of n columns takes n / 2 cycles of the tensor cores, and reads its operands
    // from shared memory in 16 + n / 4.
    const double n = v_.mma_columns();
    const double instructions = density_ * flow_.filled * v_.depth * v_.mma_rows() / 16;
    const double products = instructions * n / 2, reading = instructions * (16 + n / 4);
    const double tensor = v_.spread > 1 ? with_decoding(products) : products;

    const double weights = late_weight_bytes();
    const double shared_memory = reading + (flow_.x_bytes + weights) / r_.wgmma_shared_writes;
    const double l2 = (flow_.x_bytes + weights / v_.multicast) / r_.wgmma_l2_reads;
    const double issue = (r_.wgmma_stage_issue + std::max(tensor, reading) / v_.groups) / resident_;
    const double gathering = flow_.gathers ? v_.rows * r_.wgmma_gathered_row : 0;
    return soft_max(
        {tensor + r_.wgmma_stage_gap, shared_memory, l2, latency_cycles(), issue, gathering});
  }

  double with_decoding(double products) const {
    const double handover = v_.decodes_by_warps() ? v_.mma_columns() : r_.wgmma_decode_handover;
    const double decoding = v_.depth * v_.groups * (load_.decoding + handover);
    // A warpgroup that is alone leaves the tensor cores idle between its turns.
    const bool idles = v_.groups == 1 && !v_.decodes_by_warps();
    return std::max(products + (idles ? r_.wgmma_decode_idle * v_.depth : 0), decoding);
  }

  // The latency of a fetch is shared among the stages that are under way.
  double latency_cycles() const {
    constexpr double kLeastUnderWay = 0.3;
    const bool refills = v_.stages < (flow_.has_halo ? steps_ : steps_ * waves_);
    const double under_way = std::max(v_.stages - r_.wgmma_stages_in_use, kLeastUnderWay);
    return refills ? r_.wgmma_latency / under_way / resident_ : 0;
  }

  double store_cycles() const {
    return r_.wgmma_store_setup + v_.accumulators() * load_.epilogue / v_.split *
                                      (v_.swap ? r_.wgmma_swapped_store : 1) *
                                      (v_.groups > 1 ? r_.wgmma_cooperative_store : 1);
  }

  const Rates& r_;
  const Load& load_;
  const Flow& flow_;
  const WgmmaBlock& v_;
  double steps_, waves_;
  double occupied_;       // The share of the multiprocessors that have a block.
  double resident_;       // Blocks on each.
  double density_;        // The cost of the weights, relative to dense ones.
  double weight_stages_;  // How many of its stages a block fills with weights.
  double early_;          // The share of those that come before the dependency wait.
};

double cycles_of(const Instruction& x, const Rates& rates) {
  if (x.kind != Instruction::map) return rates.wgmma_other;
  return arity(x.fn) == 1 ? rates.wgmma_unary : rates.wgmma_binary;
}

}  // namespace

Load::Load(const Task& task, const Sizes& sizes)
    : rates(task.architecture.rates),
      processors(task.architecture.multiprocessors),
      epilogue(rates.wgmma_store),
      constant_weights(task.is_constant(task.step.operand(Role::w).slot) &&
                       task.step.op != Op::grouped_matmul) {
  const Step& step = task.step;
  const Operand &x = step.operand(Role::x), &w = step.operand(Role::w);
  weight_bytes = static_cast<double>(sizes(weights_read(step)) * byte_size(w.dtype));
  is_ragged = sizes(w.shape.back()) * byte_size(w.dtype) % kSliceBytes != 0;
  if (step.op == Op::grouped_matmul) setup = rates.wgmma_list_groups;
  if (step.dequantizes()) {
    decoding = w.dtype == DType::i8 ? rates.wgmma_decode_int8 : rates.wgmma_decode_other;
    if (step.has_groups()) decoding += rates.wgmma_decode_groups;
  }

  auto bytes = [&](const Shape& shape) {
    return static_cast<double>(sizes(numel(shape)) * byte_size(x.dtype));
  };
  double activations = bytes(x.shape) + bytes(step.shape);
  const Loop& tail = step.loops[0];
  for (const Instruction& each : tail.code) {
    epilogue += cycles_of(each, rates) / (tail.gated ? 2 : 1);
    if (each.kind == Instruction::load && !task.is_constant(each.slot))
      activations += bytes(step.shape);
  }
  const bool fit_in_l2 = activations <= rates.wgmma_l2_room;
  other_bytes = fit_in_l2 ? activations / rates.wgmma_l2_speedup : activations;
}

double estimate(const Load& load, const Flow& flow, const WgmmaBlock& v) {
  return Model(load, flow, v).microseconds();
}

}  // namespace kiln::cuda
