// Hopper's barriers in shared memory, the copies that complete them, and the driver's tensor maps.
#include <cuda.h>

#include <cstring>
#include <vector>

#include "fibers.h"

namespace emulator {
namespace {

constexpr int kRank = 4;

struct Barrier {
  int16_t count, pending;
  int32_t bytes : 31;
  uint32_t phase : 1;

  static Barrier& at(Word address) {
    auto& barrier = *reinterpret_cast<Barrier*>(shared_at(address, sizeof(Barrier)));
    if (barrier.count <= 0) trap("a barrier is used before it is set up");
    return barrier;
  }
  void add(int arrivals, int expected) {
    pending = static_cast<int16_t>(pending - arrivals);
    bytes += expected;
    if (pending < 0) trap("more threads arrive at a barrier than it counts");
    if (pending > 0 || bytes != 0) return;
    pending = count;
    phase ^= 1;
  }
};

// Kiln's maps have four axes, and swizzled rows.
struct Map {
  const char* address;
  CUtensorMapDataType type;
  uint64_t sizes[kRank], strides[kRank];
  uint16_t box[kRank];  // For im2col, the steps from pixel to pixel.
  int pixels = 0, lower[2] = {}, upper[2] = {};
  int row_bytes = 0;
  int step = 1;  // Of a box, along its second axis.

  bool contains(const int* at, int axis) const {
    return static_cast<uint64_t>(at[axis]) < sizes[axis];
  }

  void append_row(const int* at, std::vector<char>& to) const {
    to.resize(to.size() + row_bytes);
    if (at[0] * strides[0] % 16) trap("a box starts at a misaligned address");
    int64_t offset = 0;
    for (int axis = 1; axis < kRank; axis++) {
      if (!contains(at, axis)) return;
      offset += static_cast<int64_t>(at[axis] * strides[axis]);
    }
    const auto size = static_cast<int64_t>(strides[0]), start = at[0] * size;
    const int64_t first = std::max<int64_t>(start, 0);
    const int64_t end = std::min(start + row_bytes, static_cast<int64_t>(sizes[0]) * size);
    char* row = &to[to.size() - row_bytes];
    if (first < end) std::memcpy(row + first - start, address + offset + first, end - first);
    if (type != CU_TENSOR_MAP_DATA_TYPE_TFLOAT32) return;
    for (Word *x = reinterpret_cast<Word*>(row), *last = x + row_bytes / 4; x < last; x++)
      if ((*x >> 23 & 0xff) != 0xff) *x = (*x + 0x1000) & 0xffffe000;
  }

  std::vector<char> read_box(const int* at) const {
    std::vector<char> rows;
    const int width = (box[1] + step - 1) / step;
    for (int i = 0; i < width * box[2] * box[3]; i++) {
      const int row[] = {at[0], at[1] + i % width * step, at[2] + i / width % box[2],
                         at[3] + i / width / box[2]};
      append_row(row, rows);
    }
    return rows;
  }

