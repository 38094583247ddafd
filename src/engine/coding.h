// How one weight is quantized: an entry of `codings` in a file's manifest. It gives the graph that
// does so, which compiling and every refit run.
#pragma once

#include "ir/graph.h"

namespace kiln {

// The names are those of the compiled model's weights.
struct Coding {
  std::string weight;
  Ints shape;
  DType source = DType::f32, dtype = DType::i8;  // Before and after quantization.
  // Whether the weight has its outputs along its second axis. Once quantized, it has them along the
  // first.
  bool is_transposed = false;
  int64_t group = 0;  // How many 4-bit values share a scale.
  // The activation whose channels were scaled, so that the weight's are scaled the other way.
  std::string smoothed;
  std::vector<std::string> tied;  // Other names of the weight.
  std::vector<float> means;       // Of each channel of a convolution's input.
  // The weight is a stack of matrices, such as experts. Once quantized it is one matrix, with the
  // outputs of all.
  bool is_stack = false;

  // Throws InputError if the fields do not fit each other.
  void validate() const;
  int64_t channels() const { return shape[is_stack + !is_transposed]; }

  // It takes the weight, then `factors()` as float32 vectors, and then any `means` as
  // [groups, channels]. It gives `parts()`. The counts of outputs and channels are symbols, so that
  // a model needs few such graphs.
  Graph encoder() const;
  // Equal for two codings that have the same encoder.
  std::string encoder_key() const;
  // The weights whose product is what each channel of `smoothed` was multiplied by.
  std::vector<std::string> factors() const;
  // The weights that stand for this one: its quantized values, their scales, and any shift.
  std::vector<std::string> parts() const;
};

}  // namespace kiln
