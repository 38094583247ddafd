"""Torch-TensorRT's calls that give engines a process group.

Collectives run inside engines, on the group that the model named, so there is nothing to bind.
"""

from __future__ import annotations

import contextlib
from typing import Any

__all__ = ["distributed_context", "set_distributed_mode", "setup_nccl_for_torch_tensorrt"]


def distributed_context(group: Any, module: Any = None) -> contextlib.nullcontext[Any]:
    return contextlib.nullcontext(module)


def set_distributed_mode(group: Any, module: Any) -> None:
    return None


def setup_nccl_for_torch_tensorrt() -> None:
    return None
