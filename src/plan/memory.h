// Places a program's temporary buffers in one arena.
#pragma once

#include "plan/plan.h"

namespace kiln {

int64_t bytes_of(const Buffer& buffer, const Sizes& sizes);

// Steps [begin, end) of a program. All but the last stage end with a `read`.
struct Stage {
  int begin = 0, end = 0;
  // The stage that follows if its last step jumps: `then` jumps past `otherwise`, `otherwise` past
  // `end`, `loop` past `repeat`, and `repeat` back to the stage after `loop`.
  int jump = kNone;
};
std::vector<Stage> stages_of(std::span<const Step> steps);

class Arena {
 public:
  Arena(std::span<const Step> steps, std::span<const Buffer> buffers);

  // Places the buffers that `stage` uses first, around those that were placed before and are still
  // live. Two buffers share memory only if every step that uses one precedes all that use the
  // other.
  void place(Stage stage, const Sizes& sizes);

  int64_t offset(int buffer) const { return blocks_[buffer].offset; }
  int64_t bytes() const { return bytes_; }

 private:
  struct Block {
    int first = kNone, last = kNone;  // The steps that use it.
    int64_t offset = kNone, bytes = 0;
  };
  std::span<const Step> steps_;
  std::span<const Buffer> buffers_;
  std::vector<Block> blocks_;
  int64_t bytes_ = 0;
};

}  // namespace kiln
