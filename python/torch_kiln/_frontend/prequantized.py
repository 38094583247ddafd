"""Brings the weights of models that other tools have quantized into forms that engines take."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx

from .._graph.capture import Capture
from .._graph.editor import Editor
from .._graph.nodes import calls_of, op_name
from .._pytorch.internals import is_traceable_wrapper_subclass
from .._runtime import quantize_ops as ops
from .sparse_matrices import entries_of, is_sparse_matrix

aten = torch.ops.aten


def with_plain_weights(capture: Capture) -> Capture:
    """A weight that wraps tensors, as torchao's do, becomes those: `fc.weight.qdata` and so on."""
    parts = _calls(capture, "export.access_subclass_inner_tensor.default")
    if not parts:
        return capture
    editor = Editor(capture)
    held = {node.name: (capture.names.get(node.name, node.name), x) for node, x in _owned(capture)}
    made: dict[str, fx.Node] = {}
    for node in parts:
        if (source := node.all_input_nodes[0].name) in held:
            outer, tensor = held[source]
            name, inner = held[node.name] = (
                f"{outer}.{node.args[1]}",
                getattr(tensor, str(node.args[1])),
            )
            made[name] = made.get(name) or editor.constant(name, inner)
            editor.replace(node, made[name])
    return editor.finish()


def _inner_tensors(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """An entry of a state dict, as the plain weights that a capture makes of it."""
    if is_sparse_matrix(value):
        yield from ((f"{name}.{part}", x) for part, x in entries_of(value).items())
        return
    if not is_traceable_wrapper_subclass(value):
        yield name, value
        return
    for part in value.__tensor_flatten__()[0]:
        yield from _inner_tensors(f"{name}.{part}", getattr(value, part))


def plain_weights(weights: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """Splits the subclasses and sparse matrices in a state dict into their `known` parts."""
    plain = {}
    for name, value in weights.items():
        parts = {key: x for key, x in _inner_tensors(name, value) if key in known}
        plain.update(parts or {name: value})
    return plain


def without_null_zero_points(capture: Capture) -> Capture:
    """Drops zero points that are all 0, as tensor cores need. Each load checks them again."""
    fixed = dict(_owned(capture))
    calls = _calls(capture, "quantized_decomposed.dequantize_per_channel.default")
    calls = [n for n in calls if n.args[2] in fixed and not fixed[n.args[2]].any()]  # type: ignore[index]
    if not calls:
        return capture
    editor = Editor(capture)
    for node in calls:
        scale, zero = (editor[each] for each in node.all_input_nodes[1:3])
        with editor.before(node):
            holds = editor.call(aten.all.default, editor.call(aten.eq.Scalar, zero, 0))
            checked = editor.call(ops.assuming, scale, holds, "zero points of 0")
        editor[node].update_arg(1, checked)
        editor[node].update_arg(2, None)
    return editor.finish()


def _calls(capture: Capture, op: str) -> list[fx.Node]:
    return [node for node in calls_of(capture.gm.graph) if op_name(node.target) == op]


def _owned(capture: Capture) -> Iterator[tuple[fx.Node, torch.Tensor]]:
    for node in capture.gm.graph.find_nodes(op="placeholder"):
        if node.name in capture.owned:
            yield node, capture.owned[node.name]
