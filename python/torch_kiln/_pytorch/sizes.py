"""Reads PyTorch's symbolic sizes without adding guards, and without importing sympy."""

from __future__ import annotations

import torch

Range = tuple[int, int | None, int]  # min, max, hint
# Stands for a size that depends on data, where only the order of strides matters.
UNKNOWN_SIZE = 16


def traced_value(size: int | torch.SymInt) -> int:
    """The value that `size` had when the graph was traced. Adds no guard."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    known = size.node.expr.xreplace(size.node.shape_env.backed_var_to_val)
    return int(known.xreplace(dict.fromkeys(known.free_symbols, UNKNOWN_SIZE)))


def is_static(size: int | torch.SymInt) -> bool:
    return isinstance(size, int) or bool(size.node.expr.is_number)
