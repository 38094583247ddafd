#include <charconv>
#include <list>

#include "ir/builder.h"
#include "ir/programs.h"
#include "ir/text.h"
#include "ir/verify.h"

namespace kiln {
namespace {

// Multiplying sums out takes exponential time, and most work on a shape quadratic time.
constexpr size_t kMaxTerms = 1024, kMaxFactors = 64, kMaxAxes = 128;

Expr bounded(Expr e) {
  if (e.terms().size() > kMaxTerms || (e != 0 && e.terms()[0].factors.size() > kMaxFactors))
    fail<InputError>("an expression has too many terms or factors");
  return e;
}

// The tokens of one line.
class Scanner {
 public:
  explicit Scanner(std::string_view line = {}) : rest_(line) {}

  char peek() {
    while (!rest_.empty() && std::isspace(static_cast<unsigned char>(rest_[0])))
      rest_.remove_prefix(1);
    return rest_.empty() || rest_[0] == '#' ? '\0' : rest_[0];
  }

  bool accept(char c) {
    if (peek() != c) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(char c) {
    if (!accept(c)) expected(fmt::format("'{}'", c));
  }

  std::string word() {
    return take("a name", [](unsigned char c) { return std::isalnum(c) || c == '_' || c >= 128; });
  }

  std::string string() {
    expect('"');
    std::string text;
    for (size_t k = 0; k < rest_.size(); ++k) {
      if (rest_[k] == '"') {
        rest_.remove_prefix(k + 1);
        return text;
      }
      bool escaped = rest_[k] == '\\' && k + 1 < rest_.size();
      k += escaped;
      text += escaped && rest_[k] == 'n' ? '\n' : rest_[k];
    }
    expected("a closing quote");
  }

  template <class T>
  T number() {
    peek();
    T value;
    auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc()) expected("a number");
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  Scalar scalar() {
    peek();
    bool is_real = rest_.substr(0, rest_.find(' ')).find_first_of(".en") != rest_.npos;
    return is_real ? Scalar(number<double>()) : Scalar(number<int64_t>());
  }

  template <class F>
  auto list(F item, char open = '[', char close = ']') {
    std::vector<decltype(item())> items;
    expect(open);
    while (!accept(close)) {
      if (!items.empty()) expect(',');
      items.push_back(item());
    }
    return items;
  }

  Ints integers() {
    return list([&] { return number<int64_t>(); });
  }

  [[noreturn]] void expected(std::string_view what) const {
    fail<InputError>("expected {} at '{}'", what, rest_.substr(0, 20));
  }

 private:
  template <class F>
  std::string take(const char* what, F belongs) {
    peek();
    std::string text(rest_.begin(), std::find_if_not(rest_.begin(), rest_.end(), belongs));
    if (text.empty()) expected(what);
    rest_.remove_prefix(text.size());
    return text;
  }

  std::string_view rest_;
};

// Removes the text up to the next space from `rest`, with that space, and returns it.
std::string_view next_word(std::string_view& rest) {
  const size_t space = rest.find(' ');
  if (space == rest.npos) return {};
  return std::exchange(rest, rest.substr(space + 1)).substr(0, space);
}

// The inverse of text_of.
Callee callee_named(const std::string& name) {
  if (name == "fft") return Fft();
  if (name == "nms") return Nms();
  std::string_view rest = name;
  const std::string_view family = next_word(rest);
  if (family == "kernel") return UserKernel::from_code(rest);
  if (family != "collective") fail<InputError>("the function is unknown: '{}'", name);
  const auto kind = enum_named(next_word(rest), Collective::Kind::reduce_scatter);
  const auto reduction = enum_named(next_word(rest), Collective::Reduction::avg);
  if (!kind || !reduction) fail<InputError>("the collective is unknown: '{}'", name);
  return Collective{*kind, *reduction, std::string(rest)};
}

// The text form describes a callee by the call's `name` and `value`.
void resolve_callee(Node& call) {
  call.callee = callee_named(std::exchange(call.name, {}));
  if (auto* kernel = std::get_if<UserKernel>(&call.callee)) {
    if (call.value != 0 && call.value != 1) fail<InputError>("a kernel's value is 0 or 1");
    kernel->starts_from_last = std::exchange(call.value, {}) == 1;
  }
}

// The form that has a role for each operand, and no other named roles than those that `node` has so
// far. `verify` refuses a node without one.
Roles roles_of(const Node& node) {
  for (Roles form : forms_of(node.op)) {
    auto agrees = [&](NamedRole each) { return form.has(each.role) == node.roles.has(each.role); };
    if (form.size() == node.in.size() && std::ranges::all_of(kNamedRoles, agrees)) return form;
  }
  return node.roles;
}

class Parser {
 public:
  void parse_line(std::string_view line) {
    in_ = Scanner(line);
    variables_.clear();
    if (!in_.peek()) return;
    if (in_.peek() == '%')
      node();
    else
      statement(in_.word());
    if (in_.peek()) in_.expected("the end of the line");
  }

