// The phases of make_plan, in order, and what they hand on.
#pragma once

#include "plan/plan.h"

namespace kiln::planning {

constexpr bool has_epilogue(Op op) { return op == Op::matmul || op == Op::conv; }
// These have no epilogue: their result is their last operand.
constexpr bool writes_result(Op op) {
  return op == Op::attention || op == Op::scan || op == Op::sort || op == Op::call;
}
// Nothing moves across these.
constexpr bool needs_host(Op op) { return op == Op::read || op == Op::loop || op == Op::branch; }
// What a step of its own makes, from operands in memory.
constexpr bool is_anchor(Op op) {
  return has_epilogue(op) || writes_result(op) || needs_host(op) || op == Op::result;
}
constexpr bool is_given(Op op) { return op == Op::input || op == Op::weight || op == Op::seed; }

// Puts a `copy` under each operand of an anchor, each output and each update. The copies that leave
// the engine are named, so they are never merged or left out.
Graph insert_copies(const Graph& graph);

// A group's use of a value that is in memory.
struct Read {
  Value source;
  Index index;   // Over the group's axes, and those of the reductions that it lies under.
  bool guarded;  // Under a condition.
  bool plain;    // Once for each element of the group, and under no condition.
};

// One tensor's worth of work for a loop: `value` is computed and stored into `target`.
struct Group {
  Value value, target;
  Index destination;  // In `target`, over the axes of `value`. A scatter's updates find their own.
  bool scatters = false;
  // If it holds reductions: how many neighbours along each of its axes share their results.
  std::optional<Shape> shared;
  bool reduces = false;
  std::vector<Read> reads;
};

struct Grouping {
  std::vector<bool> in_memory;  // By node id.
  std::vector<bool> constant;   // By node id: known once the weights are.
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
  // Whether what the group would store lies there already.
  bool is_in_place(const Group& group) const;
  // Where the element `index` of x lies, if x is stored or is a view of what is.
  std::optional<Place> locate(Value x, const Index& index) const;
  // `axes` of x, sorted so that the largest tensor that computing x reads is walked in order.
  Ints reading_order(Value x, Ints axes) const;

  std::vector<Buffer> buffers;

 private:
  // Where a value lies in the buffer of a concat that it is part of.
  struct Home {
    Value concat;
    Expr address;
  };

  void assign(const Graph& graph);
  void find_homes(const Graph& graph);
  void offer_home(Value x, Value concat, const Index& element);
  int add_buffer(Value x, Storage storage, int position);
  Ints order_for(Value x) const;
  std::optional<Expr> address_in_copy(Value x) const;
  bool try_alias(Value copy);
  std::optional<Expr> main_address(Value x, const Index& index, bool computed) const;

  const Grouping& grouping_;
  std::vector<Place> places_;
  std::vector<bool> alias_;
  std::unordered_map<Value, Home> homes_;
  std::unordered_map<Value, Value> copy_of_;  // An anchor's operand that is a view of it.
  std::vector<int> host_steps_;               // By node id: how many come before it.
  std::vector<double> footprint_;             // Of the largest stored tensor that a node reads.
};

// `axes`, sorted by how far a step along each moves `address`, the farthest first.
Ints sort_by_stride(Expr address, const Shape& shape, Ints axes);

// A group that runs inside its producer's step.
struct Member {
  const Group* group;
  Index position;  // The element of the group at the point where the step is.
  Shape margins;   // If there are any, it is one of a pair, and stores only where none is negative.
};

// What becomes one step.
struct Cluster {
  Value anchor = nullptr;
  Loop frame;  // The dimensions of its loop.
  Index anchor_position;
  Values results;  // Of a branch.
  std::vector<Member> members;
  std::set<int> reads, writes;  // Buffers. An anchor's operands are among those read.
  bool constant = false;
  // A member may read earlier ones elsewhere in its row, and then computes them again there.
  bool recomputes = false;
  bool is_paired = false;  // Its frame is gated, and its members come in pairs.
};

// Whether the group reads the matmul's columns as a rotary embedding does.
bool reads_in_pairs(const Group& group, Value matmul);
// The element of the anchor that a paired cluster holds as `half`.
Index paired_position(const Cluster& cluster, int half);
// The two members that make the group, given its reads of the cluster's results. Or none.
std::vector<Member> paired_members(const Cluster& cluster, const Group& group,
                                   const std::vector<Read>& reads);

// Lets groups run inside the steps that produce their operands, and orders the steps.
std::vector<Cluster> form_clusters(const Graph& graph, const Grouping& grouping,
                                   const Layouts& layouts, bool fuse);

// `stored` says, by buffer, which results anything outside the cluster needs.
Step emit_step(const Cluster& cluster, const Grouping& grouping, const Layouts& layouts,
               const std::vector<bool>& stored);

// Removes whole-buffer copies by letting source and destination be one buffer.
void work_in_place(std::vector<Step>& steps, const std::vector<Buffer>& buffers);

// Makes the norm before a matmul of a few rows its prologue.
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

// Replaces each loop and branch by the steps of its bodies. Its slots are its operands, and then
// those of a branch's results that `axes` lists.
void splice_bodies(Plan& plan, const PlanOptions& options);

// Moves the steps of `prepare` that depend on weights to the front of `run`, many to a kernel.
void prepare_in_each_call(Plan& plan);

}  // namespace kiln::planning
