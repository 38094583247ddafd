"""Compiles a module for the whole range of sizes that its `Input`s declare.

A trace holds only for sizes that take the same branches of the model. So the model is traced again
at sizes that no program accepts yet, until there are none or the programs are too many. The rest is
then built when it is called for.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _core
from .._common.input import Input
from .._common.settings import CompilationSettings
from .._core import InputError, Unsupported
from .._frontend.other_ways import require_other_sizes, why_no_trace
from .._model_state.snapshot import Snapshot
from .._pytorch.export_internals import is_constraint_violation
from .._pytorch.sizes import is_static
from .._runtime.engine import open_program
from .._runtime.module import WHOLE_ENGINE, CompiledModule
from .._runtime.refit_gate import refitting
from .._runtime.weight_changes import stamp_of
from .._tracing.checked_tracer import paths_of_state
from .._tracing.export_module import COMPARES_SIZES, IS_ONE_CASE, Case, export_module, tracing
from .._tracing.training_mode import warn_of_training
from ..logging import _logger
from .more_programs import Extension, Results, refusal_of
from .pipeline import Prepared, build, prepare

# `compile` builds at most this many programs, and gives up on at most this many kinds of sizes.
MOST_PROGRAMS = 8
_MOST_FAILURES = 16
# The search for gaps takes 64 programs and failures together.
_MOST_SEARCHED = 48
# If this many programs have each fixed one axis, the others are likely to do so too.
_MOST_FIXING = 3


def export_first_case(
    model: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: CompilationSettings,
) -> ExportedProgram:
    """Traces around the typical shapes, or at just those if the model fixes one of their sizes."""
    export = functools.partial(export_module, model, args, kwargs, strict=settings.strict or None)
    try:
        return export(case=Case.AROUND)
    except Exception as error:
        if not is_constraint_violation(error):
            raise
    require_other_sizes(model, (args, kwargs))
    return export(case=Case.AT)


def compile_cases(
    model: torch.nn.Module,
    program: ExportedProgram,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: CompilationSettings,
) -> CompiledModule:
    """Compiles the model's first program, and adds those that the rest of the range needs."""
    warn_of_training(program)
    prepared = prepare(program, args, kwargs, settings)
    module = build(prepared)
    state = paths_of_state(model, program, module)
    if program.graph_module.meta.get(IS_ONE_CASE) and not settings.dryrun:
        declared = _Declared(args, kwargs, prepared, program)
        _mark_varying(module, declared)
        if module._interface.checker is None:
            tracer = _Tracer(model, declared, _for_later_programs(settings))
            _cover(module, tracer, Results.of(prepared.capture), [x for x, _ in state.values()])
        else:
            _warn_of_gap(module, declared)
    module._follow(model, state)
    return module


