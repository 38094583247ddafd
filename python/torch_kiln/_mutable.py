"""A stand-in for a model that keeps its engine up to date as the model changes."""

from __future__ import annotations

import contextlib
import copy
import enum
import itertools
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ._archives import checked_archive
from ._changes import stamp_of
from ._compiler import compile_program
from ._core import InputError
from ._module import CompiledModule, cloned
from ._refit import refit
from ._replacing import replacing
from ._settings import parse_settings
from ._streaming import weight_streaming
from .logging import _warn_once


class RefitFlag(enum.Enum):
    UNKNOWN = enum.auto()
    NEEDS_REFIT = enum.auto()
    NEEDS_RECOMPILE = enum.auto()
    LIVE = enum.auto()


class RefitState:
    def __init__(self) -> None:
        self._flag = RefitFlag.NEEDS_RECOMPILE

    def get_state(self) -> RefitFlag:
        return self._flag

    def set_state(self, flag: RefitFlag) -> None:
        self._flag = flag


class MutableTorchTensorRTModule:
    """Compiles at its first call, refits when weights change, and recompiles when shapes do.

    It has the attributes of the model, and counts as an instance of the model's class.
    """

    original_model: torch.nn.Module
    gm: CompiledModule | None
    refit_state: RefitState
    _settings: dict[str, Any]
    _ranges: Any
    # The names, shapes and dtypes of the weights that were compiled, and a stamp of their values.
    _layout: list[Any]
    _stamps: list[Any]
    # The attributes that may have steered the tracing, each with its owner and its value then.
    _switches: list[tuple[dict[str, Any], str, Any]]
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
        vars(self).update(_switches=[], _budget=weight_streaming_budget)

    def set_expected_dynamic_shape_range(
        self, args_dynamic_shape: Sequence[Any], kwargs_dynamic_shape: Mapping[str, Any]
    ) -> None:
        """Takes `{axis: torch.export.Dim}` for each tensor, nested like the arguments."""
        self._ranges = args_dynamic_shape, kwargs_dynamic_shape
        self.refit_state.set_state(RefitFlag.NEEDS_RECOMPILE)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kwargs = {name: value for name, value in kwargs.items() if value is not None}
        model = self.original_model
        weights = dict(
            itertools.chain(
                model.named_parameters(remove_duplicate=False),
                model.named_buffers(remove_duplicate=False),
            )
        )
        layout = [(name, x.shape, x.dtype) for name, x in weights.items()]
        flag = self.refit_state.get_state()
        is_same = layout == self._layout and all(
            type(now := owner.get(name)) is type(value) and now == value
            for owner, name, value in self._switches
        )
        if self.gm is not None and flag is not RefitFlag.NEEDS_RECOMPILE and is_same:
            stamps = self._stamps_of(weights)
            # A refit refuses what needs a new engine, such as weights that are no longer tied.
            with contextlib.suppress(InputError):
                if flag is RefitFlag.NEEDS_REFIT or stamps != self._stamps:
                    known = self.gm._interface.weights
                    refit(self.gm, {name: x for name, x in weights.items() if name in known})
                    self._stamps = stamps
                self.refit_state.set_state(RefitFlag.LIVE)
                return self.gm(*args, **kwargs)
        self.gm, self._layout = self._compile(args, kwargs), layout
        self._switches = _switches(model)
        if self._budget is not None:
            weight_streaming(self.gm).device_budget = self._budget
        self.refit_state.set_state(RefitFlag.LIVE)
        self._stamps = self._stamps_of(weights)
        return self.gm(*args, **kwargs)

    __call__ = forward

    def _stamps_of(self, weights: Mapping[str, torch.Tensor]) -> list[Any]:
        """State that the engines write in the model's own tensor needs no watching."""
        assert self.gm is not None
        interface = self.gm._interface
        copied = [
            weights[name]
            for name, places in interface.weights.items()
            if name in weights and places and not _is_shared(self.gm, places[0], weights[name])
        ]
        copied += [weights[x.weight] for x in interface.codings if x.weight in weights]
        return stamp_of(copied, interface.settings)

    def _compile(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> CompiledModule:
        settings = parse_settings(self._settings)
        args, kwargs = cloned((args, kwargs))
        dynamic: Any = None
        if self._ranges:
            dynamic = torch.export.ShapesCollection()
            _mark(dynamic, (args, kwargs), self._ranges)
        with torch.no_grad():
            program = torch.export.export(
                self.original_model, args, kwargs, dynamic_shapes=dynamic, strict=settings.strict
            )
        return compile_program(program, (), {}, settings)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        if self.refit_state.get_state() is RefitFlag.LIVE:
            self.refit_state.set_state(RefitFlag.NEEDS_REFIT)
        return self.original_model.load_state_dict(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> MutableTorchTensorRTModule:
        _warn_once("A mutable module stays where it is. Move its `original_model` instead.")
        return self

    @staticmethod
    def save(module: MutableTorchTensorRTModule, path: str | os.PathLike[str]) -> None:
        with replacing(path) as file:
            torch.save(vars(module), file)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> MutableTorchTensorRTModule:
        """The file is a pickle, which can run code: load only what you trust."""
        module = object.__new__(MutableTorchTensorRTModule)
        with open(path, "rb") as file:
            checked_archive(file, path)
            file.seek(0)
            vars(module).update(torch.load(file, weights_only=False))
        return module

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.original_model)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return object.__new__, (MutableTorchTensorRTModule,), vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original_model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.original_model, name, value)
            if not isinstance(value, torch.nn.Parameter):
                self.refit_state.set_state(RefitFlag.NEEDS_RECOMPILE)


def _is_shared(module: CompiledModule, place: str, tensor: torch.Tensor) -> bool:
    is_copy = place.startswith(("_run_on_acc", "_frozen"))
    return not is_copy and operator.attrgetter(place)(module).data_ptr() == tensor.data_ptr()


def _switches(model: torch.nn.Module) -> list[tuple[dict[str, Any], str, Any]]:
    """Submodules, and plain values such as the name and the scale of the active adapter."""

    def is_plain(value: Any) -> bool:
        if type(value) in (list, tuple, set, dict):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return value is None or (type(value) in (bool, int, float, str) and value == value)

    inherited = vars(torch.nn.Module()).keys() - {"training"}
    return [
        (vars(module), name, copy.copy(value) if name == "_modules" else copy.deepcopy(value))
        for module in model.modules()
        for name, value in vars(module).items()
        if (name == "_modules" and value) or (name not in inherited and is_plain(value))
    ]


def _mark(dynamic: Any, value: Any, ranges: Any) -> None:
    if isinstance(value, torch.Tensor):
        dynamic[value] = ranges or {}
    elif ranges and isinstance(value, Mapping):
        for key, item in value.items():
            _mark(dynamic, item, ranges.get(key))
    elif ranges and isinstance(value, list | tuple):
        for item, part in zip(value, ranges, strict=False):
            _mark(dynamic, item, part)
