"""Decides which activations become 8-bit, and who reads the codes in their place."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch
from torch import fx

from .._aliasing import Aliasing
from .layers import Layer, packet_of

aten = torch.ops.aten

_SUMS = (aten.add, aten.add_)
_POOLS = (aten.max_pool1d, aten.max_pool2d, aten.max_pool3d, aten.avg_pool1d, aten.avg_pool2d)
_POOLS += (aten.avg_pool3d, aten.adaptive_avg_pool1d, aten.adaptive_avg_pool2d, aten.mean)
_NORMS = (aten.batch_norm, aten._native_batch_norm_legit_no_training)


@dataclasses.dataclass
class Activation:
    x: fx.Node
    # In the graph's order. All see the same value of x.
    readers: list[fx.Node]
    layers: list[Layer]
    name: str


def find_activations(graph: fx.Graph, layers: Sequence[Layer]) -> list[Activation]:
    """Those of convolutions stay 8-bit through residual sums and pools. Others only feed layers."""
    aliasing, order = Aliasing(graph), {node: k for k, node in enumerate(graph.nodes)}
    last_write = {target: order[n] for n, written in aliasing.writes.items() for target in written}

    def is_final(x: fx.Node) -> bool:
        return last_write.get(aliasing.storage(x), -1) <= order[x]

    found: dict[str, Activation] = {}

    def read(x: fx.Node, reader: fx.Node) -> Activation:
        name = x.name if is_final(x) else f"{x.name}_at_{reader.name}"
        activation = found.setdefault(name, Activation(x, [], [], name))
        activation.readers = sorted({*activation.readers, reader}, key=order.__getitem__)
        return activation

    for layer in layers:
        read(layer.x, layer.node).layers.append(layer)
    convolutions = {layer.node for layer in layers if layer.convolves}
    images = {layer.x for layer in layers if layer.convolves and is_final(layer.x)}

    def is_convolved(node: fx.Node) -> bool:
        return (node.all_input_nodes[0] if packet_of(node) in _NORMS else node) in convolutions

    for node in graph.nodes:
        operands = node.all_input_nodes
        if packet_of(node) in _POOLS and node in images and is_final(operands[0]):
            if operands[0].op != "placeholder":
                read(operands[0], node)
        elif packet_of(node) in _POOLS and operands[0] in images:
            read(operands[0], node)
        elif packet_of(node) in _SUMS and len(operands) == 2:
            for x in images.intersection(operands):
                read(x, node)
            # One convolution takes the sum into its epilogue, and the other's result is stored.
            if all(map(is_convolved, operands)) and is_final(operands[1]):
                read(operands[1], node)
    return list(found.values())
