// A member's "position" is the element of its value that it computes at the current point of the
// step's loop, as an expression of that loop's variables. To fuse a group is to find its position.
#include "plan/fusion.h"

namespace kiln::planning {
namespace {

// The ids of a loop's variables. A loop that is no epilogue has no columns.
constexpr int kRowId = 0, kColumnId = 1, kWithinRowId = 2;

Dimension dimension(int id, Expr extent) { return {Expr::variable(id, extent), extent}; }

// One flat dimension that walks `axes` of `shape`. Sets those axes of `position` from it.
Dimension walk(int id, const Shape& shape, const Ints& axes, Index& position) {
  const Shape sizes = mapped(axes, [&](int64_t axis) { return shape[axis]; });
  const Dimension flat = dimension(id, numel(sizes));
  const Index digits = unflatten(flat.variable, sizes);
  for (size_t k = 0; k < axes.size(); k++) position[axes[k]] = digits[k];
  return flat;
}

// The loop that a group would have by itself, and its position in that.
struct OwnLoop {
  Loop frame;
  Index position;
};

// The group's axes, outermost first, so that its main tensor is walked in the order of memory.
Ints walking_order(const Group& group, const Layouts& layouts) {
  const Ints axes = sequence(0, group.value->rank());
  if (group.scatters) return layouts.reading_order(group.value, axes);
  const Expr destination = layouts.locate(group.target, group.destination)->address;
  return sort_by_stride(destination, group.value->shape, axes);
}

// The outer dimension walks rows. Without reductions, a row is one element. With them, it is the
// elements that share their results, and an inner dimension walks those.
OwnLoop own_loop(const Group& group, const Layouts& layouts) {
  const Shape& shape = group.value->shape;
  const Ints order = walking_order(group, layouts);
  const Shape row_shape = group.reduces ? *group.shared : Shape(shape.size(), 1);
  Shape row_counts = shape;
  for (size_t k = 0; k < shape.size(); k++)
    row_counts[k] = exact_quotient(shape[k], row_shape[k]).value_or(0);

  OwnLoop loop;
  Index row(shape.size()), within_row(shape.size());
  loop.frame.outer = {walk(kRowId, row_counts, order, row)};
  if (numel(row_shape) != 1) loop.frame.inner = {walk(kWithinRowId, row_shape, order, within_row)};
  for (size_t k = 0; k < shape.size(); k++)
    loop.position.push_back(row[k] * row_shape[k] + within_row[k]);
  return loop;
}

// The element of x that the step has in a register, or null unless the step computes all of x.
const Index* held_position(const Cluster& c, Value x) {
  if (x == c.anchor && has_epilogue(x->op)) return &c.anchor_position;
  for (const Member& member : c.members)
    if (member.group->target == x && member.group->value == x) return &member.position;
  return nullptr;
}

void add_member(Cluster& c, Member member, const Layouts& layouts) {
  const Group& group = *member.group;
  for (const Read& read : group.reads)
    if (!held_position(c, read.source)) c.reads.insert(layouts.place(read.source).buffer);
  const int target = layouts.place(group.target).buffer;
  if (group.scatters) c.reads.insert(target);
  c.writes.insert(target);
  c.members.push_back(std::move(member));
}

bool has_member_that(const Cluster& c, bool Group::* flag) {
  return std::ranges::any_of(c.members, [&](const Member& m) { return m.group->*flag; });
}

// Whether the read is unconditional, and takes as many elements as its source has.
bool is_one_to_one(const Read& read, const Group& group) {
  return read.plain && numel(read.source->shape) == numel(group.value->shape);
}

// Pointwise fusion, as of an activation after a convolution. The first read decides the position,
// and at that position every other read must also meet the element that the step holds.
std::optional<Index> pointwise_position(const Cluster& c, const FusionCandidate& candidate) {
  const Shape& shape = candidate.group.value->shape;
  std::optional<Index> position;
  for (const Read& read : candidate.inner_reads) {
    const Index* held = held_position(c, read.source);
    if (!held || !is_one_to_one(read, candidate.group)) return std::nullopt;
    if (c.frame.gated && read.source == c.anchor) return std::nullopt;
    const Shape& source = read.source->shape;
    const Expr read_offset = flatten(read.index, source), held_offset = flatten(*held, source);
    if (!position) {
      const bool has_same_axes = source == shape && read.index == axes_of(shape);
      position = has_same_axes ? *held : invert(read_offset, shape, held_offset);
      if (!position) return std::nullopt;
    } else if (at(read_offset, shape, *position) != held_offset) {
      return std::nullopt;
    }
  }
  return position;
}

bool fuse_pointwise(Cluster& c, const FusionCandidate& candidate, const Layouts& layouts) {
  const std::optional<Index> position = pointwise_position(c, candidate);
  if (position) add_member(c, {&candidate.group, *position}, layouts);
  return position.has_value();
}

// A scatter that only overwrites, as into a KV cache, can store its updates as a loop makes them.
bool fuse_scatter(Cluster& c, const FusionCandidate& candidate, const Layouts& layouts) {
  const Group& group = candidate.group;
  if (c.anchor || group.reduces || group.target->fn != Fn::none) return false;
  // If the step read the base as well, the base could no longer be written in place.
  Value base = group.target->in[0];
  const std::optional<Place> place = layouts.locate(base, axes_of(base->shape));
  if (place && c.reads.contains(place->buffer)) return false;
  return fuse_pointwise(c, candidate, layouts);
}

// The row of the cluster's loop that computes the element which `read` takes when its group is at
// `position`. The cluster must hold the read's source.
std::optional<Expr> row_that_computes(const Cluster& c, const Read& read, const Group& group,
                                      const Index& position) {
  const Shape& source = read.source->shape;
  Shape extents{c.frame.outer[0].extent};
  if (numel(source) != extents[0] && !c.frame.inner.empty())
    extents.insert(extents.end(), {1, c.frame.inner[0].extent});
  const Expr held_offset = flatten(*held_position(c, read.source), source);
  const Expr read_offset = flatten(at(read.index, group.value->shape, position), source);
  const std::optional<Index> point = invert(held_offset, extents, read_offset);
  return point ? std::optional((*point)[0]) : std::nullopt;
}

// Gives a pointwise cluster the loop of a reducing group that reads one of its members one to one.
bool adopt_loop(Cluster& c, const Group& group, const OwnLoop& loop) {
  if (loop.frame.inner.empty()) return false;
  const auto read = std::ranges::find_if(group.reads, [&](const Read& each) {
    return held_position(c, each.source) && is_one_to_one(each, group) &&
           invert(flatten(each.index, each.source->shape), group.value->shape, 0);
  });
  if (read == group.reads.end()) return false;
  const std::optional<Expr> old_row = row_that_computes(c, *read, group, loop.position);
  if (!old_row) return false;
  for (Member& member : c.members)
    for (Expr& e : member.position) e = substitute(e, {{c.frame.outer[0].variable, *old_row}});
  c.frame = loop.frame;
  return true;
}

// Fuses a group with reductions, such as a norm after a residual sum, into a loop over the same
// rows. It may read any element of the row that the loop is at, but none of another row.
bool fuse_rows(Cluster& original, const FusionCandidate& candidate, const Layouts& layouts) {
  if (original.anchor || has_member_that(original, &Group::scatters)) return false;
  const Group& group = candidate.group;
  const OwnLoop loop = own_loop(group, layouts);
  Cluster c = original;
  if (!has_member_that(c, &Group::reduces) && !adopt_loop(c, group, loop)) return false;
  if (c.frame.inner.empty()) c.frame.inner = loop.frame.inner;

  const Dimension& row = loop.frame.outer[0];
  if (c.frame.outer[0].extent != row.extent) return false;
  if (!loop.frame.inner.empty() && loop.frame.inner[0].extent != c.frame.inner[0].extent)
    return false;
  for (const Read& read : candidate.inner_reads) {
    if (!held_position(c, read.source) || read.guarded) return false;
    if (row_that_computes(c, read, group, loop.position) != row.variable) return false;
  }
  c.recomputes = true;
  add_member(c, {&group, loop.position}, layouts);
  original = std::move(c);
  return true;
}

// A gate such as SwiGLU's reads a matmul twice, and `interleave-gates` has put the two columns
// kGateRun apart. Gives the row-major number of the pair that each element of the group reads.
std::optional<Expr> pair_read_by(const Group& group, Value matmul) {
  std::vector<Expr> offsets;
  for (const Read& read : group.reads) {
    if (read.source != matmul) continue;
    if (!read.plain) return std::nullopt;
    offsets.push_back(flatten(read.index, matmul->shape));
  }
  if (offsets.size() != 2) return std::nullopt;
  if (offsets[0] - offsets[1] == kGateRun) std::swap(offsets[0], offsets[1]);
  const Expr run = offsets[0] / (2 * kGateRun), within_run = offsets[0] % (2 * kGateRun);
  if (offsets[1] - offsets[0] != kGateRun || !provably_lt(within_run, kGateRun))
    return std::nullopt;
  return run * kGateRun + within_run;
}

// The epilogue then walks pairs of columns, so the gate must be the matmul's only reader.
bool fuse_gate(Cluster& c, const FusionCandidate& candidate, const Layouts& layouts) {
  Value matmul = c.anchor;
  if (!matmul || (matmul->op != Op::matmul && matmul->op != Op::grouped_matmul)) return false;
  if (!c.members.empty() || !candidate.is_only_reader) return false;
  const Shape& shape = candidate.group.value->shape;
  const Expr columns = matmul->shape[2];
  if (columns % (2 * kGateRun) != 0 || numel(matmul->shape) != numel(shape) * 2) return false;
  const std::optional<Expr> pair = pair_read_by(candidate.group, matmul);
  if (!pair) return false;

  const Dimension pairs = dimension(kColumnId, columns / 2);
  const Expr current_pair = c.frame.outer[0].variable * pairs.extent + pairs.variable;
  const std::optional<Index> position = invert(*pair, shape, current_pair);
  if (!position) return false;
  c.frame.outer[1] = pairs;
  c.frame.gated = true;
  add_member(c, {&candidate.group, *position}, layouts);
  return true;
}

// In an epilogue that walks pairs of columns from the start, a group runs once for each of the two.
bool fuse_paired(Cluster& c, const FusionCandidate& candidate, const Layouts& layouts) {
  const Group& group = candidate.group;
  if (group.reduces || (group.scatters && group.target->fn != Fn::none)) return false;
  const std::vector<Member> members = paired_members(c, group, candidate.inner_reads);
  for (const Member& member : members) add_member(c, member, layouts);
  return !members.empty();
}

}  // namespace

void start_epilogue(Cluster& c, bool is_paired) {
  const Shape& shape = c.anchor->shape;
  const int last = c.anchor->rank() - 1;
  c.anchor_position.resize(shape.size());
  c.frame.outer = {walk(kRowId, shape, sequence(0, last), c.anchor_position),
                   walk(kColumnId, shape, {last}, c.anchor_position)};
  c.is_paired = c.frame.gated = is_paired;
  if (is_paired) c.frame.outer[1] = dimension(kColumnId, shape[last] / 2);
}

void start_loop(Cluster& c, const Group& group, const Layouts& layouts) {
  OwnLoop loop = own_loop(group, layouts);
  c.frame = std::move(loop.frame);
  add_member(c, {&group, std::move(loop.position)}, layouts);
}

bool try_fuse(Cluster& c, const FusionCandidate& candidate, const Layouts& layouts) {
  if (c.is_paired) return fuse_paired(c, candidate, layouts);
  if (candidate.group.scatters) return fuse_scatter(c, candidate, layouts);
  if (candidate.group.reduces) return fuse_rows(c, candidate, layouts);
  return fuse_pointwise(c, candidate, layouts) || fuse_gate(c, candidate, layouts);
}

}  // namespace kiln::planning
