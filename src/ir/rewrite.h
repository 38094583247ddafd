// Graphs are immutable, so whoever changes one builds it again. This holds the loop that does so,
// and the questions that are commonly asked of the old graph on the way.
#pragma once

#include "ir/builder.h"

namespace kiln {

class Rewriter;
// Gives what replaces the node `old`, with its dtype and shape, or null to keep it.
using Rule = std::function<Value(Rewriter&, Value old)>;

// Applies `rule` once to each node but the inputs and weights. New nodes take the origin of the
// node that they replace.
Graph rewrite(const Graph& graph, const Rule& rule);

class Rewriter : public Builder {
 public:
  // The new graph's value for a node of the old one. A later node is rewritten on demand.
  Value operator[](Value old);
  Values operator[](const Values& old);
  // The new graph's value for an operand of `old`, or null if it has none in that role.
  Value operand_of(Value old, Role role) {
    return old->roles.has(role) ? (*this)[old->operand(role)] : nullptr;
  }
  // `old` as it is, on the new graph's operands.
  Value keep(Value old) { return rebuild(*old, (*this)[old->in]); }

 private:
  friend Graph rewrite(const Graph&, const Rule&);
  Rewriter(const Graph& source, const Rule& rule) : rule_(rule), made_(source.nodes.size()) {}

  const Rule& rule_;
  Values made_;
};

// For each node id, the nodes that read it, each once. A null entry stands for the caller, who
// reads the outputs and updates.
std::vector<Values> users(const Graph& graph);

// For each node id, whether it can be computed before any call: no input or symbol lies below it.
std::vector<bool> depends_only_on_weights(const Graph& graph);

}  // namespace kiln
