// The buffers that calls only read, weights as given and as prepared, and where they are kept.
#pragma once

#include "engine/staging.h"

namespace kiln {

// By buffer: the size of each constant that calls read, and kNone for the others.
Ints constant_bytes(const Plan& plan);

struct Weights {
  std::span<const Source> sources;
  // Whether the caller keeps alive and unchanged those on the device. If not, they are copied.
  bool borrow = false;
  // How many bytes of constants stay on the device. Each call brings the rest from the host.
  int64_t budget = kInfinite;
  // Steps of `prepare` to leave out, since the caller has written their Packings' views.
  std::set<int> packed;
  // If set, it gives the memory of each new constant, which other engines may use too.
  std::function<Memory(int buffer, int64_t bytes)> place = {};
};

// Where each constant lies: on the device, or in pinned host memory from which calls stream it.
class Constants {
 public:
  Constants() = default;
  // Allocates all the memory, reusing that of `earlier` where it can. Preparation then fills it.
  Constants(const Plan& plan, const Weights& weights, const Constants& earlier, Machine& machine,
            const Allocator& allocate);

  bool is_streamed() const { return pinned_ != nullptr; }
  bool lies_as(const Constants& other) const {
    return addresses == other.addresses && pinned_ == other.pinned_;
  }

  const Memory& memory_of(int buffer) const { return owned_.at(buffer); }

  Addresses addresses;        // By buffer, of those on the device.
  std::vector<Source> homes;  // By buffer, of those in pinned host memory.
  int64_t resident_bytes = 0;

 private:
  friend class Preparation;
  std::vector<Memory> owned_;  // By buffer.
  Memory pinned_;
};

// Fills the constants from the weights. Those that are not on the device come a few at a time.
class Preparation {
 public:
  // Gets all the memory that is needed.
  Preparation(const Plan& plan, const Weights& weights, const Constants& constants,
              Backend& backend, FaultWord fault, const Allocator& allocate);
  void run(Machine& machine, Stream stream);

 private:
  const Plan& plan_;
  const Weights& weights_;
  const Constants& constants_;
  Arena arena_;
  std::vector<Chunk> chunks_;
  std::vector<std::unique_ptr<Launcher>> launchers_;
  int64_t area_bytes_ = 0;
  Memory memory_;  // The arena, the staging area, and the launchers' scratch.
};

}  // namespace kiln
