#include "cuda/shortlist.h"

#include "cuda/families.h"
#include "cuda/runs.h"

namespace kiln::cuda {
namespace {

// A tactic that is estimated to be this much slower than the best is not worth its compilation.
constexpr double kHopeless = 1.8;
// The factor by which a kernel ranks lower for each better one that is like it.
constexpr double kAlike = 1.08;
// Opening a library takes a second and hundreds of megabytes, so only a search of this many kernels
// tries one against a tactic that `rivals_libraries`.
constexpr int kKernelsWithLibraries = 10;
// On a GPU that has not been measured, nothing is known to rival them. There a search of this many
// kernels, which is the default, times the libraries whatever their estimates.
constexpr int kKernelsIfUnmeasured = 5;

// `all` is sorted by estimate.
void drop_needless_libraries(Tactics& all) {
  const auto best_own = std::ranges::find(all, false, &Tactic::is_vendor);
  if (best_own != all.end() && (*best_own)->rivals_libraries)
    std::erase_if(all, std::mem_fn(&Tactic::is_vendor));
}

// Estimates err in the same way for kernels that are alike, so a search should not spend all of its
// turns on them. `all` is sorted by estimate.
void rank_for_variety(Tactics& all) {
  std::map<std::string, double> ranks, penalties;
  for (const auto& tactic : all) {
    if (ranks.contains(tactic->code_name())) continue;
    double& penalty = penalties.try_emplace(tactic->likeness, 1).first->second;
    ranks[tactic->code_name()] = tactic->estimate * penalty;
    if (!tactic->likeness.empty()) penalty *= kAlike;
  }
  std::ranges::stable_sort(all, {}, [&](const auto& tactic) { return ranks[tactic->code_name()]; });
}

// Where the steps around decide which family is faster, estimates cannot. This gives the best
// kernel of each family that has a chance there.
std::set<std::string> kernels_to_time_anyway(const Tactics& ranked) {
  std::set<std::string> families, kernels;
  if (!any_depends_on_neighbours(ranked)) return kernels;
  for (const auto& tactic : ranked)
    if (tactic->suits_few_rows && families.insert(tactic->family).second)
      kernels.insert(tactic->code_name());
  return kernels;
}

// `all` is sorted by estimate.
Tactics best_by_estimate(Tactics all, int kernels) {
  if (kernels < kKernelsWithLibraries && all[0]->is_easy_to_rank) kernels = std::min(kernels, 2);
  // A library's estimate is a guess, so it never makes the best of its rivals hopeless.
  const auto rival = std::ranges::find(all, true, &Tactic::rivals_libraries);
  const bool is_guess = all[0]->is_vendor && rival != all.end();
  const double limit = kHopeless * (is_guess ? *rival : all[0])->estimate;
  if (kernels < kAllKernels) std::erase_if(all, [&](const auto& t) { return t->estimate > limit; });
  rank_for_variety(all);

  std::set<std::string> taken;
  if (kernels > 1) taken = kernels_to_time_anyway(all);
  Tactics best;
  for (const auto& tactic : all) {
    if (taken.size() < kernels) taken.insert(tactic->code_name());
    if (taken.contains(tactic->code_name())) best.push_back(tactic);
  }
  return best;
}

}  // namespace

Tactics propose_tactics(const Task& task, const Sizes& sizes) {
  if (!task.step.parts.empty()) return tactics_of_run(task, sizes);
  Tactics all;
  for (const NamedFamily& family : kFamilies) all = joined(all, family.propose(task, sizes));
  add_prologues(task, sizes, all);
  return all;
}

Tactics best_tactics(Tactics all, int kernels, const Architecture& gpu) {
  std::ranges::stable_sort(all, {}, &Tactic::estimate);
  if (gpu.is_measured() || kernels < kKernelsIfUnmeasured || kernels == kAllKernels) {
    if (kernels < kKernelsWithLibraries && !gpu.has_faster_libraries())
      drop_needless_libraries(all);
    return best_by_estimate(std::move(all), kernels);
  }
  Tactics own, libraries;
  for (const auto& tactic : all) (tactic->is_vendor ? libraries : own).push_back(tactic);
  return own.empty() ? libraries : joined(best_by_estimate(std::move(own), kernels), libraries);
}

}  // namespace kiln::cuda
