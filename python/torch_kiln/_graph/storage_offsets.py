"""Guards the storage offsets of inputs that the model addresses with `as_strided`.

That op counts its offset from the start of the storage, which an engine does not see. So the graph
holds only for inputs that have the traced offset.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from .._pytorch.sizes import traced_value
from .aliasing import Aliasing, bound_arguments

# The position of an input, and the storage offset that it must have.
Offsets = Sequence[Sequence[int]]


def traced_offsets(graph: fx.Graph, inputs: Sequence[fx.Node]) -> Offsets:
    if not (windows := list(filter(_gives_offset, graph.nodes))):
        return ()
    storage = Aliasing(graph).storage
    addressed = {storage(node.args[0]) for node in windows}
    return [
        (position, traced_value(node.meta["val"].storage_offset()))
        for position, node in enumerate(inputs)
        if storage(node) in addressed
    ]


def first_elsewhere(offsets: Offsets, inputs: Sequence[Any]) -> Sequence[int] | None:
    """Returns the first (position, offset) that `inputs` violate, or None."""
    for position, offset in offsets:
        if torch.is_tensor(x := inputs[position]) and x.storage_offset() != offset:
            return position, offset
    return None


def _gives_offset(node: fx.Node) -> bool:
    return "as_strided" in str(node.target) and any(
        argument.name == "storage_offset" and given is not None
        for argument, given in bound_arguments(node)
    )
