#include "cuda/codegen/attention.h"

#include "cuda/codegen/contraction.h"
#include "cuda/tactics/tensor_view.h"
#include "cuda/tactics/wgmma_tile.h"

namespace kiln::cuda {
namespace {

bool lies_in_pairs(const Operand& mask) {
  const Shape& s = mask.strides;
  return byte_size(mask.dtype) <= 4 &&
         std::ranges::all_of(std::array{mask.offset, s[0], s[1], s[2], mask.shape[3]},
                             [](Expr e) { return alignment_of(e, 2) == 2; });
}

}  // namespace

Attention::Attention(const Step& step, bool joins_heads) {
  const Shape &q = step.operand(Role::query).shape, &k = step.operand(Role::key).shape;
  const Operand& mask = step.operand(Role::mask);
  batches = q[0];
  key_heads = joins_heads ? k[1] : q[1];
  group = joins_heads ? q[1] / k[1] : Expr(1);
  queries = q[2];
  keys = k[2];
  head = static_cast<int>(q[3].hint());
  has_mask = bool(mask);
  mask_by_key = has_mask && mask.strides[2] == 0 && (mask.strides[1] == 0 || group == 1);
  adds_mask = has_mask && mask.dtype != DType::b8;
  has_spans = bool(step.operand(Role::spans));
  is_spelled = step.spelled;
}

bool Attention::is_worth_trimming(const Sizes& sizes) const {
  // Spelled out, attention also multiplies the values of hidden keys, which may be NaN.
  return mask_by_key && !adds_mask && !is_spelled && !has_spans && sizes(keys) >= 384;
}

int Attention::mask_registers(int step_keys, int slabs) const {
  if (has_spans) return (has_mask ? 12 : 6) * slabs;
  if (!has_mask) return 0;
  return !mask_by_key ? step_keys / 2 * slabs : adds_mask ? step_keys / 4 : step_keys / 32;
}

bool Attention::can_map(const Step& step, std::initializer_list<Role> roles, const Sizes& sizes) {
  return is_half(step.dtype) && std::ranges::all_of(roles, [&](Role role) {
           const TensorView view = image_view(step.operand(role), sizes);
           return view.is_valid() && !view.repeats();
         });
}

void Attention::write(Source& out, bool trims, bool mma_totals) const {
  const Step& step = out.task().step;
  out.line("using T = {};", step.operand(Role::query).dtype);
  out.line("using Mask = {};", has_mask ? step.operand(Role::mask).dtype : DType::b8);
  out.line("constexpr int HEAD = {}, PARTS = {};", head, parts());
  out.line("constexpr float SCALE = {}, CAP = {};", literal(step.value, DType::f32),
           literal(step.cap, DType::f32));
  out.line("constexpr bool CAUSAL = {}, MASK = {}, MASK_BY_KEY = {}, TRIMS = {};", step.causal,
           has_mask, mask_by_key, trims);
  out.line("constexpr bool SPELLED = {}, SPANS = {}, SINKS = {}, TF32 = {};", step.spelled,
           has_spans, bool(step.operand(Role::sinks)), step.tf32);
  out.line("constexpr bool MASK_IN_PAIRS = {}, MMA_TOTALS = {};",
           has_mask && lies_in_pairs(step.operand(Role::mask)), mma_totals);
  out.size_function("batches", batches);
  out.size_function("key_heads", key_heads);
  out.size_function("group", group);
  out.size_function("queries", queries);
  out.size_function("keys", keys);
  write_accessor(out, "q_at", step.operand(Role::query), 3);
  write_accessor(out, "k_at", step.operand(Role::key), 3);
  write_accessor(out, "v_at", step.operand(Role::value), 3);
  auto if_given = [&](const char* name, Role role, const char* type) {
    if (step.operand(role)) return write_accessor(out, name, step.operand(role), 3);
    out.line("const {}* {}(const Args&, Index, Index, Index);", type, name);
  };
  if_given("mask_at", Role::mask, "Mask");
  if_given("span_at", Role::spans, "i32");
  if_given("sink_at", Role::sinks, "f32");
  write_accessor(out, "result_at", step.operand(Role::result), 3);
}

void Attention::write_wgmmas(Source& out, int step_keys, bool holds_queries,
                             bool mma_totals) const {
  const DType dtype = out.task().step.dtype;
  write_wgmma(out, "score", dtype, step_keys, {.a_in_registers = holds_queries});
  auto of_weights = [&](const char* name, int width) {
    if (width == 0) return out.line("void {}(f32*, const u32*, u64);", name);
    write_wgmma(out, name, dtype, width, {.a_in_registers = true, .transposes_b = true});
  };
  const int joined = mma_totals && columns() % 64 == 0 ? 64 : 0;
  out.line("constexpr int JOINED = {};", joined);
  of_weights("weigh", columns() - joined);
  of_weights("weigh_and_add", mma_totals ? joined + 8 : 0);
}

void Attention::write_partials(Source& out, bool is_used) {
  if (!is_used) return out.line("inline f32* partials(const Args&) {{ return nullptr; }}");
  out.line("inline f32* partials(const Args& a) {{ return {}; }}",
           out.pointer(out.task().scratch_slot(), DType::f32));
}

bool has_kernel_for_large_head(const Architecture& architecture, DType dtype, int64_t head) {
  return architecture.has_wgmma && is_half(dtype) && head % 32 == 0 &&
         head <= 2 * Attention::kMostColumns;
}

}  // namespace kiln::cuda
