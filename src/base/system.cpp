#include "base/system.h"

#include <fstream>
#include <thread>

#include "base/paths.h"

#ifdef _WIN32
#define NOMINMAX
#include <io.h>
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

namespace kiln {

#ifdef _WIN32
namespace {

constexpr const char* kLibraryFolders[] = {"bin", "bin/x64", "bin/x86_64"};

std::string last_error() {
  return std::system_category().message(static_cast<int>(GetLastError()));
}

std::optional<fs::path> path_in(const char* variable) {
  const wchar_t* value = _wgetenv(fs::path(variable).c_str());
  return value && *value ? std::optional<fs::path>(value) : std::nullopt;
}

// libcudnn.so.9 is cudnn64_9.dll, and libnvrtc.so.13 is nvrtc64_130_0.dll.
std::string native_name(std::string_view file) {
  const std::string_view stem = file.substr(3, file.find('.') - 3);
  if (stem == "cuda") return "nvcuda.dll";
  return fmt::format("{}64_{}{}.dll", stem, file.substr(file.rfind('.') + 1),
                     stem == "nvrtc" ? "0_0" : "");
}

void* loaded_library(const std::string& name) { return GetModuleHandleW(fs::path(name).c_str()); }

void* open_library(fs::path path) {
  if (!path.has_parent_path()) return LoadLibraryW(path.c_str());
  void* handle =
      LoadLibraryExW(path.make_preferred().c_str(), nullptr, LOAD_WITH_ALTERED_SEARCH_PATH);
  // NVRTC and cuDNN later open their other parts by name alone.
  if (handle) SetDllDirectoryW(path.parent_path().c_str());
  return handle;
}

std::string why_not_opened() { return last_error(); }

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  auto check = [&](bool succeeded) {
    if (!succeeded) fail<InputError>("cannot read '{}': {}", path, last_error());
  };
  HANDLE file =
      CreateFileW(as_path(path).c_str(), GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, nullptr,
                  OPEN_EXISTING, 0, nullptr);
  check(file != INVALID_HANDLE_VALUE);
  const std::shared_ptr<void> opened(file, CloseHandle);
  LARGE_INTEGER size;
  check(GetFileSizeEx(file, &size));
  if (size.QuadPart == 0) return;
  HANDLE mapping = CreateFileMappingW(file, nullptr, PAGE_READONLY, 0, 0, nullptr);
  check(mapping);
  const std::shared_ptr<void> made(mapping, CloseHandle);
  const void* start = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0);
  check(start);
  bytes_ = {static_cast<const char*>(start), static_cast<size_t>(size.QuadPart)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) UnmapViewOfFile(bytes_.data());
}

// Unlocking pages that are not locked removes them from the working set.
void MappedFile::release(std::string_view part) const {
  if (!part.empty()) VirtualUnlock(const_cast<char*>(part.data()), part.size());
}

// `open_library` has put the folder on the search path.
void Library::preload_neighbour(const std::string&) const {}

// Windows gives a new file the rights of its folder.
std::error_code create_replacement(const std::string& path, const std::string&) {
  if (std::ofstream(as_path(path))) return {};
  return {errno, std::generic_category()};
}

bool errors_go_to_terminal() { return _isatty(2) != 0; }

int64_t available_memory() {
  MEMORYSTATUSEX status{sizeof status};
  return GlobalMemoryStatusEx(&status) ? static_cast<int64_t>(status.ullAvailPhys) : 0;
}

int usable_cores() {
  double cores = std::max(std::thread::hardware_concurrency(), 1U);
  JOBOBJECT_CPU_RATE_CONTROL_INFORMATION job{};
  if (QueryInformationJobObject(nullptr, JobObjectCpuRateControlInformation, &job, sizeof job,
                                nullptr) &&
      job.ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP)
    cores *= job.CpuRate / 1e4;
  return std::max(static_cast<int>(std::ceil(cores)), 1);
}

std::string own_folder() {
  HMODULE module = nullptr;
  GetModuleHandleExW(
      GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
      reinterpret_cast<LPCWSTR>(&kLibraryFolders), &module);
  std::wstring path(1 << 15, L'\0');
  path.resize(GetModuleFileNameW(module, path.data(), path.size()));
  return as_text(fs::path(path).parent_path());
}

std::vector<std::string> command_line(int, char**) {
  SetConsoleOutputCP(CP_UTF8);
  int count = 0;
  wchar_t** words = CommandLineToArgvW(GetCommandLineW(), &count);
  return mapped(std::span(words, count), [](wchar_t* word) { return as_text(word); });
}

