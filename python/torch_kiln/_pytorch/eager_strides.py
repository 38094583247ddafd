"""Corrects the strides of results that PyTorch 2.11 traces differently from eager.

This matters under `torch.compile`, where the code after a graph sees the strides of its outputs.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from .sizes import traced_value

# These are laid out as the sum of their operands is.
_POINTWISE = {"copysign", "div", "divide", "floordiv", "floor_divide", "xlogy", "special_xlogy"}
_POINTWISE |= {"special_xlog1py"}
# These have their channels last if their input has, and are contiguous otherwise.
_IMAGES = {"interpolate", "upsample", "upsample_nearest"}
_IMAGES_ON_CPU = {"pad", "max_unpool2d", "channel_shuffle", "batch_norm"}


def with_eager_strides(target: Any, operands: list[torch.Tensor], result: Any) -> Any:
    """Returns `result` of the function or method `target`, copied if eager's strides differ."""
    name = getattr(target, "__name__", str(target)).partition(".")[0]
    if not operands or not torch.is_tensor(result) or any(result is x for x in operands):
        return result
    if name in _POINTWISE:
        with disable_proxy_modes_tracing():
            order = _order_of(operands[0] + operands[-1])
        if order != _order_of(result):
            back = [order.index(axis) for axis in range(result.dim())]
            return result.permute(order).contiguous().permute(back)
    elif name in _IMAGES or (name in _IMAGES_ON_CPU and result.is_cpu):
        return result.contiguous(memory_format=suggest_memory_format(operands[0]))
    return result


def _order_of(x: torch.Tensor) -> list[int]:
    """Its axes in memory, outermost first."""
    return sorted(range(x.dim()), key=lambda axis: -traced_value(x.stride()[axis]))
