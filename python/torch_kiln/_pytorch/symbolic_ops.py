"""Keeps sizes symbolic through the ops at which PyTorch's tracing would fix or bound them.

Kiln's rules take a size for any number, but some schemas do not: `avg_pool2d(x, x.shape[2:])` would
hold for one shape alone. Such a call is traced as a stand-in with a wider schema, then put back.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .guards import TracingMode
from .meta_fixes import UNIQUES, unique_results
from .sizes import traced_value
from .symbolic_op_rules import (
    NUMBERS,
    SHAPES,
    SHAPES_BY_OPERANDS,
    SPARSE_PRODUCTS,
    SPELLINGS,
    Arguments,
    clamped_bound,
)

aten = torch.ops.aten

# The modules of ATen's ops, in each way to call them. A method has none.
_HOMES = None, "torch", "torch._ops.aten", "torch._C._nn", "torch._C._fft", "torch._C._sparse"
# Python functions that end in an op that may need a stand-in.
_WRAPPERS = re.compile(r"(adaptive_)?(max|lp)_pool\dd(_with_indices)?|affine_grid|cdist")

_library = torch.library.Library("kiln_stand_in", "DEF")
_originals: dict[Any, OpOverload] = {}
_signature_of = functools.cache(inspect.signature)


def _as_traced(value: Any) -> Any:
    if isinstance(value, Tensor):
        layout = tree_map(traced_value, (tuple(value.shape), value.stride()))
        return torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
    return value.node.hint if isinstance(value, NUMBERS) else value


def _as_dense(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


@functools.cache
def _stand_in(op: OpOverload) -> OpOverload:
    name, overload = op.__name__.split(".")
    signature = str(op._schema).partition("(")[2]
    signature = re.sub(r"\bint\b(?=\S* \w)", "SymInt", signature)
    _library.define(f"{name}_{overload}({signature}")

    def results(*args: Any, **kwargs: Any) -> Any:
        if name in SPARSE_PRODUCTS:
            return op(*tree_map_only(Tensor, _as_dense, args), **kwargs)
        shape = (SHAPES | SHAPES_BY_OPERANDS)[name](_bound(op, args, kwargs) or {})
        examples = op(*tree_map(_as_traced, args), **tree_map(_as_traced, kwargs))

        def like(x: Tensor) -> Tensor:
            return torch.empty_permuted(shape, x.dim_order(), dtype=x.dtype, device=x.device)

        return tree_map_only(Tensor, like, examples)

    torch.library.register_fake(f"kiln_stand_in::{name}_{overload}", results, lib=_library)
    stand_in: OpOverload = getattr(torch.ops.kiln_stand_in, f"{name}_{overload}").default
    _originals[stand_in] = op
    return stand_in


def _bound(op: OpOverload, args: Sequence[Any], kwargs: Arguments) -> Arguments | None:
    """All of the op's arguments by name, or None if the call is not of this overload."""
    declared: Any = op._schema.arguments
    positional = [each.name for each in declared if not each.kwarg_only]
    given = dict(zip(positional, args, strict=False)) | kwargs
    given = {name: x for name, x in given.items() if x is not None}
    if len(args) > len(positional) or given.keys() - {each.name for each in declared}:
        return None
    for each in declared:
        if each.is_out or (each.name not in given and not each.has_default_value()):
            return None
        value = given.setdefault(each.name, each.default_value)
        if value is not None and isinstance(value, Tensor) != ("Tensor" in str(each.type)):
            return None
        if isinstance(each.type, torch.ListType):
            given[each.name] = (
                list(value) if isinstance(value, Sequence) else [value] * (each.N or 1)
            )
    return given