int run_python(std::vector<std::string> arguments) {
  const fs::path beside = as_path(own_folder()) / "python.exe";
  arguments.insert(arguments.begin(), fs::exists(beside) ? as_text(beside) : "python");
  // The reverse of CommandLineToArgvW, to which backslashes are special only before a quote.
  std::string line;
  for (const std::string& argument : arguments) {
    line += '"';
    size_t slashes = 0;
    for (char c : argument) {
      if (c == '"') line.append(slashes + 1, '\\');
      slashes = c == '\\' ? slashes + 1 : 0;
      line += c;
    }
    line.append(slashes, '\\').append("\" ");
  }
  std::wstring wide = as_path(line).wstring();
  STARTUPINFOW startup{sizeof startup};
  PROCESS_INFORMATION process;
  if (!CreateProcessW(nullptr, wide.data(), nullptr, nullptr, true, 0, nullptr, nullptr, &startup,
                      &process))
    fail<PlatformError>("this command needs Python with torch-kiln: {}", last_error());
  WaitForSingleObject(process.hProcess, INFINITE);
  DWORD status = 1;
  GetExitCodeProcess(process.hProcess, &status);
  return static_cast<int>(status);
}

#else
namespace {

constexpr const char* kLibraryFolders[] = {"lib", "lib64"};

std::string last_error() { return std::generic_category().message(errno); }

std::optional<fs::path> path_in(const char* variable) {
  const char* value = std::getenv(variable);
  return value && *value ? std::optional<fs::path>(value) : std::nullopt;
}

std::string native_name(std::string_view file) { return std::string(file); }
void* loaded_library(const std::string& name) {
  return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD);
}
void* open_library(const fs::path& path) { return dlopen(path.c_str(), RTLD_LAZY); }
std::string why_not_opened() { return dlerror(); }
void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

// The least quota of the process's control groups and their parents, of either version.
double cpu_quota() {
  double least = std::numeric_limits<double>::infinity();
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    for (fs::path group = line.substr(line.find('/') + 1);; group = group.parent_path()) {
      double quota = 0, period = 0;
      if (line.starts_with("0::")) {
        std::ifstream("/sys/fs/cgroup" / group / "cpu.max") >> quota >> period;
      } else if (line.find("cpu:") != line.npos || line.find("cpu,") != line.npos) {
        std::ifstream("/sys/fs/cgroup/cpu" / group / "cpu.cfs_quota_us") >> quota;
        std::ifstream("/sys/fs/cgroup/cpu" / group / "cpu.cfs_period_us") >> period;
      }
      if (quota > 0 && period > 0) least = std::min(least, quota / period);
      if (!group.has_relative_path()) break;
    }
  }
  return least;
}

}  // namespace

MappedFile::MappedFile(const std::string& path) {
  auto check = [&](bool succeeded) {
    if (!succeeded) fail<InputError>("cannot read '{}': {}", path, last_error());
  };
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  check(file >= 0);
  const std::shared_ptr<const int> opened(&file, [](const int* each) { close(*each); });
  struct stat status{};
  check(fstat(file, &status) == 0);
  if (!S_ISREG(status.st_mode)) fail<InputError>("cannot read '{}': it is no regular file", path);
  if (status.st_size == 0) return;
  const void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file, 0);
  check(start != MAP_FAILED);
  bytes_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

void MappedFile::release(std::string_view part) const {
  const size_t before = (part.data() - bytes_.data()) % sysconf(_SC_PAGESIZE);
  if (!part.empty())
    madvise(const_cast<char*>(part.data()) - before, before + part.size(), MADV_DONTNEED);
}

void Library::preload_neighbour(const std::string& file) const {
  const link_map* loaded = nullptr;
  if (dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0) return;
  std::error_code ignored;
  open_library(fs::canonical(loaded->l_name, ignored).parent_path() / file);
}

std::error_code create_replacement(const std::string& path, const std::string& original) {
  auto last = [] { return std::error_code(errno, std::generic_category()); };
  struct stat old{};
  const bool exists = stat(original.c_str(), &old) == 0;
  if (exists && access(original.c_str(), W_OK) != 0) return last();
  const int file =
      open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, exists ? 0600 : 0666);
  if (file < 0) return last();
  if (exists) {
    // Only root can give a file away. The old group's rights must not pass to another group.
    const bool keeps_group =
        fchown(file, old.st_uid, old.st_gid) == 0 || fchown(file, -1, old.st_gid) == 0;
    fchmod(file, old.st_mode & (keeps_group ? 0777 : 0707));
  }
  close(file);
  return {};
}

bool errors_go_to_terminal() { return isatty(2) != 0; }

int64_t available_memory() {
  constexpr std::string_view kLabel = "MemAvailable:";
  std::ifstream figures("/proc/meminfo");
  for (std::string line; std::getline(figures, line);)
    if (line.starts_with(kLabel)) return std::strtoll(&line[kLabel.size()], nullptr, 10) << 10;
  return 0;
}

int usable_cores() {
  static const double quota = cpu_quota();
  cpu_set_t allowed;
  const double cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                           ? CPU_COUNT(&allowed)
                           : std::thread::hardware_concurrency();
  return std::max(static_cast<int>(std::ceil(std::min(cores, quota))), 1);
}

