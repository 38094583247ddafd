#include <ranges>

#include "plan/planner.h"
#include "plan/row_gather.h"

namespace kiln {
namespace {

using namespace planning;

bool has_side_effect(const Cluster& c) {
  return c.anchor && (needs_host(c.anchor->op) || is_collective(*c.anchor));
}

// Goes backwards, so that a step stores only what a later one reads from memory, and a cluster
// that nothing reads gets no step.
Plan emit_steps(const std::vector<Cluster>& clusters, const Grouping& grouping,
                const Layouts& layouts) {
  Plan plan{layouts.buffers};
  std::vector<bool> is_needed =
      mapped(plan.buffers, [](const Buffer& b) { return b.storage != Storage::arena; });
  std::vector<bool> is_used_in_calls(plan.buffers.size());
  for (const Cluster& c : clusters | std::views::reverse) {
    if (!has_side_effect(c) && std::ranges::none_of(c.writes, [&](int k) { return is_needed[k]; }))
      continue;
    Step step = emit_step(c, grouping, layouts, is_needed);
    for (const Access& slot : step.slots) {
      if (slot.reads) is_needed[slot.buffer] = true;
      if (!c.constant) is_used_in_calls[slot.buffer] = true;
    }
    if (step.work() != 0) (c.constant ? plan.prepare : plan.run).push_back(std::move(step));
  }
  std::ranges::reverse(plan.prepare);
  std::ranges::reverse(plan.run);

  // What `prepare` hands to the calls has to outlive its arena.
  for (const Step& step : plan.prepare)
    for (const Access& slot : step.slots)
      if (slot.writes && is_used_in_calls[slot.buffer])
        plan.buffers[slot.buffer].storage = Storage::prepared;
  return plan;
}

}  // namespace

Plan make_plan(const Graph& graph, const PlanOptions& options) {
  const Graph copied = insert_copies(graph, options.live_weights);
  const Grouping grouping = form_groups(copied, options.fuse);
  const Layouts layouts(copied, grouping);
  const std::vector<Cluster> clusters = form_clusters(copied, grouping, layouts, options.fuse);
  Plan plan = emit_steps(clusters, grouping, layouts);
  if (options.fuse) {
    work_in_place(plan.prepare, plan.buffers);
    work_in_place(plan.run, plan.buffers);
    absorb_prologues(plan.run, plan.buffers);
    form_waves(plan.run, plan.buffers.size());
    offer_runs(plan, options.live_weights);
    offer_row_gathers(plan.run, plan.buffers);
  }
  splice_bodies(plan, {.fuse = options.fuse});
  if (options.live_weights) prepare_in_each_call(plan);
  return plan;
}

}  // namespace kiln
