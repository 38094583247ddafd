#include "cuda/codegen/source.h"

#include <bit>

namespace kiln::cuda {

void Source::add_line(const std::string& text) {
  if (text.starts_with('}')) depth_--;
  text_ += fmt::format("{:{}}{}\n", "", text.empty() ? 0 : 2 * depth_, text);
  if (text.ends_with('{')) depth_++;
}

void Source::uses(Expr e) {
  if (!wide_ && !contains(kernel_.narrow, e)) kernel_.narrow.push_back(e);
}

std::string Source::index(Expr e, const Namer& namer) {
  uses(e);
  return e.constant() ? fmt::format("Index({})", e) : polynomial(e, namer);
}

std::string Source::polynomial(Expr e, const Namer& namer) {
  std::string sum;
  for (const Term& term : e.terms()) {
    auto factors = mapped(term.factors, [&](const Atom* x) { return atom(x, namer); });
    const uint64_t size = term.coefficient < 0 ? -static_cast<uint64_t>(term.coefficient)
                                               : static_cast<uint64_t>(term.coefficient);
    if (size != 1 || factors.empty()) factors.push_back(std::to_string(size));
    const char* sign = term.coefficient < 0 ? (sum.empty() ? "-" : " - ")
                       : sum.empty()        ? ""
                                            : " + ";
    sum += fmt::format("{}{}", sign, fmt::join(factors, " * "));
  }
  return sum.empty() ? "0" : sum;
}

std::string Source::atom(const Atom* x, const Namer& namer) {
  if (x->kind == Atom::kVariable) return namer ? namer(x) : fmt::format("i{}", x->id);
  if (x->kind == Atom::kSymbol) {
    std::vector<Expr>& symbols = kernel_.symbols;
    if (!contains(symbols, Expr(x))) symbols.emplace_back(x);
    return fmt::format("Index(a.s{})", std::ranges::find(symbols, Expr(x)) - symbols.begin());
  }
  const char* function = x->kind == Atom::kMin   ? "smaller"
                         : x->kind == Atom::kMax ? "larger"
                         : provably_le(0, x->a)  ? "quotient"
                                                 : "floor_div";
  const std::string first = polynomial(x->a, namer);
  return fmt::format("{}<Index>({}, {})", function, first, polynomial(x->b, namer));
}

void Source::size_function(std::string_view name, Expr e) {
  line("inline Index {}(const Args& a) {{ return {}; }}", name, index(e));
}

std::string Source::pointer(int slot, DType dtype) {
  if (redirected_.contains(slot)) return redirected_[slot];
  if (copies_ > 1) {
    for (int k = 0; k < copies_; k++) types_.try_emplace(slot + k * slots_per_copy_, dtype);
    return fmt::format("reinterpret_cast<{}* const*>(&a.p{})[copy * {}]", dtype, slot,
                       slots_per_copy_);
  }
  if (types_.try_emplace(slot, dtype).first->second == dtype) return fmt::format("a.p{}", slot);
  return fmt::format("reinterpret_cast<{}*>(a.p{})", dtype, slot);
}

Kernel Source::finish(std::string_view header, std::string_view body, int threads, int maps) {
  std::string out =
      fmt::format("#include \"{}\"\n\nusing Index = {};\nconstexpr int THREADS = {};\n", header,
                  wide_ ? "i64" : "i32", threads);
  out += "struct Args {\n";
  if (maps) out += fmt::format("  TensorMap maps[{}];\n", maps);
  out += "  Control control;\n";
  kernel_.slots = types_.empty() ? 0 : types_.rbegin()->first + 1;
  for (int slot = 0; slot < kernel_.slots; slot++)
    out += fmt::format("  {}* p{};\n", types_.contains(slot) ? short_name(types_[slot]) : "void",
                       slot);
  for (size_t k = 0; k < kernel_.symbols.size(); k++) out += fmt::format("  i64 s{};\n", k);
  kernel_.source = out + "};\n\n" + text_;
  if (!body.empty()) kernel_.source += fmt::format("\n#include \"{}\"\n", body);
  kernel_.threads = threads;
  kernel_.maps = maps;
  kernel_.shared_limit = task_.architecture.shared_bytes;
  return std::move(kernel_);
}

std::string literal(Scalar value, DType dtype) {
  const DType type = compute_type(dtype);
  if (!is_float(type)) {
    const int64_t v = value.integer();
    if (v == std::numeric_limits<int64_t>::min()) return "i64(1ull << 63)";
    return fmt::format("{}({})", type, v);
  }
  const double v = value.real();
  if (type == DType::f32 && std::isfinite(static_cast<float>(v)))
    return fmt::format("{:#}f", static_cast<float>(v));
  if (type == DType::f64 && std::isfinite(v)) return fmt::format("{:#}", v);
  if (type == DType::f64) return fmt::format("bit_cast<f64>({:#x}ull)", std::bit_cast<uint64_t>(v));
  return fmt::format("bit_cast<f32>({:#x}u)", std::bit_cast<uint32_t>(static_cast<float>(v)));
}

int64_t alignment_of(Expr e, int64_t limit) {
  for (const Term& term : e.terms()) limit = std::gcd(limit, term.coefficient);
  return limit;
}

}  // namespace kiln::cuda
