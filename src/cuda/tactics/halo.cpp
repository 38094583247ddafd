// The tactics of kernels/halo.cuh.
#include "cuda/tactics/halo_problem.h"
#include "cuda/tactics/wgmma_cost.h"

namespace kiln::cuda {
namespace {

struct Variant : WgmmaBlock {
  smem::Patch patch;
  int patches = 0;  // That a block goes through for each tile.
  int x_stages = 0;
  bool keeps_weights = false;

  smem::Halo operands() const { return {patch, columns, depth, x_stages}; }
};

class HaloTactic : public Tactic, public TakesSideJobs {
 public:
  HaloTactic(const std::shared_ptr<const HaloProblem>& problem, const Variant& v)
      : p_(problem), v_(v) {
    family = "wgmma";
    rivals_libraries = true;
    is_easy_to_rank = problem->is_volume;  // Its long sums take nearly all of the time.
    const int row = v.patch.row_bytes;
    code = fmt::format("wgmma halo {}{} depth {}, {} ahead{}", v.name(),
                       row < kSliceBytes ? fmt::format(" {}B", row) : "", v.depth, v.x_stages,
                       v.keeps_weights ? ", keeps weights" : "");
    name = code + v.settings();
    likeness = "halo " + v.name();
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    v_.write(out);
    p_->write(out, v_.operands());
    out.line("constexpr int PATCHES = {};", v_.patches);
    out.line("constexpr bool KEEPS_WEIGHTS = {};", v_.keeps_weights);
    return {v_.finish(out, "halo.cuh", v_.operands().bytes(kMaxStages), 2)};
  }

  bool accepts(const Task&, const Sizes& sizes) const override { return p_->fits(sizes); }

  std::optional<Tiling> tiling(const Task& task, const Sizes& sizes) const override {
    if (v_.staging_warps > 1) return std::nullopt;  // A warp's columns are not its own.
    return v_.tiling(task, sizes, p_->tiles(v_, sizes));
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const HaloProblem& p = *p_;
    Launch launch =
        v_.launch(task, kernels[0], sizes, p.tiles(v_, sizes), v_.operands().bytes(v_.stages),
                  v_.keeps_weights ? p.period(v_, sizes) : v_.multicast);
    launch.maps =
        p.maps(sizes, v_.patch, v_.columns / v_.multicast, v_.multicast > 1 ? 1 : v_.depth);
    launch.can_reverse = true;
    return {launch};
  }

 private:
  std::shared_ptr<const HaloProblem> p_;
  Variant v_;
};

// The order breaks ties.
std::vector<WgmmaTile> all_tiles(bool of_line) {
  std::vector<WgmmaTile> tiles;
  auto add = [&](const WgmmaTile& tile) { tiles.push_back(tile); };
  for (int m : {112, 128, 160, 192, 224, 256}) {
    add(tile_of(m, 64).swapped().ping_pong());
    add(tile_of(m, 128).swapped().cooperative());
  }
  // A line may have any length, so more lengths of tile help to fill the last wave.
  if (of_line)
    for (int m : {96, 144, 176, 200, 208, 240}) add(tile_of(m, 128).swapped().cooperative());
  for (int n : {128, 160, 192, 256}) {
    add(tile_of(128, n).cooperative());
    add(tile_of(64, n));
  }
  for (int n : {16, 32, 64, 80, 96, 128}) add(tile_of(256, n).cooperative());
  for (int n : {16, 32, 48, 64, 96, 128, 160}) add(tile_of(128, n).ping_pong());
  for (int n : {8, 16, 32, 48, 64}) add(tile_of(256, n).ping_pong());
  add(tile_of(128, 128).ping_pong().multicasting());
  // Along a line the sums are too short to hide an epilogue that touches parts of cache lines.
  for (WgmmaTile& tile : tiles)
    if (of_line && tile.swap) tile.staging_warps = 4;
  // For small images, whose blocks may also split the channels.
  for (int split : {1, 2, 3, 4, 5, 8}) {
    for (int m : {16, 32, 56, 64, 112, 128}) add(tile_of(m, 64).swapped().split_by(split));
    for (int n : {16, 32, 64}) add(tile_of(64, n).split_by(split));
    for (int n : {32, 64, 80, 96}) add(tile_of(128, n).cooperative().split_by(split));
  }
  for (int split : {2, 3, 4})
    for (int n : {128, 160}) add(tile_of(128, n).cooperative().split_by(split));
  return tiles;
}

// The numbers of taps in a stage that are worth trying: whole lines of them, or parts of one.
std::set<int> depths(const HaloProblem& p) {
  constexpr int kMostTaps = 16;  // Each is unrolled.
  auto part_of_line = [&](int most) {
    while (p.pass_taps % most != 0) most--;
    return most;
  };
  std::set<int> all{1, part_of_line(kMostTaps)};
  if (p.is_line) all.insert(part_of_line(4));
  if (p.row_bytes() < kSliceBytes && p.taps_in_pass() <= kMostTaps) all.insert(p.taps_in_pass());
  return all;
}

// Shares out `room` bytes. All the weights stay if they can.
bool choose_stages(Variant& v, const HaloProblem& p, int room, bool one_tile_each) {
  const int x_bytes = v.patch.bytes(), weight_bytes = v.operands().weight_bytes();
  const int steps = v.patches * p.taps_in_pass() / v.depth;
  const int enough_x = v.patch.row_bytes < kSliceBytes ? 8 : 4;
  const int most_x = one_tile_each ? std::min(v.patches, enough_x) : enough_x;
  const int least_x = std::min(most_x, 2);
  const int fit = std::min((room - least_x * x_bytes) / weight_bytes, kMaxStages - 4);
  v.keeps_weights = fit >= steps;
  v.stages = std::min(fit, steps);
  v.x_stages =
      std::min({(room - v.stages * weight_bytes) / x_bytes, most_x, kMaxStages - v.stages});
  if (v.multicast > 1 && (v.keeps_weights || v.patch.row_bytes < kSliceBytes)) return false;
  // Taps go singly only where whole lines of them leave too few stages.
  if (v.depth == 1 && p.pass_taps > 1) return v.stages >= 4 && v.stages < 4 * p.pass_taps;
  return v.keeps_weights || v.stages >= 3;
}

// With one tap there is nothing to reuse, and with a stride over whole slices of an image little.
bool is_left_to_im2col(const HaloProblem& p) {
  if (p.is_volume) return false;
  if (p.passes() * p.taps_in_pass() == 1) return true;
  return p.is_strided() && !p.is_line && p.channel_bytes() % kSliceBytes == 0;
}

// A swapped tile has few registers left to load its epilogue's operands ahead. That makes each
// tensor beyond the first slow, and the sums of a line are too short to hide it.
Load with_swapped_streams(Load load, const Task& task) {
  auto streams = [&](const Instruction& x) {
    return x.kind == Instruction::store ||
           (x.kind == Instruction::load && !task.is_constant(x.slot));
  };
  const auto count = std::ranges::count_if(task.step.loops[0].code, streams);
  load.epilogue += load.rates.halo_swapped_stream * static_cast<double>(count - 1);
  return load;
}

class Proposer {
 public:
  Proposer(const Task& task, std::shared_ptr<const HaloProblem> problem, const Sizes& sizes)
      : task_(task),
        p_(std::move(problem)),
        sizes_(sizes),
        load_(task, sizes),
        swapped_load_(p_->is_line ? with_swapped_streams(load_, task) : load_) {}

