"""Numbers the values of a trace in progress, so that two calls in it can be compared."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .._graph.aliasing import bound_arguments, written_by
from .._graph.nodes import has_effect
from .._pytorch.internals import active_fake_mode, is_fake, memory_of, pytree, untraced

_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def layout_of(tensor: torch.Tensor) -> str:
    """The dtype, device and shape as text, since comparing symbolic sizes would add a guard."""
    return str((tensor.dtype, tensor.device, tuple(tensor.shape)))


class Trace:
    """The trace that this thread is making."""

    def __init__(self) -> None:
        self._tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        self._fake_mode: Any = active_fake_mode()
        self._fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.graph: fx.Graph = self._tracer.graph

    def node_of(self, tensor: torch.Tensor) -> fx.Node | None:
        slot = proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        return slot and slot.proxy.node  # type: ignore[return-value]

    def constant(self, node: fx.Node) -> Any:
        return getattr(self._tracer.root, str(node.target), None)

    def example(self, node: fx.Node) -> Any:
        node = _same_tensor(node)  # An op that returns a real tensor has an example of its own.
        return self.constant(node) if node.op == "get_attr" else node.meta.get("val")

    def memory(self, value: Any) -> int | None:
        """A key that is equal for a tensor, real or fake, and its views in the trace."""
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            return None
        if not is_fake(value):
            if id(value) not in self._fakes:
                converter = self._fake_mode.fake_tensor_converter
                self._fakes[id(value)] = value, converter.from_real_tensor(self._fake_mode, value)
            value = self._fakes[id(value)][1]
        return memory_of(value)

    def is_same(self, a: torch.Tensor, b: torch.Tensor) -> bool:
        """Whether both are the same view of one memory, as after `x.to(x.device)` or `x += 1`."""

        def view(x: torch.Tensor) -> Any:
            place = str((x.stride(), x.storage_offset()))
            return self.memory(x), layout_of(x), place, x.is_conj(), x.is_neg()

        return a is b or (a.layout == b.layout == torch.strided and view(a) == view(b))

    def is_given(self, x: torch.Tensor) -> bool:
        """Whether it is an input or one of the model's tensors, and not made by the call."""
        given = (self.example(node) for node in self.graph.find_nodes(op="placeholder"))
        return not is_fake(x) or any(torch.is_tensor(y) and self.is_same(x, y) for y in given)

    def has_views(self, x: torch.Tensor) -> bool:
        """Whether another tensor of the trace that is still alive shares its memory."""
        others = (y for y in self._tracer.tensor_tracker.keys() if y is not x)
        return self.memory(x) in map(self.memory, others)

    def rebind(self, x: torch.Tensor, y: torch.Tensor) -> None:
        """From now on `x` stands for `y`."""
        with untraced():
            x.data = y
        proxy_tensor.set_proxy_slot(x, self._tracer, proxy_tensor.get_proxy_slot(y, self._tracer))

    def memory_read(self) -> set[int | None]:
        sources = (source for node in self.graph.nodes for source in _sources(node))
        return {self.memory(self.example(source)) for source in sources}


