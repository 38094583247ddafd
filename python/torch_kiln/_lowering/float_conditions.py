"""Restates with integers a condition on sizes that Python decided with floats.

An engine chooses its program by such integer conditions. Any other is computed in the call.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import sympy

from .._pytorch.size_expressions import FloorDiv, as_function, bounds_over

Bounds = Mapping[Any, tuple[int, int]]

# A quotient of smaller integers is rounded too little to reach an integer or another such quotient.
_LARGEST_TERM = 2**25
_MOST_POINTS, _MOST_INTERVALS = 2**18, 32


def with_integers(condition: Any, bounds: Bounds) -> Any:
    """An equal condition without floats, or None. `bounds` has the range of each bounded symbol."""
    if not condition.free_symbols <= bounds.keys():
        return None
    try:
        return _exactly(condition, bounds)
    except _NotExact:
        return _by_table(condition, bounds)


class _NotExact(Exception):
    pass


def _exactly(expr: Any, bounds: Bounds) -> Any:
    kind = type(expr).__name__
    if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
        a, b = _quotient(expr.args[0], bounds)
        return FloorDiv(a + b - 1 if kind == "CeilToInt" else a, b)
    if expr.is_Relational and not all(side.is_integer for side in expr.args):
        (a, b), (c, d) = (_quotient(side, bounds) for side in expr.args)
        return expr.func(a * d, c * b)
    if isinstance(expr, sympy.Expr) and not expr.is_integer:
        raise _NotExact
    return expr.func(*(_exactly(each, bounds) for each in expr.args)) if expr.args else expr


def _quotient(expr: Any, bounds: Bounds) -> tuple[Any, Any]:
    """Two small integers, neither negative, of which `expr` is the correctly rounded quotient."""
    kind = type(expr).__name__
    if expr.is_Number:
        terms = [sympy.Integer(n) for n in Fraction(float(expr)).as_integer_ratio()]
    elif kind == "IntTrueDiv":
        terms = [_exactly(each, bounds) for each in expr.args]
    else:
        terms = [_exactly(expr.args[0] if kind == "ToFloat" else expr, bounds), sympy.S.One]
    for term in terms:
        low, high = bounds_over(term, bounds)
        if not 0 <= low <= high <= _LARGEST_TERM:
            raise _NotExact
    return terms[0], terms[1]


def _by_table(condition: Any, bounds: Bounds) -> Any:
    """Evaluates it for all sizes. For several symbols that helps only if it always holds."""
    symbols = list(condition.free_symbols)
    ranges = [range(bounds[each][0], bounds[each][1] + 1) for each in symbols]
    if math.prod(map(len, ranges)) > _MOST_POINTS:
        return None
    function = as_function(condition, symbols)

    def holds(sizes: tuple[int, ...]) -> bool:
        try:
            return bool(function(*sizes))
        except (ArithmeticError, ValueError):
            return False

    if len(symbols) > 1:
        return sympy.true if all(map(holds, itertools.product(*ranges))) else None
    runs = itertools.groupby(ranges[0], lambda size: holds((size,)))
    intervals = [list(sizes) for is_true, sizes in runs if is_true]
    if len(intervals) > _MOST_INTERVALS:
        return None
    return sympy.Or(*((symbols[0] >= x[0]) & (symbols[0] <= x[-1]) for x in intervals))
