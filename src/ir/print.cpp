#include "ir/text.h"

namespace kiln {
namespace {

std::string quote(std::string_view text) {
  std::string out = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\' || c == '\n') out += '\\';
    out += c == '\n' ? 'n' : c;
  }
  return out + '"';
}

template <class T>
std::string list(const std::vector<T>& items) {
  return fmt::format("[{}]", fmt::join(items, ", "));
}

enum class Origins : uint8_t { none, whole, portable };

std::string origin_text(const Node& node, Origins origins) {
  if (origins == Origins::none || !node.origin) return "";
  const Origin& origin = *node.origin;
  return fmt::format(
      " origin=[{}, {}, {}]", quote(origin.op), quote(origin.module),
      quote(origins == Origins::portable ? portable_source(origin.source) : origin.source));
}

// Appends to `symbols` those that it meets.
void print_lines(const Graph& graph, Origins origins, const std::string& indent,
                 std::vector<Expr>& symbols, std::string& out) {
  auto declare = [&](const std::vector<Expr>& more) {
    for (Expr symbol : more)
      if (!contains(symbols, symbol)) symbols.push_back(symbol);
  };
  auto line = [&](const std::string& text) { out += indent + text + '\n'; };
  for (const auto& node : graph.nodes) {
    for (const auto& body : node->bodies) {
      line("body");
      print_lines(*body, origins, indent + "  ", symbols, out);
      line("end");
    }
    declare(symbols_of(*node));
    line(print(*node) + origin_text(*node, origins));
  }
  for (const auto& [margin, reason] : graph.requirements) {
    declare(margin.leaves());
    line(fmt::format("require {} >= 0 {}", margin, quote(reason)));
  }
  for (Value x : graph.stride_sensitive) line(fmt::format("stride_sensitive %{}", x->id));
  for (Value x : graph.complex) line(fmt::format("complex %{}", x->id));
  for (auto [input, value] : graph.updates)
    line(fmt::format("update %{} = %{}", input->id, value->id));
  for (const Output& output : graph.outputs)
    line(fmt::format("output %{}{}{}{}", output.value->id,
                     output.order.empty() ? "" : " order=" + list(output.order),
                     output.is_size ? " size" : "", output.is_complex ? " complex" : ""));
}

std::string print_graph(const Graph& graph, Origins origins) {
  std::vector<Expr> symbols;
  std::string body;
  print_lines(graph, origins, "", symbols, body);
  std::string head;
  for (Expr symbol : symbols) {
    const Atom& atom = *symbol.atom();
    head += fmt::format("symbol {} min={}{} hint={}\n", symbol, atom.range.min,
                        atom.range.max == kMaxSize ? "" : fmt::format(" max={}", atom.range.max),
                        atom.hint);
  }
  for (const auto& program : graph.later_programs)
    body += "program\n" + print_graph(*program, origins);
  return head + body;
}

}  // namespace

std::string print(const Node& node, bool with_origin) {
  bool is_map = node.op == Op::map;
  auto operands = mapped(node.in, [](Value x) { return fmt::format("%{}", x->id); });
  std::string out =
      fmt::format("%{} = {}({}) {}{}", node.id, is_map ? name_of(node.fn) : name_of(node.op),
                  fmt::join(operands, ", "), node.dtype, list(node.shape));
  const std::string name = node.op == Op::call ? text_of(node.callee) : node.name;
  if (!name.empty()) out += " name=" + quote(name);
  if (!is_map && node.fn != Fn::none) out += fmt::format(" fn={}", name_of(node.fn));
  if (node.cell != Cell::none) out += fmt::format(" cell={}", name_of(node.cell));
  if (!node.index.empty()) out += " index=" + list(node.index);
  if (!node.axes.empty()) out += " axes=" + list(node.axes);
  if (const Scalar value = value_in_text(node); node.op == Op::constant || value != Scalar())
    out += " value=" + value.text();
  if (const Window& window = node.window; window != Window())
    out += fmt::format(" stride={} padding={} dilation={} groups={}", list(window.stride),
                       list(window.padding), list(window.dilation), window.groups);
  if (node.exact) out += " exact";
  if (node.causal) out += " causal";
  if (node.spelled) out += " spelled";
  if (node.cap != 0) out += " cap=" + Scalar(node.cap).text();
  for (auto [role, role_name] : kNamedRoles)
    if (node.roles.has(role)) out += fmt::format(" {}", role_name);
  if (node.gaps) out += " gaps";
  if (node.tf32) out += " tf32";
  if (node.full_precision) out += " wide";
  if (node.sparse) out += " sparse";
  return out + origin_text(node, with_origin ? Origins::whole : Origins::none);
}

std::string print(const Graph& graph, bool with_origins) {
  return print_graph(graph, with_origins ? Origins::whole : Origins::none);
}

std::string print_portable(const Graph& graph) { return print_graph(graph, Origins::portable); }

std::string portable_source(std::string source) {
  std::ranges::replace(source, '\\', '/');
  for (const std::string_view packages : {"/site-packages/", "/dist-packages/"})
    if (const size_t at = source.rfind(packages); at != source.npos)
      return source.substr(at + packages.size());
  // A relative path may be one that has been cut already.
  const bool is_absolute = source.starts_with('/') || source.find(":/") != source.npos;
  return is_absolute || source.starts_with('.') ? source.substr(source.rfind('/') + 1) : source;
}

}  // namespace kiln
