// The tactics of kernels/halo.cuh.
#include "cuda/tactics/wgmma_cost.h"

namespace kiln::cuda {
namespace {

struct Variant : WgmmaBlock {
  int x_stages = 0;
  bool keeps_weights = false;
};

struct Problem : Contraction {
  explicit Problem(const Step& step)
      : Contraction(step),
        step(step),
        x(step.operand(Role::x)),
        w(step.operand(Role::w)),
        channels(static_cast<int>(w.shape[3].hint())),
        taps_x(static_cast<int>(w.shape[2].hint())),
        taps(taps_x * static_cast<int>(w.shape[1].hint())),
        slice(kSliceBytes / byte_size(operand)),
        slices(static_cast<int>(ceil_div(channels, slice))) {}

  // How many pixels more than a tile's own its windows reach, along y or x.
  int64_t halo(int axis) const {
    return (w.shape[axis + 1].hint() - 1) * step.window.dilation[axis];
  }
  smem::Halo operands(const Variant& v) const {
    return {v.rows,
            v.columns,
            v.depth,
            v.x_stages,
            static_cast<int>(halo(0)),
            static_cast<int>(halo(1))};
  }
  int64_t period(const WgmmaTile& t, const Sizes& sizes) const {
    return sizes(batches) * ceil_div(sizes(columns), t.columns);
  }
  int64_t tiles(const WgmmaTile& t, const Sizes& sizes) const {
    const Ints shape = sizes(step.shape);
    return shape[0] * ceil_div(shape[1], t.rows / 8) * ceil_div(shape[2], 8) * period(t, sizes);
  }
  TensorView weights(const Sizes& sizes) const {
    const int64_t row = sizes(w.strides[0]);
    return {w,
            {{{channels, 1},
              {sizes(columns), row},
              {taps, channels},
              {sizes(batches), row * sizes(columns)}}}};
  }
  bool fits(const Sizes& sizes) const {
    const TensorView image = image_view(x, sizes);
    return image.is_valid() && !image.repeats() && weights(sizes).is_valid() &&
           !weights(sizes).repeats() && sizes(batches * rows) < int64_t{1} << 27;
  }

  const Step& step;
  const Operand &x, &w;
  int channels, taps_x, taps, slice, slices;
};

class HaloTactic : public Tactic {
 public:
  HaloTactic(const std::shared_ptr<const Problem>& problem, const Variant& v) : p_(problem), v_(v) {
    family = "wgmma";
    rivals_libraries = true;
    code = fmt::format("wgmma halo {} depth {}, {} ahead{}", v.name(), v.depth, v.x_stages,
                       v.keeps_weights ? ", keeps weights" : "");
    name = code + v.settings();
    likeness = "halo " + v.name();
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    const Problem& p = *p_;
    Source out(task, wide);
    v_.write(out);
    write_window(out);
    out.line("constexpr int SLICES = {}, X_STAGES = {}, DEPTH = {};", p.slices / v_.split,
             v_.x_stages, v_.depth);
    out.line("constexpr bool KEEPS_WEIGHTS = {};", v_.keeps_weights);
    return {v_.finish(out, "halo.cuh", p.operands(v_).bytes(kMaxStages), 2)};
  }

  bool accepts(const Task&, const Sizes& sizes) const override { return p_->fits(sizes); }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    const Problem& p = *p_;
    const smem::Halo operands = p.operands(v_);
    Launch launch =
        v_.launch(task, kernels[0], sizes, p.tiles(v_, sizes), operands.bytes(v_.stages),
                  v_.keeps_weights ? p.period(v_, sizes) : 1);
    launch.maps = {image_view(p.x, sizes).tiled(sizes, {operands.width(), operands.height(), 1}),
                   p.weights(sizes).tiled(sizes, {v_.columns, v_.depth, 1})};
    return {launch};
  }