  Graph finish() {
    end_program();
    verify_programs(*first_);
    return std::move(*first_);
  }

 private:
  static constexpr size_t kMaxNesting = 32;

  struct Scope {
    Builder builder;
    std::unordered_map<std::string, Value> values;
    std::vector<std::shared_ptr<const Graph>> bodies;  // For the next node.
  };
  Scope& scope() { return scopes_.back(); }

  Graph close_scope() {
    if (!scope().bodies.empty()) fail<InputError>("a body belongs to no node");
    verify(scope().builder.graph());
    Graph graph = scope().builder.finish();
    scopes_.pop_back();
    return graph;
  }

  void end_program() {
    if (scopes_.size() > 1) fail<InputError>("a body has no end");
    if (first_)
      first_->later_programs.push_back(std::make_shared<const Graph>(close_scope()));
    else
      first_ = close_scope();
    scopes_.emplace_back();
    symbols_.clear();
  }

  void statement(const std::string& keyword) {
    Graph& graph = scope().builder.graph();
    if (keyword == "symbol") {
      symbol();
    } else if (keyword == "require") {
      Expr margin = sum();
      for (char c : {'>', '=', '0'}) in_.expect(c);
      graph.requirements.push_back({margin, in_.string()});
    } else if (keyword == "stride_sensitive") {
      graph.stride_sensitive.push_back(value());
    } else if (keyword == "complex") {
      graph.complex.push_back(value());
    } else if (keyword == "program") {
      end_program();
    } else if (keyword == "body") {
      if (scopes_.size() > kMaxNesting) fail<InputError>("bodies are nested too deeply");
      scopes_.emplace_back();
    } else if (keyword == "end" && scopes_.size() > 1) {
      auto body = std::make_shared<const Graph>(close_scope());
      scope().bodies.push_back(std::move(body));
    } else if (keyword == "update") {
      Value input = value();
      in_.expect('=');
      graph.updates.push_back({input, value()});
    } else if (keyword == "output") {
      Output& output = graph.outputs.emplace_back(Output{value()});
      attributes([&](const std::string& key) {
        if (key == "order") output.order = in_.integers();
        output.is_size |= key == "size";
        output.is_complex |= key == "complex";
        return key == "order" || key == "size" || key == "complex";
      });
    } else {
      fail<InputError>("'{}' starts no statement", keyword);
    }
  }

  // Reads `key=value` and `flag` up to the end of the line. `read` says whether it knows the key.
  template <class F>
  void attributes(F read) {
    while (in_.peek()) {
      std::string key = in_.word();
      in_.accept('=');
      if (!read(key)) fail<InputError>("'{}' is no attribute", key);
    }
  }

  void symbol() {
    std::string name = in_.peek() == '"' ? in_.string() : in_.word();
    Range range;
    int64_t hint = 0;
    attributes([&](const std::string& key) {
      if (key != "min" && key != "max" && key != "hint") return false;
      (key == "min" ? range.min : key == "max" ? range.max : hint) = in_.number<int64_t>();
      return true;
    });
    if (!symbols_.try_emplace(name, Expr::symbol(name, range, hint)).second)
      fail<InputError>("the symbol '{}' is declared twice", name);
  }

  void node() {
    in_.expect('%');
    std::string label = in_.word();
    in_.expect('=');
    Node node;
    std::string op = in_.word();
    if (auto known = enum_named(op, Op::copy)) {
      node.op = *known;
    } else {
      node.op = Op::map;
      node.fn = function(op);
    }
    node.in = in_.list([&] { return value(); }, '(', ')');
    node.dtype = dtype();
    node.shape = expressions();
    variables_ =
        axes_of(node.op == Op::scatter && node.in.size() > 1 ? node.updates()->shape : node.shape);
    attributes([&](const std::string& key) { return attribute(node, key); });
    node.roles = roles_of(node);
    if (node.op == Op::call) resolve_callee(node);
    node.bodies = std::exchange(scope().bodies, {});
    if (!scope().values.try_emplace(label, scope().builder.add_node(std::move(node))).second)
      fail<InputError>("%{} is defined twice", label);
  }

  bool attribute(Node& node, const std::string& key) {
    for (auto [role, name] : kNamedRoles)
      if (key == name) return node.roles.add(role), true;
    // clang-format off
    if (key == "name") node.name = in_.string();
    else if (key == "fn") node.fn = function(in_.word());
    else if (key == "cell") node.cell = cell(in_.word());
    else if (key == "index") node.index = expressions();
    else if (key == "axes") node.axes = in_.integers();
    else if (key == "value") node.value = in_.scalar();
    else if (key == "stride") node.window.stride = in_.integers();
    else if (key == "padding") node.window.padding = in_.integers();
    else if (key == "dilation") node.window.dilation = in_.integers();
    else if (key == "groups") node.window.groups = in_.number<int64_t>();
    else if (key == "exact") node.exact = true;
    else if (key == "causal") node.causal = true;
    else if (key == "spelled") node.spelled = true;
    else if (key == "cap") node.cap = in_.scalar().real();
    else if (key == "gaps") node.gaps = true;
    else if (key == "tf32") node.tf32 = true;
    else if (key == "wide") node.full_precision = true;
    else if (key == "sparse") node.sparse = true;
    else if (key == "origin") node.origin = origin();
    else return false;
    // clang-format on
    return true;
  }