  std::vector<char> read_pixels(const int* start, int dx, int dy) const {
    std::vector<char> rows;
    int at[] = {start[0], start[1], start[2], start[3]};
    for (int i = 0; i < pixels; i++) {
      const int row[] = {at[0], at[1] + dx, at[2] + dy, at[3]};
      append_row(row, rows);
      int axis = 1;
      for (; axis < 3; axis++) {
        at[axis] += box[axis];
        if (at[axis] < static_cast<int>(sizes[axis]) + upper[axis - 1]) break;
        at[axis] = lower[axis - 1];
      }
      at[3] += axis == 3;
    }
    return rows;
  }
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

// Rows of 16 bytes are not swizzled.
void copy_later(Word to, Word barrier, std::vector<char> bytes, Word row_bytes) {
  auto place = [=](Word address) { return swizzled(address, row_bytes); };
  Barrier::at(barrier);
  for (Word k = 0; k < bytes.size(); k += 16)
    std::memset(shared_at(place(to + k), 16), kPoison, 16);
  defer([=, bytes = std::move(bytes)] {
    for (Word k = 0; k < bytes.size(); k += 16)
      std::memcpy(shared_at(place(to + k), 16), &bytes[k], 16);
    Barrier::at(barrier).add(0, -static_cast<int>(bytes.size()));
  });
}

// The limits are those that cuda.h states.
CUresult encode(CUtensorMap* to, Map map, cuuint32_t rank, const cuuint64_t* sizes,
                const cuuint64_t* strides, const cuuint32_t* box, cuuint32_t width,
                CUtensorMapSwizzle swizzle) {
  const bool is_half =
      map.type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16 || map.type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const uint64_t element = map.type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : is_half ? 2 : 4;
  map.row_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_32B    ? 32
                  : swizzle == CU_TENSOR_MAP_SWIZZLE_64B  ? 64
                  : swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? 128
                                                          : 0;
  if (rank != kRank || static_cast<int>(width * element) != map.row_bytes)
    return CUDA_ERROR_NOT_SUPPORTED;
  for (int k = 0; k < kRank; k++) {
    map.sizes[k] = sizes[k];
    map.strides[k] = k ? strides[k - 1] : element;
    map.box[k] = box[k];
    if (sizes[k] - 1 >= 1ULL << 32 || box[k] - 1 >= (map.pixels ? 8 : 256) ||
        (k && (map.strides[k] % 16 || map.strides[k] >> 40)))
      return CUDA_ERROR_INVALID_VALUE;
  }
  std::memcpy(to, &map, sizeof map);
  return CUDA_SUCCESS;
}

}  // namespace

void barrier_init(Word barrier, Word count) {
  const auto all = static_cast<int16_t>(count);
  *reinterpret_cast<Barrier*>(shared_at(barrier, sizeof(Barrier))) = {all, all, 0, 0};
}

void barrier_arrive(Word barrier, Word expected_bytes) {
  Barrier::at(barrier).add(1, static_cast<int>(expected_bytes));
  // A thread that this frees goes first, and so overwrites what was given up too early.
  wait_until([] { return true; });
}

void barrier_wait(Word barrier, Word parity) {
  const Barrier& b = Barrier::at(barrier);
  if (b.phase == parity) wait_until([&] { return b.phase != parity; });
}

void send(Word to, Word barrier, const void* four_words) {
  const char* first = static_cast<const char*>(four_words);
  copy_later(to, barrier, {first, first + 16}, 16);
}

void load_box(Word to, Word barrier, const void* map, const int* at, int dx, int dy) {
  Map m;
  std::memcpy(&m, map, sizeof m);
  shared_at(to, 128);
  copy_later(to, barrier, m.pixels ? m.read_pixels(at, dx, dy) : m.read_box(at), m.row_bytes);
}

}  // namespace emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank,
                                void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  if (steps[1] - 1 >= 8) return CUDA_ERROR_INVALID_VALUE;
  if (steps[2] != 1 || steps[3] != 1) return CUDA_ERROR_NOT_SUPPORTED;
  const emulator::Map map{.address = static_cast<const char*>(address),
                          .type = type,
                          .step = static_cast<int>(steps[1])};
  return encode(to, map, rank, sizes, strides, box, box[0], swizzle);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* to, CUtensorMapDataType type, cuuint32_t rank,
                                 void* address, const cuuint64_t* sizes, const cuuint64_t* strides,
                                 const int* lower, const int* upper, cuuint32_t channels,
                                 cuuint32_t pixels, const cuuint32_t* steps, CUtensorMapInterleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                 CUtensorMapFloatOOBfill) {
  for (int corner : {lower[0], lower[1], upper[0], upper[1]})
    if (corner < -128 || corner > 127) return CUDA_ERROR_INVALID_VALUE;
  if (pixels - 1 >= 1024) return CUDA_ERROR_INVALID_VALUE;
  const emulator::Map map{.address = static_cast<const char*>(address),
                          .type = type,
                          .pixels = static_cast<int>(pixels),
                          .lower = {lower[0], lower[1]},
                          .upper = {upper[0], upper[1]}};
  return encode(to, map, rank, sizes, strides, steps, channels, swizzle);
}

CUresult cuTensorMapReplaceAddress(CUtensorMap* map, void* address) {
  if (reinterpret_cast<size_t>(address) % 16) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(map, static_cast<const void*>(&address), sizeof address);
  return CUDA_SUCCESS;
}
