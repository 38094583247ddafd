// What the files that implement Expr share. Nothing else includes this.
#pragma once

#include <array>

#include "base/forking.h"
#include "ir/expr.h"

namespace kiln {

// An expression's values at a few fixed points, where every leaf is in range. One negative sample
// refutes `e >= 0`, which spares the prover nearly all of its failing searches.
using Samples = std::array<int64_t, 12>;
constexpr int64_t kNoSample = INT64_MIN;  // Undefined at that point, or too large.

struct Facts {
  Samples samples{};
  std::vector<Expr> leaves;
  bool has_variables = false;
  int depth = 0;  // Of nested atoms.
};

struct Polynomial : Facts {
  std::vector<Term> terms;  // In a monomial order, the leading term first and the constant last.
  Range interval;           // Takes the atoms to be independent.
  uint64_t hash = 0;
};

struct InternedAtom : Atom, Facts {};

inline const Facts& facts_of(const Atom* atom) { return *static_cast<const InternedAtom*>(atom); }
inline const Polynomial& facts_of(Expr e) { return *e.polynomial(); }

// The atom as it is: the caller has simplified what can be.
Expr make_atom(Atom::Kind kind, Expr a, Expr b, Range range);

// Writes e as coefficient * atom + rest. Of a power, one factor is taken out.
struct Linear {
  Expr coefficient, rest;
};
Linear linear_in(Expr e, const Atom* atom);

// The atoms that are factors of e's terms, each once.
std::vector<const Atom*> factors_of(Expr e);

// `substitute`, with `divide` to rebuild the quotients.
Expr substitute(Expr e, const Substitution& replacements, Expr (*divide)(Expr, Expr));

// Remembers a pure function's results. `compute` runs unlocked, so it may recurse.
template <class Result>
class Memo {
 public:
  template <class F>
  Result operator()(Expr a, Expr b, F compute) {
    {
      std::lock_guard lock(mutex_);
      if (auto found = results_.find({a, b}); found != results_.end()) return found->second;
    }
    Result result = compute();
    std::lock_guard lock(mutex_);
    results_.try_emplace({a, b}, result);
    return result;
  }

 private:
  using Key = std::pair<Expr, Expr>;
  struct Hash {
    size_t operator()(const Key& key) const { return key.first.hash() * 31 + key.second.hash(); }
  };
  ForkSafeMutex mutex_;
  std::unordered_map<Key, Result, Hash> results_;
};

// Interval arithmetic that saturates at ±kInfinite.
Range operator+(Range a, Range b);
Range operator*(Range a, Range b);

}  // namespace kiln
