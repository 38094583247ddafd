// Integer expressions: symbolic sizes, and the index arithmetic of views and kernels.
//
// An Expr is a polynomial over atoms, kept in one canonical form and interned, so `==` compares
// pointers. There is no remainder atom: `a % b` is `a - b * (a / b)`, which lets an index that was
// split into digits and put together again cancel like any other polynomial.
#pragma once

#include "base/common.h"

namespace kiln {

// No axis is longer than this, so it bounds sizes for which the model gives no bound.
constexpr int64_t kMaxSize = int64_t{1} << 47;
// As a bound of a Range, ±kInfinite means that there is none.
constexpr int64_t kInfinite = int64_t{1} << 62;

struct Range {
  int64_t min = 0, max = kMaxSize;
  bool contains(int64_t v) const {
    return (min <= v || min == -kInfinite) && (v <= max || max == kInfinite);
  }
  bool operator==(const Range&) const = default;
};

struct Atom;
struct Polynomial;

struct Term {
  int64_t coefficient;
  std::vector<const Atom*> factors;  // Sorted; empty in the constant term.
  bool operator==(const Term&) const = default;
};

class Expr {
 public:
  Expr(int64_t value = 0);    // NOLINT(google-explicit-constructor)
  template <std::integral T>  // So that Expr(0) is not taken for a null atom.
  Expr(T value) : Expr(static_cast<int64_t>(value)) {}  // NOLINT(google-explicit-constructor)
  explicit Expr(std::vector<Term> terms);
  explicit Expr(const Atom* atom);

  // A size that each call chooses. `name` is an identifier, and `hint` the value to tune for.
  static Expr symbol(const std::string& name, Range range, int64_t hint);
  // An index that runs over [0, extent). With an extent of 1 it is the constant 0.
  static Expr variable(int id, Expr extent);

  const std::vector<Term>& terms() const;
  std::optional<int64_t> constant() const;
  const Atom* atom() const;  // If the expression is one bare atom, else null.
  Range range() const;       // Sound, not always tight.
  int64_t hint() const;      // The value with every symbol at its hint, and variables at 0.
  bool has_variables() const;
  bool depends_on(Expr leaf) const;
  // The symbols and variables that occur. A variable brings the symbols of its extent.
  const std::vector<Expr>& leaves() const;
  uint64_t hash() const;  // The same in every process.
  std::string text() const;
  const Polynomial* polynomial() const { return polynomial_; }

  // Structural: false does not prove that the values differ.
  bool operator==(const Expr&) const = default;

 private:
  const Polynomial* polynomial_;
};

struct Atom {
  enum Kind : uint8_t { kSymbol, kVariable, kQuotient, kMin, kMax };
  Kind kind;
  Expr a, b;         // Operands. For a variable, `a` is the extent.
  std::string name;  // Of a symbol.
  int id = 0;        // Of a variable.
  Range range;
  int64_t hint = 0;
  uint64_t hash = 0;
};

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator*(Expr a, Expr b);
// These round down, as in Python. A symbolic divisor must not be able to be negative.
// Where a divisor is 0 the result is unspecified.
Expr operator/(Expr a, Expr b);
Expr operator%(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
inline Expr distance(Expr a, Expr b) { return max(a - b, b - a); }
inline Expr ceil_div(Expr a, Expr b) { return (a + b - 1) / b; }
inline std::string format_as(Expr e) { return e.text(); }

// True only where it holds for all sizes in range; false means "not known".
bool provably_le(Expr a, Expr b);
inline bool provably_lt(Expr a, Expr b) { return provably_le(a + 1, b); }
inline bool provably_within(Expr index, Expr extent) {
  return provably_le(0, index) && provably_lt(index, extent);
}
// a / b, if b divides a as a polynomial.
std::optional<Expr> exact_quotient(Expr a, Expr b);

// Every atom in `e`, outer ones first, each once. The extents of variables are not searched.
std::vector<const Atom*> atoms_of(Expr e);

// Replaces leaves, all at once, and simplifies.
using Substitution = std::vector<std::pair<Expr, Expr>>;
Expr substitute(Expr e, const Substitution& replacements);

// The values that symbols have in one call.
class Sizes {
 public:
  void bind(Expr symbol, int64_t value);
  bool knows(Expr e) const;
  int64_t operator()(Expr e) const;
  Ints operator()(const std::vector<Expr>& shape) const;
  bool operator==(const Sizes&) const = default;

 private:
  int64_t value_of(const Atom* atom) const;
  std::vector<std::pair<const Atom*, int64_t>> values_;
};

}  // namespace kiln

template <>
struct std::hash<kiln::Expr> {
  size_t operator()(kiln::Expr e) const { return e.hash(); }
};