 private:
  std::shared_ptr<const Problem> p_;
  Variant v_;
};

// A tile is 8 pixels wide, so its rows are 8 for each line. The order breaks ties.
std::vector<WgmmaTile> all_tiles() {
  std::vector<WgmmaTile> tiles;
  auto add = [&](const WgmmaTile& tile) { tiles.push_back(tile); };
  for (int m : {112, 128, 160, 192, 224, 256}) {
    add(tile_of(m, 64).swapped().ping_pong());
    add(tile_of(m, 128).swapped().cooperative());
  }
  for (int n : {128, 160, 192, 256}) {
    add(tile_of(128, n).cooperative());
    add(tile_of(64, n));
  }
  for (int n : {16, 32, 64, 80, 96, 128}) add(tile_of(256, n).cooperative());
  for (int n : {16, 32, 48, 64, 96, 128, 160}) add(tile_of(128, n).ping_pong());
  for (int n : {8, 16, 32, 48, 64}) add(tile_of(256, n).ping_pong());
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

// Shares out `room` bytes. All the weights stay if they can.
bool choose_stages(Variant& v, const Problem& p, int room, bool one_tile_each) {
  const int x_bytes = p.operands(v).x_bytes(), weight_bytes = p.operands(v).weight_bytes();
  const int slices = p.slices / v.split, steps = slices * p.taps / v.depth;
  const int most_x = one_tile_each ? slices : 4, least_x = std::min(most_x, 2);
  const int fit = std::min((room - least_x * x_bytes) / weight_bytes, kMaxStages - 4);
  v.keeps_weights = fit >= steps;
  v.stages = std::min(fit, steps);
  v.x_stages = std::min({(room - v.stages * weight_bytes) / x_bytes, most_x, 4});
  // Taps go singly only where whole lines of them leave too few stages.
  if (v.depth == 1 && p.taps_x > 1) return v.stages >= 4 && v.stages < 4 * p.taps_x;
  return v.keeps_weights || v.stages >= 3;
}

}  // namespace

Tactics halo_tactics(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  if (step.op != Op::conv || promotes(step) || step.window.stride != Ints{1, 1} ||
      !has_plain_filter(step.operand(Role::w)))
    return {};
  const auto problem = std::make_shared<const Problem>(step);
  const Problem& p = *problem;
  const int instruction = p.slice / 4;  // Its depth, which must not reach into the next group.
  if (p.taps == 1 || std::max(p.halo(0), p.halo(1)) > 32 || !p.fits(sizes) ||
      (step.window.groups > 1 && p.channels % instruction != 0))
    return {};
  const Load load(task, sizes);
  static const std::vector<WgmmaTile> tiles = all_tiles();
  Tactics tactics;
  for (const WgmmaTile& tile : tiles) {
    if (tile.split > 1 && p.channels % (tile.split * p.slice) != 0) continue;
    for (int depth : std::set<int>{1, p.taps_x}) {
      Variant v{{tile, depth}};
      Flow flow{
          .tiles = p.tiles(v, sizes),
          .steps = p.slices / v.split * p.taps / depth,
          .x_bytes = static_cast<double>(p.operands(v).box_bytes() * depth) / p.taps,
          .filled = static_cast<double>(round_up(p.channels, instruction)) / p.slices / p.slice,
          .has_halo = true};
      if (!v.suits(task, flow.tiles)) continue;
      const bool few = flow.tiles * v.split <= task.architecture.multiprocessors;
      const bool one_tile_each = v.split > 1 || (few && step.symbols().empty());
      for (int resident : {2, 1}) {
        if (resident > 1 && few) continue;
        if (!choose_stages(v, p, v.room(step, resident), one_tile_each)) continue;
        v.resident = resident;
        flow.keeps_weights = v.keeps_weights;
        for (Release release : releases(few)) {
          v.release = release;
          auto tactic = std::make_shared<HaloTactic>(problem, v);
          tactic->estimate = estimate(load, flow, v);
          tactics.push_back(std::move(tactic));
        }
      }
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
