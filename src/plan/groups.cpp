// Walks the graph backwards, knowing for each node who uses it and at which elements.
#include <ranges>

#include "ir/rewrite.h"
#include "plan/planner.h"

namespace kiln::planning {
namespace {

// Ids of the variables that are no axis of a group.
constexpr int kDigitIds = 50, kReducedIds = 100, kGatheredIds = 200;
// A loop evaluates a node at no more than this many different elements.
constexpr size_t kMaxUses = 4, kMaxUsesOfCheapNode = 16;
constexpr size_t kMaxInlinedParts = 8;
constexpr int kMaxDepth = 200;  // A longer chain is cut, to bound kernels and the stack.

struct Use {
  int group;
  Index index;
  bool guarded;   // Under a pad, a concat or a gather.
  double count;   // How often it is evaluated, at the hinted sizes.
  int depth = 0;  // How many nodes lie between it and the group's value.
};

double count_of(const Shape& shape) {
  double count = 1;
  for (Expr size : shape) count *= static_cast<double>(size.hint());
  return count;
}

bool is_static(Expr e) {
  return std::ranges::none_of(e.leaves(), [](Expr x) { return x.atom()->kind == Atom::kSymbol; });
}

bool has_variable_in(const Index& index, int first_id, int end_id) {
  for (Expr e : index)
    for (Expr leaf : e.leaves())
      if (const Atom* x = leaf.atom();
          x->kind == Atom::kVariable && x->id >= first_id && x->id < end_id)
        return true;
  return false;
}

bool uses_only_axes(const Index& index) { return !has_variable_in(index, kReducedIds, INT32_MAX); }

// Costs nothing to repeat, and storing it could only take more memory than its operand does.
bool is_free(const Node& x) {
  if (x.op == Op::cast) return is_half(x.in[0]->dtype) && x.dtype == DType::f32;
  if (x.is(Fn::lt) || x.is(Fn::le))
    return std::ranges::all_of(x.in,
                               [](Value v) { return v->op == Op::index || v->op == Op::constant; });
  return x.op == Op::view || x.op == Op::constant || x.op == Op::index;
}

// For how many steps of `axis` the index stays the same.
Expr run_of_equals(Expr axis, const Index& index) {
  int next_id = kDigitIds;
  const Digits digits = split_into_digits({axis}, index, next_id);
  const Index split = mapped(index, [&](Expr e) { return substitute(e, digits.substitution); });
  Expr run = 1;
  for (Expr digit : digits.of_variable[0] | std::views::reverse) {
    if (std::ranges::any_of(split, [&](Expr e) { return e.depends_on(digit); })) break;
    run = run * digit.atom()->a;
  }
  return run;
}

class Grouper {
 public:
  Grouper(const Graph& graph, bool fuse)
      : graph_(graph),
        fuse_(fuse),
        users_(users(graph)),
        uses_(graph.nodes.size()),
        cost_(graph.nodes.size()),
        gathers_(graph.nodes.size()),
        terms_(graph.nodes.size()),
        since_floor_(graph.nodes.size(), kUnrepeatable) {
    result_.in_memory.resize(graph.nodes.size());
    result_.constant.resize(graph.nodes.size());
  }

  Grouping run() {
    for (const auto& node : graph_.nodes) {
      classify(*node);
      classify_coordinate(*node);
    }
    for (size_t id = graph_.nodes.size(); id-- > 0;) visit(graph_.nodes[id].get());
    std::ranges::stable_sort(result_.groups, {}, [](const Group& g) { return g.target->id; });
    return std::move(result_);
  }

 private:
  static constexpr int kUnrepeatable = 1000;

