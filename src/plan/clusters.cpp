// Goes through the graph in order. Each anchor starts a cluster. Each group is fused into a cluster
// that produces one of its operands if it can be, and otherwise starts a cluster of its own.
#include "plan/chains.h"
#include "plan/fusion.h"

namespace kiln::planning {
namespace {

constexpr size_t kMaxMembers = 8;
constexpr size_t kMaxBuffersRead = 12;  // Each costs an epilogue registers.

// A cluster, and what is known so far of its place among the others.
struct Draft : Cluster {
  int rank = 0;          // Clusters run in the order of their ranks.
  int depth = 0;         // The length of the longest chain of steps that it waits for.
  bool is_used = false;  // Another cluster reads its results, so it cannot be moved later.
};

// Whether the cluster stays within the limits if it takes the group.
bool has_room(const Cluster& c, const Group& group, const Layouts& layouts) {
  std::set<int> buffers;
  for (const Read& read : group.reads) buffers.insert(layouts.place(read.source).buffer);
  // These are not counted, so that a quantized or sparse model fuses as much as a plain one.
  size_t uncounted = 0;
  for (Role role : {Role::scale, Role::group_scales, Role::sparse_values, Role::sparse_positions})
    uncounted += c.anchor && c.anchor->operand(role);
  return c.members.size() < kMaxMembers &&
         c.reads.size() + buffers.size() <= kMaxBuffersRead + uncounted;
}

// Whether `other` is a reduction like the group's, and has that read too.
bool reduces_alike(const Group& other, const Group& group, const Read& read) {
  auto is_same = [&](const Read& x) { return x.source == read.source && x.index == read.index; };
  return other.value->op == Op::reduce && other.value == other.target &&
         other.value->axes == group.value->axes &&
         other.value->in[0]->shape == group.value->in[0]->shape &&
         std::ranges::any_of(other.reads, is_same);
}

class Clusterer {
 public:
  Clusterer(const Graph& graph, const Grouping& grouping, const Layouts& layouts, bool fuse)
      : graph_(graph),
        grouping_(grouping),
        layouts_(layouts),
        fuse_(fuse),
        writers_(graph.nodes.size()) {
    for (const Group& group : grouping.groups)
      for (const Read& read : group.reads) readers_[read.source].insert(&group);
  }

  std::vector<Cluster> run() {
    auto group = grouping_.groups.begin();
    for (const auto& node : graph_.nodes) {
      if (node->op == Op::result) {
        add_result(node.get());
      } else if (is_anchor(node->op)) {
        add_anchor(node.get());
      }
      for (; group != grouping_.groups.end() && group->target == node.get(); ++group)
        add_group(*group);
    }
    // Constants come first, since a group may have joined a cluster that ranks before the constants
    // that it reads.
    std::ranges::sort(drafts_, {}, [](const Draft& d) { return std::pair(!d.constant, d.rank); });
    return {std::make_move_iterator(drafts_.begin()), std::make_move_iterator(drafts_.end())};
  }

 private:
  using Drafts = std::set<int>;  // Positions in `drafts_`.

  int buffer_of(Value x) const { return layouts_.place(x).buffer; }

  int new_draft(Value target) {
    Draft& c = drafts_.emplace_back();
    c.constant = grouping_.constant[target->id];
    c.rank = next_rank_++;
    return static_cast<int>(drafts_.size()) - 1;
  }

  // Notes that `draft` writes x, from results of `producers`.
  void note_write(int draft, Value x, const Drafts& producers) {
    writers_[x->id].insert(draft);
    for (int k : producers) {
      if (k == draft) continue;
      drafts_[k].is_used = true;
      if (!drafts_[k].constant)
        drafts_[draft].depth = std::max(drafts_[draft].depth, drafts_[k].depth + 1);
    }
  }

  // The step of the loop or branch writes its results.
  void add_result(Value x) {
    Value control = x->in[0];
    writers_[x->id] = writers_[control->id];
    if (control->op == Op::branch) drafts_[*writers_[x->id].begin()].results.push_back(x);
  }

  void add_anchor(Value x) {
    const int draft = new_draft(x);
    Draft& c = drafts_[draft];
    c.anchor = x;
    for (Value operand : x->in) {
      if (operand->op == Op::view) operand = operand->in[0];
      c.reads.insert(buffer_of(operand));
      note_write(draft, x, writers_[operand->id]);
    }
    if (needs_host(x->op)) {
      writers_[x->id] = {draft};
      last_host_rank_ = c.rank;
      return;
    }
    c.writes.insert(buffer_of(x));
    if (has_epilogue(x->op)) start_epilogue(c, fuse_ && feeds_rotary_embedding(x));
  }

  bool feeds_rotary_embedding(Value x) {
    auto rotates = [&](const Group* group) { return reads_in_pairs(*group, x); };
    return x->op == Op::matmul && std::ranges::any_of(readers_[x], rotates);
  }

