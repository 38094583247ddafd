// The parts of the `kiln` command.
#pragma once

#include "runtime/host_tensors.h"

namespace kiln::cli {

// The words after the subcommand.
class Arguments {
 public:
  // `valued` and `flags` list the options that do and do not take a value.
  Arguments(std::span<const std::string> words, const std::vector<std::string>& valued,
            const std::vector<std::string>& flags);

  std::vector<std::string> all(const std::string& option) const;
  std::optional<std::string> last(const std::string& option) const;
  bool has(const std::string& option) const { return !all(option).empty(); }

  std::vector<std::string> positional;

 private:
  std::multimap<std::string, std::string> given_;
};

// A mistake in the command line.
struct UsageError : Error {
  using Error::Error;
};

// Takes a suffix such as "MiB" or "GB" if `is_bytes`.
int64_t number_in(const std::string& text, const std::string& option, bool is_bytes = false);
// "cpu", "cuda" or "cuda:N", as runtime::Options numbers it.
int device_in(const std::string& text);
std::string in_units(double bytes);
// With control characters spelled out, so that a name cannot steer the terminal.
std::string printable(std::string_view text);
// "float16 (1..32, 128)"
std::string shape_text(const runtime::Port& port);
double seconds_now();
void say(std::string_view text);
void note(std::string_view text);

int run(std::span<const std::string> words);
int bench(std::span<const std::string> words);
int inspect(std::span<const std::string> words);
int doctor(std::span<const std::string> words);

}  // namespace kiln::cli
