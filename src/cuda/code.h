// What building an engine for one architecture found out, in the form that a file keeps.
#pragma once

#include "cuda/card.h"
#include "ir/expr.h"

namespace kiln::cuda {

// Entries are keyed by a digest of all that they were made from, so those that no longer fit are
// never asked for.
struct Code {
  std::string arch;
  std::optional<Card> card;  // What it was planned for. Kiln 0.1.0 did not keep that.
  int toolkit = 0;           // The major version of the NVRTC that compiled the kernels.
  std::map<std::string, std::string> kernels;  // Cubins.
  std::map<std::string, std::string> tactics;  // The names of those that were chosen.
  // For people, by file name: the kernels' sources and the tuner's times. No file keeps these.
  std::map<std::string, std::string> notes;
};

class Catalog;
struct Kernel;
struct Toolkit;

// Adds the catalog's choices and their kernels to `code`.
void record(Catalog& catalog, const Toolkit& toolkit, Code& code);
void record(const Kernel& kernel, const Toolkit& toolkit, Code& code);
// Makes again the choices that `code` has for these sizes.
void restore(Catalog& catalog, const Sizes& sizes, const Code& code);

}  // namespace kiln::cuda
