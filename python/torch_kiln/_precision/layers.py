"""Finds the layers in a captured graph: matmuls and convolutions of an activation with a weight."""

from __future__ import annotations

import dataclasses
import fnmatch
import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import fx

from .._core import InputError
from .._graph.aliasing import Aliasing, bound_arguments
from .._graph.capture import UNMATCHED_IN_FRAGMENT, Capture
from .._graph.nodes import PATH, calls_of, module_paths
from .._pytorch.internals import memory_of
from ..logging import _warn_once

aten = torch.ops.aten

CONVOLUTIONS = aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution, aten._convolution
# The positions of the activation and the weight, and whether that has its outputs last.
_PRODUCTS = {
    **dict.fromkeys([aten.linear, *CONVOLUTIONS], (0, 1, False)),
    **dict.fromkeys([aten.mm, aten.matmul], (0, 1, True)),
    aten.addmm: (1, 2, True),
}
# These multiply groups of rows by a stack of matrices, as in a mixture of experts.
_GROUPED = ("aten._grouped_mm", "transformers.grouped_mm_fallback")
# And these may have such a stack, with a batch of rows for each of its matrices.
_BATCHED = {aten.bmm: (0, 1), aten.matmul: (0, 1), aten.baddbmm: (1, 2)}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclasses.dataclass(frozen=True)
class Layer:
    node: fx.Node
    x: fx.Node
    # From the weight's placeholder to the product's operand: transposes, casts and runs of outputs.
    path: tuple[fx.Node, ...]
    is_transposed: bool

    @property
    def weight(self) -> fx.Node:
        return self.path[0]

    @property
    def position(self) -> int:
        """The position of x among the op's arguments."""
        return _PRODUCTS[packet_of(self.node)][0]

    @property
    def is_stack(self) -> bool:
        """Whether the weight has a matrix for each group of rows. Its x is never quantized."""
        return _is_grouped(self.node) or _is_batched(self.node)

    @property
    def convolves(self) -> bool:
        return self.weight.meta["val"].dim() > 2 and not self.is_stack

    @property
    def channels(self) -> int:
        """The number of input channels that each output sums over."""
        return int(self.weight.meta["val"].shape[self.is_stack + (not self.is_transposed)])

    @property
    def axis(self) -> int:
        """The channel axis of x and of the result, counted from the end."""
        return 1 - int(self.weight.meta["val"].dim())

    @property
    def sees_one_pixel(self) -> bool:
        sizes = self.x.meta["val"].shape[self.axis + 1 :] if self.convolves else [0]
        return all(type(size) is int and size == 1 for size in sizes)

    @property
    def pads(self) -> bool:
        padding = _arguments(self.node).get("padding", 0)
        return any(padding) if isinstance(padding, list | tuple) else padding not in (0, "valid")


def follows_stem(layer: Layer) -> bool:
    """Whether x comes from the convolution of the input image, through only norms and pools."""
    node = layer.x
    while node.op == "call_function" and packet_of(node) not in _PRODUCTS and node.all_input_nodes:
        if any(n.op != "placeholder" for n in node.all_input_nodes[1:]):
            return False
        node = node.all_input_nodes[0]
    return packet_of(node) in CONVOLUTIONS and _is_picture(node.all_input_nodes[0].meta["val"])


def _is_picture(example: torch.Tensor) -> bool:
    return example.dim() >= 4 and isinstance(example.shape[1], int) and example.shape[1] <= 4


