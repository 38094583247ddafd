#include "engine/batching.h"

#include "ir/programs.h"
#include "passes/passes.h"

namespace kiln {
namespace {

// How a value depends on the rows of the batch, of which there are `count`.
struct Rows {
  // If set, one axis has outer * count * run entries, and (o * count + r) * run + i is of row r.
  // If not, the value is the same for every row and every count.
  std::optional<Expr> run;
  Value mixed_at = nullptr;  // The first node at which rows are mixed, if there is one.
  bool operator==(const Rows&) const = default;
};

class Analysis {
 public:
  explicit Analysis(Expr count) : count_(count) {}

  Batching of(const Graph& graph) {
    Batching result;
    std::vector<Rows> given;
    for (Value x : graph.inputs) {
      const int64_t axis = axis_in(x->shape);
      result.inputs.push_back(axis);
      if (has_count(x->index) || (axis >= 0 && (x->shape[axis] != count_ || !is_divisible(x))))
        return {fmt::format("the size of input '{}' is tied to the number of rows", x->name)};
      given.push_back(axis < 0 ? Rows() : Rows{1});
    }
    given.resize(given.size() + graph.weights.size());
    const std::vector<Rows> rows = follow(graph, given);
    if (steering_) return {describe(steering_)};
    for (const Output& output : graph.outputs) {
      const Rows& found = rows[output.value->id];
      if (found.mixed_at) return {describe(found.mixed_at)};
      const int64_t axis = axis_in(output.value->shape);
      if (found.run && *found.run * count_ != output.value->shape[axis])
        return {"an output interleaves the rows"};
      result.outputs.push_back(axis);
    }
    return result;
  }

 private:
  static std::string describe(Value x) {
    const Origin origin = x->origin ? *x->origin : Origin{name_of(x->op)};
    return fmt::format("{}{}{} may make a row depend on the others", origin.op,
                       origin.source.empty() ? "" : " at ", origin.source);
  }

  // An index over the axis of the rows counts too, since its extent does.
  bool has_count(const std::vector<Expr>& all) const {
    return std::ranges::any_of(all, [&](Expr e) { return e.depends_on(count_); });
  }

  int64_t axis_in(const Shape& shape) const {
    for (int k = 0; k < shape.size(); k++)
      if (shape[k].depends_on(count_)) return k;
    return -1;
  }

  std::optional<Expr> quotient(Expr a, Expr b) const {
    const auto result = a == 0 ? a : exact_quotient(a, b);
    return result && !result->depends_on(count_) ? result : std::nullopt;
  }

  // Whether at most one axis depends on the count, and is a multiple of it.
  bool is_divisible(Value x) const {
    const int64_t axis = axis_in(x->shape);
    return axis < 0 || (quotient(x->shape[axis], count_) &&
                        !has_count({x->shape.begin() + axis + 1, x->shape.end()}));
  }

  static Rows join(const Rows& a, const Rows& b, Value at) {
    if (a.mixed_at || b.mixed_at) return a.mixed_at ? a : b;
    if (a.run && b.run && a.run != b.run) return {.mixed_at = at};
    return a.run ? a : b;
  }

  std::vector<Rows> follow(const Graph& graph, std::span<const Rows> operands) {
    std::vector<Rows> rows(graph.nodes.size());
    for (size_t k = 0; Value x : joined(graph.inputs, graph.weights)) rows[x->id] = operands[k++];
    std::map<Value, std::vector<Rows>> results;
    for (const auto& node : graph.nodes) {
      Value x = node.get();
      if (x->op == Op::input || x->op == Op::weight) continue;
      const std::vector<Rows> in = mapped(x->in, [&](Value v) { return rows[v->id]; });
      if (!x->bodies.empty()) {
        results[x] = x->op == Op::loop ? loop(x, in) : branch(x, in);
        continue;
      }
      Rows& made = rows[x->id];
      made = x->op == Op::result ? results.at(x->in[0])[x->axes[0]] : step(x, in);
      if (!made.mixed_at && !is_divisible(x)) made = {.mixed_at = x};
      if (x->op == Op::read) steer(made);
    }
    return rows;
  }

  // Sizes and control flow reach later nodes without being their operands.
  void steer(const Rows& by) { steering_ = steering_ ? steering_ : by.mixed_at; }

  std::vector<Rows> loop(Value x, std::vector<Rows> in) {
    if (has_count(x->index)) steer({.mixed_at = x});
    const Graph& body = *x->bodies[0];
    for (std::vector<Rows> before; std::exchange(before, in) != in;) {
      const std::vector<Rows> rows = follow(body, in);
      for (size_t k = 0; k < body.updates.size(); k++)
        in[k] = join(in[k], rows[body.updates[k].value->id], x);
    }
    for (int64_t condition : x->axes) steer(in[condition]);
    return in;
  }

