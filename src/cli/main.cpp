#include <charconv>
#include <chrono>
#include <cstdio>

#include "base/system.h"
#include "cli/cli.h"

namespace kiln::cli {
namespace {

constexpr const char* kUsage = R"(usage: kiln COMMAND ...

  build MODEL [SHAPE ...] -o ENGINE   Compile a .pt2 or TorchScript file. See `kiln build --help`.
  run ENGINE [NAME=]INPUT ... [-o OUTPUT ...]
      An input is a .npy or safetensors file, or an integer. Outputs go to one .safetensors file,
      or to one .npy file each. Without -o they are summarized.
  bench ENGINE [[NAME=]INPUT ...] [--shape [NAME=]1x3x224x224 ...] [--seconds N] [--steps] [--json]
      Time loading and calls. Inputs that are not given are made up.
  inspect ENGINE [--json]             Show the signature, the steps and the memory.
  serve ENGINE                        Answer HTTP requests, on Ray. See `kiln serve --help`.
  doctor [--device cuda:N]            Check the driver and the libraries, and run a kernel.
  doctor --self-test [--seconds N]    Also run each family of kernels against the CPU, for about
      a minute, and print a report that can be pasted into a bug.

Options of run and bench:
  --device cpu|cuda[:N]        The default is the first GPU, or else the CPU.
  --weights FILE               Refit from a safetensors file first. May be repeated.
  --weight-budget BYTES|auto   Keep only this much of the weights on the GPU, as in 2GiB.
  --cache-dir FOLDER           For kernels that have to be compiled. An empty one means none.
  --seed N                     For a model that draws random numbers.
)";

int dispatch(const std::vector<std::string>& line) {
  const std::string command = line.size() > 1 ? line[1] : "";
  const auto words = std::span(line).subspan(std::min<size_t>(line.size(), 2));
  if (command == "build" || command == "serve") {
    const char* module = command == "build" ? "torch_kiln._build_command" : "torch_kiln.serving";
    return run_python(joined<std::string>({"-m", module}, {words.begin(), words.end()}));
  }
  if (contains(line, "--help") || contains(line, "-h") || command == "help") return say(kUsage), 0;
  if (command == "--version") return say(fmt::format("kiln {}\n", runtime::version())), 0;
  if (command == "run") return run(words);
  if (command == "bench") return bench(words);
  if (command == "inspect") return inspect(words);
  if (command == "doctor") return doctor(words);
  if (command.empty()) throw UsageError("a command is needed");
  fail<UsageError>("'{}' is no command", command);
}

}  // namespace

Arguments::Arguments(std::span<const std::string> words, const std::vector<std::string>& valued,
                     const std::vector<std::string>& flags) {
  for (size_t k = 0; k < words.size(); k++) {
    const std::string& word = words[k];
    if (word.size() < 2 || word[0] != '-' || (word[1] >= '0' && word[1] <= '9')) {
      positional.push_back(word);
      continue;
    }
    const size_t sign = word.find('=');
    const std::string option = word == "-o" ? "--output" : word.substr(0, sign);
    if (contains(flags, word)) {
      given_.emplace(word, "");
    } else if (!contains(valued, option)) {
      fail<UsageError>("there is no option {}", word);
    } else if (sign != word.npos) {
      given_.emplace(option, word.substr(sign + 1));
    } else if (k + 1 == words.size() || words[k + 1].starts_with("--")) {
      fail<UsageError>("{} needs a value", word);
    } else {
      given_.emplace(option, words[++k]);
    }
  }
}

std::vector<std::string> Arguments::all(const std::string& option) const {
  std::vector<std::string> values;
  for (auto [at, end] = given_.equal_range(option); at != end; ++at) values.push_back(at->second);
  return values;
}

std::optional<std::string> Arguments::last(const std::string& option) const {
  return has(option) ? std::optional(all(option).back()) : std::nullopt;
}

int64_t number_in(const std::string& text, const std::string& option, bool is_bytes) {
  static const std::map<std::string, int64_t> units = {
      {"", 1},          {"B", 1},          {"KB", 1'000},         {"KiB", 1 << 10},
      {"MiB", 1 << 20}, {"MB", 1'000'000}, {"GB", 1'000'000'000}, {"GiB", 1 << 30}};
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  const auto unit = units.find(end);
  if (error != std::errc() || value < 0 || unit == units.end() || (*end && !is_bytes) ||
      __builtin_mul_overflow(value, unit->second, &value))
    fail<UsageError>("{} takes a whole number{}, not '{}'", option,
                     is_bytes ? " of B, KB, MB, GB, KiB, MiB or GiB" : "", text);
  return value;
}

int device_in(const std::string& text) {
  if (text == "cpu") return runtime::kHost;
  if (text == "cuda") return 0;
  if (!text.starts_with("cuda:"))
    fail<UsageError>("--device is cpu, cuda or cuda:N, not '{}'", text);
  return static_cast<int>(
      std::min<int64_t>(number_in(text.substr(5), "--device cuda:"), INT32_MAX));
}

std::string in_units(double bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  const int power = std::min(static_cast<int>(std::log2(bytes) / 10), 3);
  return fmt::format("{:.1f} {}iB", bytes / std::pow(1024, power), " KMG"[power]);
}

std::string printable(std::string_view text) {
  std::string result;
  for (unsigned char c : text)
    result +=
        c < 32 || c == 127 ? fmt::format("\\x{:02x}", c) : std::string(1, static_cast<char>(c));
  return result;
}

std::string shape_text(const runtime::Port& port) {
  const auto sizes = mapped(sequence(0, std::ssize(port.min)), [&](int64_t k) {
    if (port.min[k] == port.max[k]) return fmt::to_string(port.min[k]);
    return fmt::format("{}..{}", port.min[k], port.max[k] < 0 ? "" : fmt::to_string(port.max[k]));
  });
  if (port.is_int) return "int " + sizes[0];
  return fmt::format("{} ({})", long_name(port.dtype), fmt::join(sizes, ", "));
}

double seconds_now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void say(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0)
    throw PlatformError("cannot write to the standard output");
}

void note(std::string_view text) { std::fprintf(stderr, "kiln: %s\n", printable(text).c_str()); }

}  // namespace kiln::cli

int main(int argc, char** argv) try {
  return kiln::cli::dispatch(kiln::command_line(argc, argv));
} catch (const kiln::cli::UsageError& error) {
  kiln::cli::note(std::string(error.what()) + ". See `kiln --help`.");
  return 2;
} catch (const std::bad_alloc&) {
  kiln::cli::note("the host is out of memory");
  return 1;
} catch (const std::exception& error) {
  kiln::cli::note(error.what());
  return 1;
}
