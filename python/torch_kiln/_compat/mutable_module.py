"""A stand-in for a model that keeps its engine up to date as the model changes."""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .._common.atomic_file import replacing
from .._common.settings import parse_settings
from .._compiler.pipeline import compile_program
from .._core import InputError
from .._files.archives import checked_archive
from .._model_state.snapshot import Snapshot
from .._pickles import reduced, stable_pickle
from .._pytorch.internals import GLOBAL_HOOKS, HOOK_TABLES
from .._runtime.compare import cloned
from .._runtime.module import CompiledModule
from .._runtime.weight_changes import stamp_of
from .._runtime.weight_streaming import weight_streaming
from .._tools.refit import refit
from .._tracing.checked_tracer import FILLS_TABLES, paths_of_state
from .._tracing.export_module import export_examples
from .._tracing.untraceable import Untraceable
from ..logging import _warn_once

_UNTRACED: dict[str, Any] = dict(
    _snapshot=None, _autocast=None, _constants={}, _paths={}, _untraceable=None
)


@stable_pickle
class RefitFlag(enum.Enum):
    UNKNOWN = enum.auto()
    NEEDS_REFIT = enum.auto()
    NEEDS_RECOMPILE = enum.auto()
    LIVE = enum.auto()


@stable_pickle
class RefitState:
    def __init__(self) -> None:
        self._flag = RefitFlag.NEEDS_RECOMPILE

    def get_state(self) -> RefitFlag:
        return self._flag

    def set_state(self, flag: RefitFlag) -> None:
        self._flag = flag


