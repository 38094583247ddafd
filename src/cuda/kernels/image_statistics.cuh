// The side job that gathers a group or instance norm's statistics from wgmma's tiles.
#pragma once

#include "moments.cuh"

struct SideJob : NoJob {
  Moments moments[kColumnSets];

  void watch(const Args&, int chunk, int, Index, Index, const Sum* x) {
    moments[column_set_of(chunk)].add(x);
  }

  template <class Tile, class Place>
  void end_chunk(Tile&, const Place&, int chunk) {
    moments[column_set_of(chunk)].settle();
  }

  // Successive tiles differ in their columns first, but those of a cluster that multicasts in rows.
  template <class Tile, class Place>
  void end(const Tile& tile, const Place& place, u32 nth, bool) {
    const Args& a = tile.a;
    const u32 blocks = gridDim.x / SPLIT, number = blockIdx.x / SPLIT + nth * blocks;
    const u32 across = Place::across(a);
    const Turn turn{number / (across * MULTICAST) * MULTICAST + number % MULTICAST,
                    TEAMS * blocks / across, Place::count(a) / across / u32(norm_images(a))};
    const Index image = a.control.backwards ? norm_images(a) - 1 - turn.image() : turn.image();
    // A kernel whose tiles come in another order gives NaN, and not wrong statistics. A trap would
    // cost registers with ptxas 13.0.
    const Index row = place.row_of(0), pixels = quotient(rows(a), norm_images(a));
    if (place.column != number / MULTICAST % across * TILE_N ||
        (row < rows(a) && quotient(row, pixels) != image))
      moments[0].squares[0] = bit_cast<float>(~0u);
    if (!turn.leaves_image() || tile.rank >= OWNERS) return;
    const Index entry = turn.entry(tile.row_share());
    EACH(l, kColumnSets) {
      moments[l].hand_in<kPiecesAcross>(a, image, entry, place.column + tile.first_column(l));
    }
  }
};