  void classify(const Node& x) {
    auto operands = [&](auto test) { return std::ranges::count_if(x.in, test); };
    const bool named_copy = x.op == Op::copy && !x.name.empty();
    result_.constant[x.id] = x.op != Op::input && x.op != Op::seed && !needs_host(x.op) &&
                             !named_copy && !is_collective(x) &&
                             std::ranges::all_of(joined(x.shape, x.index), is_static) &&
                             !operands([&](Value v) { return v && !result_.constant[v->id]; });
    int cost = is_free(x) ? 0 : 1;
    if (is_anchor(x.op) || x.op == Op::reduce || x.op == Op::scatter) cost = kUnrepeatable;
    for (Value v : x.in)
      if (v) cost += result_.constant[v->id] && !result_.constant[x.id] ? 0 : cost_[v->id];
    cost_[x.id] = std::min(cost, kUnrepeatable);
    int gathers = x.op == Op::gather;
    for (Value v : x.in)
      if (v && !is_anchor(x.op) && x.op != Op::reduce) gathers += gathers_[v->id];
    gathers_[x.id] = std::min(gathers, 2);
    const bool keeps_elements = x.op == Op::map || x.op == Op::cast ||
                                (x.op == Op::view && numel(x.shape) == numel(x.in[0]->shape));
    for (Value v : x.in)
      if (keeps_elements) terms_[x.id] = std::max(terms_[x.id], terms_[v->id]);
    if (x.op == Op::reduce)
      terms_[x.id] = std::max(count_of(x.in[0]->shape) / std::max(count_of(x.shape), 1.0), 1.0);
  }

  // Sampling derives many positions and weights from each coordinate and its floor.
  void classify_coordinate(const Node& x) {
    const bool floors = x.is(Fn::floor) || x.is(Fn::round);
    if (floors || x.op == Op::constant || x.op == Op::index) {
      since_floor_[x.id] = floors;
      if (floors) coordinates_.insert(x.in[0]);
      return;
    }
    if (x.op != Op::view && x.op != Op::cast && !(x.op == Op::map && x.fn >= Fn::floor)) return;
    int cost = 0;
    for (Value v : x.in) cost += coordinates_.contains(v) ? 0 : since_floor_[v->id];
    since_floor_[x.id] = cost ? std::min(cost + (x.op != Op::view), kUnrepeatable) : 0;
  }

  void visit(Value x) {
    const bool given = is_given(x->op);
    const bool in_memory = given || is_anchor(x->op) || x->op == Op::copy || x->op == Op::scatter;
    std::vector<Use> uses = std::move(uses_[x->id]);
    if (!in_memory && (uses.empty() || can_inline(x, uses))) {
      for (const Use& use : uses) use_operands(x, use);
      return;
    }
    result_.in_memory[x->id] = true;
    for (const Use& use : uses)
      result_.groups[use.group].reads.push_back(
          {x, use.index, use.guarded, !use.guarded && uses_only_axes(use.index)});
    if (!given && !is_anchor(x->op)) add_groups(x);
  }

  void add_groups(Value x) {
    const Index axes = axes_of(x->shape);
    if (x->op == Op::concat) {
      Expr offset = 0;
      for (Value part : x->in) {
        Index destination = axes_of(part->shape);
        destination[x->axes[0]] = destination[x->axes[0]] + offset;
        offset = offset + part->shape[x->axes[0]];
        add_use(part, new_group({part, x, destination}));
      }
    } else if (x->op == Op::scatter) {
      add_use(x->in[0], new_group({x->in[0], x, axes}));
      const Use use = new_group({x->updates(), x, {}, true});
      for (size_t k = 1; k < x->in.size(); k++) add_use(x->in[k], use);
    } else {
      const Use use = new_group({x, x, axes});
      if (x->op == Op::reduce) result_.groups[use.group].shared.emplace(x->rank(), 1);
      use_operands(x, use);
    }
  }

  Use new_group(Group group) {
    const Shape& shape = group.value->shape;
    result_.groups.push_back(std::move(group));
    return {static_cast<int>(result_.groups.size()) - 1, axes_of(shape), false, count_of(shape)};
  }

  void add_use(Value x, Use use) {
    for (Use& known : uses_[x->id]) {
      if (known.group != use.group || known.index != use.index) continue;
      known.guarded |= use.guarded;
      known.depth = std::max(known.depth, use.depth);
      known.count = std::max(known.count, use.count);
      return;
    }
    uses_[x->id].push_back(std::move(use));
  }