class MutableTorchTensorRTModule:
    """Takes the place of a model, and keeps its engine up to date as the model changes.

    It compiles at the first call, refits when weights change, and compiles again when shapes or
    layers do. It has the attributes of the model, and counts as an instance of the model's class,
    so it can replace a part of a pipeline. A model that cannot be traced faithfully runs in
    PyTorch, with a warning.

    Args:
        pytorch_model: The model. It stays available as `original_model`.
        prefer_deferred_runtime_asserts_over_guards: Has no effect.
        weight_streaming_budget: With `enable_weight_streaming`, the bytes of weights to keep on the
            GPU.
        settings: Fields of `CompilationSettings`. Each call takes a checksum of the weights, unless
            `freeze_weights` is set.
    """

    original_model: torch.nn.Module
    gm: CompiledModule | None
    refit_state: RefitState
    _settings: dict[str, Any]
    _ranges: Any
    # The names, shapes and dtypes of the weights that were compiled, and a stamp of their values.
    _layout: list[Any]
    _stamps: list[Any]
    # All else that may have steered the tracing, and the state of autocast then.
    _snapshot: Snapshot | None
    _autocast: Any
    # The tensors that the engines read besides the weights, such as plain attributes.
    _constants: dict[str, Any]
    # Where the model holds the engines' state.
    _paths: dict[str, tuple[str, bool]]
    # While calls run in PyTorch: the layers, hooks and modes with which no trace held.
    _untraceable: list[Any] | None
    _budget: int | None

    def __init__(
        self,
        pytorch_model: torch.nn.Module,
        *,
        prefer_deferred_runtime_asserts_over_guards: bool = False,
        weight_streaming_budget: int | None = None,
        **settings: Any,
    ) -> None:
        parse_settings(settings)
        vars(self).update(original_model=pytorch_model, gm=None, refit_state=RefitState())
        vars(self).update(_settings=settings, _ranges=None, _layout=[], _stamps=[])
        vars(self).update(_UNTRACED, _budget=weight_streaming_budget)

    def set_expected_dynamic_shape_range(
        self, args_dynamic_shape: Sequence[Any], kwargs_dynamic_shape: Mapping[str, Any]
    ) -> None:
        """Declares the sizes that vary, so that one engine serves them all.

        Args:
            args_dynamic_shape: For each tensor among the positional arguments, `{axis:
                torch.export.Dim(...)}`, nested as the arguments are.
            kwargs_dynamic_shape: The same, by keyword.
        """
        self._ranges = args_dynamic_shape, kwargs_dynamic_shape
        self.refit_state.set_state(RefitFlag.NEEDS_RECOMPILE)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compiles or refits if that is needed, and then computes what the model would."""
        model = self.original_model
        kwargs = _without_default_nones(model, kwargs)
        if self._untraceable is not None and self._untraceable == _outline(model):
            return model(*args, **kwargs)
        weights = _weights_of(model)
        flag = self.refit_state.get_state()
        is_same = _layout_of(weights) == self._layout and self._is_as_traced()
        if self.gm is not None and flag is not RefitFlag.NEEDS_RECOMPILE and is_same:
            weights = self._constants | weights
            stamps = self._stamps_of(weights)
            # A refit refuses what needs a new engine, such as weights that are no longer tied.
            with contextlib.suppress(InputError):
                if flag is RefitFlag.NEEDS_REFIT or stamps != self._stamps:
                    known = self.gm._interface.weights.keys() - self.gm._state().keys()
                    refit(self.gm, {name: x for name, x in weights.items() if name in known})
                    self._stamps = stamps
                self.refit_state.set_state(RefitFlag.LIVE)
                return self._run(args, kwargs)
        return self._compile_and_run(args, kwargs)

    __call__ = forward

    def _compile_and_run(self, args: Any, kwargs: Any) -> Any:
        model = self.original_model
        examples, results = cloned((args, kwargs)), []
        try:
            program = self._trace(*examples)
            if program.graph_module.meta[FILLS_TABLES] and not self._ranges:
                # Later calls, also with other shapes, may depend on what this one leaves.
                results.append(model(*args, **kwargs))
                program = self._trace(*examples)
        except Untraceable as reason:
            if self._settings.get("require_full_compilation"):
                raise
            _warn_once(f"{type(model).__name__} runs in PyTorch, because {reason}")
            self.gm, self._untraceable = None, _outline(model)
            return results[0] if results else model(*args, **kwargs)
        self.gm = compile_program(program, (), {}, parse_settings(self._settings))
        self._constants = dict(program.constants)
        self._paths = paths_of_state(model, program, self.gm)
        self.gm._follow(model, self._paths)
        weights = _weights_of(model)
        self._layout = _layout_of(weights)
        self._snapshot, self._autocast, self._untraceable = Snapshot(model), _autocast(), None
        if self._budget is not None:
            weight_streaming(self.gm).device_budget = self._budget
        self.refit_state.set_state(RefitFlag.LIVE)
        self._stamps = self._stamps_of(self._constants | weights)
        return results[0] if results else self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any) -> Any:
        assert self.gm is not None and self._snapshot is not None
        if self.gm._follower is None:
            return self.gm(*args, **kwargs)
        # The model may be on the CPU, and then has its own copy of the state.
        apart = list(self.gm._follower.apart())
        for place, ours, _ in apart:
            _copy(place.get(), ours)
        result = self.gm(*args, **kwargs)
        for place, ours, is_replaced in self.gm._follower.apart() if apart else ():
            if is_replaced:
                place.set(ours.to(place.get().device))
            else:
                _copy(ours, place.get())
        self._snapshot.watch.accept()
        return result

    def _is_as_traced(self) -> bool:
        """Whether the model has changed in no more than the values of its weights."""
        if self._snapshot is None or self._autocast != _autocast():
            return False
        if not self._snapshot.watch.is_current():
            now, state = Snapshot(self.original_model), [x for x, _ in self._paths.values()]
            if now.structure(state) != self._snapshot.structure(state):
                return False
            self._snapshot = now
        return True

    def _stamps_of(self, weights: Mapping[str, torch.Tensor]) -> list[Any]:
        assert self.gm is not None
        interface, state = self.gm._interface, self.gm._state()
        copied = [
            weights[name]
            for name, places in interface.weights.items()
            if name in weights and places and name not in state
        ]
        copied += [weights[x.weight] for x in interface.codings if x.weight in weights]
        return stamp_of(copied, interface.settings)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
        dynamic: Any = None
        if self._ranges:
            dynamic = torch.export.ShapesCollection()
            _mark(dynamic, (args, kwargs), self._ranges)
        strict = parse_settings(self._settings).strict
        return export_examples(self.original_model, (args, kwargs), dynamic, strict)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the model's `load_state_dict`. The next call refits the engine."""
        if self.refit_state.get_state() is RefitFlag.LIVE:
            self.refit_state.set_state(RefitFlag.NEEDS_REFIT)
        return self.original_model.load_state_dict(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> MutableTorchTensorRTModule:
        """Moves or casts the model, as `nn.Module.to` does, and returns this module.

        The engine follows the model to another GPU, but not to the CPU.
        """
        model = self.original_model
        before = {x.device for x in model.parameters()}
        model.to(*args, **kwargs)
        for device in {x.device for x in model.parameters() if x.is_cuda} - before:
            self._settings = self._settings | {"device": device}
            self.refit_state.set_state(RefitFlag.NEEDS_RECOMPILE)
        return self

    @staticmethod
    def save(module: MutableTorchTensorRTModule, path: str | os.PathLike[str]) -> None:
        """Pickles `module`, with its model and its engine, to `path`."""
        with replacing(path) as file:
            torch.save(module, file)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> MutableTorchTensorRTModule:
        """Returns the module that `save` wrote. A pickle can run code, so load only what you trust.

        Raises:
            InputError: The file is damaged.
        """
        with open(path, "rb") as file:
            checked_archive(file, path)
            file.seek(0)
            loaded = torch.load(file, weights_only=False)
        if type(loaded) is MutableTorchTensorRTModule:
            return loaded
        module = object.__new__(MutableTorchTensorRTModule)
        module.__setstate__(loaded)  # Kiln 0.1.0 saved only the fields.
        return module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original_model)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return *reduced("MutableTorchTensorRTModule"), self._state()

    def _state(self) -> dict[str, Any]:
        """The fields to pickle. `_snapshot` becomes whether the model is still as traced."""
        return vars(self) | dict(_snapshot=self._is_as_traced(), _untraceable=None)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(_UNTRACED | state)
        self._snapshot = Snapshot(self.original_model) if self._snapshot else None
        if self._snapshot and self.gm:
            self.gm._follow(self.original_model, self._paths)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.original_model, name, value)
            if not isinstance(value, torch.nn.Parameter):
                self.refit_state.set_state(RefitFlag.NEEDS_RECOMPILE)


