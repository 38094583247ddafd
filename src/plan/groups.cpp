// Decides for each value whether it is stored, or inlined: computed again wherever it is used. It
// walks the graph backwards, so at each node it knows which groups use it, and at which elements.
#include <ranges>

#include "ir/rewrite.h"
#include "plan/chains.h"
#include "plan/planner.h"

namespace kiln::planning {
namespace {

// Ids of the variables that are no axis of a group.
constexpr int kDigitIds = 50, kReducedIds = 100, kGatheredIds = 200;
// A loop evaluates a node at no more than this many different elements.
constexpr size_t kMaxUses = 4, kMaxUsesOfCheapNode = 16;
constexpr size_t kMaxInlinedParts = 8;
// Work of this many operations is always repeated, and somewhat more on small tensors.
constexpr int kTrivialCost = 2, kSmallCost = 24;
constexpr double kOperationsWorthALaunch = 1 << 22;
// A loop of no more points leaves part of the device idle.
constexpr double kFewPoints = 1 << 15;
constexpr int kMaxDepth = 200;  // A longer chain is cut, to bound kernels and the stack.

// A group needs a node at the element `index`, which is written over the axes of the group.
struct Use {
  int group;
  Index index;
  bool guarded;   // Under a pad, a concat or a gather.
  double count;   // How often it is evaluated, at the hinted sizes.
  int depth = 0;  // How many nodes lie between it and the group's value.
};

// How often a node would be evaluated if it were inlined.
struct Demand {
  size_t groups = 0;
  double total = 0, most = 0;  // Over all uses, and in the largest.
};

Demand demand_of(const std::vector<Use>& uses) {
  Demand demand;
  std::set<int> groups;
  for (const Use& use : uses) {
    groups.insert(use.group);
    demand.total += use.count;
    demand.most = std::max(demand.most, use.count);
  }
  demand.groups = groups.size();
  return demand;
}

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
      result_.constant[node->id] = is_constant(*node);
      cost_[node->id] = cost_of(*node);
      gathers_[node->id] = gathers_in(*node);
      terms_[node->id] = terms_in(*node);
      classify_coordinate(*node);
    }
    for (size_t id = graph_.nodes.size(); id-- > 0;) visit(graph_.nodes[id].get());
    std::ranges::stable_sort(result_.groups, {}, [](const Group& g) { return g.target->id; });
    return std::move(result_);
  }

 private:
  static constexpr int kUnrepeatable = 1000;

  bool is_constant(const Node& x) const {
    const bool is_named_copy = x.op == Op::copy && !x.name.empty();
    if (x.op == Op::input || x.op == Op::seed || needs_host(x.op) || is_named_copy ||
        is_collective(x))
      return false;
    return std::ranges::all_of(joined(x.shape, x.index), is_static) &&
           std::ranges::all_of(x.in, [&](Value v) { return result_.constant[v->id]; });
  }

  int cost_of(const Node& x) const {
    if (is_anchor(x.op) || x.op == Op::reduce || x.op == Op::scatter) return kUnrepeatable;
    int cost = is_free(x) ? 0 : 1;
    for (Value v : x.in) {
      const bool is_prepared = result_.constant[v->id] && !result_.constant[x.id];
      if (!is_prepared) cost += cost_[v->id];
    }
    return std::min(cost, kUnrepeatable);
  }

  int gathers_in(const Node& x) const {
    if (is_anchor(x.op) || x.op == Op::reduce) return 0;
    int gathers = x.op == Op::gather;
    for (Value v : x.in) gathers += gathers_[v->id];
    return std::min(gathers, 2);
  }

  double terms_in(const Node& x) const {
    if (x.op == Op::reduce)
      return std::max(count_of(x.in[0]->shape) / std::max(count_of(x.shape), 1.0), 1.0);
    const bool keeps_elements = x.op == Op::map || x.op == Op::cast ||
                                (x.op == Op::view && numel(x.shape) == numel(x.in[0]->shape));
    if (!keeps_elements) return 0;
    double terms = 0;
    for (Value v : x.in) terms = std::max(terms, terms_[v->id]);
    return terms;
  }

  // Grid sampling and resizing derive many positions and weights from a coordinate and its floor.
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

  // Inlines x into the groups that use it, or else stores it, with groups of its own.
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
      add_use(x->updates(), use);
      for (Value position : x->positions()) add_use(position, use);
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

  // Passes a use of x on to the elements of its operands that it needs.
  void use_operands(Value x, Use use) {
    use.depth += is_bulky(*x) ? kLengthOfBulky : 1;
    if (x->op == Op::view || x->op == Op::pad || x->op == Op::gather) {
      Use source = use;
      source.index = at(x->index, x->shape, use.index);
      source.guarded |= x->op != Op::view;
      for (size_t k = 0; x->op == Op::gather && k < x->axes.size(); k++) {
        const int64_t axis = x->axes[k];
        source.index[axis] = Expr::variable(kGatheredIds + x->id, x->in[0]->shape[axis]);
        add_use(x->positions()[k], use);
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

  // The first rule that applies decides.
  bool can_inline(Value x, std::vector<Use>& uses) {
    if (is_free(*x)) return true;
    if (!fuse_ || must_be_stored(x, uses)) return false;
    if (dequantizes(x)) return true;
    if (Value c = residual_sum_of(x);
        c && (std::ranges::any_of(uses, is_reduced) || !claim_epilogue(c, uses)))
      return false;

    const Demand demand = demand_of(uses);
    if (is_cheap_coordinate(x, demand) && uses.size() <= kMaxUsesOfCheapNode) return true;
    const bool only_indexes = x->op == Op::pad || x->op == Op::concat;
    if (uses.size() > (only_indexes ? kMaxUsesOfCheapNode : kMaxUses)) return false;
    if (x->op == Op::pad || is_cheaper_than_a_launch(x, demand)) return true;
    if (x->op == Op::concat)
      return !is_read_many_times(x, demand) && (demand.groups == 1 || reads_only_memory(x));
    if (demand.groups > 1) return false;
    // Each tap of one interpolation would evaluate all the taps of another.
    if (uses.size() > 1 && gathers_[x->id] > 1 && is_gathered(uses[0])) return false;
    // A loop that does not fill the device takes no longer for repeating some of its work.
    if (demand.total <= kFewPoints && terms_[x->id] == 0 && uses.size() == 1 &&
        !is_reduced(uses[0]))
      return true;

    const bool is_broadcast = demand.most > 1.5 * count_of(x->shape);
    const bool is_per_row = x->op == Op::reduce || (is_broadcast && terms_[x->id] > 0);
    if (!is_per_row) return !is_broadcast && !is_stencil(x, uses);
    if (!claim_rows(x, uses)) return false;
    for (Use& use : uses) use.count = count_of(x->shape);
    return true;
  }

  bool must_be_stored(Value x, const std::vector<Use>& uses) const {
    // Kiln quantizes a value so that it takes less memory.
    if (x->quantizes() && !x->exact) return true;
    return std::ranges::any_of(uses, [&](const Use& use) {
      const Group& group = result_.groups[use.group];
      // What depends only on weights is computed once, at load.
      if (result_.constant[x->id] && !result_.constant[group.target->id]) return true;
      // If others computed an input's new value too, its update would have to wait for them.
      if (group.target->name == "aside" && group.target->in[0] == x && uses.size() > 1) return true;
      return use.depth > kMaxDepth || (x->op == Op::concat && is_stored_in_parts(x, group));
    });
  }

  // For a few channels, deriving positions and weights again costs less than storing them.
  bool is_cheap_coordinate(Value x, const Demand& demand) const {
    constexpr int kMaxOperations = 64, kMaxChannels = 8;
    const int operations = since_floor_[x->id];
    return operations > 0 && operations <= kMaxOperations &&
           demand.most <= kMaxChannels * count_of(x->shape);
  }

  bool is_cheaper_than_a_launch(Value x, const Demand& demand) const {
    const int cost = cost_[x->id];
    return cost <= kTrivialCost ||
           (cost <= kSmallCost && demand.total * cost <= kOperationsWorthALaunch);
  }

  // Such as a table of angles that all heads share. Inlined, it costs a guarded load for each part.
  static bool is_read_many_times(Value concat, const Demand& demand) {
    constexpr double kManyTimes = 8;
    return demand.most >= kManyTimes * count_of(concat->shape) &&
           demand.total > kOperationsWorthALaunch;
  }

  // A scaled 8-bit value, which is cheaper to read and scale again than to store as a float.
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

  // If x is a contraction's result plus another tensor, that contraction. If its epilogue adds
  // them, a norm that follows reads one tensor and not two.
  Value residual_sum_of(Value x) const {
    const bool rounds = x->op == Op::cast && is_half(x->dtype);
    Value sum = rounds ? x->in[0] : x, contraction = nullptr;
    if (!sum->is(Fn::add)) return nullptr;
    for (Value term : sum->in) {
      bool is_private = true;
      for (; is_free(*term) && !term->in.empty(); term = term->in[0])
        is_private = is_private && users_[term->id].size() == 1;
      if (numel(term->shape) != numel(x->shape) || term->op == Op::constant) return nullptr;
      if (has_epilogue(term->op) && term->dtype == x->dtype && is_private &&
          users_[term->id].size() == 1)
        contraction = term;
    }
    return contraction;
  }

  // A group joins one epilogue. If it took in the residual sums of several convolutions, as the
  // mean of parallel blocks would, the last one's epilogue would load the operands of all.
  bool claim_epilogue(Value contraction, const std::vector<Use>& uses) {
    if (contraction->op != Op::conv || uses.size() != 1) return true;
    return epilogues_.try_emplace(uses[0].group, contraction).first->second == contraction;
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
    // Each part would be a loop that writes every other element.
    if (forms_pairs(*concat)) return false;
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

  // Tries to cut the group into rows within which x does not vary, so that x, a reduction or a
  // function of one, is computed once for each row.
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
    const bool stretches = length > 2048 && length > 2 * terms_[x->id];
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
  // The vectors are by node id.
  std::vector<Values> users_;
  std::vector<std::vector<Use>> uses_;
  std::vector<int> cost_;     // The operations that compute it from inputs and weights.
  std::vector<int> gathers_;  // Those since the last anchor or reduction. 2 stands for more too.
  // For a reduction's result, or a pointwise function of one: how many terms went into it.
  std::vector<double> terms_;
  std::vector<int> since_floor_;  // The operations between it and the floors of `coordinates_`.
  std::unordered_set<Value> coordinates_;
  std::unordered_map<int, Value>
      epilogues_;  // By group: the convolution whose sum it has taken in.
};

}  // namespace

Grouping form_groups(const Graph& graph, bool fuse) { return Grouper(graph, fuse).run(); }

}  // namespace kiln::planning
