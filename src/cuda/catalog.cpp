#include "cuda/catalog.h"

#include "base/parallel.h"
#include "cuda/families.h"
#include "plan/runs.h"

namespace kiln::cuda {
namespace {

// How much less a choice is trusted for each unit of `distance` from the sizes it was made for.
constexpr double kDoubt = 0.04;

Task::SlotRole role_of(const Buffer& buffer, bool has_constants) {
  if (buffer.storage == Storage::input || buffer.storage == Storage::output) return Task::kMoving;
  return has_constants && buffer.is_constant() ? Task::kConstant : Task::kTemporary;
}

double distance(const Kind& kind, const Sizes& a, const Sizes& b) {
  auto ratio = [&](Expr e) {
    auto size = [&](const Sizes& s) { return std::max(static_cast<double>(s(e)), 1.0); };
    return std::abs(std::log(size(a) / size(b)));
  };
  double sum = ratio(kind.task.step.work());
  for (Expr symbol : kind.symbols) sum += 0.25 * ratio(symbol);
  return sum;
}

// False if the tactic's library is missing or declines these sizes. That is an error if the tactic
// was asked for.
bool is_planned(const Toolkit& toolkit, const Built& built, const Task& task, const Sizes& sizes) {
  if (!built.tactic->is_vendor || !toolkit.device) return true;
  try {
    built.tactic->launches(task, built.kernels, sizes);
    return true;
  } catch (const Error& error) {
    if (dynamic_cast<const InternalError*>(&error) || toolkit.prefers(*built.tactic)) throw;
    return false;
  }
}

}  // namespace

bool Built::serves(const Task& task, const Sizes& sizes) const {
  return tactic->accepts(task, sizes) &&
         std::ranges::all_of(kernels, [&](const Kernel& k) { return k.fits(sizes); });
}

bool Toolkit::prefers(const Tactic& tactic) const {
  return std::ranges::any_of(
      preferred, [&](const std::string& name) { return tactic.name.starts_with(name); });
}

bool Toolkit::overlaps_kernels() const {
  return architecture.has_dependent_launch() && driver().has_dependent_launch();
}

void Toolkit::load(Kernel& kernel, const std::string& image) const {
  if (device) {
    // A stand-in holds no more blocks on a multiprocessor than the described GPU would.
    const int room = 100 * architecture.shared_bytes / device->hardware().shared_bytes;
    kernel.function = device->function(image, kernel.shared_limit, kernel.prefers_l1, room);
  } else {
    kernel.image = image;
  }
}

bool has_same_sizes(const Kind& kind, const Sizes& a, const Sizes& b) {
  return std::ranges::all_of(kind.symbols, [&](Expr s) { return a(s) == b(s); });
}

bool has_choice(const Kind& kind, const Sizes& sizes) {
  return std::ranges::any_of(
      kind.choices, [&](const Kind::Choice& c) { return has_same_sizes(kind, c.sizes, sizes); });
}

bool has_work_in_all_parts(const Kind& run, const Sizes& sizes) {
  return std::ranges::all_of(run.task.step.parts,
                             [&](const Step& part) { return sizes(part.work()) > 0; });
}

Catalog::Catalog(const Toolkit& toolkit, std::span<const Step> steps,
                 std::span<const Buffer> buffers, bool has_constants)
    : toolkit_(toolkit) {
  const auto families = mapped(kFamilies, [](const NamedFamily& f) { return std::string(f.name); });
  for (const std::string& name : toolkit.preferred) {
    if (!contains(families, name.substr(0, name.find(' '))))
      fail<InputError>("the tactic '{}' is of no family. There are {}", name,
                       fmt::join(families, ", "));
  }
  std::unordered_map<std::string, Kind*> by_key;
  std::vector<bool> is_prepared(buffers.size());  // By the first steps of a call.
  auto kind_for = [&](const Step& step, int position) {
    const auto roles = mapped(step.slots, [&](Access a) {
      if (step.prepares && a.writes) is_prepared[a.buffer] = true;
      if (!step.prepares && is_prepared[a.buffer]) return Task::kConstant;
      return role_of(buffers[a.buffer], has_constants);
    });
    const Task task{step, roles, toolkit.architecture, toolkit.library_dirs};
    Kind*& known = by_key[task.key()];
    if (!known) known = &kinds_.emplace_back(Kind{task, {}, step.symbols()});
    known->steps.push_back(position);
    return known;
  };
  for (int i = 0; i < steps.size(); i++) {
    kind_of_.push_back(steps[i].op == Op::read ? nullptr : kind_for(steps[i], i));
    const std::span<const Step> run = run_at(steps, i);
    kind_of_run_.push_back(run.empty() ? nullptr
                                       : kind_for(runs_.emplace_back(as_one_step(run)), i));
  }
}

Tactics Catalog::shortlist(const Kind& kind, const Sizes& sizes, int kernels) const {
  Tactics all = propose_tactics(kind.task, sizes);
  auto is_preferred = [&](const auto& tactic) { return toolkit_.prefers(*tactic); };
  if (toolkit_.architecture.stand_in)
    std::erase_if(all, [&](const auto& each) { return each->is_vendor && !is_preferred(each); });
  // A whole name means that tactic alone, though others' names may begin with it.
  auto is_named = [&](const auto& tactic) { return contains(toolkit_.preferred, tactic->name); };
  if (std::ranges::any_of(all, is_named)) std::erase_if(all, std::not_fn(is_named));
  if (std::ranges::any_of(all, is_preferred)) std::erase_if(all, std::not_fn(is_preferred));
  // Tactics that are asked for may be those of a run's steps, so it stays apart unless one is its
  // own.
  if (!kind.task.step.parts.empty() && !toolkit_.preferred.empty() && !is_preferred(all[0]))
    all.resize(1);
  ensure(!all.empty(), "there is no tactic for\n{}", kind.task.step.text());
  return best_tactics(std::move(all), kernels, toolkit_.architecture);
}

std::vector<const Built*> Catalog::build(std::span<const Order> orders) {
  std::vector<const Built*> result(orders.size());
  std::vector<std::optional<Built>> fresh(orders.size());
  parallel_for(std::ssize(orders), hardware_threads(), [&](int64_t i) {
    const auto& [kind, tactic, sizes] = orders[i];
    for (const Built& known : kind->built)
      if (known.tactic->name == tactic->name && known.serves(kind->task, *sizes))
        result[i] = &known;
    if (result[i]) return;
    Built built{tactic, tactic->generate(kind->task, false)};
    if (!built.serves(kind->task, *sizes)) built.kernels = tactic->generate(kind->task, true);
    fresh[i] = std::move(built);
  });

  std::map<std::string_view, std::string> images;
  for (const auto& built : fresh)
    if (built)
      for (const Kernel& kernel : built->kernels) images[kernel.source];
  auto jobs = mapped(images, [](const auto& entry) { return entry.first; });
  std::ranges::stable_sort(jobs, std::greater<>(), &std::string_view::size);
  Progress::Phase phase(toolkit_.progress, "compiling kernels", std::ssize(jobs));
  parallel_for(std::ssize(jobs), hardware_threads(), [&](int64_t i) {
    images.at(jobs[i]) = toolkit_.jit.compile(std::string(jobs[i]));
    phase.advance();
  });

  for (size_t i = 0; i < orders.size(); i++) {
    const auto& [kind, tactic, sizes] = orders[i];
    if (result[i] && !is_planned(toolkit_, *result[i], kind->task, *sizes)) result[i] = nullptr;
    if (!fresh[i]) continue;
    Built built = *fresh[i];
    for (Kernel& kernel : built.kernels) toolkit_.load(kernel, images.at(kernel.source));
    if (is_planned(toolkit_, built, kind->task, *sizes))
      result[i] = &kind->built.emplace_back(std::move(built));
  }
  return result;
}

void Catalog::choose_by_estimate(std::span<Kind* const> kinds, const Sizes& sizes) {
  std::vector<Order> orders;
  for (Kind* kind : kinds)
    if (!has_choice(*kind, sizes)) orders.push_back({kind, nullptr, &sizes});
  parallel_for(std::ssize(orders), hardware_threads(),
               [&](int64_t i) { orders[i].tactic = shortlist(*orders[i].kind, sizes, 1).front(); });
  const std::vector<const Built*> built = build(orders);
  for (size_t i = 0; i < orders.size(); i++) {
    Kind& kind = *orders[i].kind;
    const Built* chosen = built[i];
    for (const auto& tactic : chosen ? Tactics{} : shortlist(kind, sizes, kAll))
      if (!chosen) chosen = build({{{&kind, tactic, &sizes}}})[0];
    ensure(chosen != nullptr, "no tactic could be built for\n{}", kind.task.step.text());
    kind.choices.push_back({sizes, chosen});
  }
}

const Built* Catalog::select_run(int step, const Sizes& sizes) {
  Kind* kind = kind_of_run_[step];
  if (!kind || !has_work_in_all_parts(*kind, sizes)) return nullptr;
  const Built& built = select(*kind, sizes);
  return built.tactic->parts_served ? &built : nullptr;
}

const Built& Catalog::select(Kind& wanted, const Sizes& sizes) {
  const std::scoped_lock lock(selecting_);
  Kind* kind = &wanted;
  std::multimap<double, const Built*> by_distance;
  for (const Kind::Choice& c : kind->choices)
    by_distance.emplace(kind->symbols.empty() ? 0 : distance(*kind, c.sizes, sizes), c.built);
  const Built* best = nullptr;
  double least = 0;
  for (const auto& [away, built] : by_distance) {
    if (away == 0) return *built;
    // Tiles that fill the multiprocessors at one size may leave most of them idle at the next.
    const auto estimate = built->tactic->estimate_at(kind->task, sizes);
    const double cost = estimate.value_or(0) * (1 + kDoubt * away);
    if (best && (!estimate || cost >= least)) continue;
    if (!built->serves(kind->task, sizes) || !is_planned(toolkit_, *built, kind->task, sizes))
      continue;
    if (!estimate) return *built;
    std::tie(least, best) = std::tie(cost, built);
  }
  if (best) return *best;
  choose_by_estimate({&kind, 1}, sizes);
  return *kind->choices.back().built;
}

}  // namespace kiln::cuda
