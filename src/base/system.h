// What depends on the operating system. Paths are UTF-8.
#pragma once

#include <system_error>

#include "base/common.h"

namespace kiln {

// A shared library. It stays loaded until the process ends.
class Library {
 public:
  // Takes one of `files`, which are named as on Linux, from the first place that has any: the
  // folder that KILN_LIBRARY_DIR names, what is loaded already, `folders`, the system's path, or
  // where a Jetson keeps its driver.
  // If none has, it seeks `last_resorts` likewise. If that fails too, the PlatformError names
  // `title` and gives `remedy`.
  Library(std::string title, std::span<const char* const> files,
          std::span<const std::string> folders, std::string remedy,
          std::span<const char* const> last_resorts = {});

  // Loads a file from this library's folder, if it is there, so that its name alone finds it later.
  void preload_neighbour(const std::string& file) const;

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;
  std::string title_, remedy_;
  void* handle_ = nullptr;
};

// Declares a member for a function of `library`, under the name that the vendor's header gives it.
#define KILN_QUOTED(text) #text
// NOLINTBEGIN(bugprone-macro-parentheses)
#define KILN_IMPORT(name) \
  decltype(&::name) name = library.function<decltype(::name)>(KILN_QUOTED(name))
// NOLINTEND(bugprone-macro-parentheses)

// Where NVIDIA's libraries may be: in the wheels under `package_dirs`, in those of the Python
// environment that Kiln is installed in, and in the CUDA toolkit.
std::vector<std::string> library_folders(std::vector<std::string> package_dirs = {});

// A whole file, mapped for reading. Throws InputError if that cannot be done.
class MappedFile {
 public:
  explicit MappedFile(const std::string& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }
  // Takes this part out of the process's resident memory. It can still be read.
  void release(std::string_view part) const;

 private:
  std::string_view bytes_;
};

// Creates an empty file to take the place of `original`. If that exists, the new one has its owner
// and mode from the start.
std::error_code create_replacement(const std::string& path, const std::string& original);

// What the process's affinity and its container's CPU limit allow.
int usable_cores();
// The bytes that the system could give the process without swapping, or 0 if that is unknown.
int64_t available_memory();
bool errors_go_to_terminal();
// Of the program or library that this code is in.
std::string own_folder();
std::optional<std::string> default_cache_dir();

std::vector<std::string> command_line(int argc, char** argv);
// Runs the Python that lies beside this program, or else that on the path, and gives its status.
int run_python(std::vector<std::string> arguments);

}  // namespace kiln
