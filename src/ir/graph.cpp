#include "ir/graph.h"

#include <bit>
#include <limits>

namespace kiln {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// To the nearest number with `digits` significant bits and exponents as given, ties to even.
double round_to_format(double v, int digits, int min_exponent, int max_exponent) {
  if (!std::isfinite(v) || v == 0) return v;
  int last_place = std::max(std::ilogb(v), min_exponent) - (digits - 1);
  double rounded = std::ldexp(std::nearbyint(std::ldexp(v, -last_place)), last_place);
  return std::abs(rounded) < std::ldexp(2.0, max_exponent) ? rounded : std::copysign(kInfinity, v);
}

}  // namespace

const char* name_of(Op op) {
  constexpr const char* kNames[] = {
      "input",     "weight",     "constant", "index",  "map",  "cast",   "view",           "pad",
      "concat",    "gather",     "scatter",  "reduce", "scan", "matmul", "grouped_matmul", "conv",
      "attention", "recurrence", "read",     "seed",   "sort", "call",   "loop",           "branch",
      "result",    "copy"};
  static_assert(std::size(kNames) == static_cast<size_t>(Op::copy) + 1);
  return kNames[static_cast<int>(op)];
}

const char* name_of(Fn fn) {
  constexpr const char* kNames[] = {
      "none",    "sqrt",    "rsqrt",   "exp",   "exp2",     "expm1",     "log",     "log2",
      "log10",   "log1p",   "sin",     "cos",   "tan",      "asin",      "acos",    "atan",
      "sinh",    "cosh",    "tanh",    "asinh", "acosh",    "atanh",     "erf",     "erfc",
      "lgamma",  "sigmoid", "gelu",    "floor", "ceil",     "trunc",     "round",   "neg",
      "abs",     "bitcast", "bit_not", "add",   "sub",      "mul",       "div",     "rem",
      "min",     "max",     "pow",     "atan2", "copysign", "nextafter", "bit_and", "bit_or",
      "bit_xor", "shl",     "shr",     "eq",    "ne",       "lt",        "le",      "select",
      "argmin",  "argmax"};
  static_assert(std::size(kNames) == static_cast<size_t>(Fn::argmax) + 1);
  return kNames[static_cast<int>(fn)];
}

const char* name_of(Cell cell) {
  constexpr const char* kNames[] = {"none", "tanh", "relu", "gru", "lstm"};
  static_assert(std::size(kNames) == static_cast<size_t>(Cell::lstm) + 1);
  return kNames[static_cast<int>(cell)];
}

int arity(Fn fn) {
  if (fn == Fn::none) return 0;
  if (fn <= Fn::bit_not || is_arg_reduction(fn)) return 1;
  return fn == Fn::select ? 3 : 2;
}

double Scalar::real() const {
  return is_real() ? std::get<double>(value_) : static_cast<double>(std::get<int64_t>(value_));
}

int64_t Scalar::integer() const {
  if (!is_real()) return std::get<int64_t>(value_);
  return std::abs(real()) < 0x1p63 ? static_cast<int64_t>(real()) : INT64_MIN;
}

Scalar Scalar::to(DType dtype) const {
  // PyTorch reaches the 16-bit types through float32.
  auto single = [&] {
    return is_real() ? round_to_format(real(), 24, -126, 127) : static_cast<float>(integer());
  };
  switch (dtype) {
    case DType::b8:
      return real() != 0;
    case DType::u8:
      return static_cast<uint8_t>(integer());
    case DType::i8:
      return static_cast<int8_t>(integer());
    case DType::i16:
      return static_cast<int16_t>(integer());
    case DType::i32:
      return static_cast<int32_t>(integer());
    case DType::i64:
      return integer();
    case DType::f16:
      return round_to_format(single(), 11, -14, 15);
    case DType::bf16:
      return round_to_format(single(), 8, -126, 127);
    case DType::e4m3: {  // It has no infinity, and the code after 448 is NaN.
      const double rounded = round_to_format(single(), 4, -6, 8);
      return std::abs(rounded) <= 448 ? rounded : std::nan("");
    }
    case DType::e5m2:
      return round_to_format(single(), 3, -14, 15);
    case DType::f32:
      return single();
    case DType::f64:
      break;
  }
  return real();
}

std::string Scalar::text() const {
  if (!is_real()) return std::to_string(integer());
  std::string text = fmt::to_string(real());
  return text.find_first_of(".en") == text.npos ? text + ".0" : text;
}

bool Scalar::operator==(const Scalar& other) const {
  if (is_real() != other.is_real()) return false;
  return is_real() ? std::bit_cast<uint64_t>(real()) == std::bit_cast<uint64_t>(other.real())
                   : integer() == other.integer();
}

DType same_bits(DType dtype) {
  if (byte_size(dtype) == 8) return is_float(dtype) ? DType::i64 : DType::f64;
  return is_float(dtype) ? DType::i32 : DType::f32;
}

Scalar identity_of(Fn fn, DType dtype) {
  if (fn == Fn::add || fn == Fn::mul) return Scalar(fn == Fn::mul).to(dtype);
  bool highest = fn == Fn::min || fn == Fn::argmin;
  ensure(highest || fn == Fn::max || fn == Fn::argmax, "{} is no reduction", name_of(fn));
  if (is_float(dtype)) return highest ? kInfinity : -kInfinity;
  if (dtype == DType::b8) return highest;
  if (dtype == DType::u8) return highest ? 255 : 0;
  int64_t largest = INT64_MAX >> (64 - 8 * byte_size(dtype));
  return highest ? largest : -largest - 1;
}

Scalar value_in_text(const Attributes& x) {
  const auto* kernel = x.calls<UserKernel>();
  return kernel ? Scalar(kernel->starts_from_last) : x.value;
}

void Node::set_operand(Role role, Value x) {
  if (!x) return;
  const auto place = in.begin() + roles.position_of(role);
  if (roles.has(role)) {
    *place = x;
  } else {
    in.insert(place, x);
    roles.add(role);
  }
}

std::vector<Expr> symbols_of(const Node& node) {
  std::vector<Expr> symbols;
  auto add = [&](Expr e, const std::vector<Expr>& except = {}) {
    for (Expr leaf : e.leaves())
      if (leaf.atom()->kind == Atom::kSymbol && !contains(symbols, leaf) && !contains(except, leaf))
        symbols.push_back(leaf);
  };
  for (Expr e : node.shape) add(e);
  for (Expr e : node.index) add(e);
  for (const auto& body : node.bodies) {
    const std::vector<Expr> own = symbols_defined_in(*body);
    for (const auto& inner : body->nodes)
      for (Expr symbol : symbols_of(*inner)) add(symbol, own);
    for (const Requirement& requirement : body->requirements) add(requirement.margin, own);
  }
  return symbols;
}

std::span<const Expr> symbols_defined_by(const Node& node) {
  if (node.op != Op::read && node.op != Op::branch) return {};
  return std::span(node.index).subspan(node.op == Op::branch);
}

std::vector<Expr> symbols_defined_in(const Graph& graph) {
  std::vector<Expr> symbols;
  for (const auto& node : graph.nodes)
    for (Expr symbol : symbols_defined_by(*node)) symbols.push_back(symbol);
  return symbols;
}

}  // namespace kiln
