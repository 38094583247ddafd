"""PyTorch's internal ops for whole layers, which cannot be traced, in terms of ops that can."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# The `mask_type` of a (batch, keys) mask. The others broadcast as they are.
_KEY_PADDING = 1


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        F.linear(x, weight, bias).unflatten(2, (heads, embed_dim // heads)).transpose(1, 2)
        for x, weight, bias in zip(
            (query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True
        )
    )
    visible = None
    if mask is not None:
        visible = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    weights = None
    if need_weights:
        scores = q @ k.mT * (embed_dim // heads) ** -0.5
        weights = (scores if visible is None else scores.where(visible, -torch.inf)).softmax(-1)
        mixed = weights @ v
        weights = weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, visible)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, *operands: Any) -> Tensor:
    attention, (use_gelu, norm_first, eps) = operands[:6], operands[6:9]
    norms, up, down = (operands[9:11], operands[11:13]), operands[13:15], operands[15:17]
    mask, mask_type = (*operands[17:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        return _multi_head_attention(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, *up)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, weight.shape, weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), weight.shape, weight, bias, eps)
    return x


def _convolution(*operands: Any) -> Any:
    """Drops the flags for cuDNN. Only the op without them takes symbolic sizes."""
    return torch.ops.aten.convolution.default(*operands[:9])


FUSED_LAYERS: dict[str, Callable[..., Any]] = {
    "_convolution": _convolution,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
