#include "plan/planner.h"

namespace kiln {

Plan make_plan(const Graph& graph, const PlanOptions& options) {
  using namespace planning;
  const Graph copied = insert_copies(graph);
  const Grouping grouping = form_groups(copied, options.fuse);
  const Layouts layouts(copied, grouping);
  const std::vector<Cluster> clusters = form_clusters(copied, grouping, layouts, options.fuse);

  Plan plan{layouts.buffers};
  std::vector<bool> stored =
      mapped(plan.buffers, [](const Buffer& b) { return b.storage != Storage::arena; });
  std::vector<bool> needed_at_run(plan.buffers.size());
  for (auto c = clusters.rbegin(); c != clusters.rend(); ++c) {
    const bool needed = (c->anchor && (needs_host(c->anchor->op) || is_collective(*c->anchor))) ||
                        std::ranges::any_of(c->writes, [&](int buffer) { return stored[buffer]; });
    if (!needed) continue;
    Step step = emit_step(*c, grouping, layouts, stored);
    for (const Access& slot : step.slots) {
      if (slot.reads) stored[slot.buffer] = true;
      if (!c->constant) needed_at_run[slot.buffer] = true;
    }
    if (step.work() != 0) (c->constant ? plan.prepare : plan.run).push_back(std::move(step));
  }
  for (const Step& step : plan.prepare)
    for (const Access& slot : step.slots)
      if (slot.writes && needed_at_run[slot.buffer])
        plan.buffers[slot.buffer].storage = Storage::prepared;
  for (std::vector<Step>* steps : {&plan.prepare, &plan.run}) {
    std::ranges::reverse(*steps);
    if (options.fuse) work_in_place(*steps, plan.buffers);
  }
  if (options.fuse) absorb_prologues(plan.run, plan.buffers);
  if (options.fuse) form_waves(plan.run, plan.buffers.size());
  splice_bodies(plan, {.fuse = options.fuse});
  if (options.live_weights) prepare_in_each_call(plan);
  return plan;
}

}  // namespace kiln
