// The description of a GPU: what it has, and how much. It is all that code generation and the cost
// models know of one.
#pragma once

#include "cuda/card.h"
#include "cuda/rates.h"

namespace kiln::cuda {

struct Architecture : Card {
  int capability = 0;    // 90 for sm_90.
  int shared_bytes = 0;  // The most that one block may have.
  int threads = 0;       // That a multiprocessor holds at once.
  int scalar_rate = 0;   // A multiprocessor's float32 products in a cycle, without tensor cores.
  double mma_share = 1;  // Of `tensor_rate`, that mma.sync reaches. Later instructions get more.
  bool has_wgmma = false;
  Rates rates;  // Scaled to these figures.

  // The multiprocessors that are there. A file's code may have been planned for another number,
  // which is then `multiprocessors`. Blocks that wait for each other must fit on these.
  int multiprocessors_at_hand = 0;
  // If a GPU of another architecture stands in for this one, the capability of that.
  int stand_in = 0;
  bool as_ptx = false;  // For a newer device, whose driver finishes the compilation.

  // A typical GPU of each architecture that can be a target, oldest first.
  static const std::vector<Architecture>& known();
  // One of those, such as "sm_80". Throws InputError if it is unknown.
  static Architecture named(const std::string& name);
  // A typical GPU of this capability, or of the nearest earlier one that is known.
  static Architecture typical(int capability);
  // The same architecture on another card.
  Architecture on(const Card& card) const;
  // Rates like those of rate_table.h, as they are on this GPU.
  Rates scaled(const Rates& usual) const;
  // This card, held to the instructions and the limits of the architecture `name`. Throws
  // InputError if it cannot run those.
  Architecture standing_in_for(const std::string& name) const;

  std::string name() const { return fmt::format("sm_{}{}", capability, has_wgmma ? "a" : ""); }
  // What it has, for people.
  std::string features() const;

  bool has_async_copy() const { return capability >= 80; }
  bool has_dependent_launch() const { return capability >= 90; }
  // Without multicast, which needs `has_wgmma`: sm_120 has it only as a call into the driver.
  bool has_tma() const { return capability >= 90; }
  // Of up to 8 blocks. They need as many neighbouring multiprocessors, which a small GPU may lack.
  bool has_clusters() const { return has_wgmma || (capability >= 90 && multiprocessors >= 32); }
  // Whether mma.sync takes operands of this type. For f32 that is TF32.
  bool multiplies(DType t) const {
    if (t == DType::e4m3) return capability >= 89;
    return t == DType::f16 || t == DType::i8 ||
           (capability >= 80 && (t == DType::bf16 || t == DType::f32));
  }
  // How many 16-bit terms one mma.sync adds to each of its 16 x 8 sums.
  int mma_depth() const { return capability >= 80 ? 16 : 8; }
  double mma_rate() const { return tensor_rate * mma_share; }
  int64_t all_threads() const { return int64_t{threads} * multiprocessors; }
  // The bytes of one kernel's operands that the next still finds in L2.
  double l2_room() const { return 0.305 * static_cast<double>(l2_bytes); }

  // Whether Kiln's kernels have been timed against the libraries' on such a GPU.
  bool is_measured() const { return has_wgmma; }
  // Whether the libraries multiply with faster instructions than Kiln's kernels do.
  bool has_faster_libraries() const { return !has_wgmma && mma_share < 1; }
};

}  // namespace kiln::cuda
