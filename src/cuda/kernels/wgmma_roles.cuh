// What a kernel may add to wgmma_block.cuh, by specializing these for its own Shared and Place.
#pragma once

// The roles of a block that has only a producer thread and consumer warps.
struct PlainRoles {
  // For each thread of the producer's warpgroup, if the consumers borrow its other registers.
  static constexpr int kProducerRegisters = 40;
  // Whether the consumers have room for the epilogue's operands while they multiply.
  static constexpr bool kLoadsAhead = true;
  // How many threads report that they have filled a stage.
  static constexpr int kFillers = 1;

  // All threads call this before the block's barriers are first used.
  template <class Shared>
  static void set_up(const Args&, Shared) {}
  // The work of the three other warps of the producer's warpgroup.
  template <class Shared>
  static void help(const Args&, Shared, int /*helper*/) {}
  // A consumer's last work on a tile's sums, before they are added to other blocks' and stored.
  template <class Tile, class Place>
  static void complete(Tile&, const Place&) {}
};

template <class Shared>
struct Roles : PlainRoles {};

// For tiles whose places depend on data. All threads call it, and meet before any Place is made.
template <class Place>
void list_tiles(const Args&) {}
