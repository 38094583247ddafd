"""PEFT's LoRA layers, as changes to the weights under them.

Engines are built for the base layers and given `W + scale * B A`. So loading, swapping, scaling or
removing an adapter, of any rank, is a refit.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_BASES = ("Linear", "Conv1D", "Conv1d", "Conv2d", "Conv3d")


def is_adapter(module: nn.Module) -> bool:
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and isinstance(module, tuners.BaseTunerLayer)


def is_foldable(layer: Any) -> bool:
    """Whether it is a plain LoRA layer, which computes what its base would with other weights."""
    if type(layer).__module__ != "peft.tuners.lora.layer" or type(layer).__name__ not in _BASES:
        return False
    base = layer.base_layer
    return (
        type(base).__name__ in _BASES
        and type(base.weight) is nn.Parameter
        and getattr(base, "groups", 1) == 1
        and getattr(base, "padding_mode", "zeros") == "zeros"
        and all(step == 1 for step in getattr(base, "dilation", ()))
        and not (layer.lora_variant or any(layer.lora_bias.values()))
        and not (layer.merged and layer.disable_adapters)  # Its next call unmerges.
        and not any(x.training and getattr(x, "p", 0) for x in layer.lora_dropout.values())
    )


def folded_weight(layer: Any, scale: float) -> torch.Tensor | None:
    """The base's weight with the active adapters in it, if there are any."""
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    if layer.merged or layer.disable_adapters or not active:
        return None
    weight: torch.Tensor = layer.base_layer.weight
    total = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
    for name in active:
        total.add_(layer.get_delta_weight(name), alpha=scale)
    return total.to(weight.dtype)


def scale_keyword(method: Callable[..., Any]) -> str | None:
    """The argument of a diffusers model whose entry "scale" scales its adapters for one call."""
    while inspect.isfunction(method) and hasattr(method, "__wrapped__"):
        if method.__code__.co_filename.endswith("peft_utils.py"):
            return inspect.getclosurevars(method).nonlocals.get("kwargs_name")
        method = method.__wrapped__
    return None
