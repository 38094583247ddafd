// The entry point of the kernels in which one thread brings operands in by TMA, while warpgroups
// multiply and store. Blocks are persistent: of n blocks, each takes every nth tile.
//
// It comes after a kernel's own kLayout, Shared, Place, kOtherStages, produce and multiply.
// wgmma_roles.cuh has what else a kernel may define.
#pragma once

#include "wgmma_roles.cuh"

using Block = Roles<Shared>;

constexpr int kSharedBytes = kLayout.bytes(kMaxStages) + kTileLayout.bytes();

// A consumer warp's loop over its tiles. `nth` counts those of the block, over both teams. A kernel
// may have a loop of its own, which is preferred to this template.
template <class Shared>
void consume(const Args& a, Shared shared, int warp) {
  const u32 team = TEAMS > 1 ? warp / 4 : 0, blocks = gridDim.x / SPLIT;
  const u32 count = Place::count(a);
  u32 number = blockIdx.x / SPLIT + team * blocks;
  if (number >= count) return a.control.finish();
  if (kHasPeers) cluster_wait();  // The other blocks' barriers now exist.
  // The producer does the dependency wait for the consumers. In their own code, ptxas would hoist
  // griddepcontrol.wait above the work that is meant to come before it.
  if (!CONSTANT_AFFINE) barrier_wait_long(shared.inputs_ready(), 0);
  Tile tile{a, shared.tile, warp};
  Place place(a, number);
  tile.fetch_affine(place);
  prepare(shared, tile, place);
  bool has_new_columns = true;
  for (u32 nth = team;; nth += TEAMS) {
    const bool is_last = SPLIT > 1 || (number += TEAMS * blocks) >= count;
    const Place next(a, number);
    if (has_new_columns) tile.take_affine();
    tile.start();
    has_new_columns = next.column != place.column || next.batch != place.batch;
    if (!is_last && has_new_columns) tile.fetch_affine(next);
    if (nth == team) {
      barrier_wait_long(shared.inputs_ready(), 0);
      a.control.wait();
    }
    if (Block::kLoadsAhead) tile.load_ahead(place);
    if (TEAMS > 1 && nth) barrier_wait(shared.turn(team), (nth - 1) / 2 & 1);
    multiply(a, shared, tile, nth, team);
    Block::complete(tile, place);
    if (!Block::kLoadsAhead) tile.load_ahead(place);
    if (is_last) a.control.release_if(kBeforeEpilogue);
    if (!is_last) prepare(shared, tile, next);
    if (SPLIT > 1) tile.add_partials(shared.partials_arrived());
    tile.finish(place);
    tile.job.end(tile, place, nth, is_last);
    if (is_last) break;
    place = next;
  }
  a.control.finish();
}

KERNEL(kBorrowsRegisters ? 1 : 2) {
  const Shared shared(a.control.stages);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  a.control.release_if(kAtEntry);
  if (warp == kConsumerWarps && elect_one()) prefetch_map(a.maps[0]), prefetch_map(a.maps[1]);
  if (threadIdx.x < a.control.stages + kOtherStages) {
    barrier_init(shared.full(threadIdx.x), Block::kFillers);
    barrier_init(shared.empty(threadIdx.x), 4 * GROUPS * MULTICAST);
  }
  if (threadIdx.x == 0) barrier_init(shared.inputs_ready(), 1);
  if (TEAMS > 1 && threadIdx.x < 2) barrier_init(shared.turn(threadIdx.x), 4 * GROUPS);
  if (SPLIT > 1 && threadIdx.x == 0) barrier_init(shared.partials_arrived(), 1);
  Block::set_up(a, shared);
  barrier_publish();
  list_tiles<Place>(a);
  __syncthreads();
  if (kHasPeers) cluster_arrive();
  if (SPLIT > 1 && threadIdx.x == 0) barrier_expect(shared.partials_arrived(), kPartialBytes);

  if (warp >= kConsumerWarps) {
    if (kBorrowsRegisters) give_up_registers<Block::kProducerRegisters>();
    if (warp == kConsumerWarps && elect_one()) produce(a, shared);
    if (warp > kConsumerWarps) Block::help(a, shared, warp - kConsumerWarps - 1);
  } else {
    if (kBorrowsRegisters) take_registers<(504 - Block::kProducerRegisters) / 2>();
    consume(a, shared, warp);
  }
}
