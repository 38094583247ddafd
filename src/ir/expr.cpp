// Interning, ring arithmetic, substitution and evaluation of expressions.
#include "ir/polynomial.h"

namespace kiln {
namespace {

using Factors = std::vector<const Atom*>;

uint64_t mix(uint64_t seed, uint64_t value) {
  uint64_t h = (seed ^ value) + 0x9e3779b97f4a7c15 + (seed << 6);
  h = (h ^ (h >> 30)) * 0xbf58476d1ce4e5b9;
  h = (h ^ (h >> 27)) * 0x94d049bb133111eb;
  return h ^ (h >> 31);
}

int64_t checked(__int128 value) {
  if (value != static_cast<int64_t>(value))
    fail<Unsupported>("arithmetic on sizes or indices overflows 64 bits");
  return static_cast<int64_t>(value);
}

// Variables come first, by id, and symbols last, by name.
bool atom_precedes(const Atom* a, const Atom* b) {
  auto key = [](const Atom* atom) {
    return std::tuple(atom->kind != Atom::kVariable, atom->id, std::string_view(atom->name),
                      atom->hash);
  };
  return a != b && key(a) < key(b);
}

// The graded lexicographic order, which multiplication preserves. Long division relies on that.
bool term_precedes(const Term& a, const Term& b) {
  if (a.factors.size() != b.factors.size()) return a.factors.size() > b.factors.size();
  return std::ranges::lexicographical_compare(a.factors, b.factors, atom_precedes);
}

// Objects live as long as the process, so that their addresses can stand for them.
template <class T>
class Interned {
 public:
  template <class Equal, class Make>
  const T* get(uint64_t hash, Equal equal, Make make) {
    std::lock_guard lock(mutex_);
    for (auto [it, end] = objects_.equal_range(hash); it != end; ++it)
      if (equal(it->second)) return &it->second;
    T* object = &objects_.emplace(hash, T{})->second;
    make(*object);
    return object;
  }

