"""Traces a block of TorchScript as a pure function of the values that it takes from outside."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..._core import Unsupported
from ..._graph.aliasing import Aliasing
from ..._pytorch.export_internals import int_oo
from ..._pytorch.internals import detect_fake_mode, memory_of
from .values import SYMBOLIC, Instance, Number, Rows


def rebuilt(value: Any, change: Callable[[Any], Any], copies: dict[int, Any]) -> Any:
    """A copy with each leaf changed. `copies` gains each mutable container's copy, by its id."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Number):
        return Number(change(value.value), value.dtype)
    if isinstance(value, Rows):
        return Rows(change(value.tensor))
    if isinstance(value, tuple):
        items = [rebuilt(item, change, copies) for item in value]
        return getattr(type(value), "_make", tuple)(items)
    if not isinstance(value, list | dict):
        return change(value)
    made = copies[id(value)] = copy.copy(value)
    for key in value if isinstance(value, dict) else range(len(value)):
        made[key] = rebuilt(value[key], change, copies)
    return made


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    rebuilt(value, found.append, {})
    return found


def outline(value: Any) -> str:
    """Equal for values that differ only in their leaves."""
    return repr(rebuilt(value, lambda _: None, {}))


def containers(value: Any) -> Iterator[list[Any] | dict[Any, Any] | Instance]:
    if isinstance(value, list | dict):
        yield value
    if isinstance(value, list | dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from containers(item)


def as_tensor(number: Any, device: torch.device) -> Tensor:
    if isinstance(number, bool | torch.SymBool):
        return torch.full((), torch.sym_ite(number, 1, 0), dtype=torch.int64, device=device) == 1
    dtype = torch.float64 if isinstance(number, float | torch.SymFloat) else torch.int64
    return torch.full((), number, dtype=dtype, device=device)


@dataclasses.dataclass
class Traced:
    graph: fx.GraphModule
    # What stood for the operands, and the positions of those that the block wrote to.
    operands: Sequence[Any]
    written: set[int]
    result: Any
    _outer_sizes: dict[Any, Any]

    def outer_size(self, size: Any) -> Any:
        """The size as the code around the block knows it, or None if the block decides it."""
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        return self._outer_sizes.get(size.node.expr) if free_unbacked_symbols(size) else size

    def operand_behind(self, value: Any) -> int | None:
        """The position of the operand that `value` is, or is a view of."""
        for position, operand in enumerate(self.operands):
            is_view = torch.is_tensor(value) and torch.is_tensor(operand)
            if operand is value or (is_view and memory_of(operand) == memory_of(value)):
                return position
        return None


class Closure:
    """Outside values, with their tensors and symbolic numbers as the operands of a subgraph."""

    def __init__(self, values: Any, device: torch.device) -> None:
        self._values = values
        taken = {id(x): x for x in leaves(values) if isinstance(x, (Tensor, *SYMBOLIC))}
        self.sources: list[Any] = list(taken.values())
        self.operands: list[Any] = [
            x if isinstance(x, Tensor | torch.SymInt) else as_tensor(x, device)
            for x in self.sources
        ]

    def inside(self, operands: Sequence[Any]) -> Any:
        """The values, made of the operands that a subgraph was given."""
        made = {
            id(source): given if isinstance(source, Tensor | torch.SymInt) else given.item()
            for source, given in zip(self.sources, operands, strict=True)
        }
        return rebuilt(self._values, lambda leaf: made.get(id(leaf), leaf), {})


def trace(function: Callable[..., tuple[Any, Any]], operands: Sequence[Any]) -> Traced:
    """`function` returns the outputs of the subgraph, and anything else for `Traced.result`.

    Sizes that depend on data get new symbols inside, so that what a block learns of them (that one
    is 0, say) is not taken to hold outside it.
    """
    env = _shape_env()
    fresh: dict[Any, tuple[Any, Any]] = {}

    def inner_size(size: Any) -> Any:
        if isinstance(size, int) or not free_unbacked_symbols(size):
            return size
        if size.node.expr not in fresh:
            bounds = env.bound_sympy(size.node.expr)
            fresh[size.node.expr] = _new_size(bounds.lower, bounds.upper), size
        return fresh[size.node.expr][0]

    def stand_in(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return inner_size(x) + 0
        if not free_unbacked_symbols((x.shape, x.stride())):
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
        return torch.empty(list(map(inner_size, x.shape)), dtype=x.dtype, device=x.device)

    seen: list[Any] = []

    def run(*given: Any) -> Any:
        outputs, result = function(*given)
        seen.extend((given, result))
        return outputs

    with proxy_tensor.disable_proxy_modes_tracing(), _leaving_no_symbols(env):
        with env.ignore_fresh_unbacked_symbols():
            examples = list(map(stand_in, operands))
        graph = proxy_tensor.make_fx(run, pre_dispatch=True)(*examples)
    aliasing = Aliasing(graph.graph)
    inputs = graph.graph.find_nodes(op="placeholder")
    written = {position for position, node in enumerate(inputs) if aliasing.is_written(node)}
    storages = [memory_of(x) for x in operands if isinstance(x, Tensor)]
    if any(storages.count(memory_of(operands[position])) > 1 for position in written):
        raise Unsupported("writes to one of two tensors that share memory")
    sizes = {inner.node.expr: outer for inner, outer in fresh.values()}
    return Traced(graph, seen[0], written, seen[1], sizes)


def emit(op: Any, args: tuple[Any, ...], results: Sequence[Any]) -> list[Any]:
    """Adds a call of a higher-order op to the graph that is being traced.

    A result is described by None for an int, or by (dtype, device, sizes) with None for each size
    that the op decides.
    """
    mode: Any = proxy_tensor.get_proxy_mode()

    def operand(value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            mode.tracer.root.register_module(mode.tracer.get_fresh_qualname("block_"), value)
        return mode.tracer.unwrap_proxy(value)

    def example(dtype: torch.dtype, device: torch.device, sizes: Sequence[Any]) -> Tensor:
        shape = [_new_size(0, int_oo) if size is None else size for size in sizes]
        return torch.empty(shape, dtype=dtype, device=device)

    call = mode.tracer.create_proxy("call_function", op, fx.node.map_aggregate(args, operand), {})
    with proxy_tensor.disable_proxy_modes_tracing():
        made = tuple(example(*each) if each else _new_size(-int_oo, int_oo) for each in results)
    return list(proxy_tensor.track_tensor_tree(made, call, constant=None, tracer=mode.tracer))


def _shape_env() -> Any:
    mode: Any = detect_fake_mode()
    return mode.shape_env


def _new_size(low: Any, high: Any) -> Any:
    size = _shape_env().create_unbacked_symint()
    _shape_env().constrain_symbol_range(size.node.expr, low, high)
    return size


@contextlib.contextmanager
def _leaving_no_symbols(env: Any) -> Iterator[None]:
    """A trace that fails halfway may have made symbols that no node binds."""
    try:
        yield
    finally:
        env.pending_fresh_unbacked_symbols.clear()
