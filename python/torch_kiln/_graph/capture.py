"""The form that every frontend brings a model into: one flat graph of ATen calls."""

from __future__ import annotations

import dataclasses
import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._pytorch.internals import LazyGraphModule
from .._pytorch.sizes import Range
from .nodes import device_of

# Ends the warning about a setting that names a module, in a graph that `is_fragment`.
UNMATCHED_IN_FRAGMENT = (
    "which names nothing in one of the graphs from torch.compile. After a graph break, names start "
    "at the module in whose forward the graph begins."
)


@dataclasses.dataclass
class Capture:
    """A model as a graph whose tensors are all placeholders, and which returns a flat tuple."""

    gm: fx.GraphModule
    # What errors and engines call each placeholder.
    names: dict[str, str]
    # The weights and state that the compiled module holds itself, by placeholder.
    owned: dict[str, torch.Tensor]
    # The placeholders of weights that stay the model's, and that each call passes.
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
        """A hash of the graph's ops and of how they are connected."""
        return _fingerprint(self.gm)

    def identity(self) -> str:
        """The fingerprint, followed by a hash of which named weight goes to which placeholder."""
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


def graph_module(root: Any, graph: fx.Graph) -> fx.GraphModule:
    """Returns a module that generates its code only when it is called, which most never are."""
    return LazyGraphModule(root, graph)
