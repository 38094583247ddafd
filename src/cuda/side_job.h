// A side job is work that the kernel of a matmul or convolution does for another step of a run,
// such as gathering a norm's statistics. kernels/side_job.cuh is the device's side.
#pragma once

#include "cuda/codegen/source.h"

namespace kiln::cuda {

struct SideJob {
  std::string file;     // In src/cuda/kernels.
  int watched = kNone;  // A store of the epilogue, whose values the job is shown.
  // Each block must have the same columns in all its tiles, and take those in the order of rows.
  bool keeps_columns = false;
  int registers = 0;                   // That it holds in each thread.
  std::function<void(Source&)> write;  // Defines what the file asks for.
};

inline bool keeps_columns(const Task& task) {
  return task.side_job && task.side_job->keeps_columns;
}

// How a kernel shares out the result, if its blocks keep their columns.
struct Tiling {
  int64_t tiles = 0;   // That have the same columns.
  int64_t takers = 0;  // Of those tiles. Each of n blocks, or warpgroups, takes every nth.
  int shares = 0;      // Into which a tile's rows are divided among warps or blocks.
  // If tiles are runs of rows that ignore where images end: the rows of those that go together.
  int rows_together = 1;

  int lanes = 8;        // Neighbouring columns that a thread stores at a time.
  int span = 0;         // Neighbouring columns that one warp has.
  int column_sets = 0;  // Of `lanes` columns, that one thread has in the epilogue.
  int thread_rows = 0;  // That one thread has sums of.
  int spare_registers = 0;
};

// A tactic whose kernel does the side job of the task that it is generated and launched for.
class TakesSideJobs {
 public:
  virtual ~TakesSideJobs() = default;
  // Empty if this one cannot after all.
  virtual std::optional<Tiling> tiling(const Task& task, const Sizes& sizes) const = 0;
};

}  // namespace kiln::cuda
