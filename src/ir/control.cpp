// The Builder's loops and branches. A body is built in line, among the nodes around it, and is then
// copied into a graph of its own. What it left behind is dead.
#include "ir/rewrite.h"

namespace kiln {
namespace {

class Closure {
 public:
  Closure(Graph& outer, const Body& body, const Values& carried)
      : carried_(carried.size()),
        from_weights_(depends_only_on_weights(outer)),
        made_(outer.nodes.size()) {
    for (Value x : carried) made_[x->id] = b_.input("", x->dtype, x->shape);
    for (size_t id = body.first_node; id < outer.nodes.size(); id++) {
      Value x = outer.nodes[id].get();
      if (!made_[id] && x->op != Op::input && x->op != Op::weight && x->op != Op::seed) copy(x);
    }
    std::vector<Requirement>& all = outer.requirements;
    graph().requirements.assign(all.begin() + static_cast<ptrdiff_t>(body.first_requirement),
                                all.end());
    all.resize(body.first_requirement);
  }

  Graph& graph() { return b_.graph(); }

  // What comes from weights is computed again inside, where the body's passes can fold it.
  Value operator[](Value x) {
    if (made_[x->id]) return made_[x->id];
    const bool only_indexes = x->op == Op::view || x->op == Op::index || x->op == Op::constant;
    if (x->op != Op::weight && (only_indexes || from_weights_[x->id])) return copy(x);
    Value inside = x->op == Op::weight ? b_.weight(x->name, x->dtype, x->shape, x->axes)
                                       : b_.input("", x->dtype, x->shape);
    outside_[inside] = x;
    return made_[x->id] = inside;
  }

  Value index(Expr size) { return b_.index(size); }

  // Appends to `operands` the values from outside that the body uses.
  std::shared_ptr<Graph> finish(Values& operands) {
    graph().inputs.resize(carried_);
    graph().weights.clear();
    auto body = std::make_shared<Graph>(b_.finish());
    for (const auto& node : body->nodes)
      if (outside_.contains(node.get()))
        (node->op == Op::weight ? body->weights : body->inputs).push_back(node.get());
    for (Value x : joined(body->inputs, body->weights))
      if (outside_.contains(x)) operands.push_back(outside_[x]);
    return body;
  }

 private:
  Value copy(Value x) {
    Values operands;
    for (Value operand : x->in) operands.push_back((*this)[operand]);
    return made_[x->id] = b_.rebuild(*x, operands);
  }

