// Axes that share no condition are searched apart. Each such group gives, for each set of regions
// whose conditions on it hold, its cheapest sizes. A gap is a choice that leaves no region.
#include "engine/coverage.h"

namespace kiln {
namespace {

using Region = Coverage::Region;
constexpr int64_t kPoints = 1 << 16;  // How many are tried in each group.

// What makes sizes a worse choice for a trace, by falling weight.
constexpr double kInvalid = 1e8;    // The model is likely to fail for them.
constexpr double kTiny = 1e6;       // A size of 0 or 1 is static in the trace.
constexpr double kUntypical = 1e4;  // For each assumption of the first program that they break.
constexpr double kMoved = 100, kOdd = 4;

struct Choice {
  double cost = 0;
  std::vector<std::pair<Expr, int64_t>> sizes;
};
using Choices = std::map<uint64_t, Choice>;  // By the regions that remain.

void offer(Choices& choices, uint64_t regions, double cost, const auto& make_sizes) {
  const auto [entry, is_new] = choices.try_emplace(regions);
  if (is_new || cost < entry->second.cost) entry->second = {cost, make_sizes()};
}

// If `e` is slope * symbol + base.
std::optional<std::pair<int64_t, int64_t>> line_of(Expr e, Expr symbol) {
  if (e.leaves() != std::vector{symbol}) return std::nullopt;
  int64_t slope = 0, base = 0;
  for (const Term& term : e.terms()) {
    if (!term.factors.empty() && term.factors != std::vector{symbol.atom()}) return std::nullopt;
    (term.factors.empty() ? base : slope) = term.coefficient;
  }
  return std::pair(slope, base);
}

// Symbols that conditions join, with those conditions.
class Group {
 public:
  Group(std::vector<Expr> symbols, const std::vector<Region>& regions, bool round)
      : symbols_(std::move(symbols)), round_(round) {
    auto own = [&](std::vector<Expr> margins) {
      std::erase_if(margins, [&](Expr e) { return !contains(symbols_, e.leaves()[0]); });
      return margins;
    };
    for (const Region& region : regions)
      regions_.push_back({own(region.assumed), own(region.required)});
  }

  Choices search() const {
    const auto share = std::lround(std::pow(kPoints, 1.0 / static_cast<double>(symbols_.size())));
    const auto candidates = mapped(symbols_, [&](Expr s) { return candidates_of(s, share); });
    Choices choices;
    std::vector<size_t> at(symbols_.size());
    Sizes sizes;
    for (int64_t tried = 0; tried < 4 * kPoints; tried++) {
      for (size_t k = 0; k < at.size(); k++) sizes.bind(symbols_[k], candidates[k][at[k]]);
      judge(sizes, choices);
      size_t k = 0;
      while (k < at.size() && ++at[k] == candidates[k].size()) at[k++] = 0;
      if (k == at.size()) break;
    }
    return choices;
  }

 private:
  double cost_of(Expr symbol, int64_t size) const {
    if (size == symbol.hint() && size > 1) return 0;
    const int twos = std::min(std::countr_zero(static_cast<uint64_t>(size)), 5);
    const double ratio = std::log(std::abs(size) + 1) - std::log(std::abs(symbol.hint()) + 1);
    return kMoved + (size < 2 ? kTiny : 0) + (round_ ? kOdd * (5 - twos) : 0) + std::abs(ratio);
  }

  void judge(const Sizes& sizes, Choices& choices) const {
    auto broken = [&](const std::vector<Expr>& margins) {
      return std::ranges::count_if(margins, [&](Expr e) { return sizes(e) < 0; });
    };
    uint64_t remaining = 0;
    double cost = 0;
    for (size_t k = 0; k < regions_.size(); k++) {
      const int64_t assumptions = broken(regions_[k].assumed);
      remaining |= uint64_t{assumptions == 0} << k;
      if (k == 0) cost += kUntypical * static_cast<double>(assumptions);
      if (broken(regions_[k].required)) cost += kInvalid;
    }
    for (Expr symbol : symbols_) cost += cost_of(symbol, sizes(symbol));
    offer(choices, remaining, cost,
          [&] { return mapped(symbols_, [&](Expr s) { return std::pair(s, sizes(s)); }); });
  }

  // The whole range, or of a long one the sizes around its ends, the hint and the conditions'
  // roots.
  Ints scan_of(Expr symbol) const {
    const Range range = symbol.range();
    std::set<int64_t> sizes;
    auto around = [&](int64_t middle, int64_t reach) {
      for (int64_t n = std::max(middle - reach, range.min);
           n <= std::min(middle + reach, range.max);)
        sizes.insert(n++);
    };
    for (int64_t middle : {range.min, symbol.hint(), range.max}) around(middle, kPoints / 4);
    for (const Region& region : regions_) {
      for (Expr margin : region.assumed) {
        std::vector<Expr> parts{margin};
        for (const Atom* atom : atoms_of(margin)) parts.push_back(atom->a - atom->b);
        for (Expr part : parts)
          if (const auto line = line_of(part, symbol)) around(-line->second / line->first, 64);
      }
    }
    return {sizes.begin(), sizes.end()};
  }