  std::vector<Rows> branch(Value x, std::span<const Rows> in) {
    if (has_count(x->index)) steer({.mixed_at = x});
    std::vector<Rows> results(x->bodies[0]->outputs.size());
    for (const auto& body : x->bodies) {
      const std::vector<Rows> rows = follow(*body, in);
      in = in.subspan(body->inputs.size() + body->weights.size());
      for (size_t k = 0; const Output& output : body->outputs) {
        if (output.is_size) steer(rows[output.value->id]);
        results[k] = join(results[k], rows[output.value->id], x);
        k++;
      }
    }
    return results;
  }

  Rows step(Value x, const std::vector<Rows>& in) const {
    const Rows mixed{.mixed_at = x};
    if (x->op == Op::seed || is_collective(*x)) return mixed;
    if (x->op == Op::view || x->op == Op::pad || x->op == Op::gather || x->op == Op::scatter)
      return moved(x, in);
    if (has_count(x->index)) return mixed;
    Rows result;
    const int64_t axis = axis_in(x->shape);
    for (size_t k = 0; k < in.size(); k++) {
      if (in[k].mixed_at) return in[k];
      const int64_t from = axis_in(x->in[k]->shape);
      if (from >= 0 && (axis < 0 || passed_to(x, k, from) != axis)) return mixed;
      result = join(result, in[k], x);
    }
    // These choose their result's size, which could be the count where no operand's is.
    const bool sizes_itself = x->op == Op::conv || x->op == Op::call || x->op == Op::sort;
    if (sizes_itself && axis >= 0 && (in.empty() || axis_in(x->in[0]->shape) != axis)) return mixed;
    return result;
  }

  // The result's axis that follows this axis of an operand entry by entry, or -1.
  static int64_t passed_to(Value x, size_t operand, int64_t axis) {
    switch (x->op) {
      case Op::map:
      case Op::cast:
      case Op::copy:
        return axis;
      case Op::concat:
      case Op::reduce:
      case Op::scan:
      case Op::sort:
        return contains(x->axes, axis) ? -1 : axis;
      case Op::matmul:
        if (axis == 2) return -1;
        if (x->roles[operand] == Role::x) return axis;
        return x->roles[operand] != Role::w ? -1 : axis == 0 ? 0 : 2;
      case Op::conv:
        return x->roles[operand] == Role::x && axis == 0 ? 0 : -1;
      case Op::attention:
        return axis == 0 || (axis == 1 &&
                             x->operand(Role::query)->shape[1] == x->operand(Role::key)->shape[1])
                   ? axis
                   : -1;
      case Op::recurrence:
        return axis == 1 && x->in[operand]->rank() == 4 ? 1 : -1;
      case Op::call:
        return x->calls<Fft>() && axis == 0 ? 0 : -1;
      default:
        return -1;
    }
  }

  // The ops that reach into their first operand by an index over `domain`.
  Rows moved(Value x, const std::vector<Rows>& in) const {
    const bool writes = x->op == Op::scatter;
    const Value table = x->in[0];
    const Shape& domain = writes ? x->updates()->shape : x->shape;
    const int64_t table_axis = axis_in(table->shape);
    if (in[0].mixed_at) return in[0];

    Index index = x->index;
    Rows others = writes ? in[1] : Rows();
    for (size_t k = 1 + writes; int64_t axis : x->axes) {
      if (x->in[k]->op == Op::index) {
        index[axis] = x->in[k]->index[0];
      } else if (axis == table_axis) {
        return in[k].mixed_at ? in[k] : Rows{.mixed_at = x};
      } else {
        others = join(others, in[k], x);
      }
      k++;
    }
    if (others.mixed_at) return others;
    if (!is_divisible(x) || (writes && (table_axis < 0) != (axis_in(domain) < 0)))
      return {.mixed_at = x};

    // It does not matter which row a view reads if all are the same.
    const bool is_any_row = table_axis < 0 || (x->op == Op::view && !in[0].run);
    if (is_any_row && table_axis >= 0) index[table_axis] = 0;
    if (is_any_row && !has_count(index)) return others;
    if (axis_in(domain) < 0) return {.mixed_at = x};

    for (Expr run : others.run ? Shape{*others.run} : likely_runs(domain, in[0].run)) {
      const Index parts = by_row(index, domain, run);
      if (is_any_row) {
        if (!has_count(parts)) return {run};
        continue;
      }
      for (Expr table_run : in[0].run ? Shape{*in[0].run} : likely_runs(table->shape, run))
        if (stays_in_row(parts, table_axis, table_run)) return {writes ? table_run : run};
    }
    return {.mixed_at = x};
  }

  // Rows are nearly always the outermost or the innermost part of their axis.
  Shape likely_runs(const Shape& shape, std::optional<Expr> neighbour) const {
    const Expr each = *quotient(shape[axis_in(shape)], count_);
    Shape runs{each};
    if (each != 1) runs.emplace_back(1);
    if (neighbour && !contains(runs, *neighbour) && quotient(each, *neighbour))
      runs.push_back(*neighbour);
    return runs;
  }

