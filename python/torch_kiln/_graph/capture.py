"""The form that every frontend brings a model into: one flat graph of ATen calls."""

from __future__ import annotations

import dataclasses
import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._common.settings import CompilationSettings
from .._frontend.buffer_assignments import keep_replaced_values
from .._frontend.extensions import replacement, run_passes
from .._lowering.sizes import Range
from .._pytorch.meta_fixes import correct_examples, drop_offset_checks
from .aliasing import bound_arguments

aten = torch.ops.aten

# Wrappers that only switch a mode, with the position of their body among the arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
# What these did is already in the dtypes of the graph, or means nothing without gradients.
_MODE_SWITCHES = {
    torch._C._set_grad_enabled,
    torch.amp.autocast_mode._enter_autocast,
    torch.amp.autocast_mode._exit_autocast,
    aten._assert_tensor_metadata.default,
}


@dataclasses.dataclass
class Capture:
    """A model as a graph whose tensors are all placeholders, and which returns a flat tuple."""

    gm: fx.GraphModule
    # What errors and engines call each placeholder.
    names: dict[str, str]
    # The placeholders that no call passes, with their tensors.
    owned: dict[str, torch.Tensor]
    # The placeholders that each call passes, but that seldom change.
    borrowed: frozenset[str] = frozenset()
    ranges: dict[str, Range] | None = None
    # Further sizes to tune for, each by the names of symbols.
    profiles: Sequence[Mapping[str, int]] = ()
    # Whether this is one of Dynamo's graphs. The code around it has checked the inputs, and relies
    # on the strides of the outputs.
    is_fragment: bool = False

    @property
    def inputs(self) -> list[fx.Node]:
        """The placeholders that each call passes."""
        nodes = self.gm.graph.find_nodes(op="placeholder")
        return [node for node in nodes if node.name not in self.owned]

    @property
    def device(self) -> torch.device:
        """Where the model ran when it was traced."""
        devices = (device_of(node) for node in self.gm.graph.nodes)
        return next((each for each in devices if each and each.type != "cpu"), torch.device("cpu"))

    def fingerprint(self) -> str:
        """Equal for two captures that apply the same ops in the same way."""
        return _fingerprint(self.gm)

    def identity(self) -> str:
        """Equal for two captures that also give each weight, by its name, the same role."""
        names = [self.names.get(key, key) for key in self.owned]
        order = sorted(range(len(names)), key=names.__getitem__)
        return self.fingerprint() + hashlib.sha256(repr(order).encode()).hexdigest()[:16]


def _fingerprint(gm: fx.GraphModule) -> str:
    index = {node: f"%{k}" for k, node in enumerate(gm.graph.nodes)}
    lines: list[Any] = [
        (getattr(n.target, "__name__", n.op), fx.map_arg((n.args, n.kwargs), index.__getitem__))
        for n in index
    ]
    for node in gm.graph.find_nodes(op="get_attr"):
        value = operator.attrgetter(node.target)(gm)
        if isinstance(value, fx.GraphModule):  # The body of a branch or of a loop.
            lines.append(_fingerprint(value))
        elif isinstance(value, torch.Tensor):
            lines.append(value.tolist())
    return hashlib.sha256(repr(lines).encode()).hexdigest()


def uses_vmap(gm: fx.GraphModule) -> bool:
    """Its calls then work on batched tensors, which only tracing below the dispatcher resolves."""
    return any("_add_batch_dim" in str(node.target) for node in gm.graph.nodes)


def device_of(node: fx.Node) -> torch.device | None:
    value = node.meta.get("val")
    return value.device if isinstance(value, torch.Tensor) else None


