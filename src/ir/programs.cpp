#include "ir/programs.h"

#include "ir/builder.h"

namespace kiln {
namespace {

Value named(std::span<const Value> values, const std::string& name) {
  const auto found = std::ranges::find(values, name, &Node::name);
  return found == values.end() ? nullptr : *found;
}

// A copy of one program that takes `inputs` and `weights`, which are nodes of other programs.
Graph taking(const Graph& program, const Values& inputs, const Values& weights, size_t arguments,
             const Values& complex) {
  Builder b;
  Graph& result = b.graph();
  result.requirements = program.requirements;
  std::map<std::string, Value> held;
  for (Value x : joined(program.weights, {program.inputs.begin() + static_cast<int>(arguments),
                                          program.inputs.end()}))
    if (!held.emplace(x->name, x).second) fail<Unsupported>("two tensors are named '{}'", x->name);

  Values made(program.nodes.size());
  for (size_t k = 0; Value wanted : joined(inputs, weights)) {
    const Value own = k < arguments ? program.inputs[k] : held[wanted->name];
    k++;
    Node node = own ? *own : *wanted;
    if (contains(program.stride_sensitive, own) && own->axes != wanted->axes)
      fail<Unsupported>("it needs other strides for '{}'", own->name);
    if (own && own->op == Op::input && wanted->op == Op::weight)
      fail<Unsupported>("it writes to '{}', which the other sizes only read", own->name);
    std::tie(node.op, node.axes) = std::tie(wanted->op, wanted->axes);
    const Value added = b.add_node(std::move(node));
    if (own) made[own->id] = added;
    if (contains(complex, wanted)) result.complex.push_back(added);
  }
  auto copy_of = [&](Value x) { return made[x->id]; };
  for (const auto& node : program.nodes) {
    if (made[node->id]) continue;
    if (node->op == Op::input)
      fail<Unsupported>("it writes to '{}', which the other sizes do not", node->name);
    made[node->id] = b.rebuild(*node, mapped(node->in, copy_of));
  }
  for (Output& output : result.outputs = program.outputs) output.value = copy_of(output.value);
  for (auto [input, value] : program.updates)
    result.updates.push_back({copy_of(input), copy_of(value)});
  result.stride_sensitive = mapped(program.stride_sensitive, copy_of);
  return b.finish();
}

// What must be equal in all programs.
std::string outline_of(const Graph& program) {
  std::string text;
  for (Value x : joined(program.inputs, program.weights)) {
    const bool is_weight = x->op == Op::weight;
    text += fmt::format("{} {} {} {} {} {};", x->dtype, x->rank(), x->axes, x->index.size(),
                        contains(program.complex, x),
                        is_weight ? fmt::format("[{}]", fmt::join(x->shape, " ")) : "");
  }
  for (const Output& y : program.outputs)
    text += fmt::format("{} {} {};", y.value->dtype, y.is_size, y.is_complex);
  return text;
}

}  // namespace

std::vector<const Graph*> programs_of(const Graph& graph) {
  std::vector<const Graph*> all{&graph};
  for (const auto& program : graph.later_programs) all.push_back(program.get());
  return all;
}

Graph map_programs(const Graph& graph, const std::function<Graph(const Graph&)>& f) {
  Graph result = f(graph);
  for (const auto& program : graph.later_programs)
    result.later_programs.push_back(std::make_shared<const Graph>(f(*program)));
  return result;
}

Graph with_program(const Graph& graph, const Graph& program, size_t arguments) {
  ensure(arguments <= std::min(graph.inputs.size(), program.inputs.size()),
         "a program has fewer than {} inputs", arguments);
  Values weights = graph.weights;
  const auto state = std::span(graph.inputs).subspan(arguments);
  for (Value x : program.weights)
    if (!named(graph.weights, x->name) && !named(state, x->name)) weights.push_back(x);
  const Values complex = joined(graph.complex, program.complex);
  auto aligned = [&](const Graph& x) {
    return taking(x, graph.inputs, weights, arguments, complex);
  };
  Graph result = map_programs(graph, aligned);
  result.later_programs.push_back(std::make_shared<const Graph>(aligned(program)));
  if (outline_of(*result.later_programs.back()) != outline_of(result))
    fail<Unsupported>("its tensors have other types than those of the other sizes");
  return result;
}

void verify_programs(const Graph& graph) {
  if (graph.later_programs.empty()) return;
  const std::string outline = outline_of(graph);
  for (const auto& program : graph.later_programs)
    if (outline_of(*program) != outline)
      fail<InputError>("the programs differ in their inputs, weights or outputs");
}

}  // namespace kiln
