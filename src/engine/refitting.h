// The rules that a refit follows, whether Python or libkiln does it.
#pragma once

#include "engine/coding.h"

namespace kiln {

// A tensor that engines hold, and that stands for a weight in a way that a refit cannot follow. A
// refit that changes the weight must bring this tensor too.
struct Dependent {
  enum class Kind {
    table,  // The model seems to have made it from the weight, which the engine never reads.
    alias,  // The model keeps both in the same memory.
    part,   // Another tool has quantized the weight into tensors such as this one.
  };
  std::string name, weight;
  Kind kind = Kind::table;
  DType dtype = DType::f32;  // Of the weight.
  uint64_t digest = 0;       // Of the weight's elements, in row-major order.

  // Throws InputError that says why a refit without `name` cannot change the weight.
  [[noreturn]] void refuse() const;
};

// What a refit must know of a model, beside the names of its weights.
struct RefitRules {
  std::vector<Coding> codings;
  std::vector<Dependent> dependents;

  // From JSON, as docs/format.md specifies it. Throws InputError.
  static RefitRules parse(const std::string& text);
};

// Throws InputError if a cast would lose the values' meaning, as one to or from quantized values
// does.
void require_castable(const std::string& name, DType given, DType held);
// For two names of one tensor that come with different values.
[[noreturn]] void refuse_untying(const std::string& first, const std::string& second);

// For each given name, the known name that it stands for. Either side may have the prefixes that
// DataParallel and torch.compile add. Throws InputError if a name is unknown.
std::vector<std::string> resolve_names(const std::vector<std::string>& given,
                                       const std::vector<std::string>& known);

// The positions of the weights that indices are computed from. A load may fail for their values.
Ints indexing_weights(const Graph& graph);

}  // namespace kiln
