// The IR. A graph is a list of nodes, each after the nodes that it reads. A node is a pure function
// of its operands and gives one tensor, so a pointer to a node (a Value) also stands for that
// tensor. It has a dtype and a shape, but no strides: the planner chooses layouts later.
//
// Sizes are expressions (ir/expr.h) over symbols, such as a dynamic batch size. An Index is a list
// of expressions over a node's own axes i0, i1, ..., and says which element of an operand each
// element of the result reads: a transpose is a view with the index [i1, i0].
#pragma once

#include "ir/callee.h"
#include "ir/roles.h"
#include "ir/shape.h"

namespace kiln {

// Below, names in backquotes are fields of Attributes, a list in parentheses gives the operands,
// and "?" marks an optional one. The "compute type" of a 16-bit or 8-bit float is float32.
enum class Op : uint8_t {
  // A tensor that each call passes under `name`. `axes`, if set, is the order of its axes in
  // memory, outermost first. If `index` is set, the call passes a Python int equal to index[0].
  input,
  // A tensor that is given under `name` when the engine is loaded or refitted. `axes` is as for an
  // input. Passes never see its elements, so new weights need no new compilation.
  weight,
  // A tensor whose every element is `value`.
  constant,
  // An i64 tensor whose elements are index[0], an expression of their position: arange, or a size.
  index,
  // Applies `fn` pointwise. All operands have the node's shape, since broadcasts are views. 16-bit
  // floats are cast to float32 first.
  map,
  // Converts to the node's dtype. There are three kinds:
  //  - With `exact`, a conversion as in PyTorch.
  //  - Without it, the rounding to 16 bits that eager PyTorch does when it stores an op's result.
  //    A fused kernel may skip that, and keep float32.
  //  - With `fn` = round, a quantization of float32 to the nearest i8, u8 or e4m3. It saturates,
  //    turns NaN into 0 for integers, and is never skipped. Here `exact` asks that the operand be
  //    computed with eager's roundings.
  cast,
  // (x): result[i] = x[index(i)]. Reshapes, permutes, slices and broadcasts are all views.
  view,
  // (x): like a view, but gives `value` where index(i) lies outside x.
  pad,
  // (parts...), joined along the axis axes[0].
  concat,
  // (x, positions...): like a view, but along the axis axes[k] of x it reads at positions[k][i]. A
  // position out of range reads nothing, gives NaN or 0, and is reported (plan/faults.h).
  gather,
  // (base, updates, positions...): a copy of base, with each updates[i] written where a gather
  // would read it. `fn`, if set, combines it with what is there: add, mul, min or max.
  scatter,
  // (x), reduced by `fn` over `axes`. Those axes stay, with size 1.
  reduce,
  // (x): the running `fn` along the axis axes[0], which is add, mul, min or max.
  scan,
  // (x[B, M, K], w[B, N, K], bias[N]?, scale[N]?) -> (x w^T) * scale + bias, as [B, M, N].
  // The sum, the bias and the scale have the compute type. The result has that or the type of x.
  // If x and w are both i8 or both e4m3, the result may also be any float up to float32, and i8
  // are summed as i32. ir/packed_weights.h describes quantized and sparse forms of w.
  matmul,
  // (x[1, M, K], w[G, columns..., K], offsets[G]) -> [1, M, N]: a matmul in which each group of
  // rows has weights of its own, as in a mixture of experts. The axes `columns` count as one of
  // size N.
  // Row m is multiplied by w[g], for the first g with m < offsets[g], and gives zeros if there is
  // none. So any i32 offsets are valid.
  // x is f16, bf16 or f32, and the result is that or f32. w has the dtype of x, or is quantized.
  grouped_matmul,
  // (x[N, spatial..., C], w[O, window..., C / groups], bias[O]?, scale[O]?) -> [N, spatial..., O].
  // The dtypes are as for a matmul. `window` has the strides and the padding, which is zeros.
  conv,
  // (query[B, H, Q, D], key[B, Hk, K, D], value[B, Hk, K, Dv], mask[B, H, Q, K]?,
  //  spans[B, H, Q, 3]?, sinks[B, H, Q, 1]?) -> [B, H, Q, Dv].
  // Scores are multiplied by the attribute `value`. If `cap` is not 0, a score s then becomes
  // cap * tanh(s / cap). Then the mask applies, by its dtype:
  //  - A float is added to the score.
  //  - A b8 adds -inf where it is false.
  //  - An i32 holds the bits of a float32. If its lowest bit is set, that number replaces the
  //    score, as masked_fill does. Otherwise it is added.
  // `causal` hides the keys after the query's own position. A query that sees no key gives zeros.
  // A span is three i32: the first key that the query may see, one past the last, and a flag. The
  // flag may be 0 only if the mask changes no score in the span, so that a kernel need not read it.
  // A sink is one more score in the softmax, as f32, for a key whose value is 0.
  attention,
  // (x[T, B, D, G * H], w[D, G * H, H], bias[D, H]?, state[S, B, D, H]) -> [T + S - 1, B, D, H]:
  // T >= 1 steps of a `cell` with G gates, in D = 1 or 2 directions. The second runs backwards.
  // x is the input's part of each gate, and the last output times w^T is the other part.
  // state[0] is the output before the first step. An LSTM has S = 2: state[1] is its memory, and
  // the result ends with its last memory. Only a GRU may have a bias, of the compute type.
  // All else has one dtype, except that float32 may have 16-bit w, to which it is then rounded.
  recurrence,
  // (x), a 0-d integer: the host waits for it, and makes it the value of the symbol index[0]. Later
  // nodes may use that symbol. This is .item(), and how a size can depend on data.
  read,
  // A 0-d i64 of random bits, different in each call.
  seed,
  // (x): a stable argsort along the axis axes[0], as i64. It is ascending if `fn` is min, and
  // descending if it is max. NaN counts as the largest. A shorter axis in the result makes it
  // top-k.
  sort,
  // Calls the function `callee`. See ir/callee.h.
  call,
  // Runs bodies[0] repeatedly. The operands are the body's inputs and then its weights. The first
  // inputs are "carried": the body updates them for the next trip. The loop ends after index[0]
  // trips, or when the carried b8 at position axes[0] is false. It has one or both of these limits.
  loop,
  // Runs bodies[0] if index[0] is not 0, and otherwise bodies[1]. The operands are the inputs and
  // weights of the first body, and then those of the second. Each body outputs tensors and then
  // sizes. The sizes become the values of the symbols index[1], index[2], ...
  branch,
  // (a loop or a branch): its result at position axes[0], which is a carried value of the loop or
  // an output of the branch. The loop or branch node is no tensor itself.
  result,
  // (x), stored in memory. Only the planner makes these, and it leaves the copy out if x is already
  // stored in a suitable layout. With `exact`, suitable means dense from the start of a buffer.
  copy,
};

// The functions of maps and reductions. Integer arithmetic wraps. They are listed by their number
// of operands, and code tests for ranges of them, so the order matters.
enum class Fn : uint8_t {
  none,
  // clang-format off
  // Floats only. `round` takes halves to even; `gelu` is the erf form.
  sqrt, rsqrt, exp, exp2, expm1, log, log2, log10, log1p, sin, cos, tan, asin, acos, atan, sinh,
  cosh, tanh, asinh, acosh, atanh, erf, erfc, lgamma, sigmoid, gelu, floor, ceil, trunc, round,
  neg, abs,
  bitcast,  // Between f32 and i32, or f64 and i64.
  bit_not,  // The bit functions are logical on b8.
  add, sub, mul,
  div, rem,  // As in C, on integers and floats. An integer divided by 0 gives 0.
  min, max,  // NaN wins.
  pow, atan2, copysign, nextafter,  // Floats only.
  bit_and, bit_or, bit_xor,
  shl, shr,  // A count that is negative or too large shifts everything out.
  eq, ne, lt, le,  // These give b8.
  select,  // (condition, if true, if false). Also takes 16-bit floats.
  argmin, argmax,  // Reductions only: the first row-major position, as i64. NaN wins.
  // clang-format on
};

// What a step of a recurrence computes, as in PyTorch. ir/recurrence.h has the formulas.
enum class Cell : uint8_t { none, tanh, relu, gru, lstm };
constexpr int gates_of(Cell cell) { return cell == Cell::lstm ? 4 : cell == Cell::gru ? 3 : 1; }

const char* name_of(Op op);
const char* name_of(Fn fn);
const char* name_of(Cell cell);
// The enumerator, up to `last`, that has this name.
template <class Enum>
std::optional<Enum> enum_named(std::string_view name, Enum last) {
  for (int k = 0; k <= static_cast<int>(last); ++k)
    if (name == name_of(static_cast<Enum>(k))) return static_cast<Enum>(k);
  return std::nullopt;
}
int arity(Fn fn);
constexpr bool is_comparison(Fn fn) { return fn >= Fn::eq && fn <= Fn::le; }
constexpr bool is_arg_reduction(Fn fn) { return fn == Fn::argmin || fn == Fn::argmax; }

// A number of any dtype.
class Scalar {
 public:
  Scalar() = default;
  template <std::integral T>
  Scalar(T v) : value_(static_cast<int64_t>(v)) {}  // NOLINT(google-explicit-constructor)
  Scalar(double v) : value_(v) {}                   // NOLINT(google-explicit-constructor)