def packet_of(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def _is_grouped(node: fx.Node) -> bool:
    return str(packet_of(node)) in _GROUPED and _arguments(node).get("offs") is not None


def _is_batched(node: fx.Node) -> bool:
    positions = _BATCHED.get(packet_of(node), ())
    operands: list[Any] = [node.args[k] for k in positions if k < len(node.args)]
    return [each.meta["val"].dim() for each in operands] == [3, 3]


def _arguments(node: fx.Node) -> dict[str, Any]:
    return {argument.name: value for argument, value in bound_arguments(node)}


def find_layers(capture: Capture) -> list[Layer]:
    aliasing = Aliasing(capture.gm.graph)

    held = [n for n in capture.gm.graph.find_nodes(op="placeholder") if n.name in capture.owned]
    state = {memory_of(capture.owned[node.name]) for node in held if aliasing.is_written(node)}

    def is_weight(node: fx.Node) -> bool:
        value = node.meta.get("val")
        if node.name in capture.owned and memory_of(capture.owned[node.name]) in state:
            return False
        is_held = node.name in capture.owned or node.name in capture.borrowed
        if not is_held or aliasing.is_written(node) or not isinstance(value, torch.Tensor):
            return False
        is_fixed = all(isinstance(size, int) and size > 0 for size in value.shape)
        return is_fixed and value.dtype in _FLOATS and value.dim() >= 2

    layers = []
    for node in calls_of(capture.gm.graph):
        x, w, is_transposed = _PRODUCTS.get(packet_of(node), (0, None, False))
        rank = 2
        if _is_grouped(node):
            w, is_transposed, rank = 1, True, 3
        elif _is_batched(node):
            (x, w), is_transposed, rank = _BATCHED[packet_of(node)], True, 3
        if w is None or len(node.args) <= w or _arguments(node).get("transposed"):
            continue
        path: list[Any] = [node.args[w]]
        while (flips := _flips(path[0], int(is_transposed), rank)) is not None:
            path.insert(0, path[0].args[0])
            is_transposed ^= flips
        has_other_rank = packet_of(node) not in CONVOLUTIONS and path[-1].meta["val"].dim() != rank
        if is_weight(path[0]) and not has_other_rank:
            layers.append(Layer(node, node.args[x], tuple(path), is_transposed))  # type: ignore[arg-type]
    return layers


def _flips(node: fx.Node, output_axis: int, rank: int) -> bool | None:
    """Whether the op swaps the last two of `rank` axes. None if no weight is followed through."""
    op = packet_of(node)
    if op in (aten.to, aten._to_copy, aten.detach, aten.contiguous, operator.getitem):
        return False
    if op in (aten.split, aten.split_with_sizes, aten.chunk, aten.slice):
        return False if _arguments(node).get("dim", 0) == output_axis else None
    if op not in (aten.t, aten.numpy_T, aten.mT, aten.transpose, aten.permute):
        return None
    value, source = node.meta["val"], node.all_input_nodes[0].meta["val"]
    swapped = *source.stride()[:-2], *source.stride()[-2:][::-1]
    return True if value.dim() == rank and value.stride() == swapped else None


def names_of(layer: Layer, capture: Capture) -> list[str]:
    """The paths of the modules around the layer, outermost first, and then its weight's name."""
    weight = layer.weight.meta.get(PATH) or capture.names.get(layer.weight.name, layer.weight.name)
    return [*filter(None, module_paths(layer.node)), weight]


def without(layers: Sequence[Layer], patterns: Collection[str], capture: Capture) -> list[Layer]:
    def matches(layer: Layer, pattern: str) -> bool:
        names = names_of(layer, capture)
        return pattern in names or any(
            fnmatch.fnmatchcase(name, each) for name in names for each in (pattern, f"{pattern}.*")
        )

    for pattern in patterns:
        if any(matches(layer, pattern) for layer in layers):
            continue
        if not capture.is_fragment:
            known = ", ".join(repr(names_of(layer, capture)[-1]) for layer in layers[:3])
            raise InputError(
                f"quantize_exclude has {pattern!r}, which names no layer with a weight. "
                f"The first weights are {known or 'none'}"
            )
        if layers:
            _warn_once(f"quantize_exclude has {pattern!r}, {UNMATCHED_IN_FRAGMENT}")
    return [layer for layer in layers if not any(matches(layer, each) for each in patterns)]