  std::shared_ptr<const Origin> origin() {
    auto parts = in_.list([&] { return in_.string(); });
    if (parts.size() != 3) fail<InputError>("an origin is an op, a module and a source line");
    return std::make_shared<Origin>(Origin{parts[0], parts[1], parts[2]});
  }

  static Fn function(const std::string& name) {
    if (auto fn = enum_named(name, Fn::argmax)) return *fn;
    fail<InputError>("'{}' is no op or function", name);
  }

  static Cell cell(const std::string& name) {
    if (auto known = enum_named(name, Cell::lstm)) return *known;
    fail<InputError>("'{}' is no cell", name);
  }

  DType dtype() {
    std::string name = in_.word();
    for (DType type : kAllDTypes)
      if (name == short_name(type)) return type;
    fail<InputError>("'{}' is no dtype", name);
  }

  Value value() {
    in_.expect('%');
    std::string label = in_.word();
    if (auto found = scope().values.find(label); found != scope().values.end())
      return found->second;
    fail<InputError>("%{} is not defined", label);
  }

  std::vector<Expr> expressions() {
    size_t count = 0;
    return in_.list([&] {
      if (++count > kMaxAxes) fail<InputError>("a tensor has more than {} axes", kMaxAxes);
      return sum();
    });
  }

  Expr sum() {
    const Expr first = product();
    if (in_.peek() != '+' && in_.peek() != '-') return first;
    std::vector<Term> terms = first.terms();
    while (terms.size() <= kMaxTerms) {
      const bool adds = in_.accept('+');
      if (!adds && !in_.accept('-')) return Expr(std::move(terms));
      terms = joined(std::move(terms), (adds ? product() : -product()).terms());
    }
    fail<InputError>("an expression has too many terms");
  }

  Expr product() {
    for (Expr e = factor();; e = bounded(e)) {
      const char sign = in_.peek();
      if (!in_.accept('*') && !in_.accept('/') && !in_.accept('%')) return e;
      const Expr other = factor();
      if (e.terms().size() * other.terms().size() > 16 * kMaxTerms)
        fail<InputError>("an expression has too many terms");
      e = sign == '*' ? e * other : sign == '/' ? e / other : e % other;
    }
  }

  Expr factor() {
    if (++depth_ > 200) fail<InputError>("an expression is nested too deeply");
    Expr e = primary();
    --depth_;
    return e;
  }

  Expr primary() {
    bool negative = in_.accept('-');
    if (in_.peek() >= '0' && in_.peek() <= '9') {
      auto magnitude = in_.number<uint64_t>();
      if (magnitude > uint64_t{INT64_MAX} + negative)
        fail<InputError>("{} is too large", magnitude);
      return static_cast<int64_t>(negative ? -magnitude : magnitude);
    }
    if (negative) return -factor();
    if (in_.accept('(')) {
      Expr e = sum();
      in_.expect(')');
      return e;
    }
    bool is_quoted = in_.peek() == '"';
    std::string name = is_quoted ? in_.string() : in_.word();
    if ((name == "min" || name == "max") && in_.peek() == '(') {
      auto both = in_.list([&] { return sum(); }, '(', ')');
      if (both.size() != 2) fail<InputError>("{} takes two operands", name);
      return name == "min" ? min(both[0], both[1]) : max(both[0], both[1]);
    }
    for (size_t k = 0; k < variables_.size() && !is_quoted; ++k)
      if (name == "i" + std::to_string(k)) return variables_[k];
    if (auto found = symbols_.find(name); found != symbols_.end()) return found->second;
    fail<InputError>("'{}' is no symbol or axis", name);
  }

  Scanner in_;
  std::optional<Graph> first_;  // Once it has ended.
  std::list<Scope> scopes_{1};
  std::unordered_map<std::string, Expr> symbols_;
  Index variables_;  // What i0, i1, ... mean on this line.
  int depth_ = 0;
};

}  // namespace

Graph parse(std::string_view text) {
  Parser parser;
  int number = 0;
  try {
    while (!text.empty()) {
      size_t end = std::min(text.find('\n'), text.size());
      ++number;
      parser.parse_line(text.substr(0, end));
      text.remove_prefix(std::min(end + 1, text.size()));
    }
    return parser.finish();
  } catch (const Error& error) {
    fail<InputError>("line {} of the graph's text: {}", number, error.what());
  }
}

}  // namespace kiln
