"""All the engines of one model. They are built on first use, and follow the model as it changes."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from .._compiler import IncompleteCompilation
from .._core import InputError, PlatformError
from .._seeds import Untraceable
from .._settings import CompilationSettings
from ..logging import _logger, _warn_once
from .inventory import Inventory
from .lending import lend, release, take_back, watch
from .program import Function, Program

_MOST_PROGRAMS = 32
_tracing = threading.RLock()  # `torch.export` has global state.

Recipe = Callable[[], tuple[Function, Sequence[Any]]]


class Declined(Exception):
    """The call has to run in PyTorch, for the reason given. It has had no effect so far."""


class Engines:
    def __init__(
        self, model: torch.nn.Module, settings: CompilationSettings, max_cache_len: int | None
    ) -> None:
        self.settings, self.max_cache_len = settings, max_cache_len
        self._name = type(model).__name__
        # The inventory refers to the model's attributes, and so to this. That cycle must not keep
        # the weights alive after the model.
        self.model = weakref.ref(model, lambda _: self.drop())
        self._lock = threading.RLock()
        self._threads_in_pytorch: list[int] = []
        self._lent: list[weakref.ref[torch.Tensor]] = []
        self._pool: weakref.WeakValueDictionary[str, torch.Tensor] = weakref.WeakValueDictionary()
        self._is_traced = False
        # Calls that change the model run in PyTorch, and must not be traced again after each.
        self._untraceable: dict[Hashable, str] = {}
        self.drop()
        # Without a GPU, PyTorch 2.11 installs a device guard that dies with the first thread to
        # trace, and crashes the next trace. A streamer's `generate` runs in such a thread.
        if threading.current_thread() is threading.main_thread():
            with FakeTensorMode():
                pass

    def drop(self) -> None:
        """Frees the engines. A lent parameter keeps the packed form that it lies in."""
        self._inventory: Inventory | None = None
        # What the programs were traced from, and the LoRA scale that they are loaded with.
        self._structure: list[Any] = []
        self._loaded_scale: float | None = None
        # A string says why there is no such program.
        self.programs: dict[Hashable, Program | str] = {}
        self._pool.clear()

    @property
    def is_bypassed(self) -> bool:
        """Whether this thread is tracing the model, or running it in PyTorch."""
        return threading.get_ident() in self._threads_in_pytorch or self.model() is None

    @contextlib.contextmanager
    def bypassed(self, because: Declined | None = None) -> Iterator[None]:
        if because is not None:
            if self.settings.require_full_compilation:
                raise IncompleteCompilation(
                    f"require_full_compilation is set, but this call of {self._name} has to run in "
                    f"PyTorch, because {because}"
                ) from None
            _warn_once(f"A call of {self._name} runs in PyTorch, because {because}")
        with self._lock:
            self._threads_in_pytorch.append(threading.get_ident())
        try:
            yield
        finally:
            self._threads_in_pytorch.remove(threading.get_ident())

    def inventory(self) -> Inventory:
        with self._lock:
            if self._inventory is None or not self._inventory.is_current():
                model = self.model()
                assert model is not None
                self._inventory, self._loaded_scale = Inventory(model), None
                self._is_traced = self._inventory.structure == self._structure
            if self._inventory.obstacle:
                raise Declined(self._inventory.obstacle)
            return self._inventory

    def program(
        self, inventory: Inventory, key: Hashable, recipe: Recipe, lora_scale: float = 1.0
    ) -> Program:
        """The program for `key`, with the model's present weights. `recipe` says what to trace."""
        with self._lock:
            if inventory is not self._inventory:
                inventory = self.inventory()
            if not self._is_traced:
                self.drop()
                self._inventory, self._structure = inventory, inventory.structure
                self._is_traced = True
            kind = next(iter(inventory.devices)).type
            key = key, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
            if key not in self.programs:
                if len(self.programs) >= _MOST_PROGRAMS:
                    raise Declined(
                        f"it already has engines for {_MOST_PROGRAMS} other kinds of arguments"
                    )
                self.programs[key] = self._untraceable.get(key) or self._build(
                    inventory, key, recipe
                )
            program = self.programs[key]
            if isinstance(program, str):
                raise Declined(program)
            lora_scale = lora_scale if inventory.folded else 1.0
            if program.is_stale or lora_scale != self._loaded_scale:
                self._load(inventory, lora_scale)
            return program

    def check(self) -> None:
        """Waits for the engines, and raises if one of them met an index out of range."""
        for program in self._built():
            for engine in program.engines:
                engine.check()

    def _built(self) -> list[Program]:
        return [each for each in list(self.programs.values()) if isinstance(each, Program)]

    def _build(self, inventory: Inventory, key: Hashable, recipe: Recipe) -> Program | str:
        model = self.model()
        assert model is not None
        _logger.info("Building an engine for %s.", self._name)
        for tensor in inventory.tensors:
            release(tensor)
        self._loaded_scale = None
        try:
            with _tracing, _disable_current_modes(), self.bypassed(), _traceable_attention(model):
                return Program(model, *recipe(), inventory, self.settings, self._pool)
        except (PlatformError, IncompleteCompilation, torch.OutOfMemoryError):
            raise
        except Declined as reason:
            return str(reason)
        except Untraceable as reason:
            return self._untraceable.setdefault(key, str(reason))
        except Exception as error:
            if self.settings.pass_through_build_failures or self.settings.require_full_compilation:
                raise
            return (
                f"compiling it failed with {type(error).__name__}: {error}\n"
                "  Set pass_through_build_failures=True to raise the error instead."
            )
        finally:
            inventory.stamp()

    def _load(self, inventory: Inventory, lora_scale: float) -> None:
        self._loaded_scale = None
        # Loading overwrites the packed forms, also of parameters that have left the model.
        for tensor in [*(each() for each in self._lent), *inventory.tensors]:
            if tensor is not None:
                take_back(tensor)
        packed: dict[str, torch.Tensor] = {}
        with torch.inference_mode(False), torch.no_grad(), _disable_current_modes():
            with torch._C._DisableAutocast():
                values, folded = inventory.values(lora_scale)
            for program in self._built():
                packed = program.load(values) | packed
        del values
        for tensor in inventory.tensors:
            watch(tensor)
        self._lent = []
        for name in () if self._threads_in_pytorch else packed.keys() - folded:
            if name in inventory.weights:
                lend(inventory.weights[name], packed[name])
                self._lent.append(weakref.ref(inventory.weights[name]))
        inventory.stamp()
        self._loaded_scale = lora_scale


def wait_for_tracing() -> None:
    """While it traces, PyTorch takes any thread's call of any module for a part of the trace."""
    with _tracing:
        pass


def run(program: Program, *inputs: torch.Tensor) -> Any:
    """Calls a program whose trace may not hold for these sizes."""
    try:
        return program(*inputs)
    except InputError as error:
        if "index was out of range" in str(error):
            raise
        _logger.debug("An engine refused a call: %s", error)
        raise Declined("the model takes another path for inputs of that size") from None


@contextlib.contextmanager
def _traceable_attention(model: Any) -> Iterator[None]:
    """Flash and flex attention are kernels for what "eager" spells out, and Kiln has its own."""
    configs = {id(x.config): x.config for x in model.modules() if hasattr(x, "config")}.values()
    field = "_attn_implementation_internal"
    kernels = [
        (config, name)
        for config in configs
        if (name := getattr(config, field, None) or "").startswith(
            ("flash_attention", "flex_attention")
        )
    ]
    for config, _ in kernels:
        setattr(config, field, "eager")
    try:
        yield
    finally:
        for config, name in kernels:
            setattr(config, field, name)