  void use_operands(Value x, Use use) {
    use.depth++;
    if (x->op == Op::view || x->op == Op::pad || x->op == Op::gather) {
      Use source = use;
      source.index = at(x->index, x->shape, use.index);
      source.guarded |= x->op != Op::view;
      for (size_t k = 1; k < x->in.size(); k++) {
        const int64_t axis = x->axes[k - 1];
        source.index[axis] = Expr::variable(kGatheredIds + x->id, x->in[0]->shape[axis]);
        add_use(x->in[k], use);
      }
      add_use(x->in[0], source);
    } else if (x->op == Op::concat) {
      Expr& along = use.index[x->axes[0]];
      for (Value part : x->in) {
        const double share = count_of(part->shape) / std::max(count_of(x->shape), 1.0);
        add_use(part, {use.group, use.index, true, use.count * share, use.depth});
        along = along - part->shape[x->axes[0]];
      }
    } else if (x->op == Op::reduce) {
      const Shape& shape = x->in[0]->shape;
      for (int64_t axis : x->axes)
        use.index[axis] = Expr::variable(kReducedIds + static_cast<int>(axis), shape[axis]);
      use.count = count_of(shape);
      result_.groups[use.group].reduces = true;
      add_use(x->in[0], use);
    } else {
      for (Value operand : x->in) add_use(operand, use);
    }
  }

  bool can_inline(Value x, std::vector<Use>& uses) {
    if (is_free(*x)) return true;
    // Kiln quantizes a value so that it takes less memory.
    if (!fuse_ || (x->quantizes() && !x->exact)) return false;
    std::set<int> groups;
    double total = 0, most = 0;
    for (const Use& use : uses) {
      const Group& group = result_.groups[use.group];
      // What depends only on weights is computed once, at load.
      if (result_.constant[x->id] && !result_.constant[group.target->id]) return false;
      if (use.depth > kMaxDepth) return false;
      // If others computed an input's new value too, its update would have to wait for them.
      if (group.target->name == "aside" && group.target->in[0] == x && uses.size() > 1)
        return false;
      if (x->op == Op::concat && is_stored_in_parts(x, group)) return false;
      groups.insert(use.group);
      total += use.count;
      most = std::max(most, use.count);
    }
    if (dequantizes(x)) return true;
    if (is_residual_sum(x) && std::ranges::any_of(uses, is_reduced)) return false;
    const bool only_indexes = x->op == Op::pad || x->op == Op::concat;
    // For a few channels, deriving them again costs less than storing each.
    const int derivation = since_floor_[x->id];
    if (derivation > 0 && derivation <= 64 && most <= 8 * count_of(x->shape) &&
        uses.size() <= kMaxUsesOfCheapNode)
      return true;
    if (uses.size() > (only_indexes ? kMaxUsesOfCheapNode : kMaxUses)) return false;
    if (x->op == Op::pad) return true;
    // Repeating a little work on the inputs costs less than a launch.
    const int cost = cost_[x->id];
    if (cost <= 2 || (cost <= 24 && total * cost <= 1 << 22)) return true;
    const bool repeated = most > 1.5 * count_of(x->shape);
    if (x->op == Op::concat) return groups.size() == 1 || reads_only_memory(x);
    // The taps of one sampling would multiply those of another.
    if (groups.size() > 1 || (uses.size() > 1 && gathers_[x->id] > 1 && is_gathered(uses[0])))
      return false;
    // A loop that does not fill the device takes no longer for repeating some of its work.
    if (total <= 1 << 15 && terms_[x->id] == 0 && uses.size() == 1 && !is_reduced(uses[0]))
      return true;
    if (x->op != Op::reduce && !(repeated && terms_[x->id] > 0))
      return !repeated && !is_stencil(x, uses);
    if (!claim_rows(x, uses)) return false;
    for (Use& use : uses) use.count = count_of(x->shape);
    return true;
  }

  // A scaled 8-bit value, which is cheaper to read and scale again than to store wide.
  bool dequantizes(Value x) const {
    if (x->op == Op::cast && is_half(x->dtype) && !x->in[0]->quantizes()) x = x->in[0];
    for (Fn fn : {Fn::mul, Fn::sub})
      if (x->is(fn) && result_.constant[x->in[1]->id]) x = x->in[0];
    return x->op == Op::cast && x->in[0]->quantizes();
  }

  static bool is_reduced(const Use& use) {
    return has_variable_in(use.index, kReducedIds, kGatheredIds);
  }

