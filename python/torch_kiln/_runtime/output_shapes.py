"""Describes an engine's outputs in JSON, as functions of the sizes of its inputs.

An output is null for an int, or [dtype, sizes, order of the axes in memory]. A size is an int,
["input", position, axis or null], ["data", name] if values decide it, or [function, sizes...].
"""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._pytorch.sizes import traced_value

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": torch.sym_min,
    "Max": torch.sym_max,
}


def describe_outputs(
    inputs: Sequence[Any], outputs: Sequence[Any], keeps_strides: bool
) -> list[Any]:
    known: dict[Any, list[Any]] = {}
    for position, example in enumerate(inputs):
        is_tensor = isinstance(example, torch.Tensor)
        for axis, size in enumerate(example.shape) if is_tensor else [(None, example)]:
            if isinstance(size, torch.SymInt):
                source = ["input", position, axis]
                known.setdefault(size.node.expr, source)
                offset, term = size.node.expr.as_coeff_Add()
                scale, symbol = term.as_coeff_Mul()
                known.setdefault(symbol, ["FloorDiv", ["Add", source, -int(offset)], int(scale)])

    def encode(expr: Any) -> Any:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr not in known and type(expr).__name__ in _FUNCTIONS:
            return [type(expr).__name__, *map(encode, expr.args)]
        return known.get(expr, ["data", str(expr)])

    def describe(example: torch.Tensor) -> list[Any]:
        sizes = [encode(n.node.expr if isinstance(n, torch.SymInt) else n) for n in example.shape]
        order = list(range(example.dim()))
        strides = list(map(traced_value, example.stride()))
        repeats = any(strides[k] == 0 and traced_value(example.shape[k]) > 1 for k in order)
        if keeps_strides and not repeats:
            order.sort(key=lambda axis: -strides[axis])
        return [str(example.dtype).removeprefix("torch."), sizes, order]

    return [describe(each) if isinstance(each, torch.Tensor) else None for each in outputs]


def common_outputs(
    described: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any]
) -> list[Any] | None:
    """Makes `described` hold for another program too, which has these example inputs and outputs.

    A size on which they differ counts as decided by data. If a rank differs, it gives None.
    """
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It imports sympy.

    def common(size: Any, example: Any, name: str) -> Any:
        with contextlib.suppress(LookupError):
            if statically_known_true(_decode(size, inputs, _undecided) == example):
                return size
        return ["data", name]

    result = copy.deepcopy(list(described))
    for k, (each, example) in enumerate(zip(result, outputs, strict=True)):
        if each and len(each[1]) != example.dim():
            return None
        for axis, size in enumerate(each[1] if each else ()):
            each[1][axis] = common(size, example.shape[axis], f"{k}.{axis}")
    return result


def _undecided(name: str) -> Any:
    raise LookupError(name)


def _decode(size: Any, inputs: Sequence[Any], from_data: Callable[[str], Any]) -> Any:
    if isinstance(size, int):
        return size
    kind, *operands = size
    if kind == "data":
        return from_data(*operands)
    if kind == "input":
        position, axis = operands
        return inputs[position] if axis is None else inputs[position].shape[axis]
    return functools.reduce(_FUNCTIONS[kind], (_decode(x, inputs, from_data) for x in operands))


def empty_outputs(
    described: Sequence[Any], inputs: Sequence[Any], device: torch.device
) -> list[torch.Tensor]:
    """Fake outputs for these fake inputs. An int is returned as a 0-d tensor on the CPU."""

    @functools.cache
    def from_data(_name: str) -> torch.SymInt:
        return torch.library.get_ctx().new_dynamic_size()

    def empty(dtype: str, sizes: list[Any], order: list[int]) -> torch.Tensor:
        shape = [_decode(size, inputs, from_data) for size in sizes]
        return torch.empty_permuted(shape, order, dtype=getattr(torch, dtype), device=device)

    return [
        empty(*each) if each else torch.empty((), dtype=torch.int64, device="cpu")
        for each in described
    ]
