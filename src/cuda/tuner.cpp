// A tactic affects the steps after it, which fetch their weights while it runs. So it is scored
// with them, and only kinds that lie apart are varied in the same run.
#include "cuda/tuner.h"

#include <chrono>

#include "base/parallel.h"
#include "cuda/bench.h"
#include "cuda/runs.h"

namespace kiln::cuda {
namespace {

constexpr int kKernelsByLevel[] = {1, 2, 3, 5, 10, 32};
constexpr int kSecondsToExplore[] = {0, 0, 0, 3, 8, 20};
constexpr int kReach = 2;  // How many later steps a tactic is scored with.
// Short steps overlap more of their neighbours, so it is also scored with those that end within
// this many microseconds, unless they are being varied.
constexpr double kSpan = 28;
constexpr double kNoisy = 60;  // A step of more microseconds varies by more than it is affected.
constexpr size_t kFinalists = 4;
// A kernel for a run of steps is large, and comes on top of theirs.
constexpr int kKernelsOfRunsByLevel[] = {1, 1, 2, 3, 5, 12};
constexpr double kHopelessForRuns = 1.4;  // Times the best estimate.
// A run of more microseconds is not timed. Estimates are trusted less on a GPU that has not been
// measured.
constexpr double kLongestRun = 2e5, kLongestUnmeasuredRun = 1e6;
// A step that is alone and this short costs a call less than launching it does.
constexpr double kNegligible = 1.8;

struct Candidate {
  const Built* built;
  double score = 0, alone = 0;  // Microseconds for each step, with and without those after it.
};

struct Contest {
  Kind* kind;
  std::vector<Candidate> candidates;  // The first is the best so far.
};

std::string key_of(const Tuner& t, const Kind& kind, const Sizes& sizes) {
  const Architecture& gpu = t.toolkit.architecture;
  return fmt::format("{}{} as {} of {} level {} prefers {} sizes {}\n{}", t.toolkit.jit.identity(),
                     t.toolkit.device->name(), gpu.name(), gpu.multiprocessors, t.level,
                     t.toolkit.preferred, sizes(kind.symbols), kind.task.key());
}

// The tactics that a search at the tuner's level times. A run that builds on the choices for its
// steps has none until those are made.
Tactics contenders(const Tuner& t, const Kind& kind, const Sizes& sizes) {
  if (kind.task.step.parts.empty())
    return t.catalog.shortlist(kind, sizes, kKernelsByLevel[t.level]);
  // Estimates compare badly how much of a run to fuse. So the best kernel for each number of steps
  // is timed, and `apart` always.
  Tactics all = t.catalog.shortlist(kind, sizes, Catalog::kAll);
  for (int part = 0; part < kind.task.step.parts.size(); part++)
    if (any_is_composite(all) && !has_choice(t.catalog.kind_of(kind.steps[0] + part), sizes))
      return {};
  all = like_the_choices(std::move(all), [&](int part) {
    return t.catalog.select(kind.steps[0] + part, sizes).tactic.get();
  });
  const double limit = kHopelessForRuns * all[0]->estimate;
  std::set<std::string> kernels;
  std::set<int> lengths;
  for (bool takes_any : {false, true}) {
    for (const auto& tactic : all) {
      if (!tactic->parts_served || tactic->estimate > limit) continue;
      const bool is_first = lengths.insert(tactic->parts_served).second;
      const bool is_worth_more = takes_any && !(tactic->is_easy_to_rank && t.level < 4);
      if ((is_first || is_worth_more) && kernels.size() < kKernelsOfRunsByLevel[t.level])
        kernels.insert(tactic->code_name());
    }
  }
  Tactics chosen;
  for (const auto& tactic : all)
    if (!tactic->parts_served ||
        (kernels.contains(tactic->code_name()) && tactic->estimate <= limit))
      chosen.push_back(tactic);
  return chosen;
}

std::vector<Tactics> contenders(const Tuner& t, const std::vector<Kind*>& kinds,
                                const Sizes& sizes) {
  std::vector<Tactics> lists(kinds.size());
  parallel_for(std::ssize(kinds), hardware_threads(),
               [&](int64_t k) { lists[k] = contenders(t, *kinds[k], sizes); });
  return lists;
}

// Compiles the tactics that `lists` has for each kind.
std::vector<Contest> open_contests(const Tuner& t, const std::vector<Kind*>& kinds,
                                   const std::vector<Tactics>& lists, const Sizes& sizes) {
  std::vector<Catalog::Order> orders;
  for (size_t k = 0; k < kinds.size(); k++)
    for (const auto& tactic : lists[k]) orders.push_back({kinds[k], tactic, &sizes});
  std::vector<Contest> contests;
  for (size_t i = 0; const Built* built : t.catalog.build(orders)) {
    Kind* kind = orders[i++].kind;
    if (!built) continue;
    if (contests.empty() || contests.back().kind != kind) contests.push_back({kind});
    contests.back().candidates.push_back({built});
  }
  return contests;
}

bool has_rivals(const std::vector<Contest>& contests) {
  return std::ranges::any_of(contests, [](const Contest& c) { return c.candidates.size() > 1; });
}

// Makes each winner its kind's choice, here and in the cache.
void close_contests(const Tuner& t, const std::vector<Contest>& contests, const Sizes& sizes) {
  for (const auto& [kind, candidates] : contests) {
    std::string record;
    for (const Candidate& c : candidates)
      record += fmt::format("{}\testimate {:.2f}\talone {:.2f}\tscore {:.2f}\n",
                            c.built->tactic->name, c.built->tactic->estimate, c.alone, c.score);
    kind->choices.push_back({sizes, candidates[0].built, record});
    t.cache.put("tactics", key_of(t, *kind, sizes), record);
  }
}

// Ranks the candidates for runs of steps, by the time of all steps of the run. Single steps have
// their choices already. Runs are long enough to be varied all at once.
void time_runs_of_steps(const Tuner& t, Bench& bench, std::vector<Contest>& contests,
                        const Sizes& sizes) {
  const std::vector<int>& steps = bench.steps();
  Lineup apart;
  for (int i : steps) apart[&t.catalog.kind_of(i)] = &t.catalog.select(i, sizes);
  std::vector<Lineup> rounds;
  for (const Contest& c : contests) {
    rounds.resize(std::max(rounds.size(), c.candidates.size()), apart);
    for (size_t k = 0; k < c.candidates.size(); k++) rounds[k][c.kind] = c.candidates[k].built;
  }
  const std::vector<Times> times = bench.time_steps(rounds, 7);
  for (auto& [kind, candidates] : contests) {
    std::vector<size_t> starts;
    for (size_t n = 0; n < steps.size(); n++)
      if (t.catalog.kind_of_run(steps[n]) == kind) starts.push_back(n);
    for (size_t k = 0; k < candidates.size(); k++) {
      double total = 0;
      for (size_t start : starts)
        for (size_t n = 0; n < kind->task.step.parts.size(); n++) total += times[k][start + n];
      candidates[k].score = candidates[k].alone = total / static_cast<double>(starts.size());
    }
    std::ranges::stable_sort(candidates, {}, &Candidate::score);
  }
}

// The kinds of the bench's runs of steps that have no choice yet.
std::vector<Kind*> open_runs(const Catalog& catalog, const Bench& bench, const Sizes& sizes) {
  std::vector<Kind*> open;
  for (int i : bench.steps()) {
    Kind* kind = catalog.kind_of_run(i);
    if (kind && has_work_in_all_parts(*kind, sizes) && !has_choice(*kind, sizes) &&
        !contains(open, kind))
      open.push_back(kind);
  }
  return open;
}

class Search {
 public:
  Search(const Tuner& tuner, Bench& bench, const Sizes& sizes, std::vector<Contest>& contests)
      : bench_(bench),
        order_(mapped(bench.steps(), [&](int i) { return &tuner.catalog.kind_of(i); })) {
    for (Contest& contest : contests) {
      current_[contest.kind] = contest.candidates[0].built;
      auto group = std::ranges::find_if(groups_, [&](const auto& others) {
        return std::ranges::none_of(
            others, [&](Contest* other) { return are_near(other->kind, contest.kind); });
      });
      (group == groups_.end() ? groups_.emplace_back() : *group).push_back(&contest);
    }
    for (int i : bench.steps())
      if (!current_.contains(&tuner.catalog.kind_of(i)))
        current_[&tuner.catalog.kind_of(i)] = &tuner.catalog.select(i, sizes);
    first_times_ = bench.time_steps({current_}, 1)[0];
  }

