"""Computes parts of `flex_attention` with plain ops. The functions take the op's own arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention.flex_attention import _vmap_for_bhqkv

aten = torch.ops.aten


def only_adds(score_mod: fx.GraphModule) -> bool:
    """Whether the function adds to a score only what does not depend on it."""
    node, result = score_mod.graph.find_nodes(op="placeholder")[0], _result_of(score_mod)
    dtype = node.meta["val"].dtype
    while node is not result:
        if len(node.users) != 1:
            return False
        (user,) = node.users
        is_sum = user.target is aten.add.Tensor and not user.kwargs
        is_first = user.target in (aten.add.Tensor, aten.sub.Tensor) and user.args[0] is node
        if not (is_sum or is_first) or user.args.count(node) > 1:
            return False
        node = user
    return bool(result.meta["val"].dtype == dtype)


def bias_and_mask(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_operands: Sequence[Any] = (),
    mask_operands: Sequence[Any] = (),
) -> tuple[Tensor | None, Tensor | None]:
    """For a `score_mod` that `only_adds`. Each is None if it would have no effect."""
    sizes = *query.shape[:3], key.shape[2]
    positions = [torch.arange(size, device=query.device) for size in sizes]

    def everywhere(function: Callable[..., Tensor], first: Any, operands: Sequence[Any]) -> Tensor:
        mapped = _vmap_for_bhqkv(function, (None,) * len(first), (None,) * len(operands))
        with TransformGetItemToIndex():
            result: Tensor = mapped(*first, *positions, *operands)
        # Undoes the broadcasts, so that a mask that all heads share is known to be one.
        for axis, stride in enumerate(result.stride()):
            result = result.narrow(axis, 0, 1) if type(stride) is int and stride == 0 else result
        return result

    bias = mask = None
    if _result_of(score_mod).op != "placeholder":
        zero = query.new_zeros((), dtype=torch.promote_types(query.dtype, torch.float32))
        bias = everywhere(score_mod, [zero], score_operands)
    if _result_of(block_mask[-1]).target is not aten.new_ones.default:
        mask = everywhere(block_mask[-1], [], mask_operands)
    return bias, mask


def spelled_out(dtype: torch.dtype, *arguments: Any) -> Any:
    """As eager computes it, with all scores in memory. Autocast may have chosen the `dtype`."""
    return math_attention(*(x.to(dtype) for x in arguments[:3]), *arguments[3:])


def _result_of(gm: fx.GraphModule) -> Any:
    result = gm.graph.output_node().args[0]
    return result[0] if isinstance(result, tuple | list) else result
