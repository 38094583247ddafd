// An engine's inputs and outputs, and the sizes that a call's inputs imply.
#pragma once

#include "ir/graph.h"

namespace kiln {

struct Port {
  std::string name;
  DType dtype = DType::f32;
  Shape shape;
  Ints order;                // Of the axes in memory, outermost first. Empty means row-major.
  std::optional<Expr> size;  // Set where it is an int rather than a tensor.
  bool is_written = false, is_stride_sensitive = false;
  bool is_complex = false;  // The last axis holds the real and the imaginary part.

  // What is accepted, for messages: "(1..32, 128)".
  std::string accepted_shape() const;
  // Its shape, or its value if it is an int.
  Shape sizes() const { return size ? Shape{*size} : shape; }
};

struct Signature {
  // If the graph has several programs, the ports' ranges span those of all.
  explicit Signature(const Graph& graph);
  static Signature of_one_program(const Graph& graph);

  // `given` holds each input's sizes, or its value if it is an int, one input after another. Gives
  // the position of the first program that accepts them. Throws InputError, naming the input, if
  // none does.
  size_t choose(std::span<const int64_t> given) const;
  // The same for one program: gives the values of its symbols.
  Sizes solve(std::span<const int64_t> given) const;
  // Checks the requirements whose symbols are known.
  void check(const Sizes& sizes) const { check(sizes, requirements); }
  void check(const Sizes& sizes, const std::vector<Requirement>& others) const;
  // What one program requires of its inputs' sizes beyond their ranges, for people.
  std::vector<std::string> conditions() const;
  using Span = std::pair<const std::byte*, const std::byte*>;
  // Throws InputError if an input that is written shares memory with another.
  void refuse_overlaps(const std::function<Span(int64_t)>& span_of) const;

  std::vector<Port> inputs, weights, outputs;
  std::vector<Requirement> requirements;
  bool takes_seed = false;
  std::vector<Signature> programs;  // Empty unless there are several.

 private:
  Signature() = default;
  // As `solve`, without the requirements.
  Sizes match(std::span<const int64_t> given) const;
  // The first input that has this symbol as a size, and the axis, or -1 if it is an int.
  std::pair<const Port*, int64_t> place_of(Expr symbol) const;
  std::string in_terms_of_inputs(Expr size) const;
};

}  // namespace kiln
