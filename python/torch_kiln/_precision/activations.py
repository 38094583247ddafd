"""Decides which activations are quantized, and which ops read the quantized values."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import fx

from .._graph.aliasing import Aliasing
from .layers import CONVOLUTIONS, Layer, packet_of

aten = torch.ops.aten

_SUMS = (aten.add, aten.add_)
_MAX_POOLS = (aten.max_pool1d, aten.max_pool2d, aten.max_pool3d)
_AVERAGES = (aten.avg_pool1d, aten.avg_pool2d, aten.avg_pool3d, aten.mean)
_POOLS = (*_MAX_POOLS, *_AVERAGES, aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d)
_NORMS = (aten.batch_norm, aten._native_batch_norm_legit_no_training)


@dataclasses.dataclass
class Activation:
    x: fx.Node
    # In the graph's order. All see the same value of x.
    readers: list[fx.Node]
    layers: list[Layer]
    name: str
    # The channel axis, counted from the end.
    axis: int
    # If x is a max pool's result: the pool's operand, which is quantized before the pool.
    unpooled: Activation | None = None
    # Whether this is such an operand. It then shares the range of the pool's result.
    pooled: bool = False

    @property
    def addend(self) -> fx.Node | None:
        """If x only goes into `relu(other + x)`, the other."""
        node, *others = self.readers
        is_sum = not others and packet_of(node) in _SUMS and len(node.args) == 2 and not node.kwargs
        is_rectified = all(packet_of(user) in (aten.relu, aten.relu_) for user in node.users)
        operands = [x for x in node.all_input_nodes if x is not self.x]
        return operands[0] if is_sum and is_rectified and operands else None


def find_activations(graph: fx.Graph, layers: Sequence[Layer]) -> list[Activation]:
    """Lists the activations to quantize.

    Those of convolutions stay 8-bit through residual sums and pools. Others are quantized only for
    the layers that they feed.
    """
    aliasing, order = Aliasing(graph), {node: k for k, node in enumerate(graph.nodes)}
    last_write = {target: order[n] for n, written in aliasing.writes.items() for target in written}

    def is_final(x: fx.Node) -> bool:
        return last_write.get(aliasing.storage(x), -1) <= order[x]

    found: dict[str, Activation] = {}

    def read(x: fx.Node, reader: fx.Node, axis: int = -1) -> Activation:
        name = x.name if is_final(x) else f"{x.name}_at_{reader.name}"
        activation = found.setdefault(name, Activation(x, [], [], name, axis))
        activation.readers = sorted({*activation.readers, reader}, key=order.__getitem__)
        return activation

    # A classifier's input stays float: each feature peaks only for images of its own class.
    has_images = any(packet_of(node) in CONVOLUTIONS for node in graph.nodes)
    for layer in [each for each in layers if not each.is_stack]:
        if layer.convolves or not (has_images and layer.x.meta["val"].dim() == 2):
            read(layer.x, layer.node, layer.axis).layers.append(layer)
    images = {layer.x for layer in layers if layer.convolves and is_final(layer.x)}

    def axis_if_convolved(node: fx.Node) -> int | None:
        node = node.all_input_nodes[0] if packet_of(node) in _NORMS else node
        is_convolved = packet_of(node) in CONVOLUTIONS
        return 1 - node.all_input_nodes[1].meta["val"].dim() if is_convolved else None

    for node in graph.nodes:
        op, operands = packet_of(node), node.all_input_nodes
        if op in _POOLS and operands[0] in images:
            read(operands[0], node)
        elif op in _SUMS and len(operands) == 2:
            for x in images.intersection(operands):
                read(x, node)
            # One convolution takes the sum into its epilogue, and the other's result is stored.
            first, second = map(axis_if_convolved, operands)
            feeds_image = any(n in images for n in (node, *node.users))
            if first and second and is_final(operands[1]) and feeds_image:
                read(operands[1], node, second)
    for pool in [x for x in graph.nodes if x in images and packet_of(x) in _MAX_POOLS]:
        source, after = pool.all_input_nodes[0], found[pool.name]
        # The pool then gives quantized values, so all its users must dequantize them.
        is_private = len(source.users) == 1 and set(pool.users) == set(after.readers)
        if is_private and source.op != "placeholder":
            after.unpooled = read(source, pool, after.axis)
            after.unpooled.pooled = True
    return list(found.values())
