// Checksums of tensors, which show the writes that PyTorch does not record.
#include <nanobind/stl/pair.h>

#include "base/digest.h"
#include "bindings/bindings.h"
#include "bindings/building.h"
#include "cuda/checksum.h"

namespace kiln::bindings {
namespace {

using namespace nb::literals;

std::vector<uint64_t> on_host(std::span<const std::string_view> regions) {
  constexpr size_t kPieceBytes = 4 << 20;
  std::vector<std::pair<size_t, std::string_view>> pieces;
  size_t bytes = 0;
  for (size_t k = 0; k < regions.size(); bytes += regions[k++].size())
    for (size_t at = 0; at < regions[k].size(); at += kPieceBytes)
      pieces.emplace_back(k, regions[k].substr(at, kPieceBytes));
  std::vector<uint64_t> digests(pieces.size());
  parallel_for(std::ssize(pieces), bytes > kPieceBytes ? hardware_threads() : 1,
               [&](int64_t i) { digests[i] = digest(pieces[i].second); });
  std::vector<std::string> joined(regions.size());
  for (size_t i = 0; i < pieces.size(); i++) append_number(joined[pieces[i].first], digests[i]);
  return mapped(joined, digest);
}

std::vector<uint64_t> checksums(const std::vector<std::pair<uintptr_t, size_t>>& spans,
                                std::optional<int> gpu, const Strings& library_dirs,
                                const std::optional<std::string>& cache_dir, bool host_memory) {
  const auto regions = mapped(spans, [](const auto& span) {
    return std::string_view(reinterpret_cast<const char*>(span.first), span.second);
  });
  const Device device(host_memory ? std::nullopt : gpu);
  Stream stream = device.current_stream();
  const nb::gil_scoped_release unlocked;
  if (!gpu) return on_host(regions);
  const cuda::Options options{.device = *gpu, .cache = {cache_dir}, .library_dirs = library_dirs};
  return cuda::checksums(regions, options, device.allocator(), stream);
}

}  // namespace

void bind_checksums(nb::module_& m) {
  m.def("checksums", &checksums, "spans"_a, "gpu"_a.none(), "library_dirs"_a, "cache_dir"_a.none(),
        "host_memory"_a = false,
        "One for each span of memory, given by its address and its bytes. It waits for the GPU.");
}

}  // namespace kiln::bindings
