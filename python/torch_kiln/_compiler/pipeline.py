"""From a captured graph to a compiled module: the steps that all frontends share."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from .. import logging
from .._common.device import resolve_device
from .._common.settings import CompilationSettings
from .._core import Unsupported
from .._frontend.exported_program import capture_program
from .._graph.aliasing import Aliasing
from .._graph.capture import Capture
from .._graph.nodes import calls_of, device_of, list_ops, op_name
from .._graph.signature import Example, Signature
from .._lowering.lower import unsupported_nodes
from .._precision.autocast import calibrated, mark_float32_ops
from .._precision.quantize import quantized
from .._precision.sparsity import mark_sparse
from .._runtime.debug_hooks import note_module
from .._runtime.derived_tensors import Dependent, find_dependents
from .._runtime.interface import Interface
from .._runtime.module import CompiledModule
from .._runtime.weight_encoding import WeightEncoding
from .._tracing.contiguous_calls import guard_strides
from .._tracing.training_mode import warn_of_training
from ..logging import _logger
from .assemble import Assembler
from .dry_run import print_dry_run
from .partition import Segment, excluded_nodes, is_passable, partition


class IncompleteCompilation(Unsupported, AssertionError):
    """`require_full_compilation` cannot be met. Torch-TensorRT raises AssertionError for that."""


@dataclasses.dataclass
class Prepared:
    """A program that is ready to be lowered. The other fields are those of an `Interface`."""

    capture: Capture
    signature: Signature
    settings: CompilationSettings
    fingerprint: str
    kept_wide: str
    constants: list[str]
    codings: Sequence[WeightEncoding]
    sparse: list[tuple[str, int]]
    dependents: list[Dependent]


def prepare(
    program: torch.export.ExportedProgram,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    settings: CompilationSettings,
) -> Prepared:
    """Captures, calibrates and quantizes a program."""
    capture, signature = capture_program(program, args, kwargs, settings)
    settings, kept_wide = calibrated(capture, signature, settings)
    fingerprint, given = capture.identity(), set(capture.owned)
    dependents = find_dependents(program, capture)
    guard_strides(capture, program)
    quantization = quantized(capture, signature, settings)
    capture, codings = quantization.capture, quantization.codings
    derived = {name for each in codings for name in each.names()}
    ranges = [capture.names[key] for key in capture.owned if key not in given]
    return Prepared(
        capture,
        signature,
        settings.without_calibration(),
        fingerprint,
        kept_wide="\n".join(filter(None, (kept_wide, quantization.report))),
        constants=[
            *program.constants,
            *(x for x in capture.names.values() if x.rpartition(".")[0] in program.constants),
            *(name for name in ranges if name not in derived),
            *(name for x in codings if x.weight in program.constants for name in x.names()),
        ],
        codings=codings,
        sparse=list(mark_sparse(capture)) if settings.sparse_weights else [],
        dependents=dependents,
    )


def compile_program(
    program: torch.export.ExportedProgram,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    settings: CompilationSettings,
) -> CompiledModule:
    resolve_device(settings.device)  # Fails before the slow part, if it does.
    warn_of_training(program)
    return build(prepare(program, args, kwargs, settings))


def build(prepared: Prepared) -> CompiledModule:
    capture, settings = prepared.capture, prepared.settings
    device = resolve_device(settings.device)
    built = assemble(capture, settings, device)
    inputs = capture.inputs
    interface = Interface(
        prepared.signature,
        device,
        input_devices=[built.placed(device_of(node)) for node in inputs],
        written=[k for k, node in enumerate(inputs) if built.aliasing.is_written(node)],
        examples=[Example.of(node.meta["val"]) for node in inputs],
        settings=dataclasses.replace(
            settings.without_custom_cache(),
            torch_executed_ops=list(map(op_name, settings.torch_executed_ops or ())),
            autocast_excluded_ops=list(map(op_name, settings.autocast_excluded_ops or ())),
        ),
        weights=built.places,
        fingerprint=prepared.fingerprint,
        fallbacks=built.fallbacks,
        kept_wide=prepared.kept_wide,
        constants=prepared.constants,
        codings=prepared.codings,
        sparse=prepared.sparse,
        zeroed_state=[name for name, x in built.attributes.items() if _is_zeroed_state(name, x)],
        dependents=prepared.dependents,
    )
    if not built.is_whole and not settings.dryrun:
        interface.checked = [
            k
            for k, node in enumerate(inputs)
            if is_passable(node) and not built.is_off_device(node)
        ]
        interface.checker = built.make_checker([inputs[k] for k in interface.checked])
    if settings.offload_module_to_cpu:
        built.offload_weights()
    module = CompiledModule(built.attributes, built.graph, interface)
    note_module(module)
    return module


def assemble(
    capture: Capture,
    settings: CompilationSettings,
    device: torch.device,
    pinned: Collection[fx.Node] = (),
) -> Assembler:
    """Partitions the graph and builds its engines.

    The `pinned` nodes run in PyTorch, but are not reported as fallbacks.
    """
    graph = capture.gm.graph
    aliasing = Aliasing(graph)
    excluded = excluded_nodes(graph, settings)
    mark_float32_ops(capture, settings)
    with _verbosity(settings):
        _logger.debug("Captured %s", graph)
        # Finding the unsupported nodes costs a lowering, so first try to build the whole graph.
        if not (excluded or pinned or settings.dryrun or aliasing.writes_shared_input()):
            built = Assembler(capture, aliasing, settings, device)
            try:
                built.add_whole()
            except Unsupported as error:
                refusal: Unsupported | None = error
            else:
                built.finish()
                return built
        else:
            refusal = None

        unsupported = unsupported_nodes(capture.gm)
        reasons = {n: why for n, why in (unsupported | excluded).items() if n not in pinned}
        if settings.require_full_compilation and (reasons or refusal):
            raise IncompleteCompilation(
                "require_full_compilation is set, but the graph cannot be one engine:\n"
                + (list_ops(reasons) or f"  {refusal}")
            )
        least = settings.min_block_size if reasons else 0
        held = {*capture.owned, *capture.borrowed}
        weights = [n for n in graph.nodes if n.name in held and not aliasing.is_written(n)]
        segments = partition(graph, aliasing, {*reasons, *pinned}, least, weights)
        if settings.dryrun:
            print_dry_run(segments, reasons, settings)
            segments = [Segment(False, calls_of(graph))]

        built = Assembler(capture, aliasing, settings, device)
        for index, segment in enumerate(segments):
            try:
                built.add(index, segment)
            except Unsupported as error:
                # Each op is supported, but not this combination of them.
                if settings.require_full_compilation:
                    raise
                reasons[segment.nodes[0]] = f"with {segment.op_count - 1} more ops, as {error}"
                built.add(index, Segment(False, segment.nodes))
        built.finish()
        built.fallbacks = list_ops(reasons)
        if unexpected := {n: why for n, why in reasons.items() if n not in excluded}:
            _logger.warning("These ops run in PyTorch:\n%s", list_ops(unexpected))
        return built


def _is_zeroed_state(name: str, value: Any) -> bool:
    is_state = isinstance(value, torch.Tensor) and not name.startswith("_frozen_")
    return is_state and value.layout == torch.strided and not (value != 0).any()


@contextlib.contextmanager
def _verbosity(settings: CompilationSettings) -> Iterator[None]:
    with logging.debug() if settings.debug else contextlib.nullcontext():
        yield
