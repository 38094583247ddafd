// The GPU target.
#pragma once

#include "base/cache.h"
#include "cuda/code.h"
#include "plan/backend.h"

namespace kiln::cuda {

struct Architecture;

struct Options {
  int device = 0;
  int optimization_level = 3;  // 0 times nothing.
  CacheOptions cache;
  // Builds for this architecture, such as "sm_80". A device of another stands in for it.
  std::optional<std::string> arch;
  // Tactics whose names begin with one of these are preferred to all others: "tiled".
  std::optional<std::vector<std::string>> tactics;
  std::vector<std::string> library_dirs;  // Searched for NVIDIA's libraries.
  // From a file. That of the architecture, if any, is used wherever it still fits.
  std::shared_ptr<const std::vector<Code>> code;
};

std::unique_ptr<Backend> make_backend(const Options& options);
// These take a backend of that function's, once it is tuned.
Code code_of(const Backend& backend);
std::string rebuild_note(const Backend& backend);

struct KernelReport {
  std::string name, source, cubin;
  int64_t shared_bytes = 0;
};
// These need no GPU.
PassOptions pass_options(const std::string& arch);
PassOptions pass_options(const Architecture& architecture);
Code code_for(const Plan& plan, const std::vector<Sizes>& samples, const Options& options);
std::vector<KernelReport> compile_offline(const Plan& plan, const Options& options, int candidates);
// The name and estimated microseconds of every tactic of each step of `run`, best first. Without
// `options.arch` they are those of the device.
using TacticList = std::vector<std::pair<std::string, double>>;
std::vector<TacticList> list_tactics(const Plan& plan, const Options& options);

}  // namespace kiln::cuda