class _StandingIn(TracingMode):
    def __init__(self, set_data: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._set_data = set_data

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").partition(".")[0]
        if getattr(func, "__self__", None) is Tensor.data:  # Tracing would lose that it is a view.
            if name == "__get__":
                return args[0].detach()
            if name == "__set__":
                return self._set_data(*args)
        home = getattr(func, "__module__", None)
        if home in ("torch.functional", "torch.nn.functional") and _WRAPPERS.fullmatch(name):
            with self, _no_overrides():
                return func(*args, **kwargs)
        if home not in _HOMES:
            return func(*args, **kwargs)
        if name in SPELLINGS and _takes(SPELLINGS[name], args, kwargs):
            if (result := SPELLINGS[name](*args, **kwargs)) is not NotImplemented:
                return result
        elif (name in SHAPES or name in SHAPES_BY_OPERANDS) and (call := _call(name, args, kwargs)):
            return _stand_in(call[0])(**call[1])
        elif name in SPARSE_PRODUCTS and _is_sparse_by_symbolic(args) and "out" not in kwargs:
            return _stand_in(getattr(aten, SPARSE_PRODUCTS[name]).default)(*args, **kwargs)
        return func(*args, **kwargs)


def _is_sparse_by_symbolic(args: Sequence[Any]) -> bool:
    if any(isinstance(x, str) for x in args):  # A reduction other than the sum.
        return False
    tensors = [x for x in args if isinstance(x, Tensor)]
    dense = [x for x in tensors if x.layout == torch.strided]
    return len(dense) == len(tensors) - 1 and bool(free_symbols(dense))


def _takes(function: Callable[..., Any], args: Sequence[Any], kwargs: Arguments) -> bool:
    try:
        _signature_of(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


@contextlib.contextmanager
def _no_overrides() -> Iterator[None]:
    """Lets a Python function run its body under a mode, which then sees the ops that it calls."""
    checks: Any = dict.fromkeys(
        ["has_torch_function_unary", "has_torch_function_variadic"], lambda *_: False
    )
    with (
        mock.patch.multiple(torch.functional, **checks),
        mock.patch.multiple(torch.nn.functional, **checks),
    ):
        yield


def _call(name: str, args: Sequence[Any], kwargs: Arguments) -> tuple[OpOverload, Arguments] | None:
    """The op that a call means, and its arguments, if it needs a stand-in."""
    leaves = [x for x in tree_leaves((args, kwargs)) if isinstance(x, (Tensor, *NUMBERS))]
    devices = {x.device.type for x in leaves if isinstance(x, Tensor)}
    if free_unbacked_symbols(leaves) or any(map(torch.is_autocast_enabled, devices)):
        return None
    kwargs = {"self" if k == "input" else k: x for k, x in kwargs.items() if k != "requires_grad"}
    for op in (getattr(getattr(aten, name), each) for each in getattr(aten, name).overloads()):
        if (given := _bound(op, args, kwargs)) is not None:
            if name not in SHAPES_BY_OPERANDS and not given.get("ceil_mode"):
                leaves = [x for x in leaves if not isinstance(x, Tensor)]
            return (op, given) if free_symbols(leaves) else None
    return None


@contextlib.contextmanager
def keeping_sizes_symbolic(set_data: Callable[[Tensor, Tensor], None]) -> Iterator[None]:
    """A context for a trace. Call `replace_stand_ins` after it. `set_data` traces `x.data = y`."""

    def sliced(mode: Any, op: Any, x: Tensor, dim: int = 0, *rest: Any) -> Any:
        bounds = (clamped_bound(each, x.shape[dim]) for each in rest[:2])
        return originals[op](mode, op, x, dim, *bounds, *rest[2:])

    def corrected(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        return unique_results(originals[op](mode, op, *args, **kwargs), *args)

    rules = {aten.slice.Tensor: sliced, **dict.fromkeys(UNIQUES, corrected)}
    originals = {op: op_implementations_dict[op] for op in rules}
    op_implementations_dict.update(rules)
    try:
        with _StandingIn(set_data):
            yield
    finally:
        op_implementations_dict.update(originals)


def replace_stand_ins(gm: fx.GraphModule) -> None:
    for each in gm.modules():
        if isinstance(each, fx.GraphModule):
            for node in each.graph.nodes:
                node.target = _originals.get(node.target, node.target)
            each.recompile()
