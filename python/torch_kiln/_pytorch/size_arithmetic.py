"""PyTorch 2.11 traces `round(size, -1)` as the size itself."""

from __future__ import annotations

from typing import Any

import torch


def _rounded(size: Any, ndigits: int | None = None) -> Any:
    if ndigits is None or ndigits >= 0:
        return size
    step = 10**-ndigits
    # A tie goes to the even multiple.
    return (size + step // 2 - 1 + size // step % 2) // step * step


def correct_round() -> None:
    torch.SymInt.__round__ = _rounded  # type: ignore[method-assign, assignment]