  // Times the best `most` candidates of every contest, and ranks them.
  void pass(size_t most, int turns) {
    for (const std::vector<Contest*>& group : groups_) {
      auto count = [&](const Contest* c) { return std::min(most, c->candidates.size()); };
      std::vector<Lineup> rounds(std::ranges::max(mapped(group, count)), current_);
      for (Contest* c : group)
        for (size_t k = 0; k < count(c); k++) rounds[k][c->kind] = c->candidates[k].built;
      const std::vector<Times> times = bench_.time_steps(rounds, turns);
      for (Contest* c : group) {
        for (size_t k = 0; k < count(c); k++) score(c->kind, group, times[k], c->candidates[k]);
        std::ranges::stable_sort(std::span(c->candidates).first(count(c)), {}, &Candidate::score);
        current_[c->kind] = c->candidates[0].built;
      }
    }
  }

  const Lineup& best() const { return current_; }

 private:
  bool are_near(const Kind* a, const Kind* b) const {
    for (size_t i = 0; i < order_.size(); i++)
      for (size_t j = i + 1; j <= i + kReach && j < order_.size(); j++)
        if ((order_[i] == a && order_[j] == b) || (order_[i] == b && order_[j] == a)) return true;
    return false;
  }

  // One past the last step that step i is scored with.
  size_t reach_of(size_t i, const std::vector<Contest*>& group) const {
    size_t end = i + 1;
    for (double span = 0; end < order_.size(); end++) {
      span += first_times_[end];
      auto is_varied = [&](Contest* c) {
        return c->kind == order_[end] && c->candidates.size() > 1;
      };
      if (end > i + kReach && (span > kSpan || std::ranges::any_of(group, is_varied))) break;
    }
    return end;
  }