  bool is_real() const { return std::holds_alternative<double>(value_); }
  double real() const;
  int64_t integer() const;
  Scalar to(DType dtype) const;  // Rounds or wraps, as a cast does.
  std::string text() const;
  bool operator==(const Scalar& other) const;  // By bits: NaN equals itself, and 0.0 is not -0.0.

 private:
  std::variant<int64_t, double> value_;
};

// The dtype that Fn::bitcast gives for an operand of this dtype.
DType same_bits(DType dtype);

// The result of reducing no elements.
Scalar identity_of(Fn fn, DType dtype);

// Where a node came from, for errors and profiles.
struct Origin {
  std::string op, module, source;
};
// A pass can check an assumption about the weights with a gather whose position is out of range
// where the assumption fails. Its origin has this `op`, and states the assumption in `source`.
constexpr std::string_view kAssumption = "kiln.assuming";

// The geometry of a convolution, with one entry for each spatial axis. `padding` is what comes
// before the data. The result's shape implies how much comes after.
struct Window {
  Ints stride, padding, dilation;
  int64_t groups = 1;
  bool operator==(const Window&) const = default;
};

struct Graph;

// The parameters of all ops. Each op uses a few, as Op describes, and leaves the rest as they are.
struct Attributes {
  Fn fn = Fn::none;
  Cell cell = Cell::none;
  Index index;
  Ints axes;
  Scalar value;
  Window window;
  std::string name;
  Callee callee;
  std::vector<std::shared_ptr<const Graph>> bodies;  // They may use the symbols of the outer graph.
  bool exact = false;  // Round just as eager does: no skipped cast, no fused multiply-add.
  bool causal = false;
  // The model spelled this attention out with masked_fill and softmax, and it keeps their special
  // cases: a b8 mask replaces even a NaN score by -inf, and a query that sees no key gives NaN.
  bool spelled = false;
  double cap = 0;  // Attention's soft cap on scores.
  // A pass has padded this conv's filters with -0.0. Such a gap is no weight: its product is 0 even
  // with NaN or infinity.
  bool gaps = false;
  bool tf32 = false;  // A float32 matmul or conv may round its operands to TF32.
  // With float32 operands: they are not lowered to 16 bits. With e4m3 operands: the sums are true
  // float32, where tensor cores would keep about 14 bits. The text form calls this `wide`.
  bool full_precision = false;
  bool sparse = false;  // 2:4 sparsity: at most two of each four weights along K are not 0.

