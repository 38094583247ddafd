#include "cuda/checksum.h"

#include "cuda/catalog.h"
#include "cuda/codegen/source.h"

namespace kiln::cuda {
namespace {

constexpr int64_t kBlockBytes = 128 << 10;

struct Region {
  const char* start;
  int64_t bytes, first_block;
  uint64_t sum = 0;
};

Expr count_symbol() { return Expr::symbol("regions", {1, INT32_MAX}, 1); }

const Kernel& kernel_for(Device& device, const Options& options) {
  static std::mutex mutex;
  static auto& kernels = *new std::map<Device*, Kernel>;
  const std::scoped_lock lock(mutex);
  if (kernels.contains(&device)) return kernels.at(&device);
  const Step nothing;
  const Task task{nothing, {}, device.architecture()};
  Source out(task, false);
  out.pointer(0, DType::u8);
  out.size_function("regions", count_symbol());
  out.line("constexpr i64 BLOCK_BYTES = {};", kBlockBytes);
  Kernel kernel = out.finish("common.cuh", "checksum.cuh", 256);
  const Jit jit(device.architecture(), DiskCache(options.cache), options.library_dirs);
  kernel.function = device.function(jit.compile(kernel.source), 0, true);
  return kernels[&device] = std::move(kernel);
}

}  // namespace

std::vector<uint64_t> checksums(std::span<const std::string_view> regions, const Options& options,
                                const Allocator& allocate, Stream given) {
  if (regions.empty()) return {};
  std::vector<Region> table;
  int64_t blocks = 0;
  for (std::string_view region : regions) {
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size goes with it.
    table.push_back({region.data(), std::ssize(region), blocks});
    blocks += std::max<int64_t>(ceil_div(table.back().bytes, kBlockBytes), 1);
  }
  driver(options.library_dirs);
  Device& device = Device::get(options.device);
  const Device::Scope scope(device);
  Sizes sizes;
  sizes.bind(count_symbol(), std::ssize(table));
  Launch launch(kernel_for(device, options), sizes, blocks);

  auto* stream = static_cast<CUstream>(given);
  const size_t bytes = table.size() * sizeof(Region);
  const Memory memory = allocate(static_cast<int64_t>(bytes));
  KILN_CU(cuMemcpyAsync, on_device(memory.get()), on_device(table.data()), bytes, stream);
  launch.place({memory.get()});
  launch.enqueue(stream, false);
  KILN_CU(cuMemcpyDtoHAsync, table.data(), on_device(memory.get()), bytes, stream);
  KILN_CU(cuStreamSynchronize, stream);
  return mapped(table, [](const Region& region) { return region.sum; });
}

}  // namespace kiln::cuda
