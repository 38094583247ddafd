"""Keeps sizes symbolic through Python's `len`, `int`, `float`, `min` and `max`.

Python demands plain numbers of the first three, which would fix a size, and fails for a value from
data. So while a model is traced, its files get globals by those names that pass symbols on.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import SymBool, SymFloat, SymInt
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, uninteresting_files

from .._common.source_files import is_the_models

Namespace = dict[str, Any]
_SYMBOLS = SymInt, SymFloat, SymBool


def _len(x: Any, /) -> Any:
    return x.shape[0] if type(x) is FakeTensor and x.dim() else len(x)


def _extreme(name: str, of_symbols: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def extreme(*args: Any, **kwargs: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        are_floats = not kwargs and all(isinstance(x, float | SymFloat) for x in items)
        if are_floats and any(isinstance(x, SymFloat) for x in items):
            return functools.reduce(of_symbols, items)
        return getattr(builtins, name)(*args, **kwargs)  # Export has its own for ints.

    return extreme


class _Number(type):
    """The type of the stand-ins for `int` and `float`, which can be called and tested against."""

    plain: type
    symbolic: type

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is FakeTensor:
            x = x.item()
        if isinstance(x, SymBool):
            x = torch.sym_ite(x, 1, 0)
        if isinstance(x, _SYMBOLS):
            return torch.sym_int(x) if cls.plain is int else torch.sym_float(x)
        return cls.plain(*args, **kwargs) if x is None else cls.plain(x)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, cls.plain | cls.symbolic)


_FUNCTIONS = {
    "len": _len,
    "min": _extreme("min", torch.sym_min),
    "max": _extreme("max", torch.sym_max),
}
_TYPES = {
    "int": _Number("int", (), {"plain": int, "symbolic": SymInt}),
    "float": _Number("float", (), {"plain": float, "symbolic": SymFloat}),
}


@functools.cache
def _replaceable_types(source: str) -> frozenset[str]:
    """Those of `_TYPES` that the source only calls, tests against, and annotates with.

    A stand-in would not do in `type(x) is int` or `dtype=float`.
    """
    tree, harmless = ast.parse(source), set[ast.AST]()
    for node in ast.walk(tree):
        parts = [getattr(node, field, None) for field in ("annotation", "returns")]
        if isinstance(node, ast.Call):
            harmless.add(node.func)
            if getattr(node.func, "id", None) == "isinstance" and len(node.args) == 2:
                kinds = node.args[1]
                harmless.update(kinds.elts if isinstance(kinds, ast.Tuple) else [kinds])
        harmless.update(each for part in parts if part for each in ast.walk(part))
    others = {x.id for x in ast.walk(tree) if isinstance(x, ast.Name) and x not in harmless}
    return frozenset(_TYPES.keys() - others)


def _stand_ins_for(namespace: Namespace) -> Namespace:
    source = "".join(linecache.getlines(namespace.get("__file__") or "", namespace))
    found: Namespace = dict(_FUNCTIONS)
    with contextlib.suppress(SyntaxError):
        found |= {name: _TYPES[name] for name in (_replaceable_types(source) if source else ())}
    return {name: x for name, x in found.items() if name not in namespace}


class SymbolicBuiltins:
    """The stand-ins for the traces of one model. `again` is raised to ask for a new trace.

    Most models need none, so a file gets them once it is seen to make a plain number of a symbol.
    If a trace with them fails, say because the model hashes a size, the next has none.
    """

    def __init__(self, model: torch.nn.Module, again: type[BaseException]) -> None:
        self._model, self._again = model, again
        self._namespaces: dict[int, Namespace] = {}
        self._error: Exception | None = None

    @contextlib.contextmanager
    def standing_in(self, is_final: Callable[[Exception], bool]) -> Iterator[None]:
        """A context for one trace. An error that `is_final` would also come without stand-ins."""
        if self._error is not None:
            try:
                yield
            except GuardOnDataDependentSymNode:  # With stand-ins the trace came at least as far.
                raise self._error from None
            return
        added = [(each, _stand_ins_for(each)) for each in self._namespaces.values()]
        try:
            for namespace, stand_ins in added:
                namespace.update(stand_ins)
            with self._watching():
                yield
        except Exception as error:
            if not added or is_final(error):
                raise
            self._error = error
            raise self._again from None
        finally:
            for namespace, stand_ins in added:
                for name in stand_ins:
                    namespace.pop(name, None)

    def _watching(self) -> contextlib.AbstractContextManager[Any]:
        evaluate = SymNode.evaluate

        def watched(node: SymNode, *args: Any, **kwargs: Any) -> Any:
            expr = node.expr
            if not (node.is_bool() or expr.is_number):
                self._notice(("len", "int", "float"))
            elif expr.is_Relational and not (expr.lhs.is_integer and expr.rhs.is_integer):
                self._notice(("min", "max"))
            return evaluate(node, *args, **kwargs)

        uninteresting_files().add(__file__)  # So guards are attributed to our caller.
        return mock.patch.object(SymNode, "evaluate", watched)

    def _notice(self, suspects: tuple[str, ...]) -> None:
        frame: Any = sys._getframe()
        while frame and not is_the_models(frame.f_code.co_filename):
            if frame.f_code is torch.export.export.__code__:
                return
            frame = frame.f_back
        if frame is None or id(frame.f_globals) in self._namespaces:
            return
        if set(suspects).isdisjoint(frame.f_code.co_names) or torch.compiler.is_dynamo_compiling():
            return
        # The layers' files are likely to follow, and each would cost another trace.
        forwards = (getattr(x.forward, "__globals__", {}) for x in self._model.modules())
        own = (x for x in forwards if "__file__" in x and is_the_models(x["__file__"]))
        self._namespaces |= {id(each): each for each in (frame.f_globals, *own)}
        raise self._again
