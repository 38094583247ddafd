"""The backend of `torch.compile`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from .._common.device import resolve_device
from .._common.settings import CompilationSettings, parse_settings
from .._core import InputError, PlatformError, Unsupported
from .._frontend.extensions import PASSES
from .._frontend.flatten import Flattener, uses_vmap
from .._graph.aliasing import Aliasing, storages_of, written_by
from .._graph.capture import Capture
from .._graph.nodes import PATH, calls_of, has_effect, path_in_model
from .._graph.storage_offsets import Offsets, first_elsewhere, traced_offsets
from .._precision.quantize import quantized
from .._pytorch.eager_strides import with_eager_strides
from .._pytorch.export_internals import through_aot_autograd
from .._pytorch.internals import (
    DisableAutocast,
    FakeTensorMode,
    detect_fake_mode,
    enter_autocast,
    exit_autocast,
    is_traceable_wrapper_subclass,
)
from ..logging import _logger, _warn_once
from .gradients import GRADIENT_WARNING, with_gradients
from .pipeline import IncompleteCompilation, assemble

Flat = Callable[..., Any]

_IS_WEIGHT = "kiln_is_weight"
_ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Flat:
    """Compiles one graph that Dynamo captured. `options` are the settings; `mode` is Inductor's."""
    settings = parse_settings(options or {})
    if settings.offload_module_to_cpu:
        _warn_once("Under torch.compile engines use the model's weights, so none are offloaded.")
    if settings.autocast_calibration_dataloader is not None:
        _warn_once(
            "Calibration data is not used under torch.compile, whose graphs take other inputs than "
            "the model. Use torch_kiln.compile, or autocast_excluded_nodes."
        )
    if settings.calibrator:
        _warn_once("The calibrator is not used under torch.compile. Use torch_kiln.compile.")
        settings = dataclasses.replace(settings.without_calibration(), quantize=None)
    if settings.quantize in ("fp8", "int8") or settings.quantize_error_budget is not None:
        raise InputError(
            "torch.compile cannot calibrate, since its graphs take other inputs than the model. "
            "Use torch_kiln.compile, or a scheme such as quantize='int8_weights'"
        )
    if settings.quantize and not settings.freeze_weights:
        _warn_once(
            "Under torch.compile each call quantizes the weights again, which is slow. If they do "
            "not change, pass freeze_weights=True."
        )
    is_wrapped = any(map(is_traceable_wrapper_subclass, example_inputs))
    if is_wrapped or settings.use_distributed_mode_trace:
        return _unwrapping(gm, example_inputs, settings)
    if not any(map(torch.is_tensor, _attributes(gm).values())):
        return _compile_or_leave(gm, example_inputs, settings)
    gm, held = _lifted(gm)
    fake_mode = detect_fake_mode(example_inputs) or FakeTensorMode()
    fakes = [fake_mode.from_tensor(x, static_shapes=True) for x in held]
    return functools.partial(_compile_or_leave(gm, [*fakes, *example_inputs], settings), *held)


def _attributes(gm: fx.GraphModule) -> dict[fx.Node, Any]:
    return {n: operator.attrgetter(n.target)(gm) for n in gm.graph.find_nodes(op="get_attr")}


def _lifted(gm: fx.GraphModule) -> tuple[fx.GraphModule, list[torch.Tensor]]:
    """A copy whose first inputs are the tensors that the graph holds, and those tensors.

    Dynamo leaves a model's weights in the graph when Inductor's `freezing` is set.
    """
    held = {node: x for node, x in _attributes(gm).items() if torch.is_tensor(x)}
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in held}
    for node, copy in copies.items():
        copy.meta = node.meta | {_IS_WEIGHT: True}
    graph.output(graph.graph_copy(gm.graph, copies))
    return fx.GraphModule(gm, graph), list(held.values())


def _unwrapping(gm: fx.GraphModule, examples: Sequence[Any], settings: CompilationSettings) -> Flat:
    """Compiles through AOTAutograd, which turns subclasses such as DTensor into plain tensors."""

    def forward(plain: fx.GraphModule, inputs: Sequence[Any], weights: Sequence[int]) -> Flat:
        sources = plain.graph.find_nodes(op="placeholder")
        for position in weights:
            sources[position].meta[_IS_WEIGHT] = True
        with torch.no_grad():
            return _compile_or_leave(plain, inputs, settings)

    def backward(plain: fx.GraphModule) -> Flat:
        _warn_once(GRADIENT_WARNING)
        return plain.forward

    return through_aot_autograd(gm, examples, forward, backward)