  void propose(const WgmmaTile& tile, Tactics& to) const {
    const HaloProblem& p = *p_;
    const int row_bytes = p.row_bytes();
    const smem::Patch patch = p.patch(tile, row_bytes);
    const int slices = static_cast<int>(ceil_div(p.channel_bytes(), row_bytes));
    const int patches = slices * p.passes();
    if (!patch.is_possible()) return;
    // The blocks that split a tile run the same code, so all slices must be whole.
    if (tile.split > 1 && (patches % tile.split != 0 || p.channel_bytes() % row_bytes != 0)) return;
    for (int depth : depths(p)) {
      const Variant v{{tile, depth}, patch, patches / tile.split};
      const Flow flow{
          .tiles = p.tiles(v, sizes_),
          .steps = v.patches * p.taps_in_pass() / depth,
          .x_bytes = static_cast<double>(patch.fetched_bytes() * depth) / p.taps_in_pass(),
          .filled = static_cast<double>(p.channel_bytes()) / slices / kSliceBytes,
          .has_halo = true,
          .row_bytes = row_bytes};
      WgmmaBlock single = v;
      single.multicast = 1;  // Which `suits` allows only in a matmul.
      if (single.suits(task_, flow.tiles)) add_settings(v, flow, to);
    }
  }

 private:
  void add_settings(Variant v, Flow flow, Tactics& to) const {
    const Step& step = task_.step;
    const bool few = flow.tiles * v.split <= task_.architecture.multiprocessors;
    const bool one_tile_each = v.split > 1 || (few && step.symbols().empty());
    for (int resident : {2, 1}) {
      if (resident > 1 && few) continue;
      if (!choose_stages(v, *p_, v.room(step, resident), one_tile_each)) continue;
      v.resident = resident;
      flow.keeps_weights = v.keeps_weights;
      for (Release release : releases(few)) {
        v.release = release;
        auto tactic = std::make_shared<HaloTactic>(p_, v);
        tactic->estimate = estimate(v.swap ? swapped_load_ : load_, flow, v);
        if (hides_epilogues(v, flow)) tactic->estimate *= load_.rates.halo_large_teams;
        to.push_back(std::move(tactic));
      }
    }
  }

  // Teams that take many large tiles in turn keep the tensor cores busier than `estimate` expects.
  bool hides_epilogues(const Variant& v, const Flow& flow) const {
    constexpr int kManyTiles = 6;  // For each multiprocessor.
    constexpr int kDeep = 9;       // Whole slices in a sum. With fewer, memory sets the pace.
    const bool is_large = v.accumulators() >= 96 && v.mma_columns() >= 128;
    const bool is_deep = flow.row_bytes == kSliceBytes && flow.steps * v.depth >= kDeep;
    // With a stride, a patch takes longer to come than few columns take to multiply.
    const bool is_fed = !p_->is_strided() || v.columns >= 128;
    return v.teams > 1 && is_large && is_deep && is_fed &&
           flow.tiles >= kManyTiles * task_.architecture.multiprocessors;
  }

  const Task& task_;
  std::shared_ptr<const HaloProblem> p_;
  const Sizes& sizes_;
  Load load_, swapped_load_;
};

}  // namespace

Tactics halo_tactics(const Task& task, const Sizes& sizes) {
  if (!HaloProblem::suits(task.step)) return {};
  const auto problem = std::make_shared<const HaloProblem>(task.step);
  const HaloProblem& p = *problem;
  if (is_left_to_im2col(p) || !p.fits(sizes)) return {};
  static const std::vector<WgmmaTile> of_images = all_tiles(false), of_lines = all_tiles(true);
  const Proposer proposer(task, problem, sizes);
  Tactics tactics = march_tactics(task, problem, sizes);
  for (const WgmmaTile& tile : p.is_line ? of_lines : of_images) proposer.propose(tile, tactics);
  return tactics;
}

}  // namespace kiln::cuda