  void score(const Kind* kind, const std::vector<Contest*>& group, const std::vector<double>& times,
             Candidate& candidate) const {
    const auto count = static_cast<double>(std::ranges::count(order_, kind));
    candidate.score = candidate.alone = 0;
    for (size_t i = 0, reach = 0; i < order_.size(); i++) {
      if (order_[i] == kind) {
        reach = reach_of(i, group);
        candidate.alone += times[i] / count;
      }
      if (i < reach && (order_[i] == kind || first_times_[i] < kNoisy))
        candidate.score += times[i] / count;
    }
  }

  Bench& bench_;
  std::vector<Kind*> order_;
  std::vector<double> first_times_;
  std::vector<std::vector<Contest*>> groups_;
  Lineup current_;
};

// Neighbours among a decoder's steps share multiprocessors, so some choices only pay in pairs, and
// changing one at a time never gets there. This forces other kernels on a kind, lets the kinds
// around it adapt, and keeps what makes whole runs shorter.
class Exploration {
 public:
  Exploration(Bench& bench, std::vector<Contest>& contests, Lineup start)
      : bench_(bench), best_(std::move(start)) {
    for (Contest& c : contests)
      if (repeats(*c.kind) && c.candidates.size() > 1) cycle_.push_back(&c);
    std::ranges::sort(cycle_, {}, [](const Contest* c) { return c->kind->steps.back(); });
  }

  static bool repeats(const Kind& kind) { return kind.steps.size() >= 4; }

  void run(std::chrono::seconds budget) {
    const auto end = std::chrono::steady_clock::now() + budget;
    for (const Move& move : moves()) {
      if (std::chrono::steady_clock::now() > end) break;
      attempt(move);
    }
    for (Contest* c : cycle_) {
      const auto winner = std::ranges::find(c->candidates, best_.at(c->kind), &Candidate::built);
      std::rotate(c->candidates.begin(), winner, winner + 1);
    }
  }

 private:
  static constexpr double kPromising = 1.03, kBetter = 0.998;  // Shares of the best run's time.

  struct Move {
    size_t place;  // In the cycle.
    const Built* built;
    double priority;
  };

  // The best launch of each other kernel. Those of long steps and of high rank come first.
  std::vector<Move> moves() const {
    std::vector<Move> all;
    for (size_t place = 0; const Contest* c : cycle_) {
      const double time = c->candidates[0].alone * static_cast<double>(c->kind->steps.size());
      std::set<std::string> seen;
      for (const Candidate& each : c->candidates)
        if (seen.insert(each.built->tactic->code_name()).second && seen.size() > 1)
          all.push_back({place, each.built, time * time / static_cast<double>(seen.size())});
      place++;
    }
    std::ranges::stable_sort(all, std::greater{}, &Move::priority);
    return all;
  }

  void attempt(const Move& move) {
    Lineup trial = best_;
    trial[cycle_[move.place]->kind] = move.built;
    adapt(trial, move.place + 1);
    adapt(trial, move.place + cycle_.size() - 1);
    if (share_of_best(trial, 1) > kPromising) return;
    for (size_t k = 2; k <= cycle_.size(); k++) adapt(trial, move.place + k);
    if (trial != best_ && share_of_best(trial, 5) < kBetter) best_ = trial;
  }

  void adapt(Lineup& trial, size_t place) {
    const Contest& c = *cycle_[place % cycle_.size()];
    std::vector<Lineup> rounds(c.candidates.size(), trial);
    for (size_t k = 0; k < rounds.size(); k++) rounds[k][c.kind] = c.candidates[k].built;
    const Times times = bench_.time_runs(rounds, 1);
    trial = rounds[std::ranges::min_element(times) - times.begin()];
  }

