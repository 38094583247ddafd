// Builds a graph from a sequence of ATen calls.
#pragma once

#include "aten/control.h"

namespace kiln::aten {

bool has_rule(const std::string& op);

class Lowering {
 public:
  explicit Lowering(Options options);

  // Gives a symbol the value that it had when the calls were traced. Shapes are checked there.
  void trace_at(Expr symbol, int64_t value) { context_.traced.bind(symbol, value); }

  // To an engine a complex tensor is a real one with a last axis of size 2.
  Arg input(const std::string& name, const Meta& meta, const Shape& shape);
  // A weight is given in row-major order, or else `as_it_lies` in the model.
  Arg weight(const std::string& name, const Meta& meta, bool as_it_lies);
  Arg size_input(const std::string& name, Expr size);

  void set_origin(Origin origin);
  void set_wide(bool wide) { context_.options.wide = wide; }
  void set_sparse(bool sparse) { context_.options.sparse = sparse; }
  // `targets` names the arguments that the results are written to, in an in-place or `out` form.
  Arg call(const std::string& op, std::vector<std::string> names, Args args,
           const std::vector<std::string>& targets, std::vector<Meta> expected);
  // Throws Unsupported unless the tensors in `result` are what eager gives. Trailing ones may be
  // left out.
  Arg check(Arg result, const std::vector<Meta>& expected) const;
  // For a higher-order op, whose subgraphs come back to `call`.
  Arg control(Args args, const std::vector<Meta>& expected,
              const std::function<Args(const Call&)>& rule);
  void require(Expr margin, const std::string& reason);
  // Has calls check that a result has the size that tracing gave it, since the model may have read
  // that. Tracing knows nothing of sizes 0 and 1, so those go on.
  void require_traced_size(const Arg& result, int axis, Expr traced);
  // Requires what `other` does of this graph's input sizes because of how the model was traced.
  void adopt_assumptions(Lowering& other);

  void output(const Arg& result, bool with_eager_strides);
  Graph finish();

 private:
  void conform(Arg& result, std::span<const Meta>& expected) const;
  void conform(Tensor& tensor, const Meta& meta) const;

  Context context_;
  std::vector<Tensor> inputs_;
};

}  // namespace kiln::aten
