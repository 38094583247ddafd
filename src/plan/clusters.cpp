// A pointwise group that reads each element of a step's result exactly once can run inside that
// step, and a group with reductions can run inside a loop whose rows it stays within. Every
// member's position is kept as a function of the step's own variables.
#include "plan/planner.h"

namespace kiln::planning {
namespace {

constexpr size_t kMaxMembers = 8;
constexpr size_t kMaxBuffersRead = 12;  // Each costs an epilogue registers.

Dimension dimension(int id, Expr extent) { return {Expr::variable(id, extent), extent}; }

// Lets `axes` of `shape` be walked by one flat variable.
Dimension walk(int id, const Shape& shape, const Ints& axes, Index& position) {
  const Shape sizes = mapped(axes, [&](int64_t axis) { return shape[axis]; });
  const Dimension flat = dimension(id, numel(sizes));
  const Index digits = unflatten(flat.variable, sizes);
  for (size_t k = 0; k < axes.size(); k++) position[axes[k]] = digits[k];
  return flat;
}

class Clusterer {
 public:
  Clusterer(const Grouping& grouping, const Layouts& layouts, bool fuse)
      : grouping_(grouping), layouts_(layouts), fuse_(fuse) {}

  std::vector<Cluster> run(const Graph& graph) {
    for (const Group& group : grouping_.groups)
      for (const Read& read : group.reads) readers_[read.source].insert(&group);
    makers_.resize(graph.nodes.size());
    auto next = grouping_.groups.begin();
    for (const auto& node : graph.nodes) {
      if (is_anchor(node->op)) add_anchor(node.get());
      for (; next != grouping_.groups.end() && next->target == node.get(); ++next) add(*next);
    }
    // A group may have joined a cluster that stands before the constants that it reads.
    std::ranges::sort(drafts_, {}, [](const Draft& d) { return std::pair(!d.constant, d.rank); });
    return {std::make_move_iterator(drafts_.begin()), std::make_move_iterator(drafts_.end())};
  }

 private:
  struct Draft : Cluster {
    int rank = 0;   // Its place in the order.
    int depth = 0;  // The longest chain of steps before it.
    bool is_used = false;
  };
  using Makers = std::set<int>;  // Positions in `drafts_`.

  int buffer_of(Value x) const { return layouts_.place(x).buffer; }

  int add_draft(Value target) {
    Draft& c = drafts_.emplace_back();
    c.constant = grouping_.constant[target->id];
    c.rank = next_rank_++;
    return static_cast<int>(drafts_.size()) - 1;
  }

  void record(int draft, Value made, const Makers& needed) {
    makers_[made->id].insert(draft);
    for (int k : needed) {
      if (k == draft) continue;
      drafts_[k].is_used = true;
      if (!drafts_[k].constant)
        drafts_[draft].depth = std::max(drafts_[draft].depth, drafts_[k].depth + 1);
    }
  }

  void add_anchor(Value x) {
    if (x->op == Op::result) {
      makers_[x->id] = makers_[x->in[0]->id];
      if (x->in[0]->op == Op::branch) drafts_[*makers_[x->id].begin()].results.push_back(x);
      return;
    }
    const int draft = add_draft(x);
    Draft& c = drafts_[draft];
    c.anchor = x;
    for (Value operand : x->in) {
      if (operand->op == Op::view) operand = operand->in[0];
      c.reads.insert(buffer_of(operand));
      record(draft, x, makers_[operand->id]);
    }
    if (needs_host(x->op)) {
      makers_[x->id] = {draft};
      last_host_rank_ = c.rank;
      return;
    }
    c.writes.insert(buffer_of(x));
    if (!has_epilogue(x->op)) return;
    c.anchor_position.resize(x->rank());
    c.frame.outer = {walk(0, x->shape, sequence(0, x->rank() - 1), c.anchor_position),
                     walk(1, x->shape, {x->rank() - 1}, c.anchor_position)};
    auto rotates = [&](const Group* group) { return reads_in_pairs(*group, x); };
    c.is_paired = fuse_ && x->op == Op::matmul && std::ranges::any_of(readers_[x], rotates);
    c.frame.gated = c.is_paired;
    if (c.is_paired) c.frame.outer[1] = dimension(1, x->shape[2] / 2);
  }

  void add(const Group& group) {
    Makers needed = group.scatters ? makers_[group.target->id] : Makers();
    for (const Read& read : group.reads) needed.merge(Makers(makers_[read.source->id]));
    if (layouts_.is_in_place(group)) return makers_[group.target->id].merge(needed);
    int draft = fuse_ ? join_maker(group, needed) : kNone;
    if (draft == kNone) {
      draft = add_draft(group.target);
      add_member(drafts_[draft], group, lay_out(group, drafts_[draft].frame));
    }
    record(draft, group.target, needed);
  }

