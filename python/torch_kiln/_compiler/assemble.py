"""Builds the segments of a captured graph, and the flat graph that calls them in turn."""

from __future__ import annotations

import dataclasses
import itertools
import operator
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, TypeGuard

import torch
from torch import fx

from .._common.settings import CompilationSettings, allows_tf32, engine_options
from .._core import Graph
from .._graph.aliasing import Aliasing
from .._graph.capture import Capture, graph_module
from .._graph.nodes import calls_of, device_of
from .._lowering.lower import Lowered, lower, number_holder
from .._lowering.reproducer import lowering_script
from .._pytorch.internals import is_contiguous_or_false, memory_of
from .._pytorch.meta_fixes import is_mistaken_assertion
from .._runtime.borrowing_engine import BorrowingEngine
from .._runtime.cache import Cache
from .._runtime.debug_hooks import leaving_reproducer
from .._runtime.engine import READ, SIZE, WRITTEN, EngineModule, make_spec
from .._runtime.module import WHOLE_ENGINE, is_reserved
from .partition import Segment

aten = torch.ops.aten


@dataclasses.dataclass
class Assembler:
    """Adds the segments of `capture` to `graph`, and their modules and tensors to `attributes`."""

    capture: Capture
    aliasing: Aliasing
    settings: CompilationSettings
    device: torch.device

    def __post_init__(self) -> None:
        self.graph = fx.Graph()
        self.attributes: dict[str, Any] = {}
        self._traced_on = self.capture.device
        self._values = {node: self.graph.placeholder(node.name) for node in self.capture.inputs}
        self._snapshots: dict[tuple[int, torch.device], torch.Tensor] = {}
        self.is_whole = False
        self.fallbacks = ""
        # For each of the model's tensors, by its name there: the attributes that hold its value.
        tied: dict[int, list[str]] = defaultdict(list)
        self.places = {self._name(key): tied[id(x)] for key, x in self.capture.owned.items()}
        # Exports lift one storage more than once, and then write it through only one of them.
        self._written_memory = {
            memory_of(self.capture.owned[node.name])
            for node in self.capture.gm.graph.find_nodes(op="placeholder")
            if node.name in self.capture.owned and self.aliasing.is_written(node)
        }

    def add_whole(self) -> None:
        """Adds the graph as one engine that takes every input and gives every output."""
        graph = self.capture.gm.graph
        self.is_whole = True
        if self.capture.is_fragment:
            self.add(0, Segment(True, calls_of(graph)))
            return
        outputs = graph.output_node().all_input_nodes
        self._add_engine(WHOLE_ENGINE, calls_of(graph), self._inputs_of_whole(), outputs)

    def lower_whole(self, outputs: Sequence[fx.Node | int]) -> tuple[Graph, list[fx.Node]]:
        """Lowers the graph as `add_whole` would, but with these outputs. Also gives its weights."""
        inputs = self._inputs_of_whole()
        lowered = self._lower(calls_of(self.capture.gm.graph), inputs, outputs, False)
        return lowered.graph, [inputs[position] for position in lowered.weights]

    def _inputs_of_whole(self) -> list[fx.Node]:
        placeholders = self.capture.gm.graph.find_nodes(op="placeholder")
        return self.capture.inputs + [
            node for node in placeholders if node.name in self.capture.owned and node.users
        ]

    def add(self, index: int, segment: Segment) -> None:
        inputs, outputs = segment.inputs(), segment.outputs()
        if segment.is_engine:
            self._add_engine(f"_run_on_acc_{index}", segment.nodes, inputs, outputs)
            return
        part = self._extract(segment.nodes, inputs, outputs)
        for node in part.graph.nodes:
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), self.placed)
        if len(outputs) == 1:
            result: Any = part.graph.output_node()
            result.args = result.args[0]
        module = fx.GraphModule(part, part.graph)
        self._call(f"_run_on_gpu_{index}", module, list(map(self._as_traced, inputs)), outputs)

    def finish(self) -> None:
        def result(node: fx.Node) -> fx.Node:
            value, example = self._value(node), node.meta.get("val")
            if self.is_whole or self.capture.is_fragment or not _is_dense(example):
                return value
            if node.name in self.capture.owned:
                value = self.graph.call_function(aten.clone.default, (value,))
            return self.graph.call_function(aten.contiguous.default, (value,))

        output = self.capture.gm.graph.output_node()
        results = {node: result(node) for node in output.all_input_nodes}
        self.graph.output(fx.map_arg(tuple(output.args[0]), results.__getitem__))  # type: ignore[arg-type]

    def make_checker(self, inputs: Sequence[fx.Node]) -> EngineModule:
        """An engine that only checks `inputs`."""
        engine, _ = self._build("", [], inputs, [], checks_for=self.capture.gm)
        assert isinstance(engine, EngineModule)
        return engine

    def offload_weights(self) -> None:
        """Moves the model's tensors to the CPU, except the state that it shares with us."""
        for node in self.capture.gm.graph.find_nodes(op="placeholder"):
            if self._is_weight(node) and node.name in self.capture.owned:
                tensor = self.capture.owned[node.name]
                tensor.data = tensor.data.cpu()

    def placed(self, value: Any) -> Any:
        """Maps the device that the model was traced on to the one that it is compiled for."""
        if isinstance(value, torch.device) and value.type == self._traced_on.type:
            return self.device if value.index in (None, self._traced_on.index) else value
        return value

    def _add_engine(
        self,
        name: str,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
    ) -> None:
        engine, passed = self._build(name, nodes, inputs, outputs)
        operands = [self._value(node) for node in passed]
        moved = [k for k, node in enumerate(passed) if self.is_off_device(node)]
        for k in moved:
            operands[k] = self.graph.call_method("to", (operands[k], self.device))
        self._call(name, engine, operands, outputs)
        for k in moved:
            if self.aliasing.is_written(passed[k]):
                self.graph.call_method("copy_", (self._value(passed[k]), operands[k]))
        for node in outputs:
            if number_holder(node) is not None:
                self._values[node] = self.graph.call_method("item", (self._values[node],))
        for node in filter(self.is_off_device, outputs):
            self._values[node] = self.graph.call_method("to", (self._values[node], device_of(node)))

    def _build(
        self,
        name: str,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        checks_for: fx.GraphModule | None = None,
    ) -> tuple[torch.nn.Module, list[fx.Node]]:
        """Returns an engine, and the nodes whose values each call passes to it."""
        keeps_strides = self.capture.is_fragment or not self.is_whole
        lowered = self._lower(nodes, inputs, outputs, keeps_strides, checks_for)
        passed = [inputs[position] for position in lowered.inputs]
        weights = [inputs[position] for position in lowered.weights]
        writes = set().union(*(self.aliasing.writes.get(node, ()) for node in nodes))
        kinds = "".join(
            SIZE
            if device_of(n) is None
            else WRITTEN
            if self.aliasing.storage(n) in writes
            else READ
            for n in passed
        )
        options, cache = engine_options(self.settings), Cache.of(self.settings)
        if self.capture.profiles:
            options["profiles"] = self.capture.profiles
        if self.capture.is_fragment:
            options["live_weights"] = self._has_live_weights
            engine = BorrowingEngine(lowered.graph, kinds, self.device, options, cache)
            return engine, passed + weights
        takes = [node.meta["val"] for node in passed]
        gives = [n.meta["val"] if (held := number_holder(n)) is None else held for n in outputs]
        spec = make_spec(kinds, takes, gives, options, keeps_strides)
        home = torch.device("cpu") if self.settings.enable_weight_streaming else self.device

        def snapshots(packed: Collection[int]) -> list[torch.Tensor]:
            held = (self.capture.owned[node.name].detach() for node in weights)
            return [
                x if k in packed and (x.is_cpu or x.device == home) else self._snapshot(node, home)
                for k, (node, x) in enumerate(zip(weights, held, strict=True))
            ]

        module = EngineModule(lowered.graph, snapshots, spec, self.device, cache)
        for node, attribute in zip(weights, module.weight_names, strict=True):
            self.places[self._name(node.name)].append(f"{name}.{attribute}")
        return module, passed

    @property
    def _has_live_weights(self) -> bool:
        return self.capture.is_fragment and not self.settings.freeze_weights

    def _lower(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node | int],
        keeps_strides: bool,
        checks_for: fx.GraphModule | None = None,
    ) -> Lowered:
        tf32_matmul, tf32_conv, tf32_rnn = allows_tf32(self.settings)
        part = self._extract(nodes, inputs, outputs)
        with leaving_reproducer(lambda: lowering_script(part)):
            return lower(
                part,
                weights={node.name for node in inputs if self._is_weight(node)},
                names=self.capture.names,
                ranges=self.capture.ranges,
                tf32_matmul=tf32_matmul,
                tf32_conv=tf32_conv,
                tf32_rnn=tf32_rnn,
                max_depth=self.settings.autocast_max_depth_of_reduction,
                eager_strides=keeps_strides,
                weights_in_place=self._has_live_weights,
                checks_for=checks_for,
            )

    def _name(self, placeholder: str) -> str:
        return self.capture.names.get(placeholder, placeholder)

    def _extract(
        self, nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node | int]
    ) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {}
        for node in inputs:
            copies[node] = graph.create_node("placeholder", node.name, name=node.name)
            copies[node].meta = dict(node.meta)
        for node in itertools.filterfalse(is_mistaken_assertion, nodes):
            copies[node] = graph.node_copy(node, lambda n: copies.get(n) or graph.node_copy(n))
        graph.output(fx.map_arg(tuple(outputs), copies.__getitem__))
        return graph_module(self.capture.gm, graph)

    def _call(
        self,
        name: str,
        module: torch.nn.Module,
        operands: list[fx.Node],
        outputs: Sequence[fx.Node],
    ) -> None:
        self.attributes[name] = module
        call = self.graph.call_module(name, tuple(operands))
        for index, node in enumerate(outputs):
            self._values[node] = (
                self.graph.call_function(operator.getitem, (call, index))
                if len(outputs) > 1
                else call
            )

    def _value(self, node: fx.Node) -> fx.Node:
        if node not in self._values:
            tensor, device = self.capture.owned[node.name], self.placed(device_of(node))
            if self._is_state(node):
                # State stays the model's own tensor, so that code that resets it still works.
                name = self._name(node.name)
                name = f"_state_{name}" if is_reserved(name.partition(".")[0]) else name
                self.attributes[name] = tensor.to(device)
            else:
                name = f"_frozen_{node.name}"
                self.attributes[name] = self._snapshot(node, device)
            self.places[self._name(node.name)].append(name)
            self._values[node] = self.graph.create_node("get_attr", name)
        return self._values[node]

    def _as_traced(self, node: fx.Node) -> fx.Node:
        """Makes an input contiguous if the example was, since a traced `view` may rely on that."""
        value, example = self._value(node), node.meta.get("val")
        is_given = node.op == "placeholder" and node.name not in self.capture.owned
        if not is_given or self.capture.is_fragment or self.aliasing.is_written(node):
            return value
        if _is_dense(example) and is_contiguous_or_false(example):
            return self.graph.call_function(aten.contiguous.default, (value,))
        return value

    def _snapshot(self, node: fx.Node, device: torch.device) -> torch.Tensor:
        tensor = self.capture.owned[node.name]
        key = id(tensor), device
        if key not in self._snapshots:
            with torch.inference_mode(False):
                self._snapshots[key] = tensor.detach().to(device, copy=True)
            if self.settings.offload_module_to_cpu:  # At once, so that a GPU never holds both.
                tensor.data = tensor.data.cpu()
        return self._snapshots[key]

    def is_off_device(self, node: fx.Node) -> bool:
        return self.placed(device_of(node)) not in (None, self.device)

    def _is_state(self, node: fx.Node) -> bool:
        tensor = self.capture.owned.get(node.name)
        return self.aliasing.is_written(node) or (
            tensor is not None and memory_of(tensor) in self._written_memory
        )

    def _is_weight(self, node: fx.Node) -> bool:
        if node.name in self.capture.borrowed:
            return not self._is_state(node) and not self.is_off_device(node)
        return node.name in self.capture.owned and not self._is_state(node)


def _is_dense(example: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(example, torch.Tensor) and example.layout == torch.strided