  // The callee if it is a T, or null.
  template <class T>
  const T* calls() const {
    return std::get_if<T>(&callee);
  }
  bool operator==(const Attributes&) const = default;
};

// For a node or a step.
inline bool is_collective(const Attributes& x) { return x.calls<Collective>(); }
inline bool is_user_kernel(const Attributes& x) { return x.calls<UserKernel>(); }
// `value` as the text form has it, where it also stands for a user kernel's `starts_from_last`.
Scalar value_in_text(const Attributes& x);

// The attributes that say which shortcuts a contraction (a matmul or conv) or attention may take.
struct Rounding {
  bool tf32 = false, full_precision = false, sparse = false;
};
inline Rounding rounding_of(const Attributes& x) { return {x.tf32, x.full_precision, x.sparse}; }

struct Node;
using Value = const Node*;
using Values = std::vector<Value>;

struct Node : Attributes {
  Op op = Op::constant;
  DType dtype = DType::f32;
  Shape shape;
  Values in;    // The operands.
  Roles roles;  // Of the operands of either matmul, a conv or attention. Empty for other ops.
  std::shared_ptr<const Origin> origin;
  int id = 0;  // Its position in the graph.

  int rank() const { return static_cast<int>(shape.size()); }
  bool is(Fn f) const { return op == Op::map && fn == f; }
  bool quantizes() const { return op == Op::cast && fn == Fn::round; }