 private:
  ForkSafeMutex mutex_;
  std::unordered_multimap<uint64_t, T> objects_;
};

void absorb(Facts& whole, const Facts& part) {
  for (Expr leaf : part.leaves)
    if (!contains(whole.leaves, leaf)) whole.leaves.push_back(leaf);
  whole.has_variables |= part.has_variables;
  whole.depth = std::max(whole.depth, part.depth);
}

int64_t sample_of(const std::vector<Term>& terms, size_t point) {
  int64_t sum = 0;
  for (const Term& term : terms) {
    int64_t product = term.coefficient;
    for (const Atom* factor : term.factors) {
      int64_t value = facts_of(factor).samples[point];
      if (value == kNoSample || __builtin_mul_overflow(product, value, &product)) return kNoSample;
    }
    if (__builtin_add_overflow(sum, product, &sum)) return kNoSample;
  }
  return sum;
}

// `terms` are canonical.
const Polynomial* intern(std::vector<Term> terms) {
  static auto& table = *new Interned<Polynomial>;
  uint64_t hash = 0;
  for (const Term& term : terms) {
    hash = mix(hash, term.coefficient);
    for (const Atom* factor : term.factors) hash = mix(hash, factor->hash);
  }
  auto equal = [&](const Polynomial& p) { return p.terms == terms; };
  return table.get(hash, equal, [&](Polynomial& p) {
    p.hash = hash;
    p.terms = std::move(terms);
    p.interval = {0, 0};
    for (const Term& term : p.terms) {
      int64_t coefficient = std::clamp(term.coefficient, -kInfinite, kInfinite);
      Range product{coefficient, coefficient};
      for (const Atom* factor : term.factors) {
        product = product * factor->range;
        absorb(p, facts_of(factor));
      }
      p.interval = p.interval + product;
    }
    for (size_t point = 0; point < p.samples.size(); ++point)
      p.samples[point] = sample_of(p.terms, point);
  });
}

const Polynomial* intern(int64_t value) {
  return intern(value == 0 ? std::vector<Term>{} : std::vector<Term>{{value, {}}});
}

// The value of a quotient, min or max. Nothing is indexed where a divisor is 0.
int64_t apply(Atom::Kind kind, int64_t a, int64_t b) {
  if (kind == Atom::kQuotient) return b == 0 ? 0 : floor_div(a, b);
  return kind == Atom::kMin ? std::min(a, b) : std::max(a, b);
}

int64_t sample_of(const Atom& atom, size_t point) {
  uint64_t random = mix(atom.hash, point);
  if (atom.kind == Atom::kSymbol) {
    int64_t low = std::clamp<int64_t>(atom.range.min, -64, kMaxSize);
    int64_t wanted = point < 2 ? low : point < 4 ? atom.hint : low + 1 + random % (point * point);
    return std::clamp(wanted, atom.range.min, atom.range.max);
  }
  int64_t a = facts_of(atom.a).samples[point], b = facts_of(atom.b).samples[point];
  if (a == kNoSample || b == kNoSample) return kNoSample;
  if (atom.kind == Atom::kVariable) {
    if (a <= 0) return kNoSample;
    if (point < 6) return point % 2 * (a - 1);
    return point < 9 ? random % 2 * (a - 1) : random % a;
  }
  return atom.kind == Atom::kQuotient && b <= 0 ? kNoSample : apply(atom.kind, a, b);
}

Expr intern(Atom atom) {
  static auto& table = *new Interned<InternedAtom>;
  atom.hash = mix(mix(mix(atom.kind, atom.a.hash()), atom.b.hash()), atom.id);
  // The hash orders the terms of what files store, and on Arm a char is unsigned.
  for (char c : atom.name) atom.hash = mix(atom.hash, static_cast<signed char>(c));
  bool is_symbol = atom.kind == Atom::kSymbol;
  if (is_symbol) atom.hash = mix(mix(mix(atom.hash, atom.range.min), atom.range.max), atom.hint);
  auto equal = [&](const Atom& other) {
    return other.kind == atom.kind && other.a == atom.a && other.b == atom.b &&
           other.id == atom.id && other.name == atom.name &&
           (!is_symbol || (other.range == atom.range && other.hint == atom.hint));
  };
  return Expr(table.get(atom.hash, equal, [&](InternedAtom& made) {
    static_cast<Atom&>(made) = atom;
    absorb(made, facts_of(atom.a));
    absorb(made, facts_of(atom.b));
    made.has_variables |= atom.kind == Atom::kVariable;
    made.depth += !is_symbol;
    for (size_t point = 0; point < made.samples.size(); ++point)
      made.samples[point] = sample_of(atom, point);
    if (is_symbol || atom.kind == Atom::kVariable) {
      // A leaf is among its own leaves, and so is its polynomial, which is interned here.
      Expr self(&made);
      made.leaves.push_back(self);
      const_cast<Polynomial*>(self.polynomial())->leaves.push_back(self);
    }
  }));
}

template <class ValueOf>
int64_t evaluate(Expr e, ValueOf value_of) {
  int64_t sum = 0;
  for (const Term& term : e.terms()) {
    int64_t product = term.coefficient;
    for (const Atom* factor : term.factors) product = checked(__int128{product} * value_of(factor));
    sum = checked(__int128{sum} + product);
  }
  return sum;
}

std::string text_of(const Atom* atom) {
  auto operand = [](Expr e) {
    bool bare = e.constant() || (e.atom() && e.atom()->kind != Atom::kQuotient);
    return bare ? e.text() : "(" + e.text() + ")";
  };
  switch (atom->kind) {
    case Atom::kSymbol: {
      const std::string& name = atom->name;
      bool like_a_variable = name[0] == 'i' && name.find_first_not_of("0123456789", 1) == name.npos;
      return like_a_variable ? '"' + name + '"' : name;
    }
    case Atom::kVariable:
      return fmt::format("i{}", atom->id);
    case Atom::kQuotient:
      return operand(atom->a) + "/" + operand(atom->b);
    default:
      return fmt::format("{}({}, {})", atom->kind == Atom::kMin ? "min" : "max", atom->a, atom->b);
  }
}

class Substituter {
 public:
  Substituter(const Substitution& replacements, Expr (*divide)(Expr, Expr)) : divide_(divide) {
    for (auto [leaf, value] : replacements) {
      if (!leaf.atom()) continue;  // The variable of an axis of size 1.
      done_.emplace_back(leaf.atom(), value);
      if (leaf != value) changed_.push_back(leaf);
    }
  }

