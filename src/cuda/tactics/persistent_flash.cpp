// The tactics of kernels/persistent_flash.cuh.
#include "cuda/codegen/attention.h"
#include "cuda/families.h"
#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {
namespace {

constexpr int kLeastSlots = 4, kMostSlots = 8;
constexpr int kLeastShare = 4;  // Fewer steps are not worth storing their result.

struct Variant {
  int groups, keys;  // Warpgroups of 64 rows each, and keys in a step.
  bool holds_queries = false;
  int multicast = 1;
  bool shares_tail = false;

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
      : v_(v),
        problem_(task.step, false),
        layout_{problem_.columns(),  v.rows(), v.keys, kMostSlots, problem_.wants_wgmma_totals(),
                problem_.parts() > 1} {
    while (layout_.slots > 0 && layout_.bytes() > task.architecture.shared_bytes) layout_.slots--;
    tiles_ = problem_.problems() * ceil_div(problem_.queries, Expr(v.rows() * v.multicast));
    family = "flash";
    rivals_libraries = true;
    name = fmt::format("flash persistent {}x64 rows, {} keys{}{}{}; {} slots", v.groups, v.keys,
                       v.holds_queries ? ", holds queries" : "", v.multicast > 1 ? ", twins" : "",
                       v.shares_tail ? ", shares tail" : "", layout_.slots);
    estimate = microseconds(task, sizes);
  }

  bool is_possible() const {
    const int head = problem_.columns();
    const int registers = 24 + 4 * layout_.has_ones + head / 2 + (v_.holds_queries ? head / 4 : 0) +
                          v_.keys * 3 / 4 + problem_.mask_registers(v_.keys, 1);
    return layout_.slots >= kLeastSlots && registers <= (v_.groups == 2 ? 240 : 160);
  }

  std::vector<Kernel> generate(const Task& task, bool wide) const override {
    Source out = begin_source(task, wide);
    out.line("constexpr int SLOTS = {};", layout_.slots);
    out.line("constexpr bool HOLDS_QUERIES = {};", v_.holds_queries);
    out.size_function("heads_per_key", Attention(task.step).group);
    problem_.write_wgmmas(out, v_.keys, v_.holds_queries, layout_.has_ones);
    std::vector kernels{out.finish("hopper.cuh", "persistent_flash.cuh", 128 * (v_.groups + 1),
                                   layout_.bytes(), 3)};
    if (v_.shares_tail)
      kernels.push_back(
          begin_source(task, wide).finish("functions.cuh", "flash_tail.cuh", 128 * v_.groups));
    return kernels;
  }

  // There are at most as many pieces as tiles in the tail and clusters. See Partial.
  int64_t scratch_bytes(const Task& task, const Sizes& sizes) const override {
    const int64_t pieces = tail(task, sizes) ? tail(task, sizes) + clusters(task, sizes) : 0;
    return pieces * cluster() * v_.rows() * (problem_.columns() + 8) * 4;
  }

  bool accepts(const Task& task, const Sizes& sizes) const override {
    return fits(task.step, sizes);
  }

  std::vector<Launch> launches(const Task& task, std::span<const Kernel> kernels,
                               const Sizes& sizes) const override {
    Launch launch(kernels[0], sizes, clusters(task, sizes) * cluster(), layout_.bytes());
    launch.cluster = cluster();
    launch.control.release = kAfterWait;
    for (Role role : {Role::key, Role::value, Role::query}) {
      const int rows = role == Role::query ? v_.rows() : v_.keys / v_.multicast;
      launch.maps.push_back(image_view(task.step.operand(role), sizes).tiled(sizes, {rows, 1, 1}));
    }
    if (tail(task, sizes) == 0) return {launch};
    return {launch, Launch(kernels[1], sizes, launch.blocks)};
  }

 private:
  int cluster() const { return v_.multicast * problem_.parts(); }
  int64_t clusters(const Task& task, const Sizes& sizes) const {
    const int64_t all = std::max(task.architecture.multiprocessors / cluster(), 1);
    return v_.shares_tail ? all : std::min(all, sizes(tiles_));
  }
  // The tiles that the clusters share.
  int64_t tail(const Task& task, const Sizes& sizes) const {
    return v_.shares_tail ? sizes(tiles_) % clusters(task, sizes) : 0;
  }

  // Defines what kernels/flash_schedule.cuh asks for.
  Source begin_source(const Task& task, bool wide) const {
    Source out(task, wide);
    problem_.write(out, false, layout_.has_ones);
    out.uses(tiles_ * cluster());
    out.uses(problem_.queries + v_.rows() * v_.multicast);
    out.line("constexpr int GROUPS = {}, KEYS = {}, MULTICAST = {}, LEAST_SHARE = {};", v_.groups,
             v_.keys, v_.multicast, kLeastShare);
    out.line("constexpr bool SHARES_TAIL = {};", v_.shares_tail);
    Attention::write_partials(out, v_.shares_tail);
    return out;
  }

  double microseconds(const Task& task, const Sizes& sizes) const {
    const Rates& r = task.architecture.rates;
    const Attention& p = problem_;
    // In cycles. The first five are for one key.
    const double multiplying =
        (p.columns() * r.persistent_flash_element + r.persistent_flash_key / v_.groups) *
        (v_.multicast > 1 ? r.persistent_flash_twins : 1);
    const double softmax = r.persistent_flash_softmax + r.persistent_flash_latency / v_.groups;
    const double masking = p.reads_mask_by_row() ? r.wgmma_flash_mask : 0;
    const double swapping = p.parts() > 1 ? r.persistent_flash_swap : 0;
    const double key = std::max(multiplying, softmax) + masking + swapping;
    auto tile = [&](int64_t keys) {
      const auto steps = static_cast<double>(ceil_div(keys, v_.keys));
      return steps * (v_.groups * v_.keys * key + r.persistent_flash_step) +
             v_.groups * r.persistent_flash_tile;
    };
    const int64_t keys = sizes(p.keys), seen = task.step.causal ? (keys + v_.rows()) / 2 : keys;
    const int64_t all = clusters(task, sizes), shared = tail(task, sizes);
    // Tiles of uneven lengths fill up the last round.
    const double even = static_cast<double>(sizes(tiles_) - shared) / static_cast<double>(all);
    const double rounds = task.step.causal && even > 2 ? even : std::ceil(even);
    if (shared == 0) {
      return r.persistent_flash_launch + std::max(rounds * tile(seen), tile(keys)) / r.clock +
             kTieBreak * v_.shares_tail;
    }
    const int64_t share = std::max<int64_t>(ceil_div(shared * keys, all), kLeastShare * v_.keys);
    const double joining = r.persistent_flash_partial * v_.rows() * p.columns();
    return r.persistent_flash_launch + r.persistent_flash_join +
           (rounds * tile(keys) + tile(std::min(share, keys)) + joining) / r.clock;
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
  const bool is_large = Attention(step).parts() > 1;
  for (Variant v : kVariants) {
    for (v.multicast = 1; v.multicast <= (is_uneven || is_large ? 1 : 2); v.multicast++) {
      for (bool shares_tail : {false, true}) {
        if (shares_tail && is_uneven) continue;
        v.shares_tail = shares_tail;
        auto tactic = std::make_shared<PersistentFlashTactic>(task, v, sizes);
        if (tactic->is_possible()) tactics.push_back(std::move(tactic));
      }
    }
  }
  return tactics;
}

}  // namespace kiln::cuda
