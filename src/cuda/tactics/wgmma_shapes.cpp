// The tiles and stages that are worth trying for a matmul or convolution.
#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {

std::vector<WgmmaBlock> dense_shapes() {
  std::vector<WgmmaBlock> shapes;
  for (int n : {80, 128, 160, 192, 256}) shapes.push_back({{128, n, false, 2}});
  for (int n : {16, 32, 64, 80, 96, 128}) shapes.push_back({{256, n, false, 2}});
  for (int n : {16, 32, 48, 64, 96, 128, 160, 192}) shapes.push_back({{128, n, false, 1, 2}});
  for (int n : {64, 96, 128, 160, 192, 256}) shapes.push_back({{64, n, false, 1, 2}});
  for (int n : {16, 32, 64}) shapes.push_back({{256, n, false, 1, 2}});
  shapes.insert(shapes.end(), {{{256, 64, true, 1, 2}}, {{128, 64}}, {{128, 96}}, {{128, 128}}});
  for (WgmmaBlock shape : std::vector(shapes)) {
    shape.twins = 2;
    if (shape.rows * shape.columns >= 12288 && shape.columns >= 96) shapes.push_back(shape);
  }
  for (int n : {64, 96}) shapes.push_back({{128, n, false, 2, 1, 1, 2}, 2});
  for (int split : {1, 2, 3, 4, 6, 8}) {
    for (int depth : {1, 2, 3, 4}) {
      for (int n : {8, 16, 24, 32, 48, 64, 96, 128})
        shapes.push_back({{64, n, false, 1, 1, split}, depth});
      for (int n : {16, 32, 48, 64, 96}) shapes.push_back({{128, n, false, 2, 1, split}, depth});
      for (int m : {8, 16, 24, 32, 40, 48, 56})
        shapes.push_back({{m, 64, true, 1, 1, split}, depth});
      for (int m : {8, 16, 32, 40, 72}) shapes.push_back({{m, 128, true, 2, 1, split}, depth});
    }
  }
  for (int split : {2, 3, 4})
    for (int n : {128, 160}) shapes.push_back({{128, n, false, 2, 1, split}});
  return shapes;
}

// The weights are the sparse operand, which is wgmma's first.
std::vector<WgmmaBlock> sparse_shapes() {
  std::vector<WgmmaBlock> shapes;
  auto add = [&](const WgmmaTile& tile, int depth) { shapes.push_back({tile, depth, true}); };
  for (int m : {64, 96, 128}) add({m, 256, true, 2}, 2);
  for (int m : {128, 192, 256}) add({m, 128, true, 2}, 2);
  for (int split : {1, 2, 4})
    for (int m : {8, 16, 32, 64, 128})
      for (int depth : {2, 4}) add({m, 64, true, 1, 1, split}, depth);
  return shapes;
}

// Codes are decoded into the registers of the first operand.
std::vector<WgmmaBlock> decoding_shapes(int spread) {
  std::vector<WgmmaBlock> shapes;
  auto add = [&](const WgmmaTile& tile, int own) {
    shapes.push_back({tile, own * spread, false, spread});
  };
  for (int groups : {1, 2}) {
    for (int split : {1, 2, 3, 4, 6, 8}) {
      for (int m : {8, 16, 32, 64}) add({m, 64 * groups, true, groups, 1, split}, 1);
      for (int m : {8, 16}) add({m, 64 * groups, true, groups, 1, split}, 2);
    }
  }
  for (int m : {96, 128, 192, 256})
    for (int split : {1, 2}) add({m, 128, true, 2, 1, split}, 1);
  return shapes;
}

}  // namespace kiln::cuda
