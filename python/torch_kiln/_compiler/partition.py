"""Cuts a graph into as few segments as its dependencies allow: engines, and the rest in PyTorch."""

from __future__ import annotations

import dataclasses
import operator
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from .._common.settings import CompilationSettings
from .._graph.aliasing import Aliasing, storages_of
from .._graph.nodes import calls_of, has_effect, matching_ops


@dataclasses.dataclass
class Segment:
    is_engine: bool
    nodes: list[fx.Node]

    @property
    def op_count(self) -> int:
        return sum(node.target is not operator.getitem for node in self.nodes)

    def inputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        used = (source for node in self.nodes for source in node.all_input_nodes)
        return list(dict.fromkeys(n for n in used if n not in inside and n.op != "get_attr"))

    def outputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]


def excluded_nodes(graph: fx.Graph, settings: CompilationSettings) -> dict[fx.Node, str]:
    """The nodes that the settings keep in PyTorch, each with the setting."""
    by_op = matching_ops(graph, settings.torch_executed_ops or ())
    modules = set(settings.torch_executed_modules or ())
    excluded = {}
    for node in calls_of(graph):
        if node in by_op:
            excluded[node] = "it is in torch_executed_ops"
        elif modules & {kind for _, kind in node.meta.get("nn_module_stack", {}).values()}:
            excluded[node] = "its module is in torch_executed_modules"
        elif settings.fallback_data_dependent_ops and node.meta.get("unbacked_bindings"):
            excluded[node] = "fallback_data_dependent_ops is set"
    return excluded


def partition(
    graph: fx.Graph,
    aliasing: Aliasing,
    refused: Collection[fx.Node],
    min_block_size: int,
    weights: Iterable[fx.Node] = (),
) -> list[Segment]:
    """Segments in the order in which they run, with `refused` in those of PyTorch."""
    predecessors = _predecessors(graph, aliasing)
    in_torch = set(refused)
    in_torch |= _views_of_weights_for(in_torch, weights)
    while True:
        segments = min(
            (_schedule(predecessors, in_torch, last) for last in (True, False)),
            key=lambda each: (sum(segment.is_engine for segment in each), len(each)),
        )
        engines = [segment for segment in segments if segment.is_engine]
        evicted = (
            {node for engine in engines for node in _with_unpassable_values(engine)}
            or _with_lost_aliases(graph, segments, aliasing) - in_torch
            or {node for e in engines if e.op_count < min_block_size for node in e.nodes}
        )
        if not evicted:
            return segments
        in_torch |= evicted


def _views_of_weights_for(in_torch: set[fx.Node], weights: Iterable[fx.Node]) -> set[fx.Node]:
    """The views through which these nodes read weights. An engine would return copies of them."""
    memory = set().union(*map(storages_of, weights))
    views: set[fx.Node] = set()
    readers = list(in_torch)
    while readers:
        for node in readers.pop().all_input_nodes:
            if node.op == "call_function" and node not in views and storages_of(node) & memory:
                views.add(node)
                readers.append(node)
    return views


def _predecessors(graph: fx.Graph, aliasing: Aliasing) -> dict[fx.Node, set[fx.Node]]:
    """For each call, the calls that must run before it."""
    before: dict[fx.Node, set[fx.Node]] = {}
    last_write: dict[Hashable, fx.Node] = {}
    reads: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in calls_of(graph):
        before[node] = {source for source in node.all_input_nodes if source in before}
        writes = set(aliasing.writes.get(node, ()))
        if has_effect(node):
            writes.add("effects")
        touched = {aliasing.storage(source) for source in node.all_input_nodes} & aliasing.written
        for storage in touched | writes:
            if storage in last_write:
                before[node].add(last_write[storage])
            if storage in writes:
                before[node].update(reads.pop(storage, ()))
                last_write[storage] = node
            else:
                reads[storage].append(node)
    return before


def _schedule(
    predecessors: Mapping[fx.Node, set[fx.Node]], in_torch: set[fx.Node], ends_in_engine: bool
) -> list[Segment]:
    """Puts each node in the last segment that it can be in, so it stays beside its users."""
    from_end: dict[fx.Node, int] = defaultdict(int)
    for node in reversed(list(predecessors)):
        is_engine = (from_end[node] % 2 == 0) == ends_in_engine
        from_end[node] += is_engine == (node in in_torch)
        for earlier in predecessors[node]:
            from_end[earlier] = max(from_end[earlier], from_end[node])
    groups: dict[int, list[fx.Node]] = defaultdict(list)
    for node in predecessors:
        # A list of tensors cannot leave an engine, but its items can.
        source: Any = node.args[0] if node.target is operator.getitem else None
        if source in predecessors and (source in in_torch) == (node in in_torch):
            from_end[node] = from_end[source]
        groups[from_end[node]].append(node)
    ordered = (groups[index] for index in sorted(groups, reverse=True))
    return [Segment(nodes[0] not in in_torch, nodes) for nodes in ordered]


def is_passable(node: fx.Node) -> bool:
    """Whether an engine can take and return the node's value: a dense tensor or an int."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_nested
    return isinstance(value, torch.SymInt) or type(value) is int


def _with_unpassable_values(engine: Segment) -> Iterable[fx.Node]:
    yield from (node for node in engine.outputs() if not is_passable(node))
    unpassable = {node for node in engine.inputs() if not is_passable(node)}
    yield from (node for node in engine.nodes if not unpassable.isdisjoint(node.all_input_nodes))


def _with_lost_aliases(
    graph: fx.Graph, segments: list[Segment], aliasing: Aliasing
) -> set[fx.Node]:
    """The views and writes that must run in PyTorch, since an engine would break their aliasing.

    An engine returns new tensors, and assumes that its inputs share no memory.
    """
    index = {node: k for k, segment in enumerate(segments) for node in segment.nodes}
    members: dict[Hashable, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        if aliasing.is_written(node):
            members[aliasing.storage(node)].append(node)

    def outlives(node: fx.Node, k: int) -> bool:
        is_used_later = any(index.get(user, len(segments)) > k for user in node.users)
        return node.op == "placeholder" or (index[node] <= k and is_used_later)

    evicted: set[fx.Node] = set()
    borders = {k: set(s.inputs()) for k, s in enumerate(segments) if s.is_engine}
    for storage, nodes in members.items():
        writers = [node for node, targets in aliasing.writes.items() if storage in targets]
        for k, inputs in borders.items():
            live = [node for node in nodes if outlives(node, k)]
            copies_one = len(live) > 1 and any(index.get(node) == k for node in live)
            takes_two = len(inputs.intersection(nodes)) > 1
            if any((copies_one and index[w] > k) or (takes_two and index[w] == k) for w in writers):
                evicted.update(node for node in nodes + writers if node in index)
    return evicted
