// `kiln doctor`.
#include "base/parallel.h"
#include "cli/cli.h"
#include "cli/self_test.h"
#include "cuda/clock.h"
#include "cuda/vendor/versions.h"
#include "engine/file.h"

namespace kiln::cli {
namespace {

using Folders = std::span<const std::string>;

std::string describe_driver(Folders folders) {
  const cuda::Driver& driver = cuda::driver(folders);
  return fmt::format("supports CUDA {}.{}{}", driver.version() / 1000, driver.version() % 1000 / 10,
                     driver.has_dependent_launch() ? "" : ", and so no dependent launch in graphs");
}

std::string describe_gpus(int chosen) {
  int count = 0;
  KILN_CU(cuInit, 0);
  KILN_CU(cuDeviceGetCount, &count);
  if (count == 0) throw PlatformError("there is none. Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
  const cuda::Device& device = cuda::Device::get(chosen);
  const cuda::Architecture& gpu = device.architecture();
  const std::vector<std::string> lines = {
      fmt::format("{} ({}){}, number {} of {}", device.name(), device.hardware().name(),
                  gpu.name() == device.hardware().name() ? "" : " standing in for " + gpu.name(),
                  chosen, count),
      fmt::format("{} multiprocessors at {} MHz, each with {} threads and {} for a block",
                  gpu.multiprocessors, gpu.clock, gpu.threads, in_units(gpu.shared_bytes)),
      fmt::format("{} of L2, and {} GB/s from {}", in_units(static_cast<double>(gpu.l2_bytes)),
                  gpu.bandwidth / 1000, device.is_integrated() ? "the host's memory" : "memory"),
      gpu.features()};
  return fmt::to_string(fmt::join(lines, "\n" + std::string(16, ' ')));
}

// Without a GPU it compiles for a common one.
std::string describe_nvrtc(Folders folders, bool has_driver, const cuda::Device* device) {
  const cuda::Jit jit(device ? device->architecture() : cuda::Architecture::named("sm_80"),
                      DiskCache({}), folders);
  jit.compile(R"(#include "common.cuh"
    constexpr int THREADS = 32;
    struct Args {};
    KERNEL(1) {})");
  if (has_driver && cuda::driver().version() / 1000 < jit.toolkit())
    fail<PlatformError>(
        "it is from CUDA {}, whose code this driver cannot run. Upgrade the driver.",
        jit.toolkit());
  return fmt::format("from CUDA {}, and compiles", jit.toolkit());
}

std::string describe_kernel(Folders folders, cuda::Device& device) {
  const cuda::Device::Scope scope(device);
  const cuda::Architecture& gpu = device.architecture();
  const double tick =
      cuda::clock_tick({gpu, cuda::Jit(gpu, DiskCache({}), folders), &device}, nullptr);
  if (tick == 0) throw PlatformError("it ran, but did not report a tick of the GPU's clock.");
  return fmt::format("one ran, and saw the GPU's clock tick every {:.0f} ns", tick * 1000);
}

std::string describe_cache() {
  const std::optional<std::string> folder = default_cache_dir();
  if (!folder) throw PlatformError("there is none, as HOME is not set. Set KILN_CACHE_DIR.");
  const DiskCache cache({folder});
  cache.put("doctor", "probe", "written");
  if (!cache.get("doctor", "probe"))
    fail<PlatformError>("{} cannot be written. Set KILN_CACHE_DIR to another folder.", *folder);
  return *folder;
}

}  // namespace

int doctor(std::span<const std::string> words) {
  const Arguments arguments(words, {"--device", "--seconds"}, {"--self-test"});
  const bool tests = arguments.has("--self-test");
  if (!arguments.positional.empty()) throw UsageError("doctor takes no arguments");
  if (arguments.has("--seconds") && !tests) throw UsageError("--seconds needs --self-test");
  const int ordinal = device_in(arguments.last("--device").value_or("cuda"));
  if (ordinal == runtime::kHost) throw UsageError("doctor's --device is cuda or cuda:N");
  const int64_t seconds = number_in(arguments.last("--seconds").value_or("60"), "--seconds");

  const std::vector<std::string> folders = library_folders();
  auto check = [&](const char* part, const char* otherwise,
                   const std::function<std::string()>& probe) {
    try {
      say(fmt::format("ok    {:9} {}\n", part, probe()));
      return true;
    } catch (const Error& error) {
      say(fmt::format("FIX   {:9} {}\n{:16}Until then, {}.\n", part,
                      tests ? without_paths(error.what()) : error.what(), "", otherwise));
      return false;
    }
  };
  check("Kiln", "", [] { return fmt::format("{}, on {} cores", kVersion, hardware_threads()); });
  const char* on_host = "engines run on the CPU";
  const bool has_driver = check("driver", on_host, [&] { return describe_driver(folders); });
  const bool has_gpu = has_driver && check("GPU", on_host, [&] { return describe_gpus(ordinal); });
  cuda::Device* device = has_gpu ? &cuda::Device::get(ordinal) : nullptr;
  const bool compiles = check("NVRTC", "a GPU runs only engines that hold code for it",
                              [&] { return describe_nvrtc(folders, has_driver, device); });
  const bool runs = device && compiles &&
                    check("kernel", "no engine can be built for this GPU",
                          [&] { return describe_kernel(folders, *device); });
  const char* own_kernels = "Kiln's own kernels do its work";
  check("cuBLASLt", own_kernels, [&] { return cuda::cublaslt_version(folders); });
  check("cuDNN", own_kernels, [&] { return cuda::cudnn_version(folders); });
  if (!tests) {
    check("cache", "kernels are compiled anew each time", describe_cache);
    return runs ? 0 : 1;
  }
  if (!runs) say("\nThe self-test needs a GPU that runs kernels.\n");
  return runs && self_test(ordinal, folders, static_cast<double>(seconds)) ? 0 : 1;
}

}  // namespace kiln::cli
