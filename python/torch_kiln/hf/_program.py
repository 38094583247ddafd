"""One function of a model, compiled into engines that borrow the model's weights."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .._common.settings import CompilationSettings
from .._compiler.pipeline import assemble
from .._core import Unsupported
from .._frontend.exported_program import capture_program
from .._graph.capture import Capture
from .._graph.nodes import has_effect, op_name
from .._precision.quantize import quantized
from .._pytorch.internals import DisableAutocast, assume
from .._runtime.borrowing_engine import BorrowingEngine
from .._tracing.checked_tracer import ASSIGNED, FILLS_TABLES
from .._tracing.export_module import export_module
from .._tracing.untraceable import Untraceable
from ._model_snapshot import Inventory
from ._results import Rebuild, take_apart

# The upper end of a range that has none. The tuner then stays near the typical size.
UNBOUNDED = 1 << 20

_serial_numbers = itertools.count()

Function = Callable[[list[torch.Tensor]], Any]


class _Call(torch.nn.Module):
    def __init__(
        self,
        model: torch.nn.Module,
        function: Function,
        inputs: Sequence[Any],
        note: Callable[[Rebuild], None],
    ) -> None:
        super().__init__()
        self.model, self.function, self.note = model, function, note
        self.shared_dims = [getattr(each, "shared_dims", {}) for each in inputs]

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        # The model's questions about one of these sizes are then about all that share its name.
        sizes: dict[str, int] = {}
        for tensor, names in zip(inputs, self.shared_dims, strict=True):
            for axis, name in names.items():
                assume(tensor.shape[axis] == sizes.setdefault(name, tensor.shape[axis]))
        outputs: list[torch.Tensor] = []
        self.note(take_apart(self.function(inputs), outputs))
        return tuple(outputs)


class Program:
    """Takes tensors, and gives what `function` does. `inputs` are examples or `Input`s.

    If the settings freeze the weights, the owner has to `load` them again when they change.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        function: Function,
        inputs: Sequence[Any],
        inventory: Inventory,
        settings: CompilationSettings,
        pool: Any,
    ) -> None:
        args = (list(inputs),)
        rebuilds: list[Rebuild] = []
        with inventory.without_folded_layers():
            call = _Call(model, function, inputs, rebuilds.append)
            exported = export_module(call, args, {}, stands_in=True)
        if assigned := exported.graph_module.meta[ASSIGNED]:
            raise Untraceable(f"each call of the model sets {assigned[0]}")
        self.fills_tables: bool = exported.graph_module.meta[FILLS_TABLES]
        self._rebuild = rebuilds[0]
        capture, _ = capture_program(exported, args, {}, settings)
        _refuse_random_numbers(capture.gm.graph)
        # The model's tensors go by their names, so that others can take their place.
        self._constants: dict[str, torch.Tensor] = {}
        names = dict(capture.names)
        for key, tensor in capture.owned.items():
            names[key] = inventory.name_of(tensor) or f"{key} #{next(_serial_numbers)}"
            if names[key] not in inventory.weights:
                self._constants[names[key]] = tensor
        borrowed = frozenset(capture.owned)
        capture = dataclasses.replace(
            capture, names=names, owned={}, borrowed=borrowed, is_fragment=True
        )
        capture = quantized(capture, None, settings).capture
        built = assemble(capture, settings, next(iter(inventory.devices)))
        self._is_whole = built.is_whole
        self.is_loaded = False
        self._frozen: list[tuple[BorrowingEngine, list[str]]] = []
        self._bind(capture, built.graph, built.attributes)
        for each, _ in self._frozen:
            each.engine.share(pool)

    def _bind(self, capture: Capture, graph: fx.Graph, modules: Mapping[str, Any]) -> None:
        """Takes the weights out of the calls of frozen engines, which get them from `load`."""
        placeholders = graph.find_nodes(op="placeholder")
        sources = dict(zip(placeholders, (node.name for node in capture.inputs), strict=True))
        for node in graph.find_nodes(op="call_module"):
            if isinstance(engine := modules[node.target], BorrowingEngine) and not engine.is_live:
                weights = node.args[engine.input_count :]
                self._frozen.append((engine, [capture.names[sources[x]] for x in weights]))
                with graph.inserting_before(node):
                    inputs = node.args[: engine.input_count]
                    node.replace_all_uses_with(graph.call_function(_runner(engine), inputs))
                graph.erase_node(node)
        # The rest come with each call: live weights, state, and what PyTorch's segments read.
        self._passed_names: list[str] = []
        for node in reversed([x for x in placeholders if sources[x] in capture.borrowed]):
            if not node.users:
                graph.erase_node(node)
                continue
            if (first := next(iter(graph.nodes))) is not node:
                first.prepend(node)
            self._passed_names.insert(0, capture.names[sources[node]])
        self._forward = fx.GraphModule(dict(modules), graph).forward

    def load(self, values: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """Loads the weights. Returns those that it keeps copies of, whose changes it would miss."""
        values = {**values, **self._constants}
        self._passed = [values[name] for name in self._passed_names]
        copied = []
        for each, names in self._frozen:
            weights = [values[name] for name in names]
            each.load(weights)
            copied += [weights[k] for k in each.engine.prepared()]
        self.is_loaded = True
        return copied

    def __call__(self, *inputs: torch.Tensor) -> Any:
        if self._is_whole:
            return self._rebuild(iter(self._forward(*self._passed, *inputs)))
        # The graph already has the casts that autocast would add.
        with torch.no_grad(), DisableAutocast():
            return self._rebuild(iter(self._forward(*self._passed, *inputs)))


def _runner(engine: BorrowingEngine) -> Callable[..., Any]:
    def run_engine(*inputs: Any) -> Any:
        outputs = engine.run(*inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    return run_engine


def _refuse_random_numbers(graph: fx.Graph) -> None:
    """An engine draws other numbers than eager does from the same seed."""
    for node in filter(has_effect, graph.nodes):
        op: Any = node.target
        is_idle = "dropout" in op.name() and node.args[1] == 0
        if torch.Tag.nondeterministic_seeded in op.tags and not is_idle:
            advice = " Call eval() on the model." * ("dropout" in op.name())
            raise Unsupported(f"it draws random numbers, in {op_name(op)}.{advice}")
