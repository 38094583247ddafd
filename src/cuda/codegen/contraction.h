// What the kernels of matmul and convolution share: both are batches of matrix products.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

// A convolution's batches are its groups, and its rows the pixels of its result.
struct Contraction {
  explicit Contraction(const Step& step);
  Expr batches, rows, columns, depth;
  DType operand;
};

// Of a matmul, whose batch or group this is: the address of a weight, without the operand's offset.
Expr grouped_weight_address(const Step& step, Expr group, Expr column, Expr k);
// How many of its groups can have rows at once.
Expr groups_in_use(const Step& step);
// The most elements of w that any step with weights reads.
Expr weights_read(const Step& step);

// Defines what kernels/epilogue.cuh asks for. The epilogue holds up to `loads_ahead` of its loads
// in registers while the product is computed.
void write_contraction(Source& out, size_t loads_ahead = 3);

// Whether kernels/decoding.cuh can serve the step: its operand is 16-bit, its depth is constant,
// and no run of 32 weights spans two groups.
bool suits_decoding(const Step& step);
// Defines what that file asks for.
void write_decoding(Source& out);

// Whether a convolution's filters have static sizes, and taps that follow each other.
bool has_adjacent_taps(const Operand& w);
// The same, for filters with two spatial axes.
inline bool has_plain_filter(const Operand& w) {
  return w.shape.size() == 4 && has_adjacent_taps(w);
}
// For such a convolution, defines CHANNELS of a group; TAPS, STRIDE, PADDING and DILATION as int2;
// and images(), height() and width() of the result. A matmul gets those of a 1x1 window. In 3-D
// they are those of a plane, which counts as an image.
void write_window(Source& out);

// Helps to write loops that carry out a step, or a part of one.
struct LoopDraft : Loop {
  explicit LoopDraft(Expr points) : Loop{.outer = {{Expr::variable(0, points), points}}} {}
  // These give the new instruction's number.
  int add(Instruction x);
  int load(const Operand& x, Expr address, int domain = kNone);
  int store(const Operand& x, Expr address, int value);
  // An element of a matmul's second operand, decoded, as the type of the step's sums.
  int weight(const Step& step, Expr batch, Expr column, Expr k, int domain = kNone);
  int converted(int value, DType dtype);
};

// The step's scale, its bias if `adds_bias`, and its epilogue, as a loop with one outer dimension.
// `sum` adds what computes one result of the product. Its row counts through all batches.
Loop flat_epilogue(const Step& step, bool adds_bias,
                   const std::function<int(LoopDraft&, Expr row, Expr column)>& sum);

// Defines `const T* name(const Args&, Index i0, ...)`, the address of an element of `x` given its
// first `axes` indices.
void write_accessor(Source& out, std::string_view name, const Operand& x, size_t axes);

// Whether the step needs sums that are finer than the tensor cores' own.
inline bool promotes(const Step& step) {
  return step.full_precision && step.operand(Role::x).dtype == DType::e4m3;
}

}  // namespace kiln::cuda
