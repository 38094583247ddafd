// The tiles and stages that are worth trying for a matmul or convolution. Their order breaks ties
// between equal estimates.
#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {
namespace {

// Multicast saves reads of the weights from L2, which bound only tiles that are large and wide.
bool gains_from_multicast(const WgmmaTile& tile) {
  return tile.rows * tile.columns >= 128 * 96 && tile.columns >= 96;
}

// For problems that have a tile for every multiprocessor.
std::vector<WgmmaTile> large_tiles() {
  std::vector<WgmmaTile> tiles;
  for (int n : {80, 128, 160, 192, 256}) tiles.push_back(tile_of(128, n).cooperative());
  for (int n : {16, 32, 64, 80, 96, 128}) tiles.push_back(tile_of(256, n).cooperative());
  for (int n : {16, 32, 48, 64, 96, 128, 160, 192}) tiles.push_back(tile_of(128, n).ping_pong());
  for (int n : {64, 96, 128, 160, 192, 256}) tiles.push_back(tile_of(64, n).ping_pong());
  for (int n : {16, 32, 64}) tiles.push_back(tile_of(256, n).ping_pong());
  tiles.push_back(tile_of(256, 64).swapped().ping_pong());
  for (int n : {64, 96, 128}) tiles.push_back(tile_of(128, n));
  return tiles;
}

// For the others, whose blocks may also split the depth.
std::vector<WgmmaTile> small_tiles() {
  std::vector<WgmmaTile> tiles;
  for (int n : {8, 16, 24, 32, 48, 64, 96, 128}) tiles.push_back(tile_of(64, n));
  for (int n : {16, 32, 48, 64, 96}) tiles.push_back(tile_of(128, n).cooperative());
  for (int m : {8, 16, 24, 32, 40, 48, 56}) tiles.push_back(tile_of(m, 64).swapped());
  for (int m : {8, 16, 32, 40, 72}) tiles.push_back(tile_of(m, 128).swapped().cooperative());
  return tiles;
}

}  // namespace

std::vector<WgmmaBlock> dense_shapes() {
  std::vector<WgmmaBlock> shapes;
  auto add = [&](const WgmmaTile& tile, int depth = 1) { shapes.emplace_back(tile, depth); };
  for (const WgmmaTile& tile : large_tiles()) add(tile);
  for (const WgmmaTile& tile : large_tiles())
    if (gains_from_multicast(tile)) add(tile.multicasting());
  for (int n : {64, 96}) add(tile_of(128, n).cooperative().multicasting(), /*depth=*/2);
  // Many widths, so that the tiles of one of them fill their last wave.
  for (int n : {128, 144, 160, 176, 192, 208, 224, 240, 256}) {
    add(tile_of(128, n).cooperative().deferring());
    add(tile_of(128, n).cooperative().deferring().multicasting());
  }
  shapes.emplace_back(tile_of(128, 256).cooperative().deferring().multicasting(), 1).most_cuts = 4;
  for (int split : {1, 2, 3, 4, 6, 8})
    for (int depth : {1, 2, 3, 4})
      for (const WgmmaTile& tile : small_tiles()) add(tile.split_by(split), depth);
  for (int split : {2, 3, 4})
    for (int n : {128, 160}) add(tile_of(128, n).cooperative().split_by(split));
  return shapes;
}

// The warps that gather are those of a producer's warpgroup.
std::vector<WgmmaBlock> gathering_shapes() {
  std::vector<WgmmaBlock> shapes = dense_shapes();
  std::erase_if(shapes, [](const WgmmaBlock& v) {
    return v.threads() != 384 || v.depth > 1 || v.rows > 128;
  });
  return shapes;
}

// A thread holds one slab's sums twice, and the parts of its left operand.
std::vector<WgmmaBlock> float32_shapes() {
  std::vector<WgmmaBlock> shapes;
  auto add = [&](const WgmmaTile& tile) {
    shapes.emplace_back(tile.cooperative(), 1).splits_floats = true;
  };
  for (int n : {16, 32, 48, 64, 96, 128, 144, 160}) add(tile_of(128, n));
  for (int n : {32, 64}) add(tile_of(256, n));
  for (int split : {2, 4})
    for (int n : {32, 64, 96}) add(tile_of(128, n).split_by(split));
  for (int split : {1, 2, 4, 8})
    for (int m : {16, 32, 64}) add(tile_of(m, 128).swapped().split_by(split));
  return shapes;
}

// Only wgmma's first operand can be sparse, so all tiles are swapped. A slice of the kept weights
// meets two of x.
std::vector<WgmmaBlock> sparse_shapes() {
  std::vector<WgmmaBlock> shapes;
  auto add = [&](const WgmmaTile& tile, int depth = 2) {
    shapes.emplace_back(tile.swapped(), depth).sparse = true;
  };
  for (int m : {64, 96, 128}) add(tile_of(m, 256).cooperative());
  for (int m : {128, 192, 256}) add(tile_of(m, 128).cooperative());
  for (int split : {1, 2, 4})
    for (int m : {8, 16, 32, 64, 128})
      for (int depth : {2, 4}) add(tile_of(m, 64).split_by(split), depth);
  return shapes;
}

// Only wgmma's first operand can be in registers, where quantized weights are decoded. So all tiles
// are swapped.
std::vector<WgmmaBlock> decoding_shapes(int spread) {
  std::vector<WgmmaBlock> shapes;
  auto add = [&](const WgmmaTile& tile, int weight_slices = 1) {
    shapes.emplace_back(tile.swapped(), weight_slices * spread).spread = spread;
  };
  for (int groups : {1, 2}) {
    for (int split : {1, 2, 3, 4, 6, 8}) {
      auto tile = [&](int m) {
        return WgmmaTile{.rows = m, .columns = 64 * groups, .groups = groups, .split = split};
      };
      for (int m : {8, 16, 32, 64}) add(tile(m));
      for (int m : {8, 16}) add(tile(m), /*weight_slices=*/2);
    }
  }
  for (int m : {96, 128, 192, 256})
    for (int split : {1, 2}) add(tile_of(m, 128).cooperative().split_by(split));
  return shapes;
}

}  // namespace kiln::cuda
