"""Turns a flat ATen graph into Kiln's IR. The rules for each op are in src/aten.

The graph is in export's pre-dispatch dialect, functionalized or not. All its tensors are
placeholders, every node has `meta["val"]`, and it returns a flat tuple of tensors and numbers.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from .. import _core
from .._graph.nodes import describe_tensor
from .._pytorch.internals import disable_current_modes
from .._pytorch.sizes import Range, is_static
from .node_lowering import NodeLowering
from .sizes import Sizes


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A graph, and the positions of the placeholders that an engine takes, in its order."""

    graph: _core.Graph
    inputs: tuple[int, ...]
    weights: tuple[int, ...]


def number_holder(node: fx.Node) -> torch.Tensor | None:
    """For a float or a bool: an example of the 0-d tensor in which an engine returns it."""
    dtypes: dict[type, torch.dtype] = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}
    dtype = dtypes.get(type(node.meta.get("val")))
    return None if dtype is None else torch.empty((), dtype=dtype, device="meta")


def unsupported_nodes(gm: fx.GraphModule) -> dict[fx.Node, str]:
    """The nodes that `lower` would refuse, each with the reason."""
    lowering = _core.Lowering(tf32_matmul=False, tf32_conv=False)
    sizes = _sizes_of(gm, {})
    reasons = _lower_what_is_supported(gm, lowering, sizes, NodeLowering(lowering, sizes))
    # Only tensors and ints pass between segments, so PyTorch computes the other numbers it needs.
    for node in reversed(gm.graph.nodes):
        is_needed = any(user in reasons for user in node.users)
        if is_needed and node.op == "call_function" and number_holder(node) is not None:
            reasons.setdefault(node, "it gives a Python float or bool to an op in PyTorch")
    return reasons


def _assumptions(gm: fx.GraphModule, ranges: Mapping[str, Range]) -> _core.Lowering:
    """A lowering whose requirements include those of the ops that will run in PyTorch."""
    lowering = _core.Lowering(tf32_matmul=False, tf32_conv=False)
    sizes = _sizes_of(gm, ranges)
    for symbol, value in sizes.traced:
        lowering.trace_at(symbol, value)
    nodes = NodeLowering(lowering, sizes)
    nodes.note_reads(gm.graph)
    _lower_what_is_supported(gm, lowering, sizes, nodes)
    return lowering


def _sizes_of(gm: fx.GraphModule, ranges: Mapping[str, Range]) -> Sizes:
    return Sizes([node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")], ranges)


def _lower_what_is_supported(
    gm: fx.GraphModule, lowering: _core.Lowering, sizes: Sizes, nodes: NodeLowering
) -> dict[fx.Node, str]:
    """Lowers the nodes that it can. Returns the others, each with the reason."""
    reasons: dict[fx.Node, str] = {}
    values: dict[fx.Node, Any] = {}

    def stand_in(name: str, example: Any) -> Any:
        """What a later segment would be given, or the error that giving it would raise."""
        if isinstance(example, (list, tuple)):
            return [stand_in(f"{name}_{k}", item) for k, item in enumerate(example)]
        try:
            return _declare_input(lowering, sizes, name, example)
        except _core.Unsupported as error:
            return error

    for node in gm.graph.nodes:
        if node.op == "placeholder":
            values[node] = stand_in(node.name, node.meta.get("val"))
        elif node.op != "output":
            try:
                values[node] = nodes.lower_node(node, values)
            except (_core.Unsupported, _core.InternalError) as error:
                reasons[node] = str(error)
                values[node] = stand_in(node.name, node.meta.get("val"))
    return reasons


def lower(
    gm: fx.GraphModule,
    *,
    weights: Collection[str],
    names: Mapping[str, str],
    ranges: Mapping[str, Range] | None,
    tf32_matmul: bool,
    tf32_conv: bool,
    tf32_rnn: bool = False,
    max_depth: int | None = None,
    eager_strides: bool,
    weights_in_place: bool = False,
    checks_for: fx.GraphModule | None = None,
) -> Lowered:
    """Lowers the whole graph, or raises `_core.Unsupported`.

    Args:
        weights: The placeholders that are constant. One that the graph writes becomes an input.
        names: What to call placeholders in errors and in the engine's table of weights.
        ranges: (min, max or None, hint) by symbol name, in place of the shape environment's.
        max_depth: Products whose sums have more terms are not lowered to 16 bits.
        eager_strides: Whether outputs have their axes in eager's order, or are contiguous.
        weights_in_place: Whether weights come with their axes in the order that they have in the
            model, or are contiguous.
        checks_for: A graph with the same inputs, whose assumptions each call is to check too.
    """
    placeholders = gm.graph.find_nodes(op="placeholder")
    examples = [node.meta["val"] for node in placeholders]
    constant = [
        node.name in weights
        and isinstance(example, torch.Tensor)
        and all(map(is_static, example.shape))
        for node, example in zip(placeholders, examples, strict=True)
    ]
    while True:
        lowering = _core.Lowering(
            tf32_matmul=tf32_matmul,
            tf32_conv=tf32_conv,
            tf32_rnn=tf32_rnn,
            max_depth=max_depth,
            saturates_e4m3=_saturates_e4m3(),
        )
        sizes = Sizes(examples, ranges or {})
        nodes = NodeLowering(lowering, sizes)
        titles = [names.get(node.name, node.name) for node in placeholders]
        arguments = [
            lowering.weight(title, describe_tensor(example), weights_in_place)
            if is_weight
            else _declare_input(lowering, sizes, title, example)
            for title, example, is_weight in zip(titles, examples, constant, strict=True)
        ]
        for symbol, value in sizes.traced:
            lowering.trace_at(symbol, value)
        results = nodes.lower_graph(gm.graph, arguments)
        state = [k for k, value in enumerate(arguments) if constant[k] and value.is_written]
        if not state:
            break
        for k in state:
            constant[k] = False

    for guard in sizes.guards(of_rules=nodes.has_decomposed):
        nodes.assume(guard)
    if checks_for is not None and sizes.traced:
        lowering.adopt_assumptions(_assumptions(checks_for, ranges or {}))
    for result, node in zip(results, gm.graph.output_node().args[0], strict=True):  # type: ignore[arg-type]
        if isinstance(node, fx.Node) and (holder := number_holder(node)) is not None:
            result = lowering.call("scalar_tensor", ["s"], [result], (), [describe_tensor(holder)])
        lowering.output(result, eager_strides)
    return Lowered(
        lowering.finish(),
        inputs=tuple(k for k, is_weight in enumerate(constant) if not is_weight),
        weights=tuple(k for k, is_weight in enumerate(constant) if is_weight),
    )


def _saturates_e4m3() -> bool:
    """PyTorch 2.11 casts what is out of range to NaN, and 2.16 to the end of the range."""
    with disable_current_modes():
        return torch.tensor(1000.0, device="cpu").to(torch.float8_e4m3fn).item() == 448


def _declare_input(lowering: _core.Lowering, sizes: Sizes, name: str, example: Any) -> Any:
    if isinstance(example, torch.Tensor):
        meta = describe_tensor(example)
        shape = [sizes.of_input(n, f"{name}.shape[{k}]") for k, n in enumerate(example.shape)]
        return lowering.input(name, meta, shape)
    if isinstance(example, (int, torch.SymInt)) and not isinstance(example, bool):
        return lowering.size_input(name, sizes.of_input(example, name))
    raise _core.Unsupported(f"'{name}' is a {type(example).__name__}, not a tensor or an int")
