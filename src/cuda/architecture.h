// What code generation and the cost models know of a GPU.
#pragma once

#include "cuda/rates.h"

namespace kiln::cuda {

struct Architecture {
  int capability = 0;  // 90 for sm_90.
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most that one block may have.
  bool has_wgmma = false;
  bool as_ptx = false;  // For a newer device, whose driver finishes the compilation.
  Rates rates;

  // "sm_80", with the figures of a typical GPU of that kind. Throws InputError if it is unknown.
  static Architecture named(const std::string& name);
  std::string name() const { return fmt::format("sm_{}{}", capability, has_wgmma ? "a" : ""); }

  bool has_dependent_launch() const { return capability >= 90; }
  bool has_async_copy() const { return capability >= 80; }
  // Whether mma.sync takes operands of this type. For f32 that is TF32.
  bool multiplies(DType t) const {
    if (t == DType::e4m3) return capability >= 89;
    return t == DType::f16 || t == DType::i8 ||
           (capability >= 80 && (t == DType::bf16 || t == DType::f32));
  }
};

}  // namespace kiln::cuda
