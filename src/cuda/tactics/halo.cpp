// The tactics of kernels/halo.cuh.
#include "cuda/codegen/channel_map.h"
#include "cuda/families.h"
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

// A run of a loop and a convolution, as one convolution of the loop's source.
struct Mapping {
  Step conv;
  ChannelMap map;
};

void write_mapping(Source& out, const Mapping& mapping) {
  const Shape& image = mapping.conv.operand(Role::x).shape;
  out.size_function("x_images", image[0]);
  out.size_function("x_planes", image.size() == 5 ? image[1] : 1);
  out.size_function("x_height", image.end()[-3]);
  out.size_function("x_width", image.end()[-2]);
  write_channel_map(out, "map_of", mapping.map, 8);
}

class HaloTactic : public Tactic {
 public:
  // `mapping` is null unless the tactic is for a run.
  HaloTactic(const std::shared_ptr<const HaloProblem>& problem,
             const std::shared_ptr<const Mapping>& mapping, const Variant& v)
      : p_(problem), mapping_(mapping), v_(v) {
    family = "wgmma";
    rivals_libraries = true;
    is_easy_to_rank = problem->is_volume;  // Its long sums take nearly all of the time.
    parts_served = mapping ? 2 : 0;
    const int row = v.patch.row_bytes;
    code = fmt::format("wgmma {}halo {}{} depth {}, {} ahead{}", mapping ? "mapping " : "", v.name(),
                       row < kSliceBytes ? fmt::format(" {}B", row) : "", v.depth, v.x_stages,
                       v.keeps_weights ? ", keeps weights" : "");
    name = code + v.settings();
    WgmmaTile single = v;
    single.multicast = 1;
    likeness = fmt::format("halo {} {}", single.name(), v.has_helpers);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Task own = of_convolution(task);
    Source out(own, wide);
    out.line("#define MAPS {}", mapping_ ? 1 : 0);
    if (mapping_) write_mapping(out, *mapping_);
    v_.write(out);
    p_->write(out, v_.operands());
    out.line("constexpr int PATCHES = {};", v_.patches);
    out.line("constexpr bool KEEPS_WEIGHTS = {};", v_.keeps_weights);
    return {v_.finish(out, "halo.cuh", v_.operands().bytes(kMaxStages), 2)};
  }

  bool accepts(const Task&, const Sizes& sizes) const override { return p_->fits(sizes); }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const HaloProblem& p = *p_;
    Launch launch = v_.launch(of_convolution(task), kernels[0], sizes, p.tiles(v_, sizes),
                              v_.operands().bytes(v_.stages),
                              v_.keeps_weights ? p.period(v_, sizes) : v_.multicast);
    launch.maps =
        p.maps(sizes, v_.patch, v_.columns / v_.multicast, v_.multicast > 1 ? 1 : v_.depth);
    launch.can_reverse = true;
    return {launch};
  }

 private:
  Task of_convolution(const Task& task) const {
    return {mapping_ ? mapping_->conv : task.step, task.roles, task.architecture, task.library_dirs};
  }

  std::shared_ptr<const HaloProblem> p_;
  std::shared_ptr<const Mapping> mapping_;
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
  add(tile_of(128, 256).swapped().cooperative());
  for (int n : {16, 32, 64, 80, 96, 128}) add(tile_of(256, n).cooperative());
  for (int n : {16, 32, 48, 64, 96, 128, 160}) add(tile_of(128, n).ping_pong());
  for (int n : {8, 16, 32, 48, 64}) add(tile_of(256, n).ping_pong());
  for (const WgmmaTile& tile : std::vector(tiles))
    if (tile.accumulators() >= 96 && tile.groups * tile.teams == 2) add(tile.multicasting());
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
  const int least_x = std::min(most_x, v.has_helpers && (v.rows < 256 || std::getenv("KILN_X_3")) ? 3 : 2);
  const int fit = std::min((room - least_x * x_bytes) / weight_bytes, kMaxStages - 4);
  v.keeps_weights = fit >= steps;
  v.stages = std::min(fit, steps);
  const int barriers = (kMaxStages - v.stages) / (v.has_helpers ? 2 : 1);
  v.x_stages = std::min({(room - v.stages * weight_bytes) / x_bytes, most_x, barriers});
  if (v.multicast > 1 && v.keeps_weights) return false;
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

