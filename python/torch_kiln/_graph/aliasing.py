"""Finds which values of an ATen graph may share memory, and which nodes write to it."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef

from .._pytorch.internals import OpOverload, pytree, schema_of


class Aliasing:
    """Groups the tensor nodes of a graph by storage. In doubt, it assumes that two share one."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._parents: dict[Hashable, Hashable] = {}
        for node in graph.nodes:
            # Both sources count: schemas miss some views, and loaded examples share no memory.
            examples = () if _makes_several(node) else storages_of(node)
            for other in (*examples, *_viewed_by(node)):
                self._parents[self.storage(other)] = self.storage(node)
        self.writes: dict[fx.Node, set[Hashable]] = {}
        for node in graph.nodes:
            if targets := written_by(node):
                self.writes[node] = set(map(self.storage, targets))
        self.written: set[Hashable] = set().union(*self.writes.values())

    def storage(self, node: Hashable) -> Hashable:
        """A key that is equal for nodes that may share memory."""
        root = node
        while (parent := self._parents.get(root, root)) is not root:
            root = parent
        self._parents[node] = root
        return root

    def is_written(self, node: fx.Node) -> bool:
        return self.storage(node) in self.written

    def writes_shared_input(self) -> bool:
        """Whether two inputs share memory that is written. An engine assumes that none do."""
        inputs = [
            n for n in self._graph.find_nodes(op="placeholder") if n.users and self.is_written(n)
        ]
        return len(set(map(self.storage, inputs))) < len(inputs)


def storages_of(node: fx.Node) -> set[StorageWeakRef]:
    """The storages of the example tensors that `node` yields."""
    return {
        StorageWeakRef(value.untyped_storage())
        for value in pytree.tree_leaves(node.meta.get("val"))
        if isinstance(value, torch.Tensor) and value.layout == torch.strided
    }


def bound_arguments(node: fx.Node) -> Iterator[tuple[torch.Argument, Any]]:
    """The arguments given to an operator, each with its entry in the schema."""
    if isinstance(node.target, OpOverload):
        for position, argument in enumerate(schema_of(node.target).arguments):
            if position < len(node.args):
                yield argument, node.args[position]
            elif argument.name in node.kwargs:
                yield argument, node.kwargs[argument.name]


def written_by(node: fx.Node) -> list[fx.Node]:
    """The operands that `node` writes to."""
    if node.target is torch.ops.aten.detach_.default:
        return []  # It changes no values. Tracing adds one to each `torch.tensor(...)`.
    arguments = list(bound_arguments(node))
    # The schemas of the norms do not say that training updates the running statistics.
    trains = any(a.name in ("training", "use_input_stats") and given for a, given in arguments)
    return _nodes_in(
        [
            given
            for argument, given in arguments
            if (argument.alias_info and argument.alias_info.is_write)
            or (trains and argument.name.startswith("running_"))
        ]
    )


def _makes_several(node: fx.Node) -> bool:
    """Whether it is an op such as `sort`, whose results are separate tensors."""
    is_op = isinstance(node.target, OpOverload)
    has_items = all(user.target is operator.getitem and "val" in user.meta for user in node.users)
    return is_op and has_items and isinstance(node.meta.get("val"), list | tuple)


def _viewed_by(node: fx.Node) -> list[fx.Node]:
    if isinstance(node.target, OpOverload):
        if not any(result.alias_info for result in schema_of(node.target).returns):
            return []
        return _nodes_in([given for a, given in bound_arguments(node) if a.alias_info])
    # An item of a list of views, such as the result of `split`.
    return [
        source
        for source in node.all_input_nodes
        if isinstance(source.meta.get("val"), list | tuple) and _viewed_by(source)
    ]


def _nodes_in(value: Any) -> list[fx.Node]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, fx.Node)]
