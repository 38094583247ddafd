// How a target reaches the other ranks. The program that embeds Kiln provides it.
#pragma once

#include "plan/backend.h"

namespace kiln {

struct ProcessGroup {
  struct Flat {
    Address data;
    int64_t elements;
  };
  virtual ~ProcessGroup() = default;
  virtual void on_host(const Collective&, DType, Flat x, Flat result) const = 0;
  // Its ncclComm_t for the current GPU.
  virtual void* communicator() const = 0;
};

// `find` gives the group of a name, and throws if there is none. It is set once, at the start.
void provide_process_groups(std::function<std::unique_ptr<ProcessGroup>(const std::string&)> find);
std::unique_ptr<ProcessGroup> process_group(const std::string& name);

}  // namespace kiln
