// For pipelines whose stages the `Blocks` blocks of a cluster fill together.
#pragma once

// Tells each producer that fills a stage that this warp has read it. `empty` is the stage's
// barrier.
template <int Blocks>
void free_stage(u32 empty, int lane) {
  if (lane >= Blocks) return;
  Blocks > 1 ? barrier_arrive_in_cluster(in_block(lane, empty)) : barrier_arrive(empty);
}
