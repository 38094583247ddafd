"""Compares a compiled module with eager PyTorch, and finds where they part."""

from __future__ import annotations

import bisect
import contextlib
import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from .._common.input import gather_inputs
from .._common.settings import CompilationSettings, allows_tf32, engine_options
from .._compiler.graph_breaks import GraphBreakModule
from .._compiler.pipeline import assemble
from .._frontend.exported_program import capture_program
from .._frontend.other_ways import export_in_any_way
from .._frontend.torchscript.reader import export_script
from .._graph.capture import Capture, graph_module
from .._graph.nodes import calls_of, origin_of
from .._pickles import stable_pickle
from .._pytorch.internals import pytree
from .._runtime.checked_calls import checked_calls
from .._runtime.compare import call_apart, cloned, difference, tolerance_for
from .._runtime.module import compiled_module_of
from .._tracing.checked_tracer import keeping_attributes
from ..logging import errors
from .ties import choice_behind, is_near_tie

_CAUSES = {
    "overflow": "A value there exceeds float16. Use bfloat16, or float32.",
    "rounding": "The model amplifies rounding errors there. Use a wider dtype.",
    "tie": "It chooses between values that are equal, or nearly, so either choice is right. Try "
    "inputs without such ties.",
    "unknown": "The module has graph breaks, so Kiln cannot find where. Try "
    "torch_kiln.verify on a part of the model that is one graph.",
    "fault": "Rounding does not explain it, so this is a fault in Kiln. Please report it.",
    "quantization": "The model is quantized. Pass the `tolerance` that you accept, or compile with "
    "a `quantize_error_budget`.",
    "weights": "An engine built from the model as it is now agrees with it. Have its weights or "
    "state changed since compiling? If not, this is a fault in Kiln.",
}


@stable_pickle
@dataclasses.dataclass(frozen=True)
class Verification:
    """The result of `verify`. It is true if the results agree, and prints as an explanation.

    Attributes:
        error: The largest relative L2 error of any result.
        tolerance: The error that was accepted.
        cause: None, "overflow", "rounding", "tie" for a choice between nearly equal values,
            "quantization", "weights" if they changed after compiling, "unknown" for a module with
            graph breaks, or "fault" for a bug in Kiln.
        op: The op at which the results first diverge, if one was found.
        module: The path of its module in the model.
        source: Its file and line.
    """

    error: float
    tolerance: float
    cause: str | None = None
    op: str = ""
    module: str = ""
    source: str = ""

    def __bool__(self) -> bool:
        return self.cause is None

    def __str__(self) -> str:
        verdict = "agree with" if self else "differ from"
        text = f"The results {verdict} eager's: the error is {self.error:.1e}"
        text += f", and the tolerance {self.tolerance:.0e}."
        if self.op:
            place = (self.module and f" in '{self.module}'") + (
                self.source and f" at {self.source}"
            )
            text += f"\n  They part at {self.op}{place}."
        return text if self.cause is None else f"{text}\n  {_CAUSES[self.cause]}"


@torch.no_grad()
def verify(
    compiled: torch.nn.Module,
    model: torch.nn.Module | ExportedProgram,
    inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    *,
    tolerance: float | None = None,
) -> Verification:
    """Compares a compiled module with eager PyTorch, and finds the op at which they diverge.

    On a mismatch it compiles shorter and shorter parts of the model, which can take a while. The
    inputs and the state of both modules are left as they were.

    Args:
        compiled: A compiled or loaded module.
        model: The module or exported program that it was compiled from.
        inputs: Real positional arguments, not `Input`s.
        kwarg_inputs: Real keyword arguments.
        tolerance: The largest relative L2 error to accept. The default suits the least precise
            dtype in use: 1e-9 for float64, 1e-4 for float32, 1e-2 for float16 and TF32, and 5e-2
            for bfloat16.

    Returns:
        A `Verification`, which is true if the results agree. Print it for an explanation.
    """
    has_breaks = isinstance(compiled, GraphBreakModule)
    module: Any = compiled if has_breaks else compiled_module_of(compiled)
    settings = module._settings if has_breaks else module._interface.settings
    device = settings.device if has_breaks else module._interface.device
    args, kwargs = gather_inputs(inputs, None, kwarg_inputs)
    eager = model.module() if isinstance(model, ExportedProgram) else model
    with checked_calls(), keeping_attributes(module) if has_breaks else contextlib.nullcontext():
        actual = call_apart(module, args, kwargs)
    with keeping_attributes(eager):
        expected = call_apart(eager, args, kwargs)
    if tolerance is None:
        tolerance = _tolerance(settings, device, [expected, list(eager.parameters())])
    error = difference(actual, expected)
    if error <= tolerance:
        return Verification(error, tolerance)
    if has_breaks:
        return Verification(error, tolerance, "quantization" if settings.quantize else "unknown")
    if module._interface.codings:
        return Verification(error, tolerance, "quantization")

    if isinstance(model, torch.jit.ScriptModule):
        model = export_script(model, args, kwargs)
    elif not isinstance(model, ExportedProgram):
        model = export_in_any_way(model, args, kwargs, strict=settings.strict or None)
    capture, signature = capture_program(model, (), {}, settings)
    search = _Search(capture, signature.flatten(args, kwargs), device, tolerance)
    node = search.first_divergence(settings)
    if node is None:
        return Verification(error, tolerance, "weights")
    return Verification(error, tolerance, search.cause(node, settings), *origin_of(node))