class Flattener:
    """Copies a traced graph, without its mode switches and with autocast's casts spelled out."""

    def __init__(self, settings: CompilationSettings) -> None:
        self.graph = fx.Graph()
        self._settings = settings
        self._replacing: list[fx.Node] = []
        self.owned: dict[str, torch.Tensor] = {}
        self._bodies: dict[str, fx.GraphModule] = {}

    def placeholder(self, name: str, example: Any) -> fx.Node:
        last = self.graph.find_nodes(op="placeholder")[-1:]
        with self.graph.inserting_after(*last) if last else self.graph.inserting_before():
            node = self.graph.placeholder(name)
        node.target = node.name
        node.meta["val"] = example
        return node

    def call(self, op: Any, args: tuple[Any, ...], example: Any, like: fx.Node) -> fx.Node:
        """Adds a call that is attributed to the same line of the model as `like`."""
        node = self.graph.call_function(op, args)
        node.meta = _origin_of(like) | {"val": example}
        return node

    def add(self, gm: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        """Adds the nodes of `gm` as the user's passes leave it, and returns its results."""
        return self._inline(run_passes(gm, self._settings), arguments)

    def _inline(self, gm: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = dict(
            zip(gm.graph.find_nodes(op="placeholder"), arguments, strict=True)
        )
        for node in gm.graph.nodes:
            if node.op == "get_attr":
                values[node] = self._attribute(node, operator.attrgetter(node.target)(gm))
            elif node.op == "call_function" and node.target not in _MODE_SWITCHES:
                values[node] = self._copy(node, values)
            elif node.op in ("call_module", "call_method"):
                raise NotImplementedError(f"the graph calls '{node.target}', which is no ATen op")
        return fx.map_arg(gm.graph.output_node().args[0], values.__getitem__)

    def finish(self, results: Sequence[Any]) -> fx.GraphModule:
        self.graph.output(tuple(results))
        correct_examples(self.graph)
        drop_offset_checks(self.graph)
        keep_replaced_values(self.graph)
        return graph_module(self._bodies, self.graph)

    def _attribute(self, node: fx.Node, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        placeholder = self.placeholder(node.name, node.meta["val"])
        self.owned[placeholder.name] = value
        return placeholder

    def _copy(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        args: Any = fx.map_arg(node.args, values.__getitem__)
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            if _is_int_mm(node):
                return self.call(aten._int_mm.default, args[2:], node.meta["val"], node)
            body = _WRAPPERS.get(node.target.name())
            if body is not None:
                return self._inline(args[body], args[body + 1 :])
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]

        is_nested = any(node.target is outer.target for outer in self._replacing)
        if not is_nested and (parts := replacement(node, self._settings)):
            for part in parts.graph.nodes:
                part.meta |= _origin_of(node)
            self._replacing.append(node)
            result = self._inline(parts, [values[source] for source in node.all_input_nodes])
            self._replacing.pop()
            return result

        def operand(source: fx.Node) -> Any:
            value = values[source]
            if source.op != "get_attr" or isinstance(value, fx.Node):
                return value
            name = f"body_{len(self._bodies)}"
            self._bodies[name] = value
            return self.graph.create_node("get_attr", name)

        casts = {
            source: self._cast(values[source], node.meta["val"].dtype, node)
            for source in _cast_by_autocast(node)
        }
        return self.graph.node_copy(node, lambda source: casts.get(source) or operand(source))

    def _cast(self, source: fx.Node, dtype: torch.dtype, user: fx.Node) -> fx.Node:
        example = source.meta["val"]
        with example.fake_mode:
            return self.call(aten.to.dtype, (source, dtype), example.to(dtype), user)


def _is_int_mm(node: fx.Node) -> bool:
    """As tracing spells it."""
    if node.target.name() != "out_dtype" or node.args[:2] != (aten.mm.default, torch.int32):  # type: ignore[union-attr]
        return False
    return all(source.meta["val"].dtype == torch.int8 for source in node.all_input_nodes)


def _origin_of(node: fx.Node) -> dict[str, Any]:
    return {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}


def graph_module(root: Any, graph: fx.Graph) -> fx.GraphModule:
    """A module whose code is generated on its first call, which for most never comes."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(root, graph)


def _cast_by_autocast(node: fx.Node) -> list[fx.Node]:
    """The operands that autocast converted to the dtype of the result, leaving no other trace."""
    result, op = node.meta.get("val"), node.target
    if not (isinstance(op, torch._ops.OpOverload) and _is_float(result)):
        return []
    assert isinstance(result, torch.Tensor)
    operands = [
        source
        for source in node.all_input_nodes
        if _is_float(example := source.meta.get("val")) and example.dtype != result.dtype  # type: ignore[union-attr]
    ]
    key = "AutocastCUDA" if result.is_cuda else "AutocastCPU"
    if not operands or not op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
        return []
    given = {argument.name: value for argument, value in bound_arguments(node)}
    if given.get("dtype") is not None:
        return []
    # Attention takes a float32 mask with operands of any dtype.
    return [source for source in operands if source is not given.get("attn_mask")]


def _is_float(value: Any) -> bool:
    kinds = (torch.float16, torch.bfloat16, torch.float32)
    return isinstance(value, torch.Tensor) and value.dtype in kinds
