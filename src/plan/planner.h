// The phases of make_plan, in order, and what they hand on. Three words recur:
//  - An anchor is an op that needs a kernel or a host step of its own, such as a matmul.
//  - A group is a value that is stored in memory, together with all the pointwise work, views and
//    reductions that are inlined to compute it.
//  - A cluster is what becomes one step: an anchor or a loop, with the groups that are fused into
//  it.
#pragma once

#include "plan/plan.h"

namespace kiln::planning {

// An epilogue is generated code that takes each result from a kernel's registers, and stores it or
// what fused groups make of it.
constexpr bool has_epilogue(Op op) {
  return op == Op::matmul || op == Op::grouped_matmul || op == Op::conv;
}
// These have no epilogue. Their step writes an operand in the role `result`.
constexpr bool writes_result(Op op) {
  return op == Op::attention || op == Op::recurrence || op == Op::scan || op == Op::sort ||
         op == Op::call;
}
// The host carries these out between launches. No step moves across one.
constexpr bool needs_host(Op op) { return op == Op::read || op == Op::loop || op == Op::branch; }
// An anchor takes all its operands from memory, and is never inlined into a loop.
constexpr bool is_anchor(Op op) {
  return has_epilogue(op) || writes_result(op) || needs_host(op) || op == Op::result;
}
// No step computes these: they are in memory from the start.
constexpr bool is_given(Op op) { return op == Op::input || op == Op::weight || op == Op::seed; }

// Whether a concat interleaves two tensors element by element, as a rotary embedding does.
inline bool forms_pairs(const Node& concat) {
  return concat.in.size() == 2 && concat.axes[0] == concat.rank() - 1 &&
         concat.in[0]->shape.back() == 1 && concat.in[1]->shape.back() == 1;
}

// Whether a matmul's rows, which do not end on a multiple of kAlignment, are to start on one by a
// pitch in memory. The alternative is to pad them with zeros, which takes a copy.
bool takes_pitched_rows(const Node& matmul);

// Puts a `copy` under each operand of an anchor, each output and each update, which forces that
// value into memory. A copy that has a `name` is never merged with another or left out.
Graph insert_copies(const Graph& graph, bool live_weights);

// A group's use of a value that is in memory.
struct Read {
  Value source;
  Index index;   // Over the group's axes, and those of the reductions that it lies under.
  bool guarded;  // It happens only under a condition: inside a pad, a concat or a gather.
  bool plain;    // It happens once for each element of the group, and under no condition.
};

// `value` is computed and stored into `target`. Mostly the two are one node. A concat has a group
// for each part, and a scatter has one that copies its base and one that writes its updates.
struct Group {
  Value value, target;
  Index destination;      // Where each element of `value` goes in `target`, unless it scatters.
  bool scatters = false;  // It writes a scatter's updates, at the scatter's positions.
  // If it holds reductions: the shape of a row, the block of elements that share their results.
  std::optional<Shape> shared;
  bool reduces = false;
  std::vector<Read> reads;
};

struct Grouping {
  std::vector<bool> in_memory;  // By node id.
  std::vector<bool> constant;   // By node id: it can be computed when the weights are loaded.
  std::vector<Group> groups;    // In the order of their targets.
};

// Decides which values are stored. All others are computed where they are used.
Grouping form_groups(const Graph& graph, bool fuse);

struct Place {
  int buffer = kNone;
  Expr address;  // Over the axes of the value.
};

class Layouts {
 public:
  // Gives each stored value a place. A copy whose source already serves shares that source's, and
  // a stored part of a stored concat lies inside it.
  Layouts(const Graph& graph, const Grouping& grouping);

  const Place& place(Value x) const { return places_[x->id]; }
  // Whether the group has nothing to do, since its value already lies where it would be stored.
  bool is_in_place(const Group& group) const;
  // Where the element `index` of x lies, if x is stored or is a view of what is.
  std::optional<Place> locate(Value x, const Index& index) const;
  // `axes` of x, sorted so that the largest tensor that computing x reads is walked in order.
  Ints reading_order(Value x, Ints axes) const;

  std::vector<Buffer> buffers;

 private:
  // A part of a concat can be written straight into the concat's buffer. This is its place there.
  struct Home {
    Value concat;
    Expr address;
  };

