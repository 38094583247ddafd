"""Pickles FX modules node by node.

FX itself unpickles by tracing the code again, which runs each op without inputs once and shares
its result between all calls.
"""

from __future__ import annotations

import dataclasses
import importlib
import operator
from typing import Any

from torch import fx

from .._pickles import stable_pickle
from .._pytorch.internals import qualified_name


@stable_pickle
@dataclasses.dataclass
class NodeReference:
    name: str


@stable_pickle
class PackedModule:
    """What pickle stores for `gm`."""

    def __init__(self, gm: fx.GraphModule) -> None:
        self.nodes, self.attributes = [], {}
        for node in gm.graph.nodes:
            target = node.target
            if not isinstance(target, str):
                target = qualified_name(target)
            elif node.op in ("get_attr", "call_module"):
                value = operator.attrgetter(target)(gm)
                is_graph = isinstance(value, fx.GraphModule)
                self.attributes[target] = PackedModule(value) if is_graph else value
            operands = fx.map_arg((node.args, node.kwargs), lambda n: NodeReference(n.name))  # type: ignore[arg-type,return-value]
            self.nodes.append((node.name, node.op, target, operands))

    def unpack(self) -> tuple[dict[str, Any], fx.Graph]:
        graph = fx.Graph()
        made: dict[str, fx.Node] = {}
        for name, op, target, operands in self.nodes:
            function = None
            if op == "call_function":
                module, _, path = target.partition(".")
                function = operator.attrgetter(path)(importlib.import_module(module))
            args, kwargs = fx.node.map_aggregate(
                operands, lambda x: made[x.name] if isinstance(x, NodeReference) else x
            )
            made[name] = graph.create_node(op, function or target, args, kwargs, name)  # type: ignore[arg-type]
        attributes = {
            path: fx.GraphModule(*value.unpack()) if isinstance(value, PackedModule) else value
            for path, value in self.attributes.items()
        }
        return attributes, graph
