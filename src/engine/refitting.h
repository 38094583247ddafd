// Decides what a refit writes where, and what it refuses, for Python and libkiln alike. They hold
// their tensors in different ways, so each supplies the few operations of RefitTensors, and then
// carries out the RefitPlan.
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
};

// What a refit must know of a model, beside the names of its weights.
struct RefitRules {
  std::vector<Coding> codings;
  std::vector<Dependent> dependents;

  // From JSON, as docs/format.md specifies it. Throws InputError.
  static RefitRules parse(const std::string& text);
};

// The new values of a refit, by name, and the "slots" that they can go to. A slot is any number
// that stands for one tensor of the compiled model. Tied weights have several names for one slot.
class RefitTensors {
 public:
  virtual ~RefitTensors() = default;

  // The slots that hold the weight of this name. It has none if it is unused, or held quantized.
  virtual Ints slots_named(const std::string& name) = 0;
  // A slot that is never written, with the shape and dtype of the weight that this coding takes.
  virtual int64_t slot_of_coding(size_t coding) = 0;
  // Throws InputError unless the new value has the slot's shape and can be cast to its dtype.
  virtual void check(const std::string& name, int64_t slot) = 0;
  // Whether two new values have the same bits in the slot's dtype.
  virtual bool are_equal(const std::string& first, const std::string& second, int64_t slot) = 0;
  // As in Dependent.
  virtual uint64_t digest(const std::string& name, DType dtype) = 0;
  // Runs the coding's encoder on a new value. The results become the new values of its `parts()`.
  virtual void quantize(const std::string& name, size_t coding) = 0;
};

struct RefitPlan {
  // Each slot that changes, once, with the name of its new value.
  std::vector<std::pair<int64_t, std::string>> writes;
  std::vector<uint64_t> digests;  // For each dependent, that of its weight after the refit.
};

// `names` are those of the new values, as `resolve_names` gives them. Throws InputError if the
// refit has to be refused. It changes nothing in the model.
RefitPlan plan_refit(const RefitRules& rules, const std::vector<std::string>& names,
                     RefitTensors& tensors);

// Throws InputError if a cast would lose the values' meaning, as one to or from quantized values
// does.
void require_castable(const std::string& name, DType given, DType held);

// For each given name, the known name that it stands for. Either side may have the prefixes that
// DataParallel and torch.compile add. Throws InputError if a name is unknown.
std::vector<std::string> resolve_names(const std::vector<std::string>& given,
                                       const std::vector<std::string>& known);

// The positions of the weights that indices are computed from. A load may fail for their values.
Ints indexing_weights(const Graph& graph);

}  // namespace kiln