class _Declared:
    """The range that the user declared. Sizes are those of all flat inputs, in one list."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        first: Prepared,
        program: ExportedProgram,
    ) -> None:
        self._signature = first.signature
        self._names = [first.capture.names[node.name] for node in first.capture.inputs]
        self._inputs = first.signature.flatten(args, kwargs)
        self.bounds = [_bounds_of(each) for each in self._inputs]
        # Axes that the first trace found equal stay so, unless the model may have compared them.
        keeps_ties = not program.graph_module.meta[COMPARES_SIZES]
        symbols: dict[Any, _core.Size] = {}
        self.sizes: list[_core.Size] = []
        for node, given, bounds in zip(
            first.capture.inputs, self._inputs, self.bounds, strict=True
        ):
            for axis, (low, typical, high) in enumerate(bounds):
                traced: Any = node.meta["val"].shape[axis] if low != high else low
                is_tied = keeps_ties and not is_static(traced)
                shared = low != high and given.shared_dims.get(axis)
                key = shared or ((traced.node.expr, low, high) if is_tied else object())
                size = _core.Size.symbol(f"s{len(self.sizes)}", low, high, typical)
                self.sizes.append(_core.Size(low) if low == high else symbols.setdefault(key, size))

    def shapes_of(self, sizes: Sequence[int]) -> list[tuple[int, ...]]:
        rest = iter(sizes)
        return [tuple(itertools.islice(rest, len(bounds))) for bounds in self.bounds]

    def sizes_of(self, inputs: Sequence[Any]) -> list[int] | None:
        """The sizes of a call's flat inputs, if they are in the range."""
        shapes = [[low for low, _, _ in _bounds_of(each)] for each in inputs]
        for shape, bounds in zip(shapes, self.bounds, strict=True):
            pairs = zip(shape, bounds, strict=False)
            if len(shape) != len(bounds) or any(not x[0] <= n <= x[2] for n, x in pairs):
                return None
        return [size for shape in shapes for size in shape]

    def around(self, sizes: Sequence[int]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with these as their typical sizes."""

        def moved(given: Any, shape: tuple[int, ...]) -> Any:
            if isinstance(given, Input) and isinstance(given.shape, dict):
                given = copy.copy(given)
                given.shape, given.profiles = given.shape | {"opt_shape": shape}, []
            return given

        return self._signature.arrange(list(map(moved, self._inputs, self.shapes_of(sizes))))

    def moved_together(self, sizes: Sequence[int]) -> list[int]:
        """Gives an untypical size also to the other inputs that declare the same range for it."""
        keys = [(x, each[:axis].count(x)) for each in self.bounds for axis, x in enumerate(each)]
        pairs = list(zip(keys, sizes, strict=True))
        moved = {key: size for key, size in pairs if size != key[0][1]}
        return [moved.get(key, size) for key, size in pairs]

    def describe(self, sizes: Sequence[int]) -> str:
        inputs = zip(self._names, self.shapes_of(sizes), self.bounds, strict=True)
        varying = [(name, shape) for name, shape, x in inputs if any(a != b for a, _, b in x)]
        return " with ".join(f"'{name}' of shape {shape}" for name, shape in varying)


def _bounds_of(given: Any) -> list[tuple[int, int, int]]:
    """The least, the typical and the largest size of each axis, or value of an int."""
    if isinstance(given, Input):
        return list(zip(*given._bounds(), strict=True))
    return [(n, n, n) for n in (given.shape if isinstance(given, torch.Tensor) else [given])]


def _mark_varying(module: CompiledModule, declared: _Declared) -> None:
    """The first trace may have fixed an axis, which an export of the module must not."""
    interface = module._interface
    interface.examples = [
        dataclasses.replace(example, varying=tuple(k for k, x in enumerate(bounds) if x[0] != x[2]))
        for example, bounds in zip(interface.examples, declared.bounds, strict=True)
    ]


def _for_later_programs(settings: CompilationSettings) -> CompilationSettings:
    """Calibration data need not fit a later program, so that stays in the model's precision."""
    needs_data = not (settings.quantize or "").endswith("_weights")
    if needs_data or settings.calibration is not None or settings.calibrator is not None:
        settings = dataclasses.replace(settings.without_calibration(), quantize=None)
    if settings.autocast_calibration_dataloader is not None:
        changes: Any = dict(autocast_calibration_dataloader=None, autocast_excluded_nodes=[""])
        settings = dataclasses.replace(settings, **changes)
    return settings


class _ModelRefuses(Exception):
    """The model itself fails for these sizes."""


@dataclasses.dataclass
class _Tracer:
    model: torch.nn.Module
    declared: _Declared
    settings: CompilationSettings

    def __post_init__(self) -> None:
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]
        ]

    def trace(self, sizes: Sequence[int]) -> Prepared:
        """Traces as the first program was. Raises `_ModelRefuses` or `Unsupported`."""
        args, kwargs = self.declared.around(sizes)
        _logger.info("Tracing again, for %s", self.declared.describe(sizes))
        with contextlib.ExitStack() as stack:
            for each in self._autocast:
                stack.enter_context(torch.autocast(*each))
            strict = self.settings.strict or None
            try:
                program = export_module(self.model, args, kwargs, strict=strict, case=Case.AT)
            except Unsupported:
                raise
            except Exception as error:
                if (reason := why_no_trace(self.model, (args, kwargs), error)) is None:
                    raise _ModelRefuses(str(error).strip().partition("\n")[0]) from error
                raise Unsupported(f"for them the model is no single graph, as {reason}") from None
            return prepare(program, args, kwargs, self.settings)


def _coverage_of(engine: Any, declared: _Declared) -> _core.Coverage:
    coverage = _core.Coverage(declared.sizes)
    coverage.add(open_program(engine.program).graph)
    return coverage


def _warn_of_gap(module: CompiledModule, declared: _Declared) -> None:
    if gap := _coverage_of(module._interface.checker, declared).find_gap(round=True):
        _logger.warning(
            "The module refuses sizes such as %s. They need a trace of their own, which only a "
            "model that is one engine gets.",
            declared.describe(gap),
        )


