"""The helpers that Torch-TensorRT's users test with."""

from __future__ import annotations

import os
from typing import Any

import torch

from .._common.device import to_torch_device
from .._common.input import Input
from .._pytorch.internals import pytree

__all__ = [
    "ATOL",
    "COSINE_THRESHOLD",
    "RTOL",
    "cosine_similarity",
    "is_tegra_platform",
    "is_thor",
    "prepare_inputs",
    "to_torch_device",
]

COSINE_THRESHOLD = 0.99
RTOL = ATOL = 5e-3


def cosine_similarity(gt_tensor: torch.Tensor, pred_tensor: torch.Tensor) -> float:
    """Returns the cosine between two tensors as flat vectors. Two tensors of zeros give 1."""
    a, b = (x.detach().flatten().cpu().double() for x in (gt_tensor, pred_tensor))
    if not (a.any() and b.any()):
        return float(torch.equal(a, b))
    return float(a @ b / (a.norm() * b.norm()))


def prepare_inputs(inputs: Any, disable_memory_format_check: bool = False) -> Any:
    """Returns the same nested structure, with a fixed `Input` in the place of each tensor."""
    return pytree.tree_map_only(torch.Tensor, Input.from_tensor, inputs)


def is_tegra_platform() -> bool:
    """Returns whether this machine is a Jetson or another Tegra system."""
    return os.path.exists("/etc/nv_tegra_release")


def is_thor() -> bool:
    """Returns whether the current GPU is a Thor, of compute capability 11.0."""
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (11, 0)