// A swapped tile's epilogue touches 32 bytes of each row at a time. That makes each tensor beyond
// the first slow, and the sums of a line are too short to hide it.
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
  Proposer(const Task& task, std::shared_ptr<const HaloProblem> problem, const Sizes& sizes,
           std::shared_ptr<const Mapping> mapping = nullptr)
      : task_(task),
        p_(std::move(problem)),
        mapping_(std::move(mapping)),
        sizes_(sizes),
        load_(task, sizes),
        swapped_load_(p_->is_line ? with_swapped_streams(load_, task) : load_) {}

  Tactics propose_all() const {
    static const std::vector<WgmmaTile> of_images = all_tiles(false), of_lines = all_tiles(true);
    Tactics tactics;
    for (WgmmaTile tile : p_->is_line ? of_lines : of_images) {
      tile.has_helpers = mapping_ != nullptr;
      if (!tile.has_helpers || tile.groups * tile.teams == 2) propose(tile, tactics);
    }
    return tactics;
  }

 private:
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
        auto tactic = std::make_shared<HaloTactic>(p_, mapping_, v);
        tactic->estimate = estimate(v.swap ? swapped_load_ : load_, flow, v);
        if (mapping_) tactic->estimate = with_mapping(tactic->estimate, v, flow);
        to.push_back(std::move(tactic));
      }
    }
  }

  // The tensor cores wait for the first patch to be mapped, and for the others if that is slower.
  double with_mapping(double microseconds, const Variant& v, const Flow& flow) const {
    constexpr double kMappingThreads = 224;
    const double elements = static_cast<double>(v.patch.fetched_bytes()) / byte_size(p_->operand);
    const double one =
        (600 + elements / kMappingThreads * cycles_of(mapping_->map)) / load_.rates.wgmma_clock;
    const double all =
        one * v.patches * std::ceil(static_cast<double>(flow.tiles * v.split) / load_.processors);
    return one + std::pow(std::pow(microseconds, 4) + std::pow(all, 4), 0.25);
  }

  const Task& task_;
  std::shared_ptr<const HaloProblem> p_;
  std::shared_ptr<const Mapping> mapping_;
  const Sizes& sizes_;
  Load load_, swapped_load_;
};

}  // namespace

Tactics halo_tactics(const Task& task, const Sizes& sizes) {
  if (!HaloProblem::suits(task.step)) return {};
  const auto problem = std::make_shared<const HaloProblem>(task.step);
  const HaloProblem& p = *problem;
  if (is_left_to_im2col(p) || !p.fits(sizes)) return {};
  return joined(march_tactics(task, problem, sizes), Proposer(task, problem, sizes).propose_all());
}

Tactics mapping_halo_tactics(const Task& run, const Sizes& sizes) {
  std::optional<MappedImage> found = match_mapped_image(run.step.parts);
  if (!found || !run.architecture.has_wgmma) return {};
  const auto mapping = std::make_shared<Mapping>(Mapping{run.step.parts[1], std::move(found->map)});
  Step& conv = mapping->conv;
  conv.set_operand(Role::x, found->source);
  const Task task{conv, run.roles, run.architecture, run.library_dirs};
  // To sum again without gaps, the epilogue would read the image in memory.
  if (conv.gaps || conv.window.groups > 1 || found->source.shape.back() % 8 != 0 ||
      !suits_wgmma(task) || !HaloProblem::suits(conv))
    return {};
  const auto problem = std::make_shared<const HaloProblem>(conv);
  if (is_left_to_im2col(*problem) || !problem->fits(sizes)) return {};
  return Proposer(task, problem, sizes, mapping).propose_all();
}

}  // namespace kiln::cuda
