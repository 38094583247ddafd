// Runs steps whose constants are not on the device, by bringing them there for a while.
#pragma once

#include "engine/machine.h"
#include "plan/backend.h"

namespace kiln {

// A few steps, with a place in a staging area for each of their buffers that is not on the device.
struct Chunk {
  struct Place {
    int buffer = kNone;
    Source home;
    int64_t offset = 0, bytes = 0;
    bool is_written = false;
  };
  Stage steps;
  std::vector<Place> places;
  int64_t bytes = 0;
};

// `homes` gives, by buffer, where those lie that are not on the device. There is always at least
// one chunk.
std::vector<Chunk> chunks_of(const Plan& plan, const std::vector<Step>& steps, Stage stage,
                             std::span<const Source> homes);

// Copies each chunk's weights from their pinned homes while the chunk before it computes. The two
// staging areas are part of its scratch memory.
std::unique_ptr<Launcher> make_streaming_launcher(
    Machine& machine, std::vector<Chunk> chunks,
    const std::function<std::unique_ptr<Launcher>(Stage)>& bind);

}  // namespace kiln