  // Gives `frame` the dimensions that suit the group, and returns the group's position in them.
  Index lay_out(const Group& group, Loop& frame) const {
    const Shape& shape = group.value->shape;
    Ints order = sequence(0, group.value->rank());
    if (group.scatters) {
      order = layouts_.reading_order(group.value, order);
    } else {
      order =
          sort_by_stride(layouts_.locate(group.target, group.destination)->address, shape, order);
    }
    const Shape shared = group.reduces ? *group.shared : Shape(shape.size(), 1);
    Shape rows = shape;
    for (size_t k = 0; k < shape.size(); k++)
      rows[k] = exact_quotient(shape[k], shared[k]).value_or(0);
    Index position(shape.size()), within(shape.size());
    frame.outer = {walk(0, rows, order, position)};
    if (numel(shared) != 1) frame.inner = {walk(2, shared, order, within)};
    for (size_t k = 0; k < shape.size(); k++) position[k] = position[k] * shared[k] + within[k];
    return position;
  }

  void add_member(Cluster& c, const Group& group, const Index& position) {
    for (const Read& read : group.reads)
      if (!position_in(c, read.source)) c.reads.insert(buffer_of(read.source));
    if (group.scatters) c.reads.insert(buffer_of(group.target));
    c.writes.insert(buffer_of(group.target));
    c.members.push_back({&group, position});
  }

  // The element of x that the cluster has in registers, if it computes all of x.
  static const Index* position_in(const Cluster& c, Value x) {
    if (x == c.anchor && has_epilogue(x->op)) return &c.anchor_position;
    for (const Member& m : c.members)
      if (m.group->target == x && m.group->value == x) return &m.position;
    return nullptr;
  }

  // The end of the longest chain comes first, which leaves the others free to run beside it.
  int join_maker(const Group& group, const Makers& needed) {
    // A scatter's buffer changes after it is filled, and an update overwrites what others read.
    const bool overwrites = layouts_.buffers[buffer_of(group.target)].storage == Storage::input;
    if ((group.target->op == Op::scatter && !group.scatters) || overwrites) return kNone;
    std::set<int> buffers;
    for (const Read& read : group.reads) buffers.insert(buffer_of(read.source));
    std::vector<int> candidates;
    int last_rank = 0;
    for (int k : needed) {
      if (drafts_[k].constant != grouping_.constant[group.target->id]) continue;
      candidates.push_back(k);
      last_rank = std::max(last_rank, drafts_[k].rank);
    }
    std::ranges::sort(candidates, std::greater<>(),
                      [&](int k) { return std::pair(drafts_[k].depth, drafts_[k].rank); });
    for (int k : candidates) {
      Draft& c = drafts_[k];
      // It has to wait for the later makers, which it can if nothing has used its results yet.
      const bool must_move = c.rank < last_rank;
      if (c.rank <= last_host_rank_ || (must_move && c.is_used)) continue;
      const size_t tables = c.anchor ? std::max<size_t>(c.anchor->in.size(), 3) - 3 : 0;
      if (c.members.size() >= kMaxMembers ||
          c.reads.size() + buffers.size() > kMaxBuffersRead + tables)
        continue;
      std::vector<Read> held = group.reads;
      std::erase_if(held, [&](const Read& read) { return !makers_[read.source->id].contains(k); });
      const bool joins = c.is_paired      ? join_pairs(c, group, held)
                         : group.scatters ? may_scatter(c, group) && join(c, group, held)
                         : group.reduces  ? join_rows(c, group, held)
                                          : join(c, group, held) || join_gated(c, group);
      if (!joins) continue;
      if (must_move) c.rank = next_rank_++;
      return k;
    }
    return kNone;
  }

  // `reads` are those of the group that take something that the cluster makes.
  bool join(Cluster& c, const Group& group, const std::vector<Read>& reads) {
    const Shape& shape = group.value->shape;
    std::optional<Index> position;
    for (const Read& read : reads) {
      const Index* held = position_in(c, read.source);
      const Shape& source = read.source->shape;
      if (!held || !read.plain || numel(source) != numel(shape)) return false;
      if (c.frame.gated && read.source == c.anchor) return false;
      const Expr offset = flatten(read.index, source), wanted = flatten(*held, source);
      if (!position) {
        const bool same_axes = source == shape && read.index == axes_of(shape);
        position = same_axes ? *held : invert(offset, shape, wanted);
        if (!position) return false;
      } else if (at(offset, shape, *position) != wanted) {
        return false;
      }
    }
    if (position) add_member(c, group, *position);
    return position.has_value();
  }

  // The point of `frame` at which a member with `position` in it has the element `index`.
  static std::optional<Index> point_of(const Loop& frame, const Index& position, Value x,
                                       const Index& index) {
    Shape extents{frame.outer[0].extent};
    if (numel(x->shape) != extents[0] && !frame.inner.empty())
      extents.insert(extents.end(), {1, frame.inner[0].extent});
    return invert(flatten(position, x->shape), extents, flatten(index, x->shape));
  }

