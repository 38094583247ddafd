"""Two corrections of how PyTorch computes with symbolic sizes. They last for the whole process."""

from __future__ import annotations

import importlib
import operator
from typing import Any

import torch


def _rounded(size: Any, ndigits: int | None = None) -> Any:
    if ndigits is None or ndigits >= 0:
        return size
    step = 10**-ndigits
    # A tie goes to the even multiple.
    return (size + step // 2 - 1 + size // step % 2) // step * step


def correct_size_arithmetic() -> None:
    # PyTorch 2.11 traces `round(size, -1)` as the size itself.
    torch.SymInt.__round__ = _rounded  # type: ignore[method-assign, assignment]
    # PyTorch's own gives the same numbers, but ties an exported pool to sizes of one remainder.
    vars(importlib.import_module("torch._meta_registrations"))["div_rtn"] = operator.floordiv
