// The functions that a `call` node can stand for. Kiln does not look inside them or fuse with them.
#pragma once

#include <array>

#include "base/common.h"

namespace kiln {

// x[B, N, 2], complex numbers as pairs -> their forward Fourier transform along N, unscaled.
struct Fft {
  bool operator==(const Fft&) const = default;
};

// Non-maximum suppression: boxes[N, 4], best first -> b8[N]. A box is kept unless an earlier box
// that is kept overlaps it by an IoU above the node's `value`.
struct Nms {
  bool operator==(const Nms&) const = default;
};

// A call that all ranks of a process group make together, from a flat operand to a flat result.
// Every rank must make the same calls in the same order. So no collective is merged with another,
// dropped, moved past another, or run when the weights are loaded.
struct Collective {
  enum class Kind : uint8_t { all_gather, all_reduce, reduce_scatter };
  enum class Reduction : uint8_t { sum, product, max, min, avg };

  Kind kind = Kind::all_reduce;
  Reduction reduction = Reduction::sum;  // An all_gather ignores it.
  std::string group;                     // As torch.distributed names it.

  bool operator==(const Collective&) const = default;
};

// The names that torch.distributed uses.
const char* name_of(Collective::Kind kind);
const char* name_of(Collective::Reduction reduction);

// One launch of a user's GPU kernel. The node's operands and its result are flat, and the result
// holds every tensor that the kernel writes. The node's `index` holds a UserLaunch.
struct UserKernel {
  std::string title;
  std::string source;             // CUDA C++ or PTX, whose entry is named `kernel`.
  bool starts_from_last = false;  // The result is a copy of the last operand before the launch.

  // `code` is the title, a line break, and the source.
  static UserKernel from_code(std::string_view code);
  bool operator==(const UserKernel&) const = default;
};

// How a user's kernel is launched. The numbers may depend on symbols, so they are kept in the
// node's `index`, where all code that handles symbols finds them. T is Expr, or int64_t in a call.
template <class T>
struct UserLaunch {
  struct Parameter {
    T tensor;  // An operand's position, the number of operands for the result, or -1 for none.
    T number;  // An offset into that tensor in bytes, or else the value to pass.
  };

  static bool is_complete(const std::vector<T>& index) {
    return index.size() >= kFirstParameter && (index.size() - kFirstParameter) % 2 == 0;
  }
  explicit UserLaunch(const std::vector<T>& index)
      : grid{index[0], index[1], index[2]},
        block{index[3], index[4], index[5]},
        shared_bytes(index[6]) {
    for (size_t k = kFirstParameter; k < index.size(); k += 2)
      parameters.push_back({index[k], index[k + 1]});
  }

  std::array<T, 3> grid, block;
  T shared_bytes;
  std::vector<Parameter> parameters;

 private:
  static constexpr size_t kFirstParameter = 7;
};

using Callee = std::variant<std::monostate, Fft, Nms, Collective, UserKernel>;

// One line that names the callee, such as "collective all_reduce sum 0".
std::string title_of(const Callee& callee);
// The `name` of a call in the text form: its title, and the source of a user's kernel.
std::string text_of(const Callee& callee);

}  // namespace kiln
