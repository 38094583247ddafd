"""Copies traced graphs into one flat graph, applying the user's passes and converters."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._common.settings import CompilationSettings
from .._graph.aliasing import bound_arguments
from .._graph.capture import graph_module
from .._graph.nodes import origin_meta
from .._pytorch.internals import (
    DispatchKey,
    HigherOrderOperator,
    OpOverload,
    enter_autocast,
    exit_autocast,
    set_grad_enabled,
)
from .._pytorch.meta_fixes import correct_examples, drop_offset_checks
from .buffer_assignments import keep_replaced_values
from .extensions import replacement, run_passes

aten = torch.ops.aten

# Wrappers that only switch a mode, with the position of their body among the arguments.
_WRAPPERS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}
# What these did is already in the dtypes of the graph, or means nothing without gradients.
_MODE_SWITCHES = {
    set_grad_enabled,
    enter_autocast,
    exit_autocast,
    aten._assert_tensor_metadata.default,
}


def uses_vmap(gm: fx.GraphModule) -> bool:
    """Whether the graph has batched tensors, which only tracing below the dispatcher resolves."""
    return any("_add_batch_dim" in str(node.target) for node in gm.graph.nodes)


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
        node.meta = origin_meta(like) | {"val": example}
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
        if isinstance(node.target, HigherOrderOperator):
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
                part.meta |= origin_meta(node)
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
    """Whether the node is `torch._int_mm`, which tracing records as `out_dtype(mm, int32, ...)`."""
    if node.target.name() != "out_dtype" or node.args[:2] != (aten.mm.default, torch.int32):  # type: ignore[union-attr]
        return False
    return all(source.meta["val"].dtype == torch.int8 for source in node.all_input_nodes)


def _cast_by_autocast(node: fx.Node) -> list[fx.Node]:
    """The operands that autocast converted to the result's dtype, without leaving a node."""
    result, op = node.meta.get("val"), node.target
    if not (isinstance(op, OpOverload) and _is_float(result)):
        return []
    assert isinstance(result, torch.Tensor)
    operands = [
        source
        for source in node.all_input_nodes
        if _is_float(example := source.meta.get("val")) and example.dtype != result.dtype  # type: ignore[union-attr]
    ]
    key = "AutocastCUDA" if result.is_cuda else "AutocastCPU"
    if not operands or not op.has_kernel_for_dispatch_key(getattr(DispatchKey, key)):
        return []
    given = {argument.name: value for argument, value in bound_arguments(node)}
    if given.get("dtype") is not None:
        return []
    # Attention takes a float32 mask with operands of any dtype.
    return [source for source in operands if source is not given.get("attn_mask")]


def _is_float(value: Any) -> bool:
    kinds = (torch.float16, torch.bfloat16, torch.float32)
    return isinstance(value, torch.Tensor) and value.dtype in kinds