def _weights_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = model.named_parameters(remove_duplicate=False)
    return dict(itertools.chain(parameters, model.named_buffers(remove_duplicate=False)))


def _layout_of(weights: Mapping[str, torch.Tensor]) -> list[Any]:
    return [(name, x.shape, x.dtype) for name, x in weights.items()]


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    with torch.inference_mode(target.is_inference()), torch.no_grad():
        target.copy_(source)


def _autocast() -> list[Any]:
    return [torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")]


def _outline(model: torch.nn.Module) -> list[Any]:
    """The part of a model that stays the same when a call changes its state."""
    layers = ((x, x.training, *(list(vars(x)[k]) for k in HOOK_TABLES)) for x in model.modules())
    return [*map(list, GLOBAL_HOOKS), *layers]


def _without_default_nones(model: torch.nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Drops keywords that repeat a default of None, so that such calls share an engine."""
    if all(value is not None for value in kwargs.values()):
        return kwargs
    optional = _default_to_none(getattr(model.forward, "__func__", model.forward))
    return {name: x for name, x in kwargs.items() if x is not None or name not in optional}


@functools.lru_cache(maxsize=64)
def _default_to_none(function: Any) -> set[str]:
    return {x.name for x in inspect.signature(function).parameters.values() if x.default is None}


def _mark(dynamic: Any, value: Any, ranges: Any) -> None:
    if isinstance(value, torch.Tensor):
        dynamic[value] = ranges or {}
    elif ranges and isinstance(value, Mapping):
        for key, item in value.items():
            _mark(dynamic, item, ranges.get(key))
    elif ranges and isinstance(value, list | tuple):
        for item, part in zip(value, ranges, strict=False):
            _mark(dynamic, item, part)