def _cover(module: CompiledModule, tracer: _Tracer, results: Results, state: list[str]) -> None:
    declared = tracer.declared
    coverage = _coverage_of(module.get_submodule(WHOLE_ENGINE), declared)
    if (gap := coverage.find_gap(round=True)) is None:
        return
    extension, failures = Extension(module, results), 0
    tried: list[list[int]] = []
    fixing = _Fixing(declared)
    fixing.note(open_program(module.engines()[0].program).graph)

    def add(sizes: list[int]) -> bool:
        if sizes in tried:
            return False
        tried.append(sizes)
        with contextlib.suppress(_ModelRefuses):
            program = extension.add(tracer.trace(sizes), sizes)
            coverage.add(program)
            fixing.note(program)
            return True
        return False

    def tries(gap: list[int]) -> Iterator[list[int]]:
        """The model may refuse `gap`, and yet take other sizes of its kind."""
        yield gap
        if (nearest := coverage.find_gap(round=False)) not in (None, gap):
            yield nearest
        if (even := declared.moved_together(gap)) not in (gap, nearest):
            if not extension.accepts(even):
                yield even

    while gap and extension.program_count() < MOST_PROGRAMS and not fixing.is_endless():
        if failures == _MOST_FAILURES:
            break
        try:
            is_added = any(map(add, tries(gap)))
        except Unsupported as error:
            is_added = False
            _logger.warning(
                "The module refuses sizes such as %s: %s", declared.describe(gap), error
            )
        if not is_added:
            coverage.give_up(gap)
            failures += 1
        gap = coverage.find_gap(round=True)
    if extension.program_count() > 1:
        extension.finish()
    if gap:
        module._set_missing_sizes(missing := _MissingSizes(tracer, results, coverage, state))
        _logger.warning("Some sizes are built when they first come: %s", missing.describe())


class _Fixing:
    """Counts for each axis the programs that take just one size on it."""

    def __init__(self, declared: _Declared) -> None:
        self._declared = declared
        self._counts: dict[tuple[int, int], int] = {}

    def note(self, program: _core.Graph) -> None:
        ports = _core.Signature(program).inputs
        for k, (port, bounds) in enumerate(zip(ports, self._declared.bounds, strict=False)):
            # A complex port has one more axis, and an int has none.
            axes = zip(port.min, port.max, bounds, strict=False)
            for axis, (least, most, (low, _, high)) in enumerate(axes):
                if least == most > 1 and high - low >= MOST_PROGRAMS:
                    self._counts[k, axis] = self._counts.get((k, axis), 0) + 1

    def is_endless(self) -> bool:
        return max(self._counts.values(), default=0) >= _MOST_FIXING


class _MissingSizes:
    """Keeps the model, to trace it for each call that needs a new program."""

    def __init__(
        self, tracer: _Tracer, results: Results, coverage: _core.Coverage, state: list[str]
    ) -> None:
        self._tracer, self._results, self._coverage, self._state = tracer, results, coverage, state
        snapshot = Snapshot(tracer.model)
        self._structure, self._stamp = snapshot.structure(state), self._stamp_of(snapshot)
        self._accepted: set[tuple[int, ...]] = set()

    def __copy__(self) -> _MissingSizes:
        twin = object.__new__(_MissingSizes)
        vars(twin).update(vars(self), _coverage=copy.copy(self._coverage), _accepted=set())
        return twin

    def describe(self) -> str:
        declared = self._tracer.declared
        gaps = (self._coverage.find_gap(is_round) for is_round in (False, True))
        examples = dict.fromkeys(declared.describe(gap) for gap in gaps if gap)
        return (
            "the model needs more programs for its declared range than are built at once. There "
            f"is none yet for sizes such as {', or '.join(examples)}."
        )

    def provide(self, module: CompiledModule, inputs: Sequence[Any]) -> None:
        is_wellformed = all(isinstance(each, torch.Tensor | int) for each in inputs)
        sizes = self._tracer.declared.sizes_of(inputs) if is_wellformed else None
        if sizes is None or tuple(sizes) in self._accepted:
            return
        with tracing, refitting:
            if refusal_of(open_program(module.engines()[0].program).graph, sizes):
                # A trace changes the model for a while, and other calls may read its state.
                with module._gate.closed():
                    self._add(module, sizes)
            self._accepted.add(tuple(sizes))

    def _add(self, module: CompiledModule, sizes: list[int]) -> None:
        tracer = self._tracer
        refusal = f"the module has no program for {tracer.declared.describe(sizes)}"
        snapshot = Snapshot(tracer.model)
        if snapshot.structure(self._state) != self._structure:
            raise InputError(f"{refusal}, and the model has changed since it was compiled")
        is_stale = module._is_refitted or self._stamp_of(snapshot) != self._stamp
        why_not = "the weights have changed since the model was compiled" if is_stale else ""
        # A refit may have ended the weights' sparsity.
        is_sparse = tracer.settings.sparse_weights and not is_stale
        tracer = copy.copy(tracer)
        tracer.settings = dataclasses.replace(tracer.settings, sparse_weights=is_sparse)
        extension = Extension(module, self._results)
        try:
            program = extension.add(tracer.trace(sizes), sizes, why_not)
        except (_ModelRefuses, Unsupported) as error:
            raise InputError(f"{refusal}: {error}") from error
        extension.finish()
        if extension.program_count() <= _MOST_SEARCHED:
            self._coverage.add(program)
            if self._coverage.find_gap(round=False) is None:
                module._set_missing_sizes(None)

    def _stamp_of(self, snapshot: Snapshot) -> list[Any]:
        tensors = (x for path, x in snapshot.tensors.items() if path not in self._state)
        return stamp_of(tensors, dataclasses.replace(self._tracer.settings, freeze_weights=False))
