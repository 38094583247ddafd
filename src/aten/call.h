// One call of an ATen op, as a rule sees it, and the table of rules.
#pragma once

#include <complex>

#include "aten/tensor.h"

namespace kiln::aten {

// A Python float that is known only when the engine runs.
struct Real {
  Val value;  // 0-d, float64.
  // Where it is an exact fraction of sizes, so that rounding it gives a size again.
  std::optional<std::pair<Expr, Expr>> fraction;
};

// Two views of one storage.
struct Complex {
  Tensor real, imag;
};

// An argument or a result. Asking for what it does not hold throws Unsupported.
class Arg {
 public:
  using List = std::vector<Arg>;

  Arg() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Arg(bool v) : held_(v) {}
  Arg(int64_t v) : held_(v) {}
  Arg(double v) : held_(v) {}
  Arg(std::complex<double> v) : held_(v) {}
  Arg(Expr v);
  Arg(Real v) : held_(std::move(v)) {}
  Arg(std::string v) : held_(std::move(v)) {}
  Arg(Tensor v) : held_(std::move(v)) {}
  Arg(Val v) : held_(Tensor(v)) {}
  Arg(Complex v) : held_(std::move(v)) {}
  Arg(List v) : held_(std::move(v)) {}
  // NOLINTEND(google-explicit-constructor)

  template <class T>
  const T* get() const {
    return std::get_if<T>(&held_);
  }
  template <class T>
  T* get() {
    return std::get_if<T>(&held_);
  }
  explicit operator bool() const { return !get<std::monostate>(); }
  bool is_tensor() const { return get<Tensor>(); }
  bool is_list() const { return get<List>(); }
  // A bool, an int or a float whose value is known now.
  std::optional<Scalar> known() const;
  bool equals(double number) const { return known() && known()->real() == number; }

  bool flag() const;  // None is false.
  int64_t integer() const;
  int64_t integer_or(int64_t otherwise) const { return *this ? integer() : otherwise; }
  double real() const;
  double real_or(double otherwise) const { return *this ? real() : otherwise; }
  Expr size() const;
  std::string text() const;  // None is empty.
  const Tensor& tensor() const;
  Val val() const { return tensor().read(); }

  // None is the empty list, and any other single item is a list of one.
  List list() const;
  Ints integers() const;
  // `count` integers, from that many or from one for all.
  Ints integers(int64_t count) const;
  Shape sizes() const;
  Shape sizes(int64_t count) const;
  // These count negative axes from the end. A 0-d tensor has the axis 0.
  int64_t axis(int64_t rank) const;
  Ints axes(int64_t rank) const;

 private:
  [[noreturn]] void refuse(const char* wanted) const;

  std::variant<std::monostate, bool, int64_t, double, std::complex<double>, Expr, Real, std::string,
               Tensor, Complex, List>
      held_;
};

using Args = Arg::List;

struct Options {
  bool tf32_matmul = false, tf32_conv = false, tf32_rnn = false;
  // A contraction is `wide` while this is set, and if its sums have more terms than `max_depth`.
  bool wide = false;
  int64_t max_depth = kMaxSize;
  bool sparse = false;
  // Whether a cast to e4m3 gives the end of the range from beyond it, or NaN.
  bool saturates_e4m3 = false;

  Rounding for_matmul(Expr depth) const {
    return {tf32_matmul, wide || depth.hint() > max_depth, sparse};
  }
  Rounding for_conv(Expr depth) const {
    return {tf32_conv, for_matmul(depth).full_precision, sparse};
  }
  Rounding for_recurrence(Expr depth) const {
    return {tf32_rnn, for_matmul(depth).full_precision, sparse};
  }
};

// What all calls of one graph share.
struct Context {
  Builder builder;
  Options options;
  Sizes traced;  // The values that the inputs' symbols had when the calls were traced.
  std::unordered_map<Value, Expr> reads;  // Those that are in scope.
  int64_t symbols = 0, draws = 0;         // How many reads and random ops there have been.
  Vals trips;                             // The current one of each open loop.
};

struct Call {
  Context& context;
  std::string op;
  std::vector<std::string> names;
  Args args;
  std::vector<Meta> expected;  // One for each tensor among the results.

  // None, if this overload has no such argument.
  const Arg& operator[](std::string_view name) const;
  const Arg& operator[](int position) const;
  Builder& builder() const { return context.builder; }
  // Of a result, as eager has it. This is all that shows of autocast and of `dtype` arguments.
  DType dtype(int result = 0) const { return expected.at(result).dtype; }

  // A tensor or a number as `dtype`.
  Val as(const Arg& arg, DType dtype) const;
  // In the type in which the first result is computed. None gives no value.
  Val wide(const Arg& arg) const { return arg ? as(arg, compute_type(dtype())) : Val(); }
  // The same, but rounded to the result's type on the way.
  Val rounded(const Arg& arg) const { return arg ? as(arg, dtype()).widen() : Val(); }
  // A size that has the value of the 0-d integer x.
  Expr read(Val x, Range range, int64_t hint) const;
};

// The type that eager's promotion gives these tensors and numbers together.
DType common_type(const Args& operands);

// A rule may leave a float result in its compute type; it is then narrowed.
using Rule = std::function<Arg(const Call&)>;

class Rules {
 public:
  // `names` are ops without their overload, separated by spaces. A rule serves all overloads,
  // the in-place and `out` forms too.
  void add(std::string_view names, const Rule& rule);
  const Rule* find(const std::string& name) const;

 private:
  std::unordered_map<std::string, Rule> rules_;
};

}  // namespace kiln::aten
