#include "cuda/codegen/attention.h"

#include "cuda/codegen/contraction.h"

namespace kiln::cuda {

Attention::Attention(const Step& step) {
  const Shape &q = step.operand(Role::query).shape, &k = step.operand(Role::key).shape;
  const Operand& mask = step.operand(Role::mask);
  batches = q[0];
  key_heads = k[1];
  group = q[1] / k[1];
  queries = q[2];
  keys = k[2];
  head = static_cast<int>(q[3].hint());
  has_mask = bool(mask);
  mask_by_key = has_mask && mask.strides[2] == 0 && (mask.strides[1] == 0 || group == 1);
  adds_mask = has_mask && mask.dtype != DType::b8;
  is_spelled = step.spelled;
}

bool Attention::is_worth_trimming(const Sizes& sizes) const {
  // Spelled out, attention also multiplies the values of hidden keys, which may be NaN.
  return mask_by_key && !adds_mask && !is_spelled && sizes(keys) >= 384;
}

int Attention::mask_registers(int step_keys, int slabs) const {
  if (!has_mask) return 0;
  return !mask_by_key ? step_keys / 2 * slabs : adds_mask ? step_keys / 4 : step_keys / 32;
}

void Attention::write(Source& out, bool trims) const {
  const Step& step = out.task().step;
  out.line("using T = {};", step.operand(Role::query).dtype);
  out.line("using Mask = {};", has_mask ? step.operand(Role::mask).dtype : DType::b8);
  out.line("constexpr int HEAD = {};", head);
  out.line("constexpr float SCALE = {};", literal(step.value, DType::f32));
  out.line("constexpr bool CAUSAL = {}, MASK = {}, MASK_BY_KEY = {}, TRIMS = {};", step.causal,
           has_mask, mask_by_key, trims);
  out.line("constexpr bool SPELLED = {};", step.spelled);
  out.size_function("batches", batches);
  out.size_function("key_heads", key_heads);
  out.size_function("group", group);
  out.size_function("queries", queries);
  out.size_function("keys", keys);
  write_accessor(out, "q_at", step.operand(Role::query), 3);
  write_accessor(out, "k_at", step.operand(Role::key), 3);
  write_accessor(out, "v_at", step.operand(Role::value), 3);
  if (has_mask) {
    write_accessor(out, "mask_at", step.operand(Role::mask), 3);
  } else {
    out.line("const Mask* mask_at(const Args&, Index, Index, Index);");
  }
  write_accessor(out, "result_at", step.operand(Role::result), 3);
}

}  // namespace kiln::cuda
