#include "cli/output_files.h"

#include <fstream>
#include <list>
#include <random>

#include "base/paths.h"
#include "base/system.h"

namespace kiln::cli {
namespace {

constexpr int kMostLinks = 40;  // As Linux follows.

std::string suffix_of(const std::string& name) {
  std::string suffix = as_text(as_path(name).extension());
  std::ranges::transform(suffix, suffix.begin(), [](unsigned char c) { return std::tolower(c); });
  return suffix;
}

bool is_safetensors(const std::string& name) { return suffix_of(name) == ".safetensors"; }

// A device or a pipe, which is written to and not replaced.
bool is_special(const std::string& name) {
  std::error_code ignored;
  return fs::exists(as_path(name), ignored) && !fs::is_regular_file(as_path(name), ignored);
}

// Where the links lead, also if there is no file yet.
fs::path target_of(const std::string& name) {
  std::error_code error;
  fs::path path = fs::absolute(as_path(name), error);
  for (int k = 0; k < kMostLinks && fs::is_symlink(path, error); k++)
    path = path.parent_path() / fs::read_symlink(path, error);
  path = fs::weakly_canonical(path, error);
  if (error) fail<PlatformError>("cannot write '{}': {}", name, error.message());
  return path;
}

bool would_replace(const std::string& output, const std::string& other) {
  std::error_code ignored;
  return !is_special(output) && fs::equivalent(as_path(output), as_path(other), ignored);
}

// A file that is written under another name, and is removed unless it is committed.
class Draft {
 public:
  explicit Draft(std::string name) : name_(std::move(name)), path_(as_path(name_)) {
    if (is_special(name_)) return;
    target_ = target_of(name_);
    path_ = target_.parent_path() / fmt::format("kiln.{:x}.partial", std::random_device()());
    check(create_replacement(as_text(path_), as_text(target_)));
  }
  ~Draft() {
    if (std::error_code ignored; !target_.empty()) fs::remove(path_, ignored);
  }
  Draft(const Draft&) = delete;

  void write(const std::string& header, const runtime::NamedTensors& tensors) const {
    std::ofstream file(path_, std::ios::binary);
    file << header;
    for (const auto& [_, x] : tensors) file.write(static_cast<const char*>(x.data), x.bytes());
    file.close();
    if (!file) check({errno ? errno : EIO, std::generic_category()});
  }

  void commit() const {
    std::error_code error;
    if (!target_.empty()) fs::rename(path_, target_, error);
    check(error);
  }

 private:
  void check(std::error_code error) const {
    if (error) fail<PlatformError>("cannot write '{}': {}", name_, error.message());
  }

  std::string name_;
  fs::path path_, target_;  // A special file has no target.
};

}  // namespace

OutputFiles::OutputFiles(std::vector<std::string> names) : names_(std::move(names)) {
  std::set<fs::path> targets;
  for (const std::string& name : names_) {
    if (is_special(name)) continue;
    if (name.empty() ||
        !(is_safetensors(name) || suffix_of(name) == ".npy" || suffix_of(name).empty()))
      fail<UsageError>("-o writes .npy and .safetensors files, and '{}' is neither", name);
    if (!targets.insert(target_of(name)).second)
      fail<UsageError>("two outputs would go to the file '{}'", name);
  }
}

bool OutputFiles::can_hold(size_t outputs) const {
  return names_.size() == outputs || (names_.size() == 1 && is_safetensors(names_[0]));
}

void OutputFiles::refuse_to_replace(const std::string& input) const {
  for (const std::string& name : names_)
    if (would_replace(name, input))
      fail<UsageError>("-o {} would replace '{}', which this command reads", name, input);
}

void OutputFiles::write(std::span<const runtime::Port> ports,
                        std::span<const runtime::Tensor> outputs) const {
  std::vector<runtime::NamedTensors> contents(names_.size());
  for (size_t k = 0; k < ports.size(); k++)
    contents[names_.size() == 1 ? 0 : k][ports[k].name] = outputs[k];
  std::list<Draft> drafts;
  for (size_t k = 0; k < names_.size(); k++) {
    const Draft& draft = drafts.emplace_back(names_[k]);
    if (is_safetensors(names_[k])) {
      draft.write(runtime::safetensors_header(contents[k]), contents[k]);
      continue;
    }
    // NumPy has no bfloat16 or float8.
    const runtime::Tensor& y = outputs[k];
    const runtime::Tensor wide = runtime::converted(
        y, y.dtype == DType::f16 ? y.dtype : compute_type(y.dtype), ports[k].name);
    draft.write(runtime::npy_header(wide), {{ports[k].name, wide}});
  }
  for (const Draft& draft : drafts) draft.commit();
}

}  // namespace kiln::cli
