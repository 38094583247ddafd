// The launches of a run of steps at fixed sizes, directly or as one CUDA graph.
#pragma once

#include "cuda/assertion.h"
#include "cuda/recording.h"

namespace kiln::cuda {

// What all steps of a kind launch at some sizes, before any is pointed at its buffers.
struct Pattern {
  Pattern(const Task& task, const Built& built, const Sizes& sizes);

  std::vector<Launch> launches;
  int64_t scratch_bytes;
  bool moves;    // Whether an address may change from call to call.
  size_t parts;  // If it is for a run, the steps of that.
};

class Sequence {
 public:
  // With `overlaps`, each kernel but the first may start while the one before it still runs.
  Sequence(Device& device, bool overlaps) : device_(device), overlaps_(overlaps) {}

  // Steps come in their order in one list, and a loop's body may come again. `control` holds the
  // fault word and the step's code. For the pattern of a run, `step` is its first.
  void add(const Step& step, const Pattern& pattern, Control control);
  // After the last step: makes the launch fail if one of them has written to `word`.
  void assert_no_fault(const Assertion& assertion, FaultWord word);
  // Makes every step, added before this, write down when it ends. `marker` is a kernel that does
  // nothing else.
  void time_steps(const Kernel& marker);
  int64_t scratch_bytes() const;
  size_t launch_count() const { return launches_.size(); }

  // Gives whether anything has moved.
  bool place(const Addresses& buffers, Address scratch);
  void enqueue(CUstream stream);
  // Takes over a spare graph of the same kernels, unless it has one. Gives whether it has one now.
  bool adopt(SpareRecordings& spare);
  void retire(SpareRecordings& spare) { spare.put(std::move(recording_)); }
  // Captures the graph if there is none. A collective is never captured: NCCL needs all ranks to
  // capture and replay in step, and whether a graph can be used again differs between them.
  void replay(CUstream stream);
  // Replays, waits, and gives the microseconds from the end of one step to the end of the next.
  std::vector<double> measure(CUstream stream);

 private:
  struct Entry {
    Launch launch;
    size_t step;
    bool overlaps = false;  // It may start while the kernel before it still runs.
    bool is_stale = false;
  };
  struct Placement {
    std::vector<int> buffers;
    Addresses slots;
    size_t first, end;  // Of its launches.
    bool moves;
    const Origin* origin;
  };
  void append(Launch launch, size_t step);
  void enqueue(Entry& entry, CUstream stream);
  // Lets the last launch run beside the one before it. Gives whether it could.
  bool overtake_if_possible();
  Recording::Outline outline() const;
  void capture();
  int64_t stamp_bytes() const { return round_up((std::ssize(steps_) + 1) * 8, 256); }

  Device& device_;
  bool overlaps_, is_timed_ = false, is_placed_ = false, has_collective_ = false;
  bool can_fault_ = false, last_wave_can_fault_ = false;
  std::vector<Entry> launches_;
  std::vector<Placement> steps_;
  const Step* last_step_ = nullptr;
  int64_t step_scratch_ = 0;
  Address scratch_ = nullptr;
  std::unique_ptr<Recording> recording_;
};

// A kernel for Sequence::time_steps.
Kernel make_marker(const Toolkit& toolkit);

}  // namespace kiln::cuda
