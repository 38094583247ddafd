// The tactics of kernels/wgmma_flash.cuh.
#include "cuda/codegen/attention.h"
#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {
namespace {

struct Variant {
  int groups, keys;
  Release release = kAfterWait;
};

bool fits(const Step& step, const Sizes& sizes) {
  return std::ranges::all_of(std::array{Role::key, Role::value}, [&](Role role) {
    const TensorView view = image_view(step.operand(role), sizes);
    return view.is_valid() && !view.repeats();
  });
}

class WgmmaFlashTactic : public Tactic {
 public:
  WgmmaFlashTactic(const Task& task, Variant v, const Sizes& sizes)
      : v_(v),
        problem_(task.step),
        layout_{problem_.head, 64 * v.groups, v.keys, 0},
        trims_(problem_.is_worth_trimming(sizes)) {
    const Attention& p = problem_;
    const int64_t keys = sizes(p.keys), processors = task.architecture.multiprocessors;
    const int stage_bytes = layout_.stage_bytes();
    const int registers =
        static_cast<int>(round_up(26 + (p.head + v.keys) * 3 / 4 + p.mask_registers(v.keys, 1), 8));
    const int room = task.architecture.shared_bytes;
    resident_ = std::min(std::min(512 / registers, 4) / v.groups, room / (2 * stage_bytes + 1024));
    if (resident_ == 0 || registers > 250) return;
    const int64_t most = p.keys.constant() ? ceil_div(keys, v.keys) + 1 : 4;
    layout_.stages = static_cast<int>(
        std::min<int64_t>({(room / resident_ - 1024) / stage_bytes, most, v.groups + 2}));
    blocks_ = p.problems() * ceil_div(p.rows(), Expr(64 * v.groups));
    family = "flash";
    code =
        fmt::format("flash wgmma {}x64 rows, {} keys{}", v.groups, v.keys, trims_ ? ", trims" : "");
    name = fmt::format("{}; release {}", code, int{v.release});

    // In cycles, for one step of one warpgroup: of the multiprocessor's time, and of its own.
    const double seen = static_cast<double>(task.step.causal ? (keys + v.keys) / 2 : keys);
    const double steps = std::ceil(seen / v.keys), masking = p.has_mask && !p.mask_by_key ? 3 : 0;
    const double issue = v.keys * (std::max(p.head / 16.0, 4.0) + 1.5 + masking) + 200;
    const auto waves = static_cast<double>(ceil_div(sizes(blocks_), processors));
    const double busy = waves * v.groups * (steps * issue + 200);
    const double chain = std::ceil(waves / resident_) * (steps * (1.3 * issue + 100) + 1800);
    estimate = 1.2 + std::hypot(busy, 0.7 * chain) / 1700 + 0.01 * int{v.release};
  }

  bool is_possible() const { return layout_.stages > 0; }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    problem_.write(out, trims_);
    out.uses(blocks_);
    out.line("constexpr int GROUPS = {}, KEYS = {}, STAGES = {}, RESIDENT = {};", v_.groups,
             v_.keys, layout_.stages, resident_);
    const DType dtype = task.step.operand(Role::query).dtype;
    write_wgmma(out, "score", dtype, v_.keys, {.a_in_registers = true});
    write_wgmma(out, "weigh", dtype, problem_.head, {.a_in_registers = true, .transposes_b = true});
    return {out.finish("hopper.cuh", "wgmma_flash.cuh", 128 * v_.groups, layout_.bytes(), 2)};
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    return fits(task.step, sizes);
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    Launch launch(kernels[0], sizes, sizes(blocks_), layout_.bytes());
    launch.control.release = v_.release;
    for (Role role : {Role::key, Role::value})
      launch.maps.push_back(
          image_view(task.step.operand(role), sizes).tiled(sizes, {v_.keys, 1, 1}));
    return {launch};
  }

 private:
  Variant v_;
  Attention problem_;
  smem::WgmmaFlash layout_;
  bool trims_;
  int resident_ = 0;
  Expr blocks_;
};

}  // namespace

Tactics wgmma_flash_tactics(const Task& task, const Sizes& sizes) {
  if (!task.architecture.has_wgmma || !fits(task.step, sizes)) return {};
  constexpr Variant kVariants[] = {{1, 128}, {2, 128}, {3, 128}, {1, 96}, {3, 96}, {1, 80},
                                   {1, 64},  {2, 64},  {3, 64},  {1, 32}, {2, 32}};
  Tactics tactics;
  for (Variant v : kVariants) {
    for (Release release : {kAtEntry, kAfterWait}) {
      v.release = release;
      auto tactic = std::make_shared<WgmmaFlashTactic>(task, v, sizes);
      if (tactic->is_possible()) tactics.push_back(std::move(tactic));
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
