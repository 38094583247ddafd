"""Keeps a model from taking another branch because its sizes are symbols and not ints."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch import SymInt
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_leaves

from .._common.source_files import is_installed, is_the_models
from .guards import TracingMode, bind


def _isinstance(value: Any, kinds: Any, /) -> bool:
    return isinstance(value, kinds) or (type(value) is SymInt and isinstance(0, kinds))


def _text_of(size: SymInt) -> str:
    """The text may become a key, so it fixes the size. Libraries format sizes only for messages."""
    path = sys._getframe(1).f_code.co_filename
    is_users = is_the_models(path) and not is_installed(path)
    return str(int(size)) if is_users and size.node.hint is not None else repr(size)


@contextlib.contextmanager
def sizes_as_ints(reachable: Iterable[Any]) -> Iterator[None]:
    """A context for a trace. It covers the files of the functions among `reachable`."""
    functions = (each for each in reachable if isinstance(each, types.FunctionType))
    tables = {
        id(each.__globals__): each.__globals__
        for each in functions
        if is_the_models(each.__code__.co_filename) and "isinstance" not in each.__globals__
    }
    try:
        for table in tables.values():
            table["isinstance"] = _isinstance
        with mock.patch.object(SymInt, "__str__", _text_of, create=True), _FixingSizesOfFailures():
            yield
    finally:
        for table in tables.values():
            table.pop("isinstance", None)


class _FixingSizesOfFailures(TracingMode):
    """A model may catch an op's error and go on. For other sizes that op might have succeeded."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            _fix_sizes(tree_leaves((args, kwargs)))
            _erase_failed_node()
            raise


def _fix_sizes(operands: Iterable[Any]) -> None:
    for operand in operands:
        for size in operand.shape if isinstance(operand, torch.Tensor) else [operand]:
            if isinstance(size, SymInt) and size.node.hint is not None:
                bind(size.node.shape_env, [sympy.Eq(size.node.expr, size.node.hint)])


def _erase_failed_node() -> None:
    if (mode := get_proxy_mode()) is not None:
        graph = mode.tracer.graph
        last = next(iter(reversed(graph.nodes)), None)
        if last and last.op == "call_function" and "val" not in last.meta and not last.users:
            graph.erase_node(last)