std::string own_folder() {
  Dl_info info{};
  dladdr(static_cast<const void*>(kLibraryFolders), &info);
  // For a program, dladdr gives only the name that it was called by.
  const bool is_library = std::string_view(info.dli_fname).find(".so") != std::string_view::npos;
  std::error_code ignored;
  return fs::canonical(is_library ? info.dli_fname : "/proc/self/exe", ignored).parent_path();
}

std::vector<std::string> command_line(int argc, char** argv) { return {argv, argv + argc}; }

int run_python(std::vector<std::string> arguments) {
  const fs::path beside = fs::path(own_folder()) / "python3";
  arguments.insert(arguments.begin(), fs::exists(beside) ? beside.string() : "python3");
  auto words = mapped(arguments, [](auto& word) { return const_cast<char*>(word.c_str()); });
  words.push_back(nullptr);
  execvp(words[0], words.data());
  fail<PlatformError>("this command needs Python with torch-kiln: {}", last_error());
}
#endif

Library::Library(std::string title, std::span<const char* const> files,
                 std::span<const std::string> folders, std::string remedy,
                 std::span<const char* const> last_resorts)
    : title_(std::move(title)), remedy_(std::move(remedy)) {
  const std::optional<fs::path> chosen = path_in("KILN_LIBRARY_DIR");
  std::string cause;
  // Says whether there was a file to try.
  auto open = [&](const fs::path& path) {
    std::error_code ignored;
    if (handle_ || (path.has_parent_path() && !fs::exists(path, ignored))) return false;
    handle_ = open_library(path);
    if (!handle_ && cause.empty()) cause = why_not_opened();
    return true;
  };
  for (const auto& names : {mapped(files, native_name), mapped(last_resorts, native_name)}) {
    auto open_in = [&](const fs::path& folder) {
      return std::ranges::count_if(names, [&](auto& name) { return open(folder / name); }) > 0;
    };
    if (chosen && open_in(*chosen)) break;
    for (const std::string& name : names)
      if (!handle_) handle_ = loaded_library(name);
    for (const std::string& folder : folders) open_in(as_path(folder));
    open_in({});
    // These come last, since a newer CUDA brings a driver to put on the path before theirs.
    for (const char* jetson : {"nvidia", "tegra"})
      open_in(fs::path("/usr/lib/aarch64-linux-gnu") / jetson);
  }
  if (!handle_)
    fail<PlatformError>("{} ({}) could not be loaded: {}. {}", title_,
                        native_name((files.empty() ? last_resorts : files)[0]), cause, remedy_);
}

void* Library::symbol(const char* name) const {
  void* found = find_symbol(handle_, name);
  if (!found) fail<PlatformError>("{} is too old: it lacks {}. {}", title_, name, remedy_);
  return found;
}

std::vector<std::string> library_folders(std::vector<std::string> package_dirs) {
  std::error_code ignored;
  auto children = [&](const fs::path& folder) {
    return std::set<fs::path>(fs::directory_iterator(folder, ignored), {});
  };
  // The command lies beside the environment's python, and the library in torch_kiln/native/lib.
  const fs::path own = as_path(own_folder()), above = own.parent_path();
  package_dirs.push_back(as_text(above.parent_path().parent_path()));
  package_dirs.push_back(as_text(above / "Lib/site-packages"));
  for (const fs::path& version : children(above / "lib"))
    if (as_text(version.filename()).starts_with("python"))
      package_dirs.push_back(as_text(version / "site-packages"));

  std::vector<std::string> folders;
  auto add = [&](const fs::path& folder) {
    if (fs::is_directory(folder, ignored) && !contains(folders, as_text(folder)))
      folders.push_back(as_text(folder));
  };
  auto add_package = [&](const fs::path& package) {
    for (const char* part : kLibraryFolders) add(package / part);
  };
  for (const fs::path& packages : mapped(package_dirs, as_path)) {
    for (const fs::path& package : children(packages / "nvidia")) add_package(package);
    add(packages / "torch/lib");  // On Windows, PyTorch keeps them with its own.
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"})
    if (const auto toolkit = path_in(variable)) add_package(*toolkit);
  add_package("/usr/local/cuda");
  add_package("/usr/local/cuda/targets/aarch64-linux");  // A Jetson's may lack the link lib64.
  return folders;
}

std::optional<std::string> default_cache_dir() {
  if (const auto chosen = path_in("KILN_CACHE_DIR")) return as_text(*chosen);
  for (const auto& [variable, part] :
       {std::pair{"XDG_CACHE_HOME", "kiln"}, {"LOCALAPPDATA", "kiln"}, {"HOME", ".cache/kiln"}}) {
    if (const auto base = path_in(variable); base && base->is_absolute())
      return as_text(*base / part);
  }
  return std::nullopt;
}

}  // namespace kiln
