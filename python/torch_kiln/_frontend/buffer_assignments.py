"""Keeps the old value of a buffer that the model assigns to.

`self.state = new` leaves the old tensor as it was. Export records it as a write to that tensor at
the end of the graph, which would reach every result and later assignment that still holds it.
"""

from __future__ import annotations

import functools
import itertools

import torch
from torch import fx

from .._graph.aliasing import Aliasing

aten = torch.ops.aten


def keep_replaced_values(graph: fx.Graph) -> None:
    """Copies each buffer before the assignments, for the results that still need its old value."""
    output = graph.output_node()
    assignments = list(itertools.takewhile(_is_assignment, reversed(list(graph.nodes)[:-1])))
    if not assignments:
        return
    aliasing = Aliasing(graph)
    replaced = {aliasing.storage(node.args[0]) for node in assignments}

    @functools.cache
    def kept(node: fx.Node) -> fx.Node:
        if aliasing.storage(node) not in replaced:
            return node
        with graph.inserting_before(assignments[-1]):
            copy = graph.call_function(aten.clone.default, (node,))
        example = node.meta["val"]
        with example.fake_mode:
            copy.meta = assignments[-1].meta | {"val": example.clone()}
        return copy

    for node in assignments:
        node.update_arg(1, fx.map_arg(node.args[1], kept))
    output.args = fx.map_arg(output.args, kept)


def _is_assignment(node: fx.Node) -> bool:
    """Export names these `copy__default`, and the model's own writes `copy_`."""
    return node.target is aten.copy_.default and "default" in node.name and not node.users