  void assign(const Graph& graph);
  void find_homes(const Graph& graph);
  void offer_home(Value x, Value concat, const Index& element);
  void find_pitched(const Graph& graph);
  int add_buffer(Value x, Storage storage, int position);
  Place add_place(Value x, Storage storage, int position);
  Ints order_for(Value x) const;
  std::optional<Expr> address_in_copy(Value x) const;
  bool try_alias(Value copy);
  std::optional<Expr> main_address(Value x, const Index& index, bool computed) const;

  const Grouping& grouping_;
  std::vector<Place> places_;
  std::vector<bool> alias_;
  std::unordered_map<Value, Home> homes_;
  std::unordered_map<Value, Expr> pitched_;   // Values whose rows of this length are to be aligned.
  std::unordered_map<Value, Value> copy_of_;  // For a value, a `copy` of it or of a view of it.
  std::vector<int> host_steps_;               // By node id: how many host steps precede it.
  std::vector<double> footprint_;  // By node id: the elements of its largest stored source.
};

// `axes`, sorted by how far a step along each moves `address`, the farthest first.
Ints sort_by_stride(Expr address, const Shape& shape, Ints axes);

// A group in a cluster.
struct Member {
  const Group* group;
  Index position;  // The element of the group that the step computes at each point of its loop.
  Shape margins;   // In a paired cluster: it stores only where none of these is negative.
};

struct Cluster {
  Value anchor = nullptr;  // Null for a plain loop.
  Loop frame;              // The dimensions of its loop or epilogue, with no code yet.
  Index anchor_position;   // The element of the anchor that the epilogue has at each point.
  Values results;          // If the anchor is a branch, its `result` nodes.
  std::vector<Member> members;
  std::set<int> reads, writes;  // Buffers. An anchor's operands are among those read.
  bool constant = false;        // It runs when the weights are loaded.
  // A member may read an earlier one at another element of its row, which is then computed again.
  bool recomputes = false;
  bool is_paired = false;  // Its epilogue holds two columns at a time. See pairs.cpp.
};

// Whether the group reads the matmul's columns as a rotary embedding does.
bool reads_in_pairs(const Group& group, Value matmul);
// The first (`half` = 0) or the second of the two elements of the anchor that a paired cluster
// holds.
Index paired_position(const Cluster& cluster, int half);
// The two members that compute the group in a paired cluster, or none if it does not fit. `reads`
// are the group's reads of what the cluster writes.
std::vector<Member> paired_members(const Cluster& cluster, const Group& group,
                                   const std::vector<Read>& reads);

// Fuses groups into the steps that produce their operands, and orders the steps.
std::vector<Cluster> form_clusters(const Graph& graph, const Grouping& grouping,
                                   const Layouts& layouts, bool fuse);

// `stored` says, by buffer, which results anything outside the cluster needs.
Step emit_step(const Cluster& cluster, const Grouping& grouping, const Layouts& layouts,
               const std::vector<bool>& stored);

// Removes whole-buffer copies by letting source and destination be one buffer.
void work_in_place(std::vector<Step>& steps, const std::vector<Buffer>& buffers);

// Fuses the norm before a matmul of a few rows into that matmul's step, as its prologue.
void absorb_prologues(std::vector<Step>& steps, std::span<const Buffer> buffers);

// Which waves use each buffer, as steps are placed one after another. Steps that only write a
// buffer fill different parts of it, as the parts of a concat do.
class WaveOrder {
 public:
  explicit WaveOrder(size_t buffers) : after_reads_(buffers), after_writes_(buffers) {}
  // The first wave after all those that a step with these slots must follow.
  int first_free_wave(std::span<const Access> slots) const;
  void note(std::span<const Access> slots, int wave);

 private:
  std::vector<int> after_reads_, after_writes_;
};

// Orders the steps so that independent ones run side by side.
void form_waves(std::vector<Step>& steps, size_t buffers);

// Marks the runs of steps that a target may have one kernel for. See runs.h.
void offer_runs(Plan& plan, bool live_weights);

// Replaces the step of each loop and branch by the steps of its bodies. The slots of such a step
// are its operands, and then those of a branch's results that its `axes` lists.
void splice_bodies(Plan& plan, const PlanOptions& options);

// Moves the steps of `prepare` that depend on weights to the front of `run`, many to a kernel.
void prepare_in_each_call(Plan& plan);

}  // namespace kiln::planning
