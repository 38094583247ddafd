#include "aten/families.h"

namespace kiln::aten {
namespace {

// Each operand is [..., heads, positions, width]. The mask may be absent. ir/graph.h explains
// its dtypes, and `spelled`.
Val attend(const Call& c, Val q, Val k, Val v, Val mask, bool is_causal, bool spelled = false) {
  if (c["dropout_p"].real_or(0) != 0)
    fail<Unsupported>("attention has dropout. Call model.eval() first");
  const int64_t rank = std::max({q.rank(), k.rank(), v.rank(), mask ? mask.rank() : 0});
  const int64_t full = std::max<int64_t>(rank, 4);
  Shape batch;
  for (Val* x : {&q, &k, &v, &mask}) {
    if (!*x) continue;
    *x = x->placed(full - x->rank(), full);
    batch = c.builder().broadcast_shapes(batch, sublist(x->shape(), 0, full - 3));
  }
  auto with_heads = [&](Val x, Expr heads) {
    const Shape inner{heads, x.size(-2), x.size(-1)};
    return x.broadcast(joined(batch, inner)).reshape(joined({numel(batch)}, inner));
  };
  const Expr key_heads = c.builder().broadcast_shapes({k.size(-3)}, {v.size(-3)})[0];
  Expr heads = q.size(-3) == 1 ? key_heads : q.size(-3);
  if (heads == 1 && mask) heads = mask.size(-3);
  if (heads != key_heads)
    c.builder().require_equal(heads % key_heads, 0, "the key heads divide the query heads");
  q = with_heads(q, heads);

  double scale = 1;
  if (c["scale"].known()) {
    scale = c["scale"].real();
  } else if (const auto width = q.size(3).constant(); width && !c["scale"]) {
    scale = 1 / std::sqrt(static_cast<double>(*width));
  } else {
    const Val wide = q.widen();
    q = (wide * (c["scale"] ? c.wide(c["scale"]) : rsqrt(wide.like_size(q.size(3)))))
            .narrow(q.dtype());
  }
  Node node = *c.builder().attention(
      q.node(), with_heads(k, key_heads).node(), with_heads(v, key_heads).node(),
      mask ? with_heads(mask, mask.size(-3)).node() : nullptr, scale, is_causal,
      c.context.options.for_matmul(max(k.size(-2), k.size(-1))));
  node.spelled = spelled;
  return Val(c.builder(), c.builder().add_node(std::move(node)))
      .reshape(sublist(joined(batch, {heads, q.size(2), v.size(-1)}), full - rank, full));
}

// Causal attention in which the last query, and not the first, lines up with its key.
Val attend_from_end(const Call& c, Val q, Val k, Val v, Val bias) {
  const Expr queries = q.size(-2), keys = k.size(-2);
  if (queries == keys) return attend(c, q, k, v, bias, true);
  const Val last_key = iota(c.builder(), queries) + index_value(c.builder(), keys - queries);
  const Val sees = iota(c.builder(), keys) <= last_key.unsqueeze(1);
  return attend(c, q, k, v, bias ? where(sees, bias, -kInf) : sees, false);
}

// For the public op and for those of its backends.
Val attend_as_called(const Call& c) {
  for (const char* name : {"q_descale", "dropout_mask", "cum_seq_q", "cu_seqlens_q", "seqlen_k",
                           "seqused_k", "alibi_slopes", "window_size"})
    if (c[name]) fail<Unsupported>("attention with {} is not supported", name);
  if (c["window_size_left"].integer_or(-1) >= 0 || c["window_size_right"].integer_or(-1) >= 0)
    fail<Unsupported>("attention with a window size is not supported");

  // The backends' innermost ops have the positions before the heads.
  const bool is_innermost = c.op.ends_with("_forward");
  auto swapped = [&](Val x) { return is_innermost ? x.move_axis(1, 2) : x; };
  const Val q = swapped(c.as(c[0], c.dtype())), k = swapped(c.as(c[1], c.dtype()));
  const Val v = swapped(c.as(c[2], c.dtype()));
  Val mask;
  for (const char* name : {"attn_mask", "attn_bias", "bias"})
    if (c[name]) mask = c[name].val();

  constexpr int64_t kFromTopLeft = 1, kFromBottomRight = 2;
  int64_t causality = c["custom_mask_type"].integer_or(0);
  if (c["is_causal"].flag()) {
    const bool is_flash =
        c.op == "_scaled_dot_product_flash_attention" || c.op == "_flash_attention_forward";
    causality = is_flash ? kFromBottomRight : kFromTopLeft;
  }
  return swapped(causality == kFromBottomRight
                     ? attend_from_end(c, q, k, v, mask)
                     : attend(c, q, k, v, mask, causality == kFromTopLeft));
}

// The score function has been reduced to a bias. The mask replaces scores, even those that are NaN.
Val attend_flexibly(const Call& c) {
  const Val q = c.as(c[0], c.dtype()), k = c.as(c[1], c.dtype()), v = c.as(c[2], c.dtype());
  const Val bias = c["bias"] ? c["bias"].val() : Val();
  if (!c["mask"]) return attend(c, q, k, v, bias, false);
  const Val mask = c.as(c["mask"], DType::b8);
  if (!bias) return where(mask.reduce(Fn::max, {3}), attend(c, q, k, v, mask, false, true), 0);
  const Val added = map(Fn::bitcast, bias) & ~1, replacing = map(Fn::bitcast, bias.like(-kInf)) | 1;
  return attend(c, q, k, v, where(mask, added, replacing), false);
}

}  // namespace

void add_attention(Rules& rules) {
  rules.add("scaled_dot_product_attention", attend_as_called);
  rules.add("flex_attention", attend_flexibly);
  rules.add(
      "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
      "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
      "_scaled_dot_product_attention_math _scaled_dot_product_fused_attention_overrideable "
      "_flash_attention_forward _efficient_attention_forward",
      [](const Call& c) { return Args{attend_as_called(c)}; });
}

}  // namespace kiln::aten