  // About `count` sizes. They include the ends and the cheapest of each class of sizes that the
  // conditions on this axis alone tell apart.
  Ints candidates_of(Expr symbol, size_t count) const {
    Ints all = scan_of(symbol);
    if (all.size() <= count) return all;
    std::map<std::vector<bool>, Ints> classes;
    Sizes sizes;
    for (int64_t size : all) {
      sizes.bind(symbol, size);
      std::vector<bool> truths;
      for (const Region& region : regions_)
        for (const auto* margins : {&region.assumed, &region.required})
          for (Expr e : *margins)
            if (e.leaves() == std::vector{symbol}) truths.push_back(sizes(e) >= 0);
      classes[truths].push_back(size);
    }
    auto cost = [&](int64_t size) { return cost_of(symbol, size); };
    Ints chosen;
    auto choose = [&](int64_t size) {
      if (symbol.range().contains(size) && !contains(chosen, size)) chosen.push_back(size);
    };
    for (const auto& [truths, members] : classes)
      for (int64_t size : {std::ranges::min(members, {}, cost), members.front(), members.back()})
        choose(size);
    for (Expr other : symbols_) choose(other.hint());
    for (int64_t k = 1; chosen.size() < count && k <= std::ssize(all); k++) {
      choose(symbol.hint() + (k % 2 ? (k + 1) / 2 : -k / 2));
      choose(all[k * 40503 % std::ssize(all)]);  // A stride that scatters them over the range.
    }
    return chosen;
  }

  std::vector<Expr> symbols_;
  std::vector<Region> regions_;
  bool round_;
};

// The symbols of the assumptions, in sets that no condition joins.
std::vector<std::vector<Expr>> groups_of(const std::vector<Region>& regions) {
  std::vector<Expr> assumed, all;
  for (const Region& region : regions) {
    assumed = joined(std::move(assumed), region.assumed);
    all = joined(joined(std::move(all), region.assumed), region.required);
  }
  std::vector<std::vector<Expr>> groups;
  std::unordered_set<Expr> seen;
  for (Expr first : assumed) {
    if (!seen.insert(first.leaves()[0]).second) continue;
    std::vector<Expr>& group = groups.emplace_back(1, first.leaves()[0]);
    for (size_t k = 0; k < group.size(); k++)
      for (Expr margin : all)
        if (margin.depends_on(group[k]))
          for (Expr symbol : margin.leaves())
            if (seen.insert(symbol).second) group.push_back(symbol);
  }
  return groups;
}

}  // namespace

void Coverage::add(const Signature& signature) {
  ensure(regions_.size() < kMostRegions, "there are too many programs to search");
  Shape expected;
  for (const Port& port : signature.inputs) expected = joined(std::move(expected), port.sizes());
  expected.resize(declared_.size());

  Substitution solved;
  auto is_solved = [&](Expr symbol) {
    return std::ranges::count(solved, symbol, &Substitution::value_type::first) > 0;
  };
  for (bool takes_lines : {false, true}) {
    for (size_t k = 0; k < expected.size(); k++) {
      for (Expr symbol : expected[k].leaves()) {
        const auto line = line_of(expected[k], symbol);
        if (line && !is_solved(symbol) && (takes_lines || expected[k] == symbol))
          solved.emplace_back(symbol, (declared_[k] - line->second) / line->first);
      }
    }
  }

  Region region;
  bool is_empty = false;
  auto note = [&](Expr margin, bool is_assumption) {
    is_empty |= provably_lt(margin, 0);
    std::vector<Expr>& margins = is_assumption ? region.assumed : region.required;
    if (!provably_le(0, margin) && !contains(margins, margin)) margins.push_back(margin);
  };
  for (auto [symbol, value] : solved) {
    note(value - symbol.range().min, true);
    note(symbol.range().max - value, true);
  }
  for (size_t k = 0; k < expected.size(); k++)
    if (std::ranges::all_of(expected[k].leaves(), is_solved))
      note(-distance(substitute(expected[k], solved), declared_[k]), true);
  for (const Requirement& r : signature.requirements)
    if (std::ranges::all_of(r.margin.leaves(), is_solved))
      note(substitute(r.margin, solved), r.is_assumption());
  if (!is_empty) regions_.push_back(std::move(region));
}

void Coverage::give_up(const Ints& given) {
  ensure(regions_.size() < kMostRegions, "there are too many programs to search");
  Sizes sizes;
  for (size_t k = 0; k < declared_.size(); k++)
    if (!declared_[k].constant()) sizes.bind(declared_[k], given.at(k));
  Region lost;
  for (const Region& region : regions_)
    for (Expr margin : region.is_lost ? std::vector<Expr>() : region.assumed)
      if (sizes(margin) < 0) lost.assumed.push_back(-1 - margin);
  lost.is_lost = true;
  regions_.push_back(std::move(lost));
}

std::optional<Ints> Coverage::find_gap(bool round) const {
  if (std::ranges::any_of(regions_, [](const Region& r) { return r.assumed.empty(); }))
    return std::nullopt;
  Choices choices{{regions_.empty() ? 0 : ~uint64_t{0}, {}}};
  for (std::vector<Expr>& symbols : groups_of(regions_)) {
    Choices both;
    for (const auto& [remaining, added] : Group(std::move(symbols), regions_, round).search()) {
      for (const auto& [before, made] : choices) {
        const Choice &a = made, &b = added;
        offer(both, before & remaining, a.cost + b.cost, [&] { return joined(a.sizes, b.sizes); });
      }
    }
    choices = std::move(both);
  }
  if (!choices.contains(0)) return std::nullopt;
  Sizes sizes;
  for (Expr size : declared_)
    if (!size.constant())
      sizes.bind(size, std::min(std::max<int64_t>(size.hint(), 2), size.range().max));
  for (auto [symbol, size] : choices[0].sizes) sizes.bind(symbol, size);
  return sizes(declared_);
}

}  // namespace kiln