  // Null if the node has no such operand.
  Value operand(Role role) const { return roles.has(role) ? in[roles.position_of(role)] : nullptr; }
  // Adds or replaces an operand. Does nothing if x is null.
  void set_operand(Role role, Value x);
  // Of a scatter.
  Value updates() const { return in[1]; }
  // Of a gather or scatter: one tensor for each of `axes`.
  std::span<const Value> positions() const { return std::span(in).last(axes.size()); }
};

// The symbols in a node's shape and index, and those that its bodies take from outside, each once.
std::vector<Expr> symbols_of(const Node& node);
// The symbols that get their values from this node, which only a read or a branch can give them.
std::span<const Expr> symbols_defined_by(const Node& node);
std::vector<Expr> symbols_defined_in(const Graph& graph);

struct Output {
  Value value = nullptr;
  Ints order;               // Of its axes in memory, outermost first. Empty means row-major.
  bool is_size = false;     // `value` is a 0-d index node, returned as an int.
  bool is_complex = false;  // The last axis holds the real and the imaginary part.
};

// After a call, the caller's tensor `input` holds `value`.
struct Update {
  Value input = nullptr, value = nullptr;
};

// A fact about sizes that the graph relies on, and that each call checks: `margin` >= 0.
struct Requirement {
  Expr margin;
  std::string reason;

  // Whether it comes from the sizes of a trace, so that the model itself may do without it.
  bool is_assumption() const { return reason.find("the model was traced") != std::string::npos; }
};

struct Graph {
  std::vector<std::unique_ptr<Node>> nodes;
  Values inputs, weights;  // In the order in which they are passed. They may be unused.
  std::vector<Output> outputs;
  std::vector<Update> updates;
  std::vector<Requirement> requirements;
  // The model writes through a view of these inputs, and their strides decided which elements that
  // reaches. A call with other strides is refused, where any other input would be copied to fit.
  Values stride_sensitive;
  Values complex;  // Inputs and weights whose last axis holds the real and the imaginary part.
  // More programs, for sizes that this one does not accept. Passes drop them; see ir/programs.h.
  std::vector<std::shared_ptr<const Graph>> later_programs;
};

}  // namespace kiln
