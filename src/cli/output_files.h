// The files that `kiln run -o` writes.
#pragma once

#include "cli/cli.h"

namespace kiln::cli {

class OutputFiles {
 public:
  // Throws UsageError if a name stands for another format, or two are the same file.
  explicit OutputFiles(std::vector<std::string> names);

  bool empty() const { return names_.empty(); }
  // One safetensors file holds all outputs. Otherwise each needs a file of its own.
  bool can_hold(size_t outputs) const;
  // Throws UsageError if `input` is one of the files, by any name.
  void refuse_to_replace(const std::string& input) const;
  // No file is replaced before all have been written.
  void write(std::span<const runtime::Port> ports, std::span<const runtime::Tensor> outputs) const;

 private:
  std::vector<std::string> names_;
};

}  // namespace kiln::cli
