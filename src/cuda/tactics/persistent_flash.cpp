// The tactics of kernels/persistent_flash.cuh.
#include "cuda/codegen/attention.h"
#include "cuda/families.h"
#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {
namespace {

constexpr int kLeastSlots = 4, kMostSlots = 8;

struct Variant {
  int groups, keys;  // Warpgroups of 64 rows each, and keys in a step.
  bool holds_queries = false;
  int multicast = 1;

  int rows() const { return 64 * groups; }
};

// The order breaks ties between equal estimates.
constexpr Variant kVariants[] = {
    {.groups = 2, .keys = 128, .holds_queries = true},
    {.groups = 2, .keys = 192},
    {.groups = 2, .keys = 80},
    {.groups = 2, .keys = 64},
    {.groups = 3, .keys = 128},
    {.groups = 3, .keys = 80},
};

bool fits(const Step& step, const Sizes& sizes) {
  const Shape& q = step.operand(Role::query).shape;
  return Attention::can_map(step, {Role::query, Role::key, Role::value}, sizes) &&
         sizes(q[0] * q[1] * ceil_div(q[2], Expr(64))) < int64_t{1} << 30;
}

class PersistentFlashTactic : public Tactic {
 public:
  PersistentFlashTactic(const Task& task, Variant v, const Sizes& sizes)
      : v_(v), problem_(task.step, false), layout_{problem_.head, v.rows(), v.keys, kMostSlots} {
    while (layout_.slots > 0 && layout_.bytes() > task.architecture.shared_bytes) layout_.slots--;
    tiles_ = problem_.problems() * ceil_div(problem_.queries, Expr(v.rows() * v.multicast));
    family = "flash";
    rivals_libraries = true;
    name = fmt::format("flash persistent {}x64 rows, {} keys{}{}; {} slots", v.groups, v.keys,
                       v.holds_queries ? ", holds queries" : "", v.multicast > 1 ? ", twins" : "",
                       layout_.slots);
    estimate = microseconds(task, sizes);
  }

  bool is_possible() const {
    const int head = problem_.head;
    const int registers = 24 + head / 2 + (v_.holds_queries ? head / 4 : 0) + v_.keys * 3 / 4 +
                          problem_.mask_registers(v_.keys, 1);
    return layout_.slots >= kLeastSlots && registers <= (v_.groups == 2 ? 240 : 160);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out(task, wide);
    problem_.write(out, false);
    out.uses(tiles_ * v_.multicast);
    out.uses(problem_.queries + v_.rows() * v_.multicast);
    out.line("constexpr int GROUPS = {}, KEYS = {}, SLOTS = {}, MULTICAST = {};", v_.groups,
             v_.keys, layout_.slots, v_.multicast);
    out.line("constexpr bool HOLDS_QUERIES = {};", v_.holds_queries);
    out.size_function("heads_per_key", Attention(task.step).group);
    const DType dtype = task.step.dtype;
    write_wgmma(out, "score", dtype, v_.keys, {.a_in_registers = v_.holds_queries});
    write_wgmma(out, "weigh", dtype, problem_.head, {.a_in_registers = true, .transposes_b = true});
    return {out.finish("hopper.cuh", "persistent_flash.cuh", 128 * (v_.groups + 1), layout_.bytes(),
                       3)};
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    return fits(task.step, sizes);
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    Launch launch(kernels[0], sizes, clusters(task, sizes) * v_.multicast, layout_.bytes());
    launch.cluster = v_.multicast;
    launch.control.release = kAfterWait;
    for (Role role : {Role::key, Role::value, Role::query}) {
      const int rows = role == Role::query ? v_.rows() : v_.keys / v_.multicast;
      launch.maps.push_back(image_view(task.step.operand(role), sizes).tiled(sizes, {rows, 1, 1}));
    }
    return {launch};
  }

 private:
  int64_t clusters(const Task& task, const Sizes& sizes) const {
    return std::clamp<int64_t>(task.architecture.multiprocessors / v_.multicast, 1, sizes(tiles_));
  }

  double microseconds(const Task& task, const Sizes& sizes) const {
    const Rates& r = task.architecture.rates;
    const Attention& p = problem_;
    const auto rounds = static_cast<double>(ceil_div(sizes(tiles_), clusters(task, sizes)));

    // In cycles. The first four are for one key.
    const double multiplying = (p.head * r.persistent_flash_element + r.persistent_flash_key) *
                               (v_.multicast > 1 ? r.persistent_flash_twins : 1);
    const double softmax = r.persistent_flash_softmax + r.persistent_flash_latency / v_.groups;
    const double masking = p.reads_mask_by_row() ? r.wgmma_flash_mask : 0;
    const double key = std::max(multiplying, softmax) + masking;
    auto tile = [&](int64_t keys) {
      const auto steps = static_cast<double>(ceil_div(keys, v_.keys));
      return v_.groups *
             (steps * (v_.keys * key + r.persistent_flash_step) + r.persistent_flash_tile);
    };
    const int64_t keys = sizes(p.keys), seen = task.step.causal ? (keys + v_.rows()) / 2 : keys;
    return r.persistent_flash_launch + std::max(rounds * tile(seen), tile(keys)) / r.clock;
  }

  Variant v_;
  Attention problem_;
  smem::PersistentFlash layout_;
  Expr tiles_;  // Each is for one cluster.
};

}  // namespace

Tactics persistent_flash_tactics(const Task& task, const Sizes& sizes) {
  const Step& step = task.step;
  if (!task.architecture.has_wgmma || !fits(step, sizes)) return {};
  const bool is_uneven = step.causal || step.operand(Role::spans);
  Tactics tactics;
  for (Variant v : kVariants) {
    for (v.multicast = 1; v.multicast <= (is_uneven ? 1 : 2); v.multicast++) {
      auto tactic = std::make_shared<PersistentFlashTactic>(task, v, sizes);
      if (tactic->is_possible()) tactics.push_back(std::move(tactic));
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