def _compile_or_leave(
    gm: fx.GraphModule, examples: Sequence[Any], settings: CompilationSettings
) -> Flat:
    try:
        return _compile(gm, examples, settings)
    except (PlatformError, IncompleteCompilation):
        raise
    except Exception as error:
        if settings.pass_through_build_failures or settings.require_full_compilation:
            raise
        _logger.warning(
            "A graph runs in PyTorch, because compiling it failed with %s: %s\n"
            "  Set pass_through_build_failures=True to raise the error instead.",
            *(type(error).__name__, error),
        )
        return gm.forward


def _compile(gm: fx.GraphModule, examples: Sequence[Any], settings: CompilationSettings) -> Flat:
    _fix_constant_floats(gm)
    had_grad = torch.is_grad_enabled()
    with torch.set_grad_enabled(had_grad):
        capture, pinned = _capture(gm, examples, settings)
        leaves_grad = torch.is_grad_enabled()

    graph = capture.gm.graph
    differentiable = [_requires_grad(result) for result in gm.graph.output_node().args[0]]  # type: ignore[union-attr]
    if any(map(_requires_grad, (node for node in gm.graph.nodes if node.op != "placeholder"))):
        # Gradients come from running the graph again, which must then be free of effects.
        aliasing = Aliasing(graph)
        writes = any(map(aliasing.is_written, capture.inputs))
        if writes or pinned or any(map(has_effect, graph.nodes)):
            _warn_once(GRADIENT_WARNING)
            return gm.forward

    # The code around a graph expects its results where eager leaves them.
    if (wanted := resolve_device(settings.device)) != capture.device:
        if capture.device.type == "cpu" and not settings.require_full_compilation:
            _warn_once(f"A graph runs in PyTorch, because none of its tensors is on {wanted}.")
            return gm.forward
        if settings.device is not None:
            _warn_once(
                f"Under torch.compile an engine runs where its tensors are: {capture.device}."
            )

    offsets = traced_offsets(graph, capture.inputs)
    if settings.quantize:
        capture, names = quantized(capture, None, settings).capture, {n.name for n in pinned}
        pinned = [node for node in capture.gm.graph.nodes if node.name in names]
    built = assemble(capture, settings, capture.device, pinned)
    run: Flat = fx.GraphModule(built.attributes, built.graph).forward
    if not built.is_whole:
        run = _without_autocast(run)
    if offsets:
        run = _only_at(offsets, run, gm.forward)
    if any(differentiable):
        run = with_gradients(run, gm.forward, differentiable, capture.device.type, had_grad)
    return run if leaves_grad == had_grad else _leaving_grad_mode(run, leaves_grad)


def _only_at(offsets: Offsets, run: Flat, otherwise: Flat) -> Flat:
    """Falls back for inputs with other storage offsets, which Dynamo does not guard."""
    return lambda *inputs: (otherwise if first_elsewhere(offsets, inputs) else run)(*inputs)


def _requires_grad(node: Any) -> bool:
    example = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    return isinstance(example, torch.Tensor) and example.requires_grad


def _fix_constant_floats(gm: fx.GraphModule) -> None:
    """With dynamic shapes Dynamo passes every float as a tensor, even a norm's epsilon.

    A float that only meets tensors in arithmetic stays an input. The rest become constants, and
    converting them makes Dynamo guard their values.
    """
    for node in gm.graph.find_nodes(op="call_method", target="item"):
        value = node.meta.get("example_value")
        if node.args[0].op != "placeholder" or not isinstance(value, torch.SymFloat):
            continue
        stays = all(
            user.target in _ARITHMETIC and torch.is_tensor(user.meta.get("example_value"))
            for user in node.users
        )
        if not stays and value.node.has_hint():
            for user in list(node.users):
                constants = {n: float(value) if n is node else n for n in user.all_input_nodes}
                user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), constants.get)
            gm.graph.erase_node(node)
    gm.recompile()