def _tolerance(settings: CompilationSettings, device: torch.device, tensors: Any) -> float:
    dtypes = {x.dtype for x in pytree.tree_leaves(tensors) if torch.is_tensor(x)}
    if lowered := engine_options(settings)["precision"]:
        dtypes.add(getattr(torch, lowered))
    # TF32 has the mantissa of float16.
    if torch.float32 in dtypes and device.type == "cuda":
        dtypes |= {torch.half} if any(allows_tf32(settings)) else set()
    return tolerance_for(dtypes)


class _InFloat64(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return torch.float64
            return value.double() if torch.is_tensor(value) and value.is_floating_point() else value

        return target(*pytree.tree_map(widen, args), **pytree.tree_map(widen, kwargs))


@dataclasses.dataclass
class _Search:
    """Runs the model up to one node, which keeps the fusions before it as they were."""

    capture: Capture
    inputs: list[Any]
    device: torch.device
    tolerance: float

    def first_divergence(self, settings: CompilationSettings) -> fx.Node | None:
        """A node that differs although none of its operands does."""
        graph = self.capture.gm.graph
        differs: dict[fx.Node, bool] = {}

        def check(node: fx.Node) -> bool:
            if node not in differs:
                differs[node] = self._error(node, settings) > self.tolerance
            return differs[node]

        nodes = [node for node in calls_of(graph) if torch.is_tensor(node.meta.get("val"))]
        order = {node: position for position, node in enumerate(nodes)}
        results = [n for n in reversed(nodes) if all(user.op == "output" for user in n.users)]
        found = next(filter(check, results + _tensor_operands(graph.output_node())), None)
        while found is not None:
            earlier = sorted(_ancestors(found) & order.keys(), key=order.__getitem__)
            found = earlier[bisect.bisect_left(earlier, True, hi=len(earlier) - 1, key=check)]
            operand = next(filter(check, _tensor_operands(found)), None)
            if operand is None:
                return found
            found = operand
        return None

    def cause(self, node: fx.Node, settings: CompilationSettings) -> str:
        part = self._up_to(node)
        actual, expected = self._in_kiln(part, settings), self._in_pytorch(part)
        if not expected.is_floating_point() and self._is_tie(node, actual, expected, settings):
            return "tie"
        exact = self._in_pytorch(part, _InFloat64)
        lowered = engine_options(settings)["precision"]
        if not torch.equal(actual.isfinite().cpu(), expected.isfinite().cpu()):
            operands = [
                self._in_pytorch(self._up_to(n), _InFloat64)
                for n in node.all_input_nodes
                if torch.is_tensor(n.meta.get("val"))
            ]
            is_half = lowered == "float16" or expected.dtype == torch.half
            limit = torch.finfo(torch.half).max
            if is_half and any((x.double().abs() > limit).any() for x in (exact, *operands)):
                return "overflow"
        eager_error = difference(expected, exact)
        if math.isfinite(eager_error) and difference(actual, exact) <= 4 * eager_error:
            return "rounding"
        unrounded = dataclasses.replace(
            settings, enabled_precisions=None, enable_autocast=False, disable_tf32=True
        )
        return "rounding" if self._error(node, unrounded) <= self.tolerance else "fault"

    def _is_tie(
        self, node: fx.Node, actual: Any, expected: Any, settings: CompilationSettings
    ) -> bool:
        """Whether indices, counts or flags differ only as rounding of their operands allows."""
        if (choice := choice_behind(node)) is not None:
            part = self._up_to(choice.all_input_nodes[0])
            scores = self._in_kiln(part, settings), self._in_pytorch(part)
            return is_near_tie(choice, scores, (actual, expected))
        # At a threshold, eager's op gives Kiln's result from Kiln's operands.
        operands = node.all_input_nodes
        if not all(torch.is_tensor(each.meta.get("val")) for each in operands):
            return False
        values = {each: self._in_kiln(self._up_to(each), settings) for each in operands}
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        return difference(actual, node.target(*args, **kwargs)) == 0  # type: ignore[operator]

    def _error(self, node: fx.Node, settings: CompilationSettings) -> float:
        part = self._up_to(node)
        return difference(self._in_kiln(part, settings), self._in_pytorch(part))

    def _up_to(self, last: fx.Node) -> Capture:
        graph = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in self.capture.gm.graph.nodes:
            if node.op == "placeholder" or node <= last:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output((copies[last],))
        part = copy.copy(self.capture)
        part.gm = graph_module(self.capture.gm, graph)
        return part

    def _in_pytorch(self, part: Capture, kind: type[fx.Interpreter] = fx.Interpreter) -> Any:
        given = (
            dict(zip((node.name for node in part.inputs), self.inputs, strict=True)) | part.owned
        )
        values = cloned([given[node.name] for node in part.gm.graph.find_nodes(op="placeholder")])
        if kind is _InFloat64:
            values = [
                x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in values
            ]
        return kind(part.gm).run(*values)[0]

    def _in_kiln(self, part: Capture, settings: CompilationSettings) -> Any:
        part = dataclasses.replace(part, owned=cloned(part.owned))
        with errors():
            built = assemble(part, settings, self.device)
        inputs = pytree.tree_map_only(
            torch.Tensor, lambda x: x.to(self.device, copy=True), self.inputs
        )
        return fx.GraphModule(built.attributes, built.graph)(*inputs)[0]


def _tensor_operands(node: fx.Node) -> list[fx.Node]:
    """The nearest calls before `node` that yield a tensor."""
    return [
        found
        for source in node.all_input_nodes
        if source.op == "call_function"
        for found in (
            [source] if torch.is_tensor(source.meta.get("val")) else _tensor_operands(source)
        )
    ]


def _ancestors(node: fx.Node) -> set[fx.Node]:
    found, pending = {node}, [node]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return found