class Values:
    """Value numbering: values that are computed in the same way get equal numbers, in any call.

    The call to examine began at node number `start`, and took `inputs`. A value gets a number
    unlike any of this call's if it came from an earlier call's inputs, random draws or writes to
    the model's tensors.
    """

    def __init__(self, trace: Trace, start: int, inputs: Sequence[Any]) -> None:
        self._trace = trace
        self._numbers: dict[fx.Node, int] = {}
        # By memory: the number of the last write. And the memory that differs from call to call.
        self._writes: dict[int | None, int] = {}
        self._varying: set[Any] = set()
        # Each call has its own symbols for sizes from data. These are named after their origins.
        self._symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        nodes = list(trace.graph.nodes)
        given = {trace.node_of(x): k for k, x in enumerate(inputs) if torch.is_tensor(x)}
        held = {self._memory(x) for x in nodes if x.op in ("placeholder", "get_attr")}
        written = {self._memory(target) for node in nodes for target in written_by(node)}
        self._state = state = held & written
        self._varying |= state | set(map(trace.memory, inputs)) - {None}
        self._writes = dict.fromkeys(state, hash("earlier"))
        for position, node in enumerate(nodes):
            if position == start:
                self._writes = {key: x for key, x in self._writes.items() if key not in state}
            if node in given:
                self._numbers[node] = hash(f"input {given[node]}")
            else:
                self._number(node, is_earlier=position < start)
        inputs_memory = set(map(trace.memory, inputs))
        # What the call leaves in its inputs and in the model's tensors.
        self.effects = (
            [self._writes.get(trace.memory(x)) for x in inputs],
            {key: x for key, x in self._writes.items() if key in state - inputs_memory},
        )

    def of(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return repr(value) if not hasattr(value, "__dict__") else self._of_object(value)
        node = self._trace.node_of(value)
        number = self._numbers.get(node) if node else _constant_number(value)
        return number, self._writes.get(self._trace.memory(value))

    def varies(self, value: Any) -> bool:
        """Whether its values depend on those of an input, on state or on random numbers."""
        if isinstance(value, _SYMBOLIC):
            return bool(free_unbacked_symbols(value))
        return self._trace.memory(value) in self._varying

    def _of_object(self, value: Any) -> Any:
        if isinstance(value, _SYMBOLIC):
            return "from data" if self.varies(value) else str(value)
        return type(value)

    def _layout(self, x: Any) -> str:
        sizes = [n if type(n) is int else n.node.expr.xreplace(self._symbols) for n in x.shape]
        return str((x.dtype, x.device, sizes))

    def _memory(self, node: fx.Node) -> int | None:
        return self._trace.memory(self._trace.example(node))

    def _number(self, node: fx.Node, is_earlier: bool) -> None:
        example, sources = self._trace.example(node), _sources(node)

        def operand(source: fx.Node) -> Any:
            if source not in sources:
                return self._layout(self._trace.example(source))
            return self._numbers[source], self._writes.get(self._memory(source))

        if isinstance(example, _SYMBOLIC) and not self.varies(example):
            self._numbers[node] = hash(str(example))
            return
        if node.op == "get_attr":
            is_state = (memory := self._memory(node)) in self._state
            self._numbers[node] = hash(memory) if is_state else _constant_number(example)
            return
        operands = fx.map_arg((node.args, node.kwargs), operand)
        dtype = getattr(example, "dtype", None)
        is_random = has_effect(node)
        number = hash(repr((str(node.target), operands, dtype, is_random and is_earlier)))
        self._numbers[node] = number
        for k, symbol in enumerate(_symbols_from_data(example)):
            self._symbols.setdefault(symbol, sympy.Symbol(f"{number}.{k}", **symbol.assumptions0))
        if is_random or any(
            x in self._varying or self._memory(x) in self._varying for x in sources
        ):
            results = [*pytree.tree_leaves(example), *map(self._trace.example, written_by(node))]
            self._varying |= {node, *map(self._trace.memory, results)} - {None}
        for target in written_by(node):
            self._writes[self._memory(target)] = number
        if self._is_identity(node):
            self._numbers[node] = self._numbers[node.args[0]]  # type: ignore[index]

    def _is_identity(self, node: fx.Node) -> bool:
        """Whether the node returns its first operand, as `x.add_(1)` and `x.to(x.dtype)` do."""
        if not node.args or not isinstance(first := node.args[0], fx.Node):
            return False
        a, b = self._trace.example(node), self._trace.example(first)
        return torch.is_tensor(a) and torch.is_tensor(b) and self._trace.is_same(a, b)


def _symbols_from_data(example: Any) -> list[sympy.Symbol]:
    leaves = pytree.tree_leaves(example)
    numbers = [n for x in leaves for n in (x.shape if torch.is_tensor(x) else [x])]
    return [s for n in numbers if isinstance(n, _SYMBOLIC) for s in free_unbacked_symbols(n)]


def _same_tensor(node: fx.Node) -> fx.Node:
    """Follows in-place ops such as `add_`, and a `to` that changes nothing, to their operand."""
    while torch.is_tensor(node.meta.get("val")) and node.args:
        if not (node.args[0] in written_by(node) or _converts_nothing(node)):
            break
        node = node.args[0]  # type: ignore[assignment]
    return node


def _converts_nothing(node: fx.Node) -> bool:
    if getattr(node.target, "overloadpacket", None) is not torch.ops.aten.to:
        return False
    given = {argument.name: x for argument, x in bound_arguments(node)}
    old, new = given["self"].meta.get("val"), node.meta["val"]
    is_alike = torch.is_tensor(old) and (old.dtype, old.device) == (new.dtype, new.device)
    return is_alike and not given.get("copy") and given.get("memory_format") is None


def _sources(node: fx.Node) -> list[fx.Node]:
    """The operands whose values count, and not only their shapes and types."""
    name = getattr(node.target, "__name__", "").removesuffix(".default")
    first = node.args[:1]
    if name.endswith("_as") or name == "to.other":
        return [x for x in first if isinstance(x, fx.Node)]
    if name.endswith("_like") or name.startswith(("new_", "_assert_tensor_metadata")):
        return [x for x in node.all_input_nodes if x not in first]
    return node.all_input_nodes


def _constant_number(value: Any) -> int:
    """Hashes a constant by its contents, since each call makes its own tensor for it."""
    if isinstance(value, fx.GraphModule):
        return hash(re.sub(r'"Runtime assertion failed .*"', "", value.code))  # These name symbols.
    if not isinstance(value, torch.Tensor):
        return hash(type(value))
    if type(value) is not torch.Tensor or value.is_meta or value.layout != torch.strided:
        return id(value)
    flat = value.detach().flatten()
    sample = flat[:: max(len(flat) // 1024, 1)].tolist()
    total = flat.sum().item() if flat.element_size() > 1 else flat.float().sum().item()
    return hash(repr((layout_of(value), sample, total)))