  Builder b_;
  size_t carried_;
  std::vector<bool> from_weights_;
  Values made_;
  std::unordered_map<Value, Value> outside_;
};

Node control(Op op) {
  Node node;
  node.op = op;
  node.dtype = DType::b8;
  return node;
}

Node result_of(Value control, size_t k, DType dtype, Shape shape) {
  Node node;
  node.op = Op::result;
  node.dtype = dtype;
  node.shape = std::move(shape);
  node.in = {control};
  node.axes = {static_cast<int64_t>(k)};
  return node;
}

bool is_size(Value x) { return x->op == Op::index && x->rank() == 0; }

// A branch's graph with other outputs: some of its own, and then sizes.
std::shared_ptr<const Graph> with_outputs(const Graph& graph, const Ints& kept,
                                          const Shape& sizes) {
  Builder b;
  b.graph().requirements = graph.requirements;
  Values made;
  for (const auto& node : graph.nodes)
    made.push_back(b.rebuild(*node, mapped(node->in, [&](Value x) { return made[x->id]; })));
  for (int64_t k : kept) b.graph().outputs.push_back({made[graph.outputs[k].value->id]});
  for (Expr size : sizes) b.graph().outputs.push_back({.value = b.index(size), .is_size = true});
  return std::make_shared<Graph>(b.finish());
}

}  // namespace

Body Builder::begin_body(const Values& initial) {
  Body body{graph_.nodes.size(), graph_.requirements.size(), initial};
  auto placeholder = [&](DType dtype, const Shape& shape) {
    Value x = input("", dtype, shape);
    graph_.inputs.pop_back();
    return x;
  };
  for (Value x : initial) body.carried.push_back(placeholder(x->dtype, x->shape));
  // Counted up first rather than last, so that doing so waits for nothing in the trip.
  body.iteration = add(placeholder(DType::i64, {}), constant(1, DType::i64));
  return body;
}

Values Builder::end_loop(const Body& body, Values next, std::optional<Expr> count,
                         std::optional<int> condition) {
  ensure(next.size() == body.carried.size(), "a loop carries {} values, but its body gives {}",
         body.carried.size(), next.size());
  for (size_t k = 0; k < next.size(); k++) {
    const Node& before = *body.carried[k];
    if (next[k]->dtype != before.dtype || next[k]->rank() != before.rank())
      fail<InputError>("a loop changes the dtype or rank of a value that it carries");
    for (int axis = 0; axis < before.rank(); axis++)
      require_equal(next[k]->shape[axis], before.shape[axis], "a loop keeps the sizes it carries");
    next[k] = broadcast(next[k], before.shape);
  }
  Values carried = body.carried, initial = body.initial;
  auto counts = [&](const auto& node) { return contains(node->in, body.iteration); };
  if (contains(next, body.iteration) ||
      std::ranges::any_of(std::span(graph_.nodes).subspan(body.first_node), counts)) {
    carried.push_back(body.iteration->in[0]);
    initial.push_back(constant(-1, DType::i64));
    next.push_back(body.iteration);
  }
  Closure closure(graph_, body, carried);
  for (size_t k = 0; k < next.size(); k++) {
    const Update update{closure[carried[k]], closure[next[k]]};
    closure.graph().updates.push_back(update);
  }
  forget_since(body.first_node);

  Node node = control(Op::loop);
  node.in = std::move(initial);
  node.bodies = {closure.finish(node.in)};
  if (count) node.index = {*count};
  if (condition) node.axes = {*condition};
  Value loop = add_node(std::move(node));
  Values results;
  for (Value x : body.carried)
    results.push_back(add_node(result_of(loop, results.size(), x->dtype, x->shape)));
  return results;
}

Branch Builder::end_branch(const Body& body, const Values& results) {
  Closure closure(graph_, body, {});
  for (Value x : results) {
    Value inside = closure[x];
    closure.graph().outputs.push_back({inside});
  }
  forget_since(body.first_node);
  Branch branch;
  branch.graph = closure.finish(branch.operands);
  return branch;
}

Values Builder::branch(Expr condition, const Branch& yes, const Branch& no) {
  const std::vector<Output>&first = yes.graph->outputs, &second = no.graph->outputs;
  ensure(first.size() == second.size(), "two branches give {} and {} results", first.size(),
         second.size());
  const std::vector<Expr> own =
      joined(symbols_defined_in(*yes.graph), symbols_defined_in(*no.graph));
  Node node = control(Op::branch);
  node.index = {condition};
  Shape if_yes, if_no;
  auto merged = [&](Expr a, Expr b) {
    if (a == b && std::ranges::none_of(own, [&](Expr s) { return a.depends_on(s); })) return a;
    for (size_t k = 0; k < if_yes.size(); k++)
      if (if_yes[k] == a && if_no[k] == b) return node.index[k + 1];
    const Range range{std::max(std::min(a.range().min, b.range().min), -kMaxSize),
                      std::min(std::max(a.range().max, b.range().max), kMaxSize)};
    const std::string name = fmt::format("if{}_{}", graph_.nodes.size(), if_yes.size());
    if_yes.push_back(a);
    if_no.push_back(b);
    return node.index.emplace_back(Expr::symbol(name, range, std::max(a.hint(), b.hint())));
  };

  Ints tensors;
  std::vector<Shape> shapes(first.size());
  for (int k = 0; k < first.size(); k++) {
    Value a = first[k].value, b = second[k].value;
    if (a->dtype != b->dtype || a->rank() != b->rank())
      fail<InputError>("two branches give results of different dtypes or ranks");
    if (is_size(a) && is_size(b)) {
      shapes[k] = {merged(a->index[0], b->index[0])};
      continue;
    }
    tensors.push_back(k);
    for (int axis = 0; axis < a->rank(); axis++)
      shapes[k].push_back(merged(a->shape[axis], b->shape[axis]));
  }
  node.in = joined(yes.operands, no.operands);
  node.bodies = {with_outputs(*yes.graph, tensors, if_yes),
                 with_outputs(*no.graph, tensors, if_no)};
  Value made = add_node(std::move(node));
  Values results;
  for (size_t k = 0, tensor = 0; k < first.size(); k++) {
    results.push_back(contains(tensors, k)
                          ? add_node(result_of(made, tensor++, first[k].value->dtype, shapes[k]))
                          : index(shapes[k][0]));
  }
  return results;
}

}  // namespace kiln
