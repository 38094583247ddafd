// A stand-in for NVRTC. It has the host's compiler make a shared library; the "cubin" is its path.
#include <nvrtc.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <regex>
#include <string>
#include <vector>

struct _nvrtcProgram {
  std::map<std::string, std::string> files;
  std::string log, library;
};

namespace {

namespace fs = std::filesystem;

constexpr const char* kEntry = R"(
#pragma GCC visibility push(default)
extern "C" void entry(const void* arguments) { kernel(*static_cast<const Args*>(arguments)); }
extern "C" const int kArgumentBytes = sizeof(Args), kThreads = THREADS;
)";

// A user's kernel takes any parameters, which Kiln keeps side by side in 8 bytes each.
constexpr const char* kUsersEntry = R"(
#include <utility>
template <class... P, auto... K>
void unpack(void (*f)(P...), const char* words, std::index_sequence<K...>) {
  f(*reinterpret_cast<const P*>(words + 8 * K)...);
}
template <class... P>
constexpr int count(void (*)(P...)) { return sizeof...(P); }
#pragma GCC visibility push(default)
extern "C" void entry(const void* words) {
  unpack(kernel, static_cast<const char*>(words), std::make_index_sequence<count(kernel)>());
}
extern "C" const int kArgumentBytes = 8 * count(kernel), kThreads = 0;
)";

// Makes a call of each wgmma in generated code, which names its operands d, a, b, adds and
// positions.
std::string without_assembly(std::string text) {
  static const std::regex form(
      R"(wgmma\.mma_async(\.sp)?\.sync\.aligned\.m64n(\d+)k\d+\.\w+\.(\w+))");
  for (size_t at; (at = text.find("asm volatile(")) != std::string::npos;) {
    const std::string statement = text.substr(at, text.find(");\n", at) - at);
    std::smatch found;
    if (!std::regex_search(statement, found, form)) break;
    const bool transposes = !found[1].matched && statement.find(", 1;}") != std::string::npos &&
                            found[3].str().ends_with("f16");
    const char* rest = found[1].matched ? "true, a, nullptr, positions, selector"
                       : statement.find("a[0]") != std::string::npos ? "adds, 0, a"
                                                                     : "adds, a";
    text.replace(at, statement.size(),
                 found.format("emulator::wgmma({$2, emulator::Element::$3, ") +
                     (transposes ? "true" : "false") + ", d, b, " + rest + "}");
  }
  return text;
}

// KILN_EMULATOR_NEWEST makes it an NVRTC that knows no later architecture.
std::vector<int> known_architectures() {
  const char* newest = std::getenv("KILN_EMULATOR_NEWEST");
  std::vector<int> known{75, 80, 86, 89, 90};
  std::erase_if(known, [&](int each) { return newest && each > std::stoi(newest); });
  return known;
}

nvrtcResult give_size(const std::string& text, size_t* size) {
  *size = text.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult give(const std::string& text, char* to) {
  std::strcpy(to, text.c_str());
  return NVRTC_SUCCESS;
}

}  // namespace

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = *minor = 0;  // So that a kernel cache never mistakes these for real cubins.
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetNumSupportedArchs(int* count) {
  *count = static_cast<int>(known_architectures().size());
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetSupportedArchs(int* all) {
  std::ranges::copy(known_architectures(), all);
  return NVRTC_SUCCESS;
}

const char* nvrtcGetErrorString(nvrtcResult) { return "an error of the emulated NVRTC"; }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char*, int count,
                               const char* const* headers, const char* const* names) {
  *program = new _nvrtcProgram;
  auto& files = (*program)->files;
  for (int k = 0; k < count; k++) files[names[k]] = headers[k];
  files.erase("ptx.cuh");
  files.erase("hopper.cuh");
  const std::string text = source;
  files["kernel.cpp"] = text.starts_with("// kernel ")
                            ? "#include \"builtins.h\"\n" + text + kUsersEntry
                            : without_assembly(text) + kEntry;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  return NVRTC_SUCCESS;
}

// KILN_EMULATOR_COMPILE is the command, and KILN_EMULATOR_KERNELS the folder for its results.
nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int, const char* const* options) {
  const std::string target = options[0];
  const int capability = std::stoi(target.substr(target.find('_') + 1));
  if (capability > known_architectures().back()) return NVRTC_ERROR_INVALID_OPTION;
  const std::string command = std::string(std::getenv("KILN_EMULATOR_COMPILE")) +
                              " -D__CUDA_ARCH__=" + std::to_string(10 * capability);
  std::string all = command;
  for (const auto& [name, text] : program->files) all += text;
  const fs::path folder = fs::path(std::getenv("KILN_EMULATOR_KERNELS")) /
                          std::to_string(std::hash<std::string>()(all));
  program->library = folder / "kernel.so";
  if (fs::exists(program->library)) return NVRTC_SUCCESS;

  const fs::path draft = folder / std::to_string(gettid());
  fs::create_directories(draft);
  for (const auto& [name, text] : program->files) std::ofstream(draft / name) << text;
  const std::string line =
      "cd '" + draft.string() + "' && " + command + " kernel.cpp -o kernel.so 2>log";
  if (std::system(line.c_str()) != 0) {
    std::ifstream log(draft / "log");
    program->log.assign(std::istreambuf_iterator<char>(log), {});
    return NVRTC_ERROR_COMPILATION;
  }
  for (const char* name : {"kernel.cpp", "kernel.so"}) fs::rename(draft / name, folder / name);
  fs::remove_all(draft);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram p, size_t* size) { return give_size(p->log, size); }
nvrtcResult nvrtcGetProgramLog(nvrtcProgram p, char* to) { return give(p->log, to); }
nvrtcResult nvrtcGetCUBINSize(nvrtcProgram p, size_t* size) { return give_size(p->library, size); }
nvrtcResult nvrtcGetCUBIN(nvrtcProgram p, char* to) { return give(p->library, to); }
nvrtcResult nvrtcGetPTXSize(nvrtcProgram p, size_t* size) { return give_size(p->library, size); }
nvrtcResult nvrtcGetPTX(nvrtcProgram p, char* to) { return give(p->library, to); }