  Expr operator()(Expr e) {
    if (std::ranges::none_of(changed_, [&](Expr leaf) { return e.depends_on(leaf); })) return e;
    std::vector<Term> terms;
    for (const Term& term : e.terms()) {
      Expr product = term.coefficient;
      for (const Atom* factor : term.factors) product = product * replace(factor);
      terms.insert(terms.end(), product.terms().begin(), product.terms().end());
    }
    return Expr(std::move(terms));
  }

 private:
  Expr replace(const Atom* atom) {
    for (auto [known, value] : done_)
      if (known == atom) return value;
    Expr a = (*this)(atom->a), b = (*this)(atom->b);
    Expr value = a == atom->a && b == atom->b    ? Expr(atom)
                 : atom->kind == Atom::kVariable ? Expr::variable(atom->id, a)
                 : atom->kind == Atom::kQuotient ? divide_(a, b)
                 : atom->kind == Atom::kMin      ? min(a, b)
                                                 : max(a, b);
    done_.emplace_back(atom, value);
    return value;
  }

  Expr (*divide_)(Expr, Expr);
  std::vector<Expr> changed_;
  std::vector<std::pair<const Atom*, Expr>> done_;
};

}  // namespace

Expr::Expr(int64_t value) {
  constexpr int64_t kFirst = -8, kEnd = 130;
  static const auto small = [] {
    std::array<const Polynomial*, kEnd - kFirst> all;
    for (int64_t v = kFirst; v < kEnd; ++v) all[v - kFirst] = intern(v);
    return all;
  }();
  polynomial_ = value >= kFirst && value < kEnd ? small[value - kFirst] : intern(value);
}

Expr::Expr(std::vector<Term> terms) {
  for (Term& term : terms) std::ranges::sort(term.factors, atom_precedes);
  std::ranges::sort(terms, term_precedes);
  std::vector<Term> merged;
  for (Term& term : terms) {
    if (!merged.empty() && merged.back().factors == term.factors)
      merged.back().coefficient = checked(__int128{merged.back().coefficient} + term.coefficient);
    else
      merged.push_back(std::move(term));
  }
  std::erase_if(merged, [](const Term& term) { return term.coefficient == 0; });
  polynomial_ = intern(std::move(merged));
}

Expr::Expr(const Atom* atom) : polynomial_(intern(std::vector<Term>{{1, {atom}}})) {}

Expr Expr::symbol(const std::string& name, Range range, int64_t hint) {
  range = {std::clamp(range.min, -kInfinite, kInfinite),
           std::clamp(range.max, -kInfinite, kInfinite)};
  ensure(!name.empty() && range.min <= range.max, "symbol '{}' cannot range from {} to {}", name,
         range.min, range.max);
  hint = std::clamp(hint, range.min, range.max);
  return intern(Atom{.kind = Atom::kSymbol, .name = name, .range = range, .hint = hint});
}

Expr Expr::variable(int id, Expr extent) {
  if (extent == 1) return 0;
  int64_t bound = extent.range().max;
  Range range{0, bound == kInfinite ? kInfinite : std::max<int64_t>(bound - 1, 0)};
  return intern(Atom{.kind = Atom::kVariable, .a = extent, .id = id, .range = range});
}

Expr make_atom(Atom::Kind kind, Expr a, Expr b, Range range) {
  int64_t hint = apply(kind, a.hint(), b.hint());
  return intern(Atom{.kind = kind, .a = a, .b = b, .range = range, .hint = hint});
}

const std::vector<Term>& Expr::terms() const { return polynomial_->terms; }
bool Expr::has_variables() const { return polynomial_->has_variables; }
bool Expr::depends_on(Expr leaf) const { return contains(leaves(), leaf); }
const std::vector<Expr>& Expr::leaves() const { return polynomial_->leaves; }
uint64_t Expr::hash() const { return polynomial_->hash; }

std::optional<int64_t> Expr::constant() const {
  if (terms().empty()) return 0;
  if (!terms()[0].factors.empty()) return std::nullopt;
  return terms()[0].coefficient;
}

const Atom* Expr::atom() const {
  if (terms().size() != 1) return nullptr;
  const Term& term = terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0] : nullptr;
}

int64_t Expr::hint() const {
  return evaluate(*this, [](const Atom* atom) { return atom->hint; });
}

