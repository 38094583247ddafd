"""Torch-TensorRT's calls for multi-GPU models. With Kiln they have nothing to do.

Collectives run inside engines, on the process group that the model itself names.
"""

from __future__ import annotations

import contextlib
from typing import Any

__all__ = ["distributed_context", "set_distributed_mode", "setup_nccl_for_torch_tensorrt"]


def distributed_context(group: Any, module: Any = None) -> contextlib.nullcontext[Any]:
    """Returns a context that yields `module`. `group` is not used."""
    return contextlib.nullcontext(module)


def set_distributed_mode(group: Any, module: Any) -> None:
    """Does nothing: engines find their process group by themselves."""
    return None


def setup_nccl_for_torch_tensorrt() -> None:
    """Does nothing: engines use PyTorch's NCCL communicators."""
    return None