class _Interpreter(fx.Interpreter):
    """Runs Dynamo's graph for tracing. It really switches autocast, and inlines checkpoints."""

    def run_node(self, node: fx.Node) -> Any:
        operands = [self.env[n] for n in node.all_input_nodes if torch.is_tensor(self.env[n])]
        result = super().run_node(node)
        with self._set_current_node(node):
            return with_eager_strides(node.target, operands, result)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is enter_autocast:
            return torch.autocast(*args).__enter__()
        if target is exit_autocast:
            return args[0].__exit__(None, None, None)
        if getattr(target, "__name__", "").startswith("manual_seed"):
            raise Unsupported("it sets a seed, which an engine would not do again")
        if getattr(target, "__name__", "") == "_get_data_attr":  # Tracing would lose the view.
            return args[0].detach()
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return type(self)(args[0]).run(*args[1:])
        return super().call_function(target, args, kwargs)


def _capture(
    gm: fx.GraphModule, examples: Sequence[Any], settings: CompilationSettings
) -> tuple[Capture, list[fx.Node]]:
    """Dynamo's graph of Python calls as ATen calls, and the nodes that PyTorch must run."""
    mode = detect_fake_mode(examples) or FakeTensorMode()
    fakes = [mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in examples]

    def run(*inputs: Any) -> Any:
        with fx.traceback.preserve_node_meta():
            return _Interpreter(gm).run(*inputs)

    with mode:
        traced = make_fx(run, pre_dispatch=not uses_vmap(gm), tracing_mode="real")(*fakes)

    flattener = Flattener(settings)
    sources = gm.graph.find_nodes(op="placeholder")
    inputs = [
        flattener.placeholder(source.name, node.meta.get("val", example))
        for source, node, example in zip(
            sources, traced.graph.find_nodes(op="placeholder"), fakes, strict=True
        )
    ]
    for node, source in zip(inputs, sources, strict=True):
        node.meta[PATH] = path_in_model(
            getattr(getattr(source, "_dynamo_source", None), "name", "")
        )
    results = flattener.add(traced, inputs)
    returned: Any = gm.graph.output_node().args[0]
    for ours, theirs in zip(results, returned, strict=True):
        if isinstance(ours, fx.Node) and torch.is_tensor(value := ours.meta.get("val")):
            if value.dtype != theirs.meta.get("example_value", value).dtype and not PASSES:
                raise Unsupported(f"tracing gave '{theirs.name}' another dtype than Dynamo did")
    results, pinned = _with_shared_memory(flattener.graph, results)
    borrowed = frozenset(
        node.name
        for node, source, example in zip(inputs, sources, examples, strict=True)
        if isinstance(example, torch.nn.Parameter)
        or _IS_WEIGHT in source.meta
        or _is_buffer(source)
    )
    capture = Capture(flattener.finish(results), {}, flattener.owned, borrowed, is_fragment=True)
    return capture, pinned


def _is_buffer(placeholder: fx.Node) -> bool:
    """Dynamo finds a module's buffer as `module._buffers[name]`."""
    holder = getattr(getattr(placeholder, "_dynamo_source", None), "base", None)
    return getattr(holder, "member", None) == "_buffers"


def _with_shared_memory(graph: fx.Graph, results: Sequence[Any]) -> tuple[list[Any], list[fx.Node]]:
    """Has PyTorch make the results that are views of an input or of another result.

    Code after a graph break may write to one and read the other, and an engine returns copies.
    """
    outputs = {node for node in results if isinstance(node, fx.Node)}
    holders = [storages_of(node) for node in {*outputs, *graph.find_nodes(op="placeholder")}]
    views: dict[fx.Node, fx.Node] = {}

    def replay(node: fx.Node) -> fx.Node:
        bases = [n for n in node.all_input_nodes if storages_of(n) & storages_of(node)]
        if not bases:
            return node
        if bases[0] in written_by(node):
            return replay(bases[0])
        if node not in views:
            base = replay(bases[0])
            views[node] = graph.node_copy(node, lambda n: base if n is bases[0] else n)
        return views[node]

    shared = {n for n in outputs if sum(bool(storages_of(n) & each) for each in holders) > 1}
    results = [replay(node) if node in shared else node for node in results]
    for node in reversed(calls_of(graph)):
        if node in views and not node.users and node not in results:
            graph.erase_node(node)
    return results, list(views.values())


def _without_autocast(run: Flat) -> Flat:
    """Runs with autocast off, since the graph already has the casts that it would add."""

    def call(*inputs: Any) -> Any:
        with DisableAutocast():
            return run(*inputs)

    return call


def _leaving_grad_mode(run: Flat, enabled: bool) -> Flat:
    def call(*inputs: Any) -> Any:
        outputs = run(*inputs)
        torch.set_grad_enabled(enabled)
        return outputs

    return call
