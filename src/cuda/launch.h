// A compiled kernel, and one launch of it at fixed sizes.
#pragma once

#include "cuda/driver.h"
#include "plan/backend.h"

namespace kiln::cuda {

// Every kernel is `kernel(Args)`. Args holds tensor maps, a Control, a pointer for each slot, and
// the sizes.
struct Kernel {
  std::string source;
  int threads = 0;
  int shared_limit = 0;  // The most dynamic shared memory that a launch may ask for.
  bool prefers_l1 = false;
  int maps = 0, slots = 0;
  std::vector<Expr> symbols;
  std::vector<Expr> narrow;  // What it computes in 32 bits.
  std::string image;
  CUfunction function = nullptr;

  // Whether its index arithmetic is wide enough for these sizes.
  bool fits(const Sizes& sizes) const;
};

// When a kernel lets the next one start.
enum Release : int32_t { kAtEntry, kAfterWait, kBeforeEpilogue };

// As in kernels/common.cuh.
struct Control {
  uint64_t* stamp = nullptr;  // If set, receives the time at which the kernel ends.
  FaultWord fault = nullptr;
  Address ahead = nullptr;  // See look_ahead.h.
  int32_t bytes_ahead = 0;  // For each block.
  uint32_t fault_code = 0;  // Of the step's first site.
  Release release = kAtEntry;
  int32_t stages = 0;
  bool worst_case = false;  // Skip no work for the data's sake: the tuner's data is made up.
  // It needs nothing of the kernel before it, which starts it only once all earlier ones have
  // ended. So it waits at its own end instead, for the sake of those after it.
  bool overtakes = false;
  // It takes its tiles or points from the last to the first. What the kernel before it touched last
  // is still in L2, so a kernel that can do so runs against the direction of that one.
  bool backwards = false;
};

struct Launch {
  // Puts a vendor library's kernels on a stream. It is given the address of each slot.
  using VendorCall = std::function<void(const Addresses& slots, CUstream)>;
  struct Map {
    CUtensorMap map;  // Its address is filled in when the launch is placed.
    int slot = kNone;
    int64_t offset = 0;  // In bytes.
  };

  Launch(const Kernel& kernel, const Sizes& sizes, int64_t blocks, int shared_bytes = 0);
  explicit Launch(VendorCall call) : vendor(std::move(call)) {}

  const Kernel* kernel = nullptr;
  VendorCall vendor;
  int64_t blocks = 0;
  int shared_bytes = 0, cluster = 1;
  // Its blocks wait for each other, so the GPU must start all of them or none.
  bool is_cooperative = false;
  Control control;
  std::vector<Map> maps;
  struct {
    int slot = kNone;
    int64_t offset = 0, bytes = 0;
  } streamed;                // Constants that it reads once, and that take most of its time.
  bool looks_ahead = false;  // Whether the kernel heeds `control.ahead`.
  bool can_reverse = false;  // Whether it heeds `control.backwards`.

  // Points the launch at its step's slots, which are followed by the scratch memory.
  void place(const Addresses& slots);
  // With `overlaps`, it may start before the kernel before it has ended.
  void enqueue(CUstream stream, bool overlaps);
  // The same for a graph, in which `before` is the last node, if there is one. Not for a vendor's.
  CUgraphNode append_to(CUgraph graph, CUgraphNode before, bool overlaps);
  // Makes a node of this launch's follow the last `place`.
  void update(CUgraphExec graph, CUgraphNode node);

 private:
  CUDA_KERNEL_NODE_PARAMS node_params(void** arguments);

  Addresses slots_;
  std::vector<std::byte> arguments_;
};

}  // namespace kiln::cuda
