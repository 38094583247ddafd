"""Carries PyTorch's symbolic sizes, and what it assumed of them, over to Kiln's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch

from .. import _core
from .._pytorch.guards import describe_guard, guards_of
from .._pytorch.sizes import UNKNOWN_SIZE, Range, is_static, traced_value
from .float_conditions import with_integers


def _fold(combine: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(combine, operands)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": _fold(operator.add),
    "Mul": _fold(operator.mul),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Min": _fold(lambda a, b: a.min(b)),
    "Max": _fold(lambda a, b: a.max(b)),
}
# A condition becomes a margin, which is at least 0 just where it holds.
_MARGINS: dict[str, Callable[..., Any]] = {
    "LessThan": lambda a, b: b - a,
    "StrictLessThan": lambda a, b: b - a - _core.Size(1),
    "GreaterThan": lambda a, b: a - b,
    "StrictGreaterThan": lambda a, b: a - b - _core.Size(1),
    "Equality": lambda a, b: (a - b).min(b - a),
    "Unequality": lambda a, b: (a - b).max(b - a) - _core.Size(1),
    "And": _ARITHMETIC["Min"],
    "Or": _ARITHMETIC["Max"],
    "Not": lambda a: _core.Size(-1) - a,
}


def bounds_of(size: torch.SymInt) -> tuple[int | None, int | None]:
    """The least and the largest value that tracing allows. None means no bound."""
    env, expr = size.node.shape_env, size.node.expr
    if expr.free_symbols & env.backed_var_to_val.keys():
        return 0 if expr.is_Symbol else None, None  # Tracing takes an input's size to be 2 or more.
    bounds = env.bound_sympy(expr)
    low, high = (int(v) if _is_finite(v) else None for v in (bounds.lower, bounds.upper))
    return low, high


class Sizes:
    """Kiln's symbols for the sizes of one graph's placeholders."""

    def __init__(self, examples: Iterable[Any], ranges: Mapping[str, Range]) -> None:
        self._ranges = ranges
        self._known: dict[sympy.Basic, _core.Size] = {}
        self._bounds: dict[sympy.Basic, tuple[int, int]] = {}
        self._names: dict[sympy.Basic, str] = {}
        self._shape_env: Any = None
        self.traced: list[tuple[_core.Size, int]] = []

        sizes = [
            size
            for example in examples
            for size in (example.shape if isinstance(example, torch.Tensor) else (example,))
            if isinstance(size, torch.SymInt) and not is_static(size)
        ]
        # A call can solve a * s + b for s. Any other size of an input is a symbol of its own,
        # unless it follows from those.
        for size in sizes:
            self._shape_env = size.node.shape_env
            term = size.node.expr.as_coeff_Add()[1].as_coeff_Mul()[1]
            if term.is_Symbol and term not in self._known:
                self._add_symbol(term, self._shape_env.backed_var_to_val.get(term))

    def of_input(self, size: int | torch.SymInt, name: str) -> _core.Size:
        """`name` is how messages call the size."""
        if is_static(size):
            return _core.Size(traced_value(size))
        assert isinstance(size, torch.SymInt)
        self._shape_env = size.node.shape_env
        self._names.setdefault(size.node.expr, name)
        try:
            return self.convert(size.node.expr)
        except _core.Unsupported:
            return self._add_symbol(size.node.expr, size.node.hint)

    def convert(self, expr: sympy.Basic) -> _core.Size:
        """An integer expression over the known symbols, or the margin of a condition on them."""
        if expr.is_Integer:
            return _core.Size(int(expr))
        if expr in self._known:
            return self._known[expr]
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return functools.reduce(operator.mul, [self.convert(expr.base)] * int(expr.exp))
        kind = type(expr).__name__
        combine = _ARITHMETIC.get(kind) or _MARGINS.get(kind)
        if combine is None:
            raise _core.Unsupported(f"the size {expr} does not follow from the inputs' sizes")
        result: _core.Size = combine(*map(self.convert, expr.args))
        return result

    def guards(self, of_rules: bool) -> Iterable[sympy.Basic]:
        """The guards on the symbols. `of_rules` includes those of PyTorch's shape rules."""
        return guards_of(self._shape_env, of_rules) if self._shape_env else ()

    def convert_condition(self, condition: sympy.Basic) -> _core.Size:
        """As `convert`, also for most conditions that go through floats."""
        try:
            return self.convert(condition)
        except _core.Unsupported:
            if (restated := with_integers(condition, self._bounds)) is None:
                raise
        if restated in (sympy.true, sympy.false):
            return _core.Size(0 if restated else -1)
        return self.convert(restated)

    def describe(self, guard: sympy.Basic) -> str:
        return describe_guard(self._shape_env, guard, self._names)

    def fixing(self, guard: sympy.Basic) -> sympy.Basic | None:
        """The condition that `guard`'s symbols keep their traced values, if all are known here."""
        values = self._shape_env.backed_var_to_val
        if not guard.free_symbols <= self._known.keys() & values.keys():
            return None
        return sympy.And(*(sympy.Eq(symbol, values[symbol]) for symbol in guard.free_symbols))

    def _add_symbol(self, expr: sympy.Basic, traced: Any) -> _core.Size:
        name = expr.name if expr.is_Symbol else f"d{len(self._known)}"
        low, high, hint = self._ranges.get(name) or self._range_of(expr, traced)
        symbol = self._known[expr] = _core.Size.symbol(name, low, high, hint)
        if traced is not None and expr.is_Symbol and low is not None and high is not None:
            self._bounds[expr] = low, high
        if traced is not None:
            self.traced.append((symbol, int(traced)))
        return symbol

    def _range_of(self, expr: sympy.Basic, traced: Any) -> tuple[int | None, int | None, int]:
        bounds = self._shape_env.bound_sympy(expr)
        low, high = (int(v) if _is_finite(v) else None for v in (bounds.lower, bounds.upper))
        hint = UNKNOWN_SIZE if traced is None else int(traced)
        if traced is None and low == 2:
            low = 0  # Older shape rules take a size that depends on data to be at least 2.
        if traced is not None and low is not None and low > 0:
            # PyTorch takes every size to be at least 2, although the graph holds at 1.
            env = self._shape_env
            ones = {s: 1 for s in expr.free_symbols if env.var_to_range[s].lower == 2}
            low = min(low, _lower_bound(env, expr.xreplace(ones), low))
        hint = hint if low is None else max(hint, low)
        return low, high, hint if high is None else min(hint, high)


def _lower_bound(shape_env: Any, expr: Any, otherwise: int) -> int:
    bound = shape_env.bound_sympy(sympy.sympify(expr)).lower
    return max(int(bound), 0) if _is_finite(bound) else otherwise


def _is_finite(bound: Any) -> bool:
    return isinstance(bound, sympy.Integer) and abs(int(bound)) < 2**47