  Expr row() const { return Expr::variable(kFirstId, count_); }

  // `index`, with the position along the axis of the rows written in its three digits.
  Index by_row(const Index& index, const Shape& domain, Expr run) const {
    const int64_t axis = axis_in(domain);
    const Expr outer = Expr::variable(kFirstId + 1, *quotient(domain[axis], count_ * run));
    Index element = axes_of(domain);
    element[axis] = (outer * count_ + row()) * run + Expr::variable(kFirstId + 2, run);
    return at(index, domain, element);
  }

  // Whether index[axis] is (o * count + row) * run + i, and nothing else tells the rows apart.
  bool stays_in_row(Index index, int64_t axis, Expr run) const {
    const Expr rest = std::exchange(index[axis], 0) - row() * run;
    std::vector<Term> terms = rest.terms();
    std::erase_if(terms, [&](const Term& t) { return Expr(std::vector{t}).depends_on(count_); });
    const Expr within(terms);
    return !has_count(index) && provably_within(within, run) &&
           quotient(rest - within, count_ * run);
  }

  static constexpr int kFirstId = 1 << 16;  // Beyond the axes of any tensor.
  Expr count_;
  Value steering_ = nullptr;
};

// What `graph` computes in the calls where these symbols are equal.
Graph with_equal(const Graph& graph, const Substitution& symbols) {
  Graph copy;
  auto same = [&](Value x) -> Value { return copy.nodes[x->id].get(); };
  for (const auto& old : graph.nodes) {
    Node& x = *copy.nodes.emplace_back(std::make_unique<Node>(*old));
    x.in = mapped(x.in, same);
    for (Expr& size : x.shape) size = substitute(size, symbols);
    const bool writes = x.op == Op::scatter;
    const Index before = axes_of(writes ? old->updates()->shape : old->shape);
    const Index after = axes_of(writes ? x.updates()->shape : x.shape);
    Substitution leaves = symbols;
    for (size_t k = 0; k < before.size(); k++)
      if (before[k] != after[k]) leaves.emplace_back(before[k], after[k]);
    for (Expr& e : x.index) e = substitute(e, leaves);
    for (auto& body : x.bodies) body = std::make_shared<Graph>(with_equal(*body, symbols));
  }
  copy.inputs = mapped(graph.inputs, same);
  copy.weights = mapped(graph.weights, same);
  for (Output& output : copy.outputs = graph.outputs) output.value = same(output.value);
  for (const Update& u : graph.updates) copy.updates.push_back({same(u.input), same(u.value)});
  return copy;
}

bool is_symbol(Expr e) { return e.atom() && e.atom()->kind == Atom::kSymbol; }

constexpr const char* kAllStatic = "no input has a dynamic size";

Batching batching_of_one(const Graph& graph) {
  Shape tried;
  std::optional<Batching> first;
  for (Value x : graph.inputs) {
    for (int axis = 0; axis < x->rank(); axis++) {
      const Expr count = x->shape[axis];
      if (!is_symbol(count) || contains(tried, count)) continue;
      tried.push_back(count);
      // A model need not force token ids and their mask to have as many rows, but callers do.
      std::vector<Substitution> guesses(1);
      for (Value other : graph.inputs) {
        const Expr size = axis < other->rank() ? other->shape[axis] : count;
        if (size != count && is_symbol(size) && size.range() == count.range())
          guesses[0].emplace_back(size, count);
      }
      if (!guesses[0].empty()) guesses.emplace_back();
      for (const Substitution& equal : guesses) {
        Batching found = Analysis(count).of(passes::simplify(with_equal(graph, equal), {}));
        if (found.obstacle.empty()) return found;
        if (!first) first = std::move(found);
      }
    }
  }
  return first.value_or(Batching{kAllStatic});
}

}  // namespace

Batching find_batching(const Graph& graph) {
  Batching found = batching_of_one(graph);
  if (graph.later_programs.empty()) return found;
  // Joined calls must run the program that each would run alone.
  Batching branching{"the model branches on the number of rows"};
  if (found.obstacle == kAllStatic) return branching;
  if (!found.obstacle.empty()) return found;
  for (const Graph* program : programs_of(graph)) {
    for (size_t k = 0; k < graph.inputs.size(); k++) {
      if (found.inputs[k] < 0) continue;
      const Expr count = program->inputs[k]->shape[found.inputs[k]];
      auto asks = [&](const Requirement& r) {
        return r.is_assumption() && r.margin.depends_on(count);
      };
      if (count.range() != graph.inputs[k]->shape[found.inputs[k]].range() ||
          std::ranges::any_of(program->requirements, asks))
        return branching;
    }
    if (program == &graph) continue;
    Batching own = batching_of_one(*program);
    if (!own.obstacle.empty()) return own;
    if (own.inputs != found.inputs || own.outputs != found.outputs) return branching;
  }
  return found;
}

}  // namespace kiln