  static bool is_gathered(const Use& use) {
    return has_variable_in(use.index, kGatheredIds, INT32_MAX);
  }

  // A contraction's result plus another tensor. Summed in the epilogue, they are one for a norm.
  bool is_residual_sum(Value x) const {
    const bool rounds = x->op == Op::cast && is_half(x->dtype);
    Value sum = rounds ? x->in[0] : x;
    if (!sum->is(Fn::add)) return false;
    bool has_contraction = false;
    for (Value term : sum->in) {
      bool is_private = true;
      for (; is_free(*term) && !term->in.empty(); term = term->in[0])
        is_private = is_private && users_[term->id].size() == 1;
      if (numel(term->shape) != numel(x->shape) || term->op == Op::constant) return false;
      has_contraction |= has_epilogue(term->op) && term->dtype == x->dtype && is_private &&
                         users_[term->id].size() == 1;
    }
    return has_contraction;
  }

  // Whether one loop reads x at several neighbouring elements, as interpolation does.
  static bool is_stencil(Value x, const std::vector<Use>& uses) {
    double total = 0;
    for (const Use& use : uses)
      if (!is_reduced(use)) total += use.count;
    return total > 2.5 * count_of(x->shape);
  }

  // When a concat is only going to be stored, its parts can be written by their producers.
  bool is_stored_in_parts(Value concat, const Group& user) const {
    if (concat->in.size() > kMaxInlinedParts) return true;
    if (user.value->op != Op::copy || result_.constant[concat->id]) return false;
    Value source = user.value->in[0];
    return (source->op == Op::view ? source->in[0] : source) == concat;
  }

  static bool reads_only_memory(Value concat) {
    return std::ranges::all_of(concat->in, [](Value part) {
      while (is_free(*part) && !part->in.empty()) part = part->in[0];
      return part->op != Op::map && part->op != Op::reduce;
    });
  }

  // Makes the axes that x varies along the group's outer ones, so x is computed once for each row.
  bool claim_rows(Value x, const std::vector<Use>& uses) {
    Group& group = result_.groups[uses[0].group];
    const Shape& shape = group.value->shape;
    Index all;
    for (const Use& use : uses) {
      // A reduction runs under no guard, so it must be one that exists.
      if (!uses_only_axes(use.index) ||
          (use.guarded && !std::ranges::equal(use.index, x->shape, provably_within)))
        return false;
      all = joined(all, use.index);
    }
    Shape shared = mapped(axes_of(shape), [&](Expr axis) { return run_of_equals(axis, all); });
    const double length = count_of(shared), rows = count_of(shape) / std::max(length, 1.0);
    // One block works on a row, so a few long rows would leave most of the device idle.
    const bool stretches = length > 4096 && length > 2 * terms_[x->id];
    if (rows > count_of(x->shape) || (length > 32768 && rows < 128) || (stretches && rows < 8192))
      return false;
    // A pool that is flattened walks its own axes, so that it reads in order. The rest joins it.
    auto walks_last = [&](Expr e) { return e.depends_on(axes_of(shape).back()); };
    if (length == 1 && uses.size() == 1 && group.value->op == Op::copy && !shape.empty() &&
        rows == count_of(x->shape) && std::ranges::count_if(all, walks_last) > 1)
      return false;
    if (group.shared && *group.shared != shared) return false;
    group.shared = std::move(shared);
    return true;
  }

  const Graph& graph_;
  bool fuse_;
  Grouping result_;
  std::vector<Values> users_;
  std::vector<std::vector<Use>> uses_;
  std::vector<int> cost_;     // Of computing a node from inputs and weights, in operations.
  std::vector<int> gathers_;  // Since the last anchor or reduction: 0, 1, or 2 for more.
  // For a reduction's result, or a pointwise function of one: how many terms went into it.
  std::vector<double> terms_;
  std::vector<int> since_floor_;  // The operations between it and the floors of `coordinates_`.
  std::unordered_set<Value> coordinates_;
};

}  // namespace

Grouping form_groups(const Graph& graph, bool fuse) { return Grouper(graph, fuse).run(); }

}  // namespace kiln::planning