  void add_group(const Group& group) {
    Drafts producers = producers_of(group);
    // Such a group needs no step. Those who read its target wait for its producers instead.
    if (layouts_.is_in_place(group)) return writers_[group.target->id].merge(producers);
    int draft = may_fuse(group) ? fuse_into_one_of(producers, group) : kNone;
    if (draft == kNone && may_fuse(group)) draft = fuse_with_sibling(producers, group);
    if (draft == kNone) {
      draft = new_draft(group.target);
      start_loop(drafts_[draft], group, layouts_);
    }
    note_write(draft, group.target, producers);
  }

  bool has_many_bulky(const Group& group) const {
    std::set<Value> seen{group.value};
    int count = 0;
    for (Values pending{group.value}; !pending.empty();) {
      Value x = pending.back();
      pending.pop_back();
      if (grouping_.in_memory[x->id] && x != group.target) continue;
      count += is_bulky(*x);
      for (Value operand : x->in)
        if (seen.insert(operand).second) pending.push_back(operand);
    }
    return count >= kManyBulky;
  }

  // The clusters that the group waits for. A scatter's updates also wait for the copy of its base.
  Drafts producers_of(const Group& group) const {
    Drafts producers = group.scatters ? writers_[group.target->id] : Drafts();
    for (const Read& read : group.reads) producers.merge(Drafts(writers_[read.source->id]));
    return producers;
  }

  bool may_fuse(const Group& group) const {
    if (has_many_bulky(group)) return false;
    // The scatter goes on to change that copy, so no step may take it for the final value.
    const bool copies_base = group.target->op == Op::scatter && !group.scatters;
    // Other steps may still have to read the input's old value.
    const bool updates_input = layouts_.buffers[buffer_of(group.target)].storage == Storage::input;
    return fuse_ && !copies_base && !updates_input;
  }

  // The producers that run when the group does, at load or in a call. The end of the longest chain
  // comes first: fusing there leaves the others free to run beside that chain.
  std::vector<int> by_preference(const Drafts& producers, const Group& group) const {
    std::vector<int> choices;
    for (int k : producers)
      if (drafts_[k].constant == grouping_.constant[group.target->id]) choices.push_back(k);
    std::ranges::sort(choices, std::greater<>(),
                      [&](int k) { return std::pair(drafts_[k].depth, drafts_[k].rank); });
    return choices;
  }

  FusionCandidate candidate_for(int draft, const Group& group) {
    FusionCandidate candidate{group};
    for (const Read& read : group.reads)
      if (writers_[read.source->id].contains(draft)) candidate.inner_reads.push_back(read);
    candidate.is_only_reader = readers_[drafts_[draft].anchor].size() == 1;
    return candidate;
  }

  // Gives the cluster that took the group, or kNone.
  int fuse_into_one_of(const Drafts& producers, const Group& group) {
    const std::vector<int> choices = by_preference(producers, group);
    int last_rank = 0;
    for (int k : choices) last_rank = std::max(last_rank, drafts_[k].rank);
    for (int k : choices) {
      Draft& c = drafts_[k];
      if (c.rank <= last_host_rank_) continue;  // Nothing moves across a step of the host's.
      // With the group in it, the cluster has to run after the group's other producers.
      const bool must_move = c.rank < last_rank;
      if ((must_move && c.is_used) || !has_room(c, group, layouts_)) continue;
      if (!try_fuse(c, candidate_for(k, group), layouts_)) continue;
      if (must_move) c.rank = next_rank_++;
      return k;
    }
    return kNone;
  }

  // Reductions of the same elements share a loop, and so one pass over memory.
  int fuse_with_sibling(Drafts producers, const Group& group) {
    if (group.value->op != Op::reduce) return kNone;
    for (const Read& read : group.reads) {
      if (read.plain || grouping_.constant[read.source->id]) continue;
      for (const Group* other : readers_[read.source]) {
        if (other >= &group || !reduces_alike(*other, group, read)) continue;
        producers.merge(Drafts(writers_[other->target->id]));
        return fuse_into_one_of(producers, group);
      }
    }
    return kNone;
  }

  const Graph& graph_;
  const Grouping& grouping_;
  const Layouts& layouts_;
  bool fuse_;
  std::vector<Draft> drafts_;
  std::vector<Drafts> writers_;  // By node id: the clusters that write that value.
  std::unordered_map<Value, std::set<const Group*>> readers_;
  int next_rank_ = 0, last_host_rank_ = kNone;
};

}  // namespace

std::vector<Cluster> form_clusters(const Graph& graph, const Grouping& grouping,
                                   const Layouts& layouts, bool fuse) {
  return Clusterer(graph, grouping, layouts, fuse).run();
}

}  // namespace kiln::planning
