// What a target executes: steps in order, over buffers. A plan holds no tactics and no addresses.
#pragma once

#include "plan/loop.h"

namespace kiln {

// Every buffer starts at a multiple of this many bytes.
constexpr int64_t kAlignment = 16;

enum class Storage : uint8_t {
  input,
  weight,    // As given. Only those that `run` reads are kept after loading.
  prepared,  // Written by `prepare`, read by `run`.
  output,
  arena,
};

constexpr int kSeed = -2;

struct Buffer {
  Storage storage = Storage::arena;
  DType dtype = DType::f32;
  Expr elements;
  int position = kNone;  // Among the inputs, weights or outputs. The seed is the input kSeed.

  bool is_constant() const { return storage == Storage::weight || storage == Storage::prepared; }
};

// An input or the result of an anchor: a strided tensor in one of a step's buffers. The last stride
// is 1, or the last size is.
struct Operand {
  int slot = kNone;
  DType dtype = DType::f32;
  Shape shape, strides;
  Expr offset;
  Role role = Role::x;

  explicit operator bool() const { return slot != kNone; }
  // Whether every row starts at a multiple of kAlignment.
  bool has_aligned_rows() const;
};

// One of a step's slots. Code and operands name slots and not buffers, so that steps which differ
// only in their buffers can share a kernel.
struct Access {
  int buffer = kNone;
  bool reads = false, writes = false;
};

struct Step : Attributes {
  // map: `loops`, which are independent of each other.
  // matmul, grouped_matmul, conv: operands as in the IR; loops[0] is the epilogue, which stores the
  //   results. A matmul may have a `prologue`.
  // attention: operands as in the IR, and result.
  // recurrence: the same. Each row of w is followed by zeros up to a multiple of kAlignment.
  // scan, sort: x and result, both [before, along, after].
  // call: x and result, both dense. A user's kernel has any number of x, and result comes last.
  // read: a step of the host's, which ends a stage. `flow` says what it does.
  Op op = Op::map;
  DType dtype = DType::f32;  // Of the op's result, before any epilogue.
  Shape shape;
  std::vector<Operand> operands;
  std::vector<Loop> loops;
  std::vector<Access> slots;
  std::shared_ptr<const Origin> origin;
  std::vector<std::shared_ptr<const Origin>> indexing;  // Of its gathers and scatters, for errors.
  // It may run beside the steps before it, back to the last that does not overtake. These form a
  // wave: none touches memory that another writes.
  bool overtakes = false;
  // It prepares live weights. Such steps come first in `run`, and no other starts until they end.
  bool prepares = false;
  // It is in one run with the step before it: a target may carry them out as one. See runs.h.
  bool joins = false;
  // Only in a step that stands for a run. It has no code of its own, and they share its slots.
  std::vector<Step> parts;

  enum class Flow : uint8_t {
    read,  // Waits for its operand, and gives the symbol index[0] that value.
    // The steps after `then` run if index[0] is not 0, and else those after `otherwise`, to `end`.
    then,
    otherwise,
    end,
    // The steps up to `repeat` run at most index[0] times, and while its operand holds. It may lack
    // one of the two.
    loop,
    repeat,
  };
  Flow flow = Flow::read;
  // For a step that begins a body: the body's requirements, and the sizes that it gives to a
  // branch's symbols. Each applies as soon as its own symbols are known.
  std::vector<Requirement> requirements;
  Substitution definitions;

  // An empty operand if the step has none in that role.
  const Operand& operand(Role role) const;
  // Adds or replaces an operand, or removes it if x is empty.
  void set_operand(Role role, Operand x);

  // Merges an independent step of one loop into this one, so that both run in one kernel.
  void append_loop_of(Step other);

  // The step in full. It is equal for steps that differ only in their buffers.
  std::string text() const;
  // One line for people: the op, its sizes, and where it came from.
  std::string title() const;
  double flops(const Sizes& sizes) const;
  // A loop that stores each row of a matmul's first operand, for the matmul alone. Its last
  // instruction is its only store.
  const Loop* prologue() const {
    return op == Op::matmul && loops.size() > 1 ? &loops[1] : nullptr;
  }
  // Whether it is a matmul with quantized weights, which it converts to the dtype of x.
  bool dequantizes() const {
    return (op == Op::matmul || op == Op::grouped_matmul) &&
           operand(Role::x).dtype != operand(Role::w).dtype;
  }
  bool has_groups() const { return bool(operand(Role::group_scales)); }
  bool is_sparse() const { return bool(operand(Role::sparse_values)); }
  // How many results it computes. Nothing runs when that is 0.
  Expr work() const;
  std::vector<Expr> symbols() const;
};

// Every symbol of these steps at its hint.
Sizes hinted_sizes(std::span<const Step> steps);

struct Plan {
  std::vector<Buffer> buffers;
  std::vector<Step> prepare, run;
};

struct PlanOptions {
  bool fuse = true;           // False gives each op a step of its own.
  bool live_weights = false;  // As in PassOptions.
};

Plan make_plan(const Graph& graph, const PlanOptions& options = {});

}  // namespace kiln
