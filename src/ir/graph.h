// The IR: a list of pure nodes in dependency order, each with one tensor as its result.
// A node has a dtype and a shape, but no layout: that is chosen when the graph is planned.
#pragma once

#include "ir/shape.h"

namespace kiln {

enum class Op : uint8_t {
  // Given by each call. `name` names it, and `axes`, if set, orders its axes in memory, outermost
  // first. With `index` set it is a size that is passed as an int, and must equal index[0].
  input,
  // Given under `name`, and with `axes` like an input. Passes cannot read it.
  weight,
  constant,  // `value` everywhere.
  index,     // The value of index[0], which is written over the node's axes. Always i64.
  map,       // `fn` of operands that all have the node's shape. Never computes in 16-bit floats.
  // Converts as PyTorch does. Without `exact` it is a rounding to 16 bits that eager does between
  // ops, and may be dropped. If `fn` is round it quantizes float32: to the nearest i8, u8 or e4m3,
  // and to the end of the range from beyond it. NaN gives an integer 0. That is never dropped, and
  // `exact` asks that its operand be computed just as eager does.
  cast,
  view,    // result[i] = x[index(i)]
  pad,     // The same, but `value` where index(i) lies outside x.
  concat,  // Along axes[0].
  // (x, positions...): a view, except that along axes[k] of x the index is positions[k][i]. A
  // position out of range is a fault, reads nothing, and gives NaN or 0.
  gather,
  // (base, updates, positions...): base, with each updates[i] written where a gather would read it.
  // `fn` is none, or combines it with what is there: add, mul, min or max.
  scatter,
  reduce,  // `fn` over `axes`, which stay with size 1.
  scan,    // The running `fn` along axes[0]: add, mul, min or max.
  // (a[B, M, K], b[B, N, K], bias[N]?, scale[N]?) -> [B, M, N] = (a b^T) * scale + bias. The sum,
  // bias and scale have the compute type; the result has that or the operands' type.
  // Two i8 or e4m3 operands may also give any float up to float32, and i8 are then summed as i32.
  // ir/packed_weights.h has the forms in which b is narrower than a, or sparse.
  matmul,
  // (x[N, spatial..., C], w[O, window..., C / groups], bias[O]?, scale[O]?) -> [N, spatial..., O],
  // typed like matmul. What lies outside x is zero.
  conv,
  // (q[B, H, Q, D], k[B, Hk, K, D], v[B, Hk, K, Dv], mask[B, H, Q, K]?) -> [B, H, Q, Dv], with
  // scores scaled by `value`. The mask is b8 (true attends) or is added to the scores. `causal`
  // also hides keys after the query's own position. A row that sees nothing gives zeros.
  attention,
  // Gives the symbol index[0] the value of its 0-d integer operand. Nodes after it may use that.
  read,
  seed,  // A 0-d i64 of random bits, which each call draws anew.
  // The positions, as i64, of the first elements along axes[0] in a stable order: rising if `fn` is
  // min, falling if it is max. The result's shape says how many. NaN is the largest.
  sort,
  call,  // The function `name`, which is one of those below.
  // (carried..., other inputs..., weights...) of bodies[0], which updates each carried input. It
  // runs at most index[0] times, if that is set, and while the b8 carried axes[0] holds, if that
  // is.
  loop,
  // (inputs..., weights...) of bodies[0] and then of bodies[1]. Runs the first if index[0] is not
  // 0,
  // and else the second. Their outputs are tensors, and then a size for each later symbol of
  // `index`.
  branch,
  result,  // Of a loop, the carried value axes[0] at its end; of a branch, that output.
  // Its operand, in memory of its own. Only planning makes these. With `exact` it may share memory
  // only if it is dense from a buffer's start.
  copy,
};

// x[B, N, 2], complex as pairs -> its forward transform along N, unscaled.
constexpr std::string_view kFft = "fft";
// boxes[N, 4], best first -> b8[N]: no earlier box that is kept overlaps it by an IoU above
// `value`.
constexpr std::string_view kNms = "nms";

// Integer arithmetic wraps. The order groups functions by their number of operands.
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

const char* name_of(Op op);
const char* name_of(Fn fn);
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

// What Fn::bitcast gives.
DType same_bits(DType dtype);

// What an empty reduction gives.
Scalar identity_of(Fn fn, DType dtype);

// Where a node came from, for errors and profiles.
struct Origin {
  std::string op, module, source;
};
// The op of a gather that faults if the weights break an assumption, which `source` then states.
constexpr std::string_view kAssumption = "kiln.assuming";

// One entry for each spatial axis. `padding` comes before the data; the result's shape implies
// how much comes after.
struct Window {
  Ints stride, padding, dilation;
  int64_t groups = 1;
  bool operator==(const Window&) const = default;
};

struct Graph;

struct Attributes {
  Fn fn = Fn::none;
  Index index;
  Ints axes;
  Scalar value;
  Window window;
  std::string name;
  std::vector<std::shared_ptr<const Graph>> bodies;  // They may use the symbols around them.
  bool exact = false;  // Round just as eager does: no dropped cast, no fused multiply-add.
  bool causal = false;
  bool tf32 = false;  // A float32 matmul or conv may round its operands to TF32.
  // It keeps float32 operands where others are lowered to 16 bits. One of e4m3 operands keeps
  // float32 sums, where tensor cores would keep about 14 bits.
  bool wide = false;
  bool sparse = false;  // At most two of each four weights along the depth are not 0.
  bool operator==(const Attributes&) const = default;
};

// Those of a contraction's attributes that say what it may do to save time.
struct Rounding {
  bool tf32 = false, wide = false, sparse = false;
};
inline Rounding rounding_of(const Attributes& x) { return {x.tf32, x.wide, x.sparse}; }

struct Node;
using Value = const Node*;
using Values = std::vector<Value>;

struct Node : Attributes {
  Op op = Op::constant;
  DType dtype = DType::f32;
  Shape shape;
  Values in;
  std::shared_ptr<const Origin> origin;
  int id = 0;  // Its position in the graph.

  int rank() const { return static_cast<int>(shape.size()); }
  bool is(Fn f) const { return op == Op::map && fn == f; }
  bool quantizes() const { return op == Op::cast && fn == Fn::round; }
};

// The symbols in a node's shape and index, and those that its bodies take from outside, each once.
std::vector<Expr> symbols_of(const Node& node);
// Those that get their values from a read or a branch.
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
};

struct Graph {
  std::vector<std::unique_ptr<Node>> nodes;
  Values inputs, weights;  // In the order in which they are passed. They may be unused.
  std::vector<Output> outputs;
  std::vector<Update> updates;
  std::vector<Requirement> requirements;
  // Inputs whose strides decided what a write reaches. A call may not rearrange these to fit.
  Values stride_sensitive;
  Values complex;  // Inputs and weights whose last axis holds the real and the imaginary part.
};

}  // namespace kiln
