// What a tile of wgmma_tile.cuh does for another step of a run: see side_job.h on the host. If
// there is such a job, the generator defines SIDE_JOB, a file whose struct SideJob hides some of
// these.
#pragma once

// All lanes of a warp call each of these together, except `watch`.
struct NoJob {
  static constexpr bool kStartsTile = false;  // Whether `begin` clears the tile's sums.

  // With the tile's scales and biases, and so perhaps before the dependency wait.
  template <class Tile, class Place>
  void fetch_constants(const Tile&, const Place&) {}
  // After the dependency wait, and before the tile's products.
  template <class Tile, class Place>
  void begin(Tile&, const Place&) {}
  // The tile's sums are complete.
  template <class Tile, class Place>
  void review(Tile&, const Place&) {}
  // Turns the sums of a fragment into what the epilogue takes.
  void apply(int /*slab*/, int /*fragment*/, const Affine (&affine)[4], Sum (&sums)[4]) const {
    EACH(l, 4) sums[l] = affine[l](sums[l]);
  }
  // The watched store has put these 8 values in memory.
  void watch(const Args&, int /*chunk*/, int /*round*/, Index /*row*/, Index /*column*/,
             const Sum*) {}
  template <class Tile, class Place>
  void end_chunk(Tile&, const Place&, int /*chunk*/) {}
  // After the block's nth tile.
  template <class Tile, class Place>
  void end(const Tile&, const Place&, u32 /*nth*/, bool /*is_last*/) {}
};

#ifdef SIDE_JOB
#include SIDE_JOB
#else
using SideJob = NoJob;
#endif
