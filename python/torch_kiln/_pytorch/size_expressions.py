"""PyTorch's functions of symbolic sizes: printed, evaluated and bounded."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

__all__ = ["FloorDiv"]


class _Printer(PythonPrinter):
    def __init__(self, names: Mapping[Any, str]) -> None:
        super().__init__()
        self._names = names

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:  # noqa: N802
        return self._names.get(symbol, str(symbol))

    def _print_Float(self, number: sympy.Float) -> str:  # noqa: N802
        return repr(float(number))


def as_python(expr: Any, names: Mapping[Any, str]) -> str:
    """The Python that computes `expr`, with its symbols under these names."""
    return str(_Printer(names).doprint(expr))


def as_function(expr: Any, symbols: Sequence[Any]) -> Callable[..., Any]:
    names = {symbol: f"n{k}" for k, symbol in enumerate(symbols)}
    code = f"lambda {', '.join(names.values())}: {as_python(expr, names)}"
    function: Callable[..., Any] = eval(code, {"math": math, "torch": torch})  # As Dynamo's guards.
    return function


def bounds_over(expr: Any, bounds: Mapping[Any, tuple[int, int]]) -> tuple[Any, Any]:
    found = bound_sympy(expr, {symbol: ValueRanges(*each) for symbol, each in bounds.items()})
    return found.lower, found.upper
