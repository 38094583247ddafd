"""Finds the layers whose weights suit 2:4 sparse tensor cores."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .._graph.capture import Capture
from .._graph.nodes import SPARSE
from .layers import find_layers


def has_pattern(weight: torch.Tensor, axis: int) -> bool:
    """Whether at most two of each four input channels, which lie along `axis`, are not 0."""
    if weight.shape[axis] % 4:
        return False
    return bool(((weight != 0).unflatten(axis, (-1, 4)).sum(axis + 1, dtype=torch.int8) <= 2).all())


def mark_sparse(capture: Capture) -> Iterable[tuple[str, int]]:
    """Gives the name and the axis of each weight that the graph now relies on."""
    found: dict[tuple[str, int], None] = {}
    for layer in find_layers(capture):
        weight, axis = capture.owned[layer.weight.name], int(not layer.is_transposed)
        if not layer.is_stack and has_pattern(weight, axis):
            layer.node.meta[SPARSE] = True
            found[capture.names.get(layer.weight.name, layer.weight.name), axis] = None
    return found