  double share_of_best(const Lineup& trial, int turns) {
    const Times times = bench_.time_runs({trial, best_}, turns);
    return times[0] / times[1];
  }

  Bench& bench_;
  Lineup best_;
  std::vector<Contest*> cycle_;  // The kinds that repeat, in their order.
};

}  // namespace

void Tuner::recall(const Sizes& sizes) const {
  std::vector<Catalog::Order> orders;
  for (Kind& kind : catalog.kinds())
    if (!has_choice(kind, sizes)) orders.push_back({&kind, nullptr, &sizes});
  parallel_for(std::ssize(orders), hardware_threads(), [&](int64_t i) {
    const auto record = cache.get("tactics", key_of(*this, *orders[i].kind, sizes));
    if (!record) return;
    const Kind& kind = *orders[i].kind;
    const int kernels = kind.task.step.parts.empty() ? kKernelsByLevel[level] : Catalog::kAll;
    for (const auto& tactic : catalog.shortlist(kind, sizes, kernels))
      if (record->starts_with(tactic->name + "\t")) orders[i].tactic = tactic;
  });
  std::erase_if(orders, [](const Catalog::Order& order) { return !order.tactic; });
  for (size_t i = 0; const Built* built : catalog.build(orders)) {
    if (built) orders[i].kind->choices.push_back({sizes, built});
    i++;
  }
}

void Tuner::tune(const Sizes& sizes, bool is_typical, const Addresses& constants,
                 const Allocator& allocate, CUstream stream) const {
  Bench bench(toolkit, plan, catalog, sizes, allocate, stream);
  std::vector<Kind*> open;
  for (int i : bench.steps())
    if (Kind* kind = &catalog.kind_of(i); !has_choice(*kind, sizes) && !contains(open, kind))
      open.push_back(kind);
  // The kernels of runs are compiled with those of single steps, as far as they are known.
  const std::vector<Kind*> together = joined(open, open_runs(catalog, bench, sizes));
  const std::vector<Tactics> lists = contenders(*this, together, sizes);
  double total = 0;
  for (size_t k = 0; k < open.size(); k++)
    total += lists[k][0]->estimate * static_cast<double>(open[k]->steps.size());

  const double longest = toolkit.architecture.is_measured() ? kLongestRun : kLongestUnmeasuredRun;
  const bool can_time = total < longest && bench.fits_in_memory();
  std::vector<Contest> contests;
  if (can_time && total > kNegligible) contests = open_contests(*this, together, lists, sizes);
  auto is_of_run = [](const Contest& c) { return !c.kind->task.step.parts.empty(); };
  const auto first_of_runs = std::ranges::find_if(contests, is_of_run);
  std::vector<Contest> of_runs(first_of_runs, contests.end());
  contests.erase(first_of_runs, contests.end());
  if (has_rivals(contests)) {
    bench.allocate(constants);
    Search search(*this, bench, sizes, contests);
    // Steps of few rows share multiprocessors, so each choice changes which others are best.
    int entangled = 0, repeating = 0;
    for (size_t k = 0; k < open.size(); k++) {
      if (!any_depends_on_neighbours(lists[k])) continue;
      entangled++;
      repeating += Exploration::repeats(*open[k]);
    }
    for (int round = 0; round < (entangled > 2 ? 2 : 1); round++)
      search.pass(std::numeric_limits<size_t>::max(), 3);
    for (int again = 2; again <= level; again += 2) search.pass(kFinalists, 7);
    // Longer runs are bound by the bandwidth of memory, whatever the choices.
    if (is_typical && repeating > 2 && total < Bench::kLongRun)
      Exploration(bench, contests, search.best())
          .run(std::chrono::seconds(kSecondsToExplore[level]));
  }
  close_contests(*this, contests, sizes);

  if (can_time) {
    std::vector<Kind*> runs = open_runs(catalog, bench, sizes);
    for (const Contest& c : of_runs) std::erase(runs, c.kind);
    for (const Kind* run : runs)  // A step that was not timed has no choice yet.
      for (int part = 0; part < run->task.step.parts.size(); part++)
        catalog.choose_by_estimate({{&catalog.kind_of(run->steps[0] + part)}}, sizes);
    of_runs = joined(of_runs, open_contests(*this, runs, contenders(*this, runs, sizes), sizes));
    if (has_rivals(of_runs)) {
      if (!has_rivals(contests)) bench.allocate(constants);
      time_runs_of_steps(*this, bench, of_runs, sizes);
    }
    close_contests(*this, of_runs, sizes);
  }
  std::vector<Kind*> all;
  for (Kind& kind : catalog.kinds()) all.push_back(&kind);
  catalog.choose_by_estimate(all, sizes);
}

}  // namespace kiln::cuda
