"""Spares a trace the algebra that PyTorch spends on views of symbolic sizes.

For a model that cuts images into windows, that is nearly all of the trace's time.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import _refs
from torch._prims_common import is_contiguous_or_false, make_contiguous_strides_for
from torch.utils._sympy import functions

_split_and_merge = _refs._reshape_view_helper_core_alg


def _view(x: torch.Tensor, shape: Any, allow_copy: bool) -> Any:
    """The caller has checked the number of elements."""
    is_symbolic = any(isinstance(size, torch.SymInt) for size in shape)
    if (
        is_symbolic
        and type(step := x.stride(-1)) is int
        and step == 1
        and is_contiguous_or_false(x)
    ):
        return torch.as_strided(x, shape, make_contiguous_strides_for(shape))
    return _split_and_merge(x, shape, allow_copy)


def _without_fractions(expr: Any) -> Any:
    """A floor division simplifies its operands, only to cancel their common factor."""
    parts = sympy.preorder_traversal(expr)
    divides = any((x.is_Pow and x.exp.is_negative) or (x.is_Rational and x.q != 1) for x in parts)
    return sympy.simplify(expr) if divides else expr


_SYMPY = types.SimpleNamespace(**vars(sympy) | {"simplify": _without_fractions})


@contextlib.contextmanager
def quick_views() -> Iterator[None]:
    with (
        mock.patch.object(_refs, "_reshape_view_helper_core_alg", _view),
        mock.patch.object(functions, "sympy", _SYMPY),
    ):
        yield
