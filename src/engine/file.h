// The .kiln file. docs/format.md specifies it.
#pragma once

#include "base/file_reader.h"
#include "cuda/code.h"
#include "engine/machine.h"
#include "engine/refitting.h"
#include "engine/signature.h"

namespace kiln {

extern const char* const kVersion;  // Kiln's own.

// All that a file holds but its tensors. Those are the graph's weights, and then its state.
struct Manifest {
  std::string graph;  // As text.
  std::optional<DType> precision;
  int optimization_level = 3;
  std::vector<std::map<std::string, int64_t>> profiles;  // More sizes to tune for, by symbol.
  std::vector<std::string> outputs;                      // Their names.
  Ints state;  // The inputs that the engine keeps from call to call.
  // For each name in the model's state dict, the tensors that hold its value, if any do.
  std::map<std::string, Ints> names;
  std::vector<cuda::Code> code;
  std::string python;        // What torch_kiln needs to call it like the model. Opaque here.
  std::string refit = "{}";  // RefitRules, as JSON.
  std::string producer = fmt::format("Kiln {}", kVersion);
};

// A file that has passed every check. The functions that make one throw InputError.
class EngineFile {
 public:
  static std::shared_ptr<EngineFile> open(const std::string& path);
  // `owner` keeps the bytes alive.
  static std::shared_ptr<EngineFile> from_bytes(std::string_view bytes,
                                                std::shared_ptr<const void> owner);

  // Throws InputError if the mapped file has been overwritten since it was checked.
  void require_unchanged() const;
  // `tensors` again, in memory of their own. Throws InputError unless they are as they were.
  struct Snapshot {
    std::vector<Source> tensors;
    Memory memory;
  };
  Snapshot snapshot() const;

  Manifest manifest;
  RefitRules refit_rules;
  Graph graph;
  Signature signature{graph};
  // One that was left out has no address. They are for the first load: later ones take a snapshot.
  std::vector<Source> tensors;

 private:
  void read(std::string_view bytes);
  std::optional<MappedFile> mapping_;
  // The mapping shows whatever is written to the file later, and faults past the file's new end.
  std::optional<FileReader> reader_;
  std::string path_;
  uint64_t checksum_ = 0;
  std::shared_ptr<const void> owner_;
};

// The ports of a file's tensors.
std::vector<Port> stored_ports(const Signature& signature, const Ints& state);
// Of a port whose shape is static.
int64_t bytes_of(const Port& port);

// A tensor to be written. Without a machine it is left out.
struct Stored {
  Machine* machine = nullptr;
  Address address = nullptr;
  int64_t bytes = 0;
  // If set, gives its bytes just before they are written, and `address` only tells it from others.
  std::function<Address()> fetch;
};

// Hands the file to `sink` a few megabytes at a time. Tensors at one address are stored once.
void write_engine_file(const Manifest& manifest, std::span<const Stored> tensors,
                       const std::function<void(std::string_view)>& sink);

// What a file's last 8 bytes hold for those before them.
uint64_t checksum(std::string_view bytes);

}  // namespace kiln