  // Moves the members of a pointwise loop into the rows of a group that reads one of them.
  static bool adopt_rows(Cluster& c, const Group& group, const Loop& frame, const Index& position) {
    const Shape& shape = group.value->shape;
    for (const Read& read : group.reads) {
      const Index* held = position_in(c, read.source);
      const Shape& source = read.source->shape;
      if (!held || !read.plain || numel(source) != numel(shape) || frame.inner.empty() ||
          !invert(flatten(read.index, source), shape, 0))
        continue;
      const auto point = point_of(c.frame, *held, read.source, at(read.index, shape, position));
      if (!point) return false;
      for (Member& member : c.members)
        for (Expr& e : member.position)
          e = substitute(e, {{c.frame.outer[0].variable, (*point)[0]}});
      c.frame = frame;
      return true;
    }
    return false;
  }

  bool join_rows(Cluster& original, const Group& group, const std::vector<Read>& reads) {
    auto any_member = [&](bool Group::* flag) {
      return std::ranges::any_of(original.members, [&](const Member& m) { return m.group->*flag; });
    };
    if (original.anchor || any_member(&Group::scatters)) return false;
    Cluster c = original;
    Loop frame;
    const Index position = lay_out(group, frame);
    if (!any_member(&Group::reduces) && !adopt_rows(c, group, frame, position)) return false;
    if (c.frame.inner.empty()) c.frame.inner = frame.inner;
    if (c.frame.outer[0].extent != frame.outer[0].extent ||
        (!frame.inner.empty() && frame.inner[0].extent != c.frame.inner[0].extent))
      return false;
    for (const Read& read : reads) {
      const Index* held = position_in(c, read.source);
      if (!held || read.guarded) return false;
      const auto point =
          point_of(c.frame, *held, read.source, at(read.index, group.value->shape, position));
      if (!point || (*point)[0] != frame.outer[0].variable) return false;
    }
    c.recomputes = true;
    add_member(c, group, position);
    original = std::move(c);
    return true;
  }

  // A step that read the base as well would keep it from being written in place.
  bool may_scatter(const Cluster& c, const Group& group) const {
    Value base = group.target->in[0];
    const auto place = layouts_.locate(base, axes_of(base->shape));
    return !c.anchor && !group.reduces && group.target->fn == Fn::none &&
           !(place && c.reads.contains(place->buffer));
  }

  bool join_pairs(Cluster& c, const Group& group, const std::vector<Read>& reads) {
    if (group.reduces || (group.scatters && group.target->fn != Fn::none)) return false;
    const std::vector<Member> pair = paired_members(c, group, reads);
    for (const Member& member : pair) {
      add_member(c, group, member.position);
      c.members.back().margins = member.margins;
    }
    return !pair.empty();
  }

  // The group combines two runs of columns that lie side by side, and nothing else reads them.
  bool join_gated(Cluster& c, const Group& group) {
    Value x = c.anchor;
    if (!x || x->op != Op::matmul || !c.members.empty() || readers_[x].size() != 1) return false;
    const Shape& shape = group.value->shape;
    if (x->shape[2] % (2 * kGateRun) != 0 || numel(x->shape) != numel(shape) * 2) return false;
    std::vector<Expr> offsets;
    for (const Read& read : group.reads) {
      if (read.source != x) continue;
      if (!read.plain) return false;
      offsets.push_back(flatten(read.index, x->shape));
    }
    if (offsets.size() != 2) return false;
    if (offsets[0] - offsets[1] == kGateRun) std::swap(offsets[0], offsets[1]);
    const Expr run = offsets[0] / (2 * kGateRun), within = offsets[0] % (2 * kGateRun);
    if (offsets[1] - offsets[0] != kGateRun || !provably_lt(within, kGateRun)) return false;
    const Dimension column = dimension(1, x->shape[2] / 2);
    const auto position = invert(run * kGateRun + within, shape,
                                 c.frame.outer[0].variable * column.extent + column.variable);
    if (!position) return false;
    c.frame.outer[1] = column;
    c.frame.gated = true;
    add_member(c, group, *position);
    return true;
  }

  const Grouping& grouping_;
  const Layouts& layouts_;
  bool fuse_;
  std::vector<Draft> drafts_;
  std::vector<Makers> makers_;  // By node id: the clusters that write it.
  int next_rank_ = 0, last_host_rank_ = kNone;
  std::unordered_map<Value, std::set<const Group*>> readers_;
};

}  // namespace

std::vector<Cluster> form_clusters(const Graph& graph, const Grouping& grouping,
                                   const Layouts& layouts, bool fuse) {
  return Clusterer(grouping, layouts, fuse).run(graph);
}

}  // namespace kiln::planning
