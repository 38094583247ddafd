#include "cuda/codegen/attention.h"

#include "cuda/codegen/contraction.h"

namespace kiln::cuda {

Attention::Attention(const Step& step) {
  const Shape &q = step.operands[0].shape, &k = step.operands[1].shape;
  const Operand& mask = step.operands[3];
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
  const std::vector<Operand>& x = step.operands;
  out.line("using T = {};", x[0].dtype);
  out.line("using Mask = {};", has_mask ? x[3].dtype : DType::b8);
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
  for (size_t k = 0; const char* name : {"q_at", "k_at", "v_at", "mask_at", "result_at"}) {
    if (x[k]) write_accessor(out, name, x[k], 3);
    if (!x[k++]) out.line("const Mask* {}(const Args&, Index, Index, Index);", name);
  }
}

}  // namespace kiln::cuda
