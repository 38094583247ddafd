#include "passes/pipeline.h"

#include "base/parallel.h"
#include "passes/passes.h"

namespace kiln {
namespace {

using namespace passes;

struct Pass {
  std::string_view name;
  Graph (*run)(const Graph&, const PassOptions&);
  bool copies_weights = false;  // Live weights go without it.
};

Graph optimize_bodies(const Graph& graph, const PassOptions& options) {
  PassOptions quiet = options;
  quiet.dump = nullptr;
  return rewrite(graph, [&](Rewriter& r, Value old) -> Value {
    if (old->bodies.empty()) return nullptr;
    Node node = *old;
    for (auto& body : node.bodies) body = std::make_shared<Graph>(optimize(*body, quiet));
    return r.rebuild(node, r[old->in]);
  });
}

constexpr bool kCopiesWeights = true;

constexpr Pass kPipeline[] = {
    {"decompose-recurrences", decompose_recurrences},  // First, since it makes bodies.
    {"optimize-bodies", optimize_bodies},
    {"simplify", simplify},

    // Shorten the chains of small steps that route rows by their data.
    {"bound-integers", bound_integers},
    {"count-at-once", count_at_once},
    {"undo-permutations", undo_permutations},
    {"expand-short-sorts", expand_short_sorts},

    // Attention first, while its matmuls are as the model wrote them.
    {"recognize-attention", recognize_attention},
    {"tighten-attention", tighten_attention},

    // Settle each contraction's operands and dtype, and then its form.
    {"hoist-multipliers", hoist_multipliers},
    {"fuse-dequantize", fuse_dequantize},
    {"fold-affine", fold_affine},
    {"drop-unread", drop_unread},
    {"lower-precision", lower_precision},
    {"decompose-attention", decompose_attention},
    {"find-spans", find_spans},
    {"derive-statistics", derive_statistics},
    {"fold-upsampling", fold_upsampling},
    {"scale-filters", scale_filters},
    {"reshape-contractions", reshape_contractions},
    {"order-columns", order_columns, kCopiesWeights},
    {"align-columns", align_columns, kCopiesWeights},
    {"interleave-gates", interleave_gates},
    {"merge-siblings", merge_siblings, kCopiesWeights},
    {"pair-rotations", pair_rotations, kCopiesWeights},
    {"pack-sparse", pack_sparse},

    {"split-reductions", split_reductions},
    {"split-scans", split_scans},
    {"simplify", simplify},
    // Last, since it has to see every node that will run.
    {"mark-exact", mark_exact},
};

}  // namespace

Graph optimize(const Graph& graph, const PassOptions& options) {
  Graph result;
  const Graph* current = &graph;
  for (const Pass& pass : kPipeline) {
    if (pass.run == lower_precision && !options.lower_precision) continue;
    if (pass.copies_weights && options.live_weights) continue;
    allow_interrupt();
    try {
      result = pass.run(*current, options);
    } catch (const InternalError& error) {
      fail<InternalError>("in the pass {}: {}", pass.name, error.what());
    }
    current = &result;
    if (options.dump) options.dump(pass.name, result);
  }
  return result;
}

}  // namespace kiln