std::string Expr::text() const {
  std::string out;
  for (const Term& term : terms()) {
    bool negative = term.coefficient < 0;
    uint64_t magnitude = negative ? -static_cast<uint64_t>(term.coefficient) : term.coefficient;
    std::vector<std::string> parts;
    if (magnitude != 1 || term.factors.empty()) parts.push_back(std::to_string(magnitude));
    bool alone = parts.empty() && term.factors.size() == 1 && !negative;
    for (const Atom* factor : term.factors) {
      bool bare = alone || factor->kind != Atom::kQuotient;
      parts.push_back(bare ? text_of(factor) : "(" + text_of(factor) + ")");
    }
    out += out.empty() ? (negative ? "-" : "") : (negative ? " - " : " + ");
    out += fmt::to_string(fmt::join(parts, "*"));
  }
  return out.empty() ? "0" : out;
}

Expr operator+(Expr a, Expr b) {
  if (a == 0) return b;
  if (b == 0) return a;
  return Expr(joined(a.terms(), b.terms()));
}

Expr operator-(Expr a) { return a * -1; }

Expr operator-(Expr a, Expr b) {
  if (b == 0) return a;
  std::vector<Term> terms = a.terms();
  for (const Term& term : b.terms())
    terms.push_back({checked(-__int128{term.coefficient}), term.factors});
  return Expr(std::move(terms));
}

Expr operator*(Expr a, Expr b) {
  if (a == 1) return b;
  if (b == 1) return a;
  std::vector<Term> terms;
  for (const Term& x : a.terms())
    for (const Term& y : b.terms())
      terms.push_back(
          {checked(__int128{x.coefficient} * y.coefficient), joined(x.factors, y.factors)});
  return Expr(std::move(terms));
}

Linear linear_in(Expr e, const Atom* atom) {
  std::vector<Term> with, without;
  for (Term term : e.terms()) {
    auto found = std::ranges::find(term.factors, atom);
    bool has_it = found != term.factors.end();
    if (has_it) term.factors.erase(found);
    (has_it ? with : without).push_back(std::move(term));
  }
  return {Expr(std::move(with)), Expr(std::move(without))};
}

Factors factors_of(Expr e) {
  Factors atoms;
  for (const Term& term : e.terms())
    for (const Atom* factor : term.factors)
      if (!contains(atoms, factor)) atoms.push_back(factor);
  return atoms;
}

Factors atoms_of(Expr e) {
  Factors atoms = factors_of(e);
  for (size_t k = 0; k < atoms.size(); ++k) {
    if (atoms[k]->kind == Atom::kVariable) continue;
    for (const Atom* inner : joined(factors_of(atoms[k]->a), factors_of(atoms[k]->b)))
      if (!contains(atoms, inner)) atoms.push_back(inner);
  }
  return atoms;
}

Expr substitute(Expr e, const Substitution& replacements, Expr (*divide)(Expr, Expr)) {
  return Substituter(replacements, divide)(e);
}

Expr substitute(Expr e, const Substitution& replacements) {
  return substitute(e, replacements, [](Expr a, Expr b) { return a / b; });
}

void Sizes::bind(Expr symbol, int64_t value) {
  const Atom* atom = symbol.atom();
  if (!atom) fail<InternalError>("{} is no symbol, so it cannot be bound", symbol);
  // Sorted, so that equality does not depend on the order of binding.
  auto place =
      std::ranges::lower_bound(values_, atom, std::less{}, [](auto& v) { return v.first; });
  if (place != values_.end() && place->first == atom)
    place->second = value;
  else
    values_.emplace(place, atom, value);
}

bool Sizes::knows(Expr e) const {
  return std::ranges::all_of(e.leaves(), [&](Expr leaf) {
    return std::ranges::any_of(values_, [&](auto& v) { return v.first == leaf.atom(); });
  });
}

int64_t Sizes::value_of(const Atom* atom) const {
  if (atom->kind > Atom::kVariable) return apply(atom->kind, (*this)(atom->a), (*this)(atom->b));
  for (auto [known, value] : values_)
    if (known == atom) return value;
  fail<InternalError>("{} has no value yet", Expr(atom));
}

int64_t Sizes::operator()(Expr e) const {
  return evaluate(e, [this](const Atom* atom) { return value_of(atom); });
}

Ints Sizes::operator()(const std::vector<Expr>& shape) const {
  return mapped(shape, [this](Expr e) { return (*this)(e); });
}

}  // namespace kiln
