#include "cuda/jit.h"

#include <nvrtc.h>

#include "base/digest.h"
#include "cuda/driver.h"

namespace kiln::cuda {

extern const std::map<std::string, const char*> kDeviceHeaders;

namespace {

bool is_ptx(const std::string& target) { return target.starts_with("-arch=compute"); }

// An older GPU that stands in for a newer one needs code of its own.
int capability_of(const Architecture& gpu) {
  return gpu.stand_in ? std::min(gpu.capability, gpu.stand_in) : gpu.capability;
}

std::string target_of(const Architecture& gpu) {
  return fmt::format("-arch={}_{}{}", gpu.as_ptx ? "compute" : "sm", capability_of(gpu),
                     gpu.has_wgmma ? "a" : "");
}

}  // namespace

struct Jit::Nvrtc {
  Library library;
  KILN_IMPORT(nvrtcVersion);
  KILN_IMPORT(nvrtcGetNumSupportedArchs);
  KILN_IMPORT(nvrtcGetSupportedArchs);
  KILN_IMPORT(nvrtcGetErrorString);
  KILN_IMPORT(nvrtcCreateProgram);
  KILN_IMPORT(nvrtcDestroyProgram);
  KILN_IMPORT(nvrtcCompileProgram);
  KILN_IMPORT(nvrtcGetProgramLogSize);
  KILN_IMPORT(nvrtcGetProgramLog);
  KILN_IMPORT(nvrtcGetCUBINSize);
  KILN_IMPORT(nvrtcGetCUBIN);
  KILN_IMPORT(nvrtcGetPTXSize);
  KILN_IMPORT(nvrtcGetPTX);

  void check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS)
      fail<PlatformError>("NVRTC failed: {}", nvrtcGetErrorString(result));
  }
};

Jit::Jit(const Architecture& architecture, DiskCache cache,
         std::span<const std::string> library_dirs, const Code* saved)
    : cache_(std::move(cache)),
      library_dirs_(library_dirs.begin(), library_dirs.end()),
      saved_(saved),
      capability_(capability_of(architecture)),
      // As these two a stand-in gets a coarse clock, so that the tests meet both kinds.
      rounds_clock_(architecture.stand_in && (capability_ == 75 || capability_ == 89)),
      target_(target_of(architecture)) {
  for (const auto& [name, text] : kDeviceHeaders) headers_ = hex_digest(headers_ + text);
  for (const std::string& folder : library_dirs) includes_.push_back("-I" + folder + "/../include");
}

const Jit::Nvrtc& Jit::nvrtc() const {
  static const Nvrtc loaded = [&] {
    Nvrtc api{toolkit_library(
        "NVRTC", {{"libnvrtc.so.13", 13}, {"libnvrtc.so.12", 12}}, library_dirs_,
        "It comes with PyTorch's CUDA builds, or with: pip install nvidia-cuda-nvrtc")};
    // NVRTC opens this file by name alone, and the wheel of 13.0 has no RUNPATH to find it by.
    int major = 0, minor = 0;
    api.check(api.nvrtcVersion(&major, &minor));
    api.library.preload_neighbour(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
    return api;
  }();
  return loaded;
}

bool Jit::is_available() const try {
  nvrtc();
  return true;
} catch (const PlatformError&) {
  return false;
}

std::pair<int, int> Jit::version() const {
  std::pair<int, int> numbers;
  nvrtc().check(nvrtc().nvrtcVersion(&numbers.first, &numbers.second));
  return numbers;
}

// A cubin runs on the later GPUs of its major version. Beyond those, the driver compiles PTX.
std::string Jit::known_target() const {
  int count = 0;
  nvrtc().check(nvrtc().nvrtcGetNumSupportedArchs(&count));
  std::vector<int> known(count);
  nvrtc().check(nvrtc().nvrtcGetSupportedArchs(known.data()));
  std::erase_if(known, [&](int each) { return each > capability_; });
  if (known.empty() || contains(known, capability_)) return target_;
  const int nearest = std::ranges::max(known);
  const bool as_ptx = is_ptx(target_) || nearest / 10 != capability_ / 10;
  return fmt::format("-arch={}_{}", as_ptx ? "compute" : "sm", nearest);
}

std::string Jit::identity() const {
  return fmt::format("NVRTC {} {} headers {}{}\n", version(), target_, headers_,
                     rounds_clock_ ? " coarse" : "");
}

std::string Jit::key_of(const std::string& source) const {
  return hex_digest(target_ + headers_ + source);
}

int Jit::toolkit() const {
  return std::max(saved_ ? saved_->toolkit : 0, saved_ && misses_ == 0 ? 0 : version().first);
}

std::string Jit::compile(const std::string& source) const {
  const bool is_users = source.starts_with("// kernel ");
  if (is_users && source.find("\n.version ") != std::string::npos) return source;  // It is PTX.
  if (saved_)
    if (auto found = saved_->kernels.find(key_of(source)); found != saved_->kernels.end())
      return found->second;
  misses_++;
  const std::string key = identity() + source;
  if (auto cached = cache_.get("kernels", key)) return *cached;

  const auto names = mapped(kDeviceHeaders, [](const auto& file) { return file.first.c_str(); });
  const auto texts = mapped(kDeviceHeaders, [](const auto& file) { return file.second; });
  nvrtcProgram program = nullptr;
  nvrtc().check(nvrtc().nvrtcCreateProgram(&program, source.c_str(), "kernel.cu",
                                           static_cast<int>(names.size()), texts.data(),
                                           names.data()));
  const std::shared_ptr<nvrtcProgram> owner(&program, nvrtc().nvrtcDestroyProgram);
  auto fetch = [&](auto get_size, auto get) {
    size_t size = 0;
    nvrtc().check(get_size(program, &size));
    std::string bytes(size, '\0');
    nvrtc().check(get(program, bytes.data()));
    return bytes;
  };
  const std::string target = known_target();
  std::vector<const char*> options = {target.c_str(), "-std=c++17", "-default-device", "-w"};
  for (const std::string& option : includes_)
    if (is_users) options.push_back(option.c_str());
  if (rounds_clock_) options.push_back("-DCOARSE_CLOCK");
  if (!is_users && version().first >= 13) options.insert(options.end(), {"-no-cache", "-minimal"});
  const nvrtcResult result =
      nvrtc().nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  if (result != NVRTC_SUCCESS) {
    const std::string log = fetch(nvrtc().nvrtcGetProgramLogSize, nvrtc().nvrtcGetProgramLog);
    if (result != NVRTC_ERROR_COMPILATION)
      fail<PlatformError>("NVRTC could not compile with {}: {}", target, log.c_str());
    if (is_users)
      fail<InputError>("the {} does not compile:\n{}", source.substr(3, source.find('\n') - 3),
                       log.c_str());
    fail<InternalError>("a generated kernel does not compile:\n{}\n{}", log.c_str(), source);
  }
  std::string image = is_ptx(target) ? fetch(nvrtc().nvrtcGetPTXSize, nvrtc().nvrtcGetPTX)
                                     : fetch(nvrtc().nvrtcGetCUBINSize, nvrtc().nvrtcGetCUBIN);
  cache_.put("kernels", key, image);
  return image;
}

}  // namespace kiln::cuda
