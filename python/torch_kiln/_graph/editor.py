"""Edits a copy of a captured graph."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from .._pytorch.internals import DisableAutocast, FakeTensorMode, detect_fake_mode
from .capture import Capture, graph_module
from .nodes import has_effect, origin_meta


class Editor:
    """Edits a copy of a capture. `editor[node]` is the copy of a node of the original."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}
        self._graph.output(self._graph.graph_copy(capture.gm.graph, self._copies))
        self._names, self._owned = dict(capture.names), dict(capture.owned)
        self._origin: dict[str, Any] = {}
        self._placeholders = self._graph.find_nodes(op="placeholder")
        examples = [node.meta.get("val") for node in self._placeholders]
        self._mode = detect_fake_mode(examples) or FakeTensorMode()

    def __getitem__(self, original: fx.Node) -> fx.Node:
        return self._copies[original]

    def replace(self, original: fx.Node, value: fx.Node) -> None:
        self._copies[original].replace_all_uses_with(value)
        self._copies[original] = value

    def constant(self, name: str, tensor: torch.Tensor) -> fx.Node:
        """Adds a weight, which refits and files know as `name`."""
        with self._graph.inserting_after(self._placeholders[-1]):
            node = self._graph.placeholder(re.sub(r"\W", "_", f"c_{name}"))
        node.target = node.name
        node.meta["val"] = self._mode.from_tensor(tensor, static_shapes=True)
        self._placeholders.append(node)
        self._names[node.name], self._owned[node.name] = name, tensor
        return node

    @contextlib.contextmanager
    def before(self, original: fx.Node) -> Iterator[None]:
        """New calls go before the copy of `original`, and are attributed to its source line."""
        self._origin = origin_meta(original)
        with self._graph.inserting_before(self[original]):
            yield

    @contextlib.contextmanager
    def after(self, original: fx.Node) -> Iterator[None]:
        self._origin = origin_meta(original)
        with self._graph.inserting_before(self[original].next):
            yield

    @contextlib.contextmanager
    def at_start(self, like: fx.Node) -> Iterator[None]:
        self._origin = origin_meta(like)
        with self._graph.inserting_before(self._placeholders[-1].next):
            yield

    def call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = self._graph.call_function(op, args, kwargs)
        examples: Any = fx.map_arg((args, kwargs), lambda source: source.meta["val"])
        with self._mode, torch.no_grad(), DisableAutocast():
            node.meta = self._origin | {"val": op(*examples[0], **examples[1])}
        return node

    def finish(self) -> Capture:
        """Returns the edited capture, without the nodes that the edits have left unused."""
        was_unused = {copy.name for original, copy in self._copies.items() if not original.users}
        for node in reversed(self._graph.nodes):
            is_needed = node.users or node.name in was_unused or node.op != "call_function"
            if not (is_needed or has_effect(node) or node.is_impure()):
                self._graph.erase_node(node)
        gm = graph_module(self._capture.gm, self._graph)
        return dataclasses.replace(self._capture, gm=gm, names=self._names, owned=self._owned)
