"""All the engines of one model. They are built on first use, and follow the model as it changes.

Engines usually read the weights in place. Packed copies are faster, but need checksums to notice
changes. So they are used in `generate`, which runs many steps after one check, and for quantized
weights.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._common.settings import CompilationSettings
from .._compiler.pipeline import IncompleteCompilation
from .._core import InputError, PlatformError
from .._pytorch.internals import DisableAutocast, FakeTensorMode, disable_current_modes
from .._runtime.weight_changes import stamp_of
from .._tracing.untraceable import Untraceable
from ..logging import _logger, _warn_once
from ._model_snapshot import Inventory
from ._program import Function, Program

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
        """Frees the engines."""
        self._inventory: Inventory | None = None
        # What the programs were traced from, and the LoRA scale that they are loaded with.
        self._structure: list[Any] = []
        self._loaded_scale: float | None = None
        # A string says why there is no such program.
        self.programs: dict[Hashable, Program | str] = {}
        self._pool.clear()
        self._has_room: bool | None = None
        # The weights that adapters are folded from, and those that frozen engines have copied.
        self._folded: _Watch | None = None
        self._copied: _Watch | None = None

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

    def inventory(self, generates: bool = False) -> Inventory:
        """Looks for changes to the model. Each call of a method begins with this."""
        with self._lock:
            if self._inventory is None or not self._inventory.is_current():
                model = self.model()
                assert model is not None
                self._inventory, self._loaded_scale = Inventory(model), None
                self._is_traced = self._inventory.structure == self._structure
            if self._inventory.obstacle:
                raise Declined(self._inventory.obstacle)
            watches = self._folded, self._freezes(self._inventory, generates) and self._copied
            if self._loaded_scale is not None and any(x and x.has_changed() for x in watches):
                self._loaded_scale = None
            return self._inventory

    def program(
        self,
        inventory: Inventory,
        key: Hashable,
        recipe: Recipe,
        lora_scale: float = 1.0,
        generates: bool = False,
    ) -> Program:
        """The program for `key`, with the model's present weights. `recipe` says what to trace."""
        with self._lock:
            if inventory is not self._inventory:
                inventory = self.inventory(generates)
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
                    inventory, key, recipe, self._freezes(inventory, generates)
                )
            program = self.programs[key]
            if isinstance(program, str):
                raise Declined(program)
            lora_scale = lora_scale if inventory.folded else 1.0
            if not program.is_loaded or lora_scale != self._loaded_scale:
                self._load(inventory, lora_scale)
            return program

    @contextlib.contextmanager
    def filling_tables(self) -> Iterator[None]:
        """Wraps a call in PyTorch that only fills cached tables, so that it causes no new trace."""
        with self._lock, self.bypassed():
            is_traced = self.inventory().structure == self._structure
            yield
            if is_traced:
                self._structure = self.inventory().structure
                self._is_traced = True

    def _freezes(self, inventory: Inventory, generates: bool) -> bool:
        if self.settings.freeze_weights or self.settings.quantize:
            return True
        if generates and self._has_room is None:
            self._has_room = _has_room_for_copies(inventory)
        return generates and bool(self._has_room)

    def _built(self) -> list[Program]:
        return [each for each in list(self.programs.values()) if isinstance(each, Program)]

    def _build(
        self, inventory: Inventory, key: Hashable, recipe: Recipe, freezes: bool
    ) -> Program | str:
        model = self.model()
        assert model is not None
        _logger.info("Building an engine for %s.", self._name)
        settings = dataclasses.replace(self.settings, freeze_weights=freezes)
        self._loaded_scale = None
        try:
            with _tracing, disable_current_modes(), self.bypassed(), _traceable_attention(model):
                return Program(model, *recipe(), inventory, settings, self._pool)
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
        with torch.inference_mode(False), torch.no_grad(), disable_current_modes():
            with DisableAutocast():
                folded = inventory.folded_weights(lora_scale)
            values = inventory.weights | folded
            copied = {id(x): x for program in self._built() for x in program.load(values)}
        for value in folded.values():
            copied.pop(id(value), None)
        sources = [x for _, _, layer in inventory.folded for x in layer.parameters()]
        self._folded = _Watch(sources if folded else [], self.settings)
        self._copied = _Watch(list(copied.values()), self.settings, inventory.weights.values())
        inventory.stamp()
        self._loaded_scale = lora_scale


class _Watch:
    """Notices changes to the values of `copied`, and to the layouts of `borrowed`."""

    def __init__(
        self,
        copied: Sequence[torch.Tensor],
        settings: CompilationSettings,
        borrowed: Iterable[torch.Tensor] = (),
    ) -> None:
        self._copied, self._settings = copied, settings
        dense = (x for x in borrowed if x.layout == torch.strided)
        self._borrowed = [] if settings.freeze_weights else list(dense)
        self._stamp = self._now()

    def has_changed(self) -> bool:
        return bool(self._now() != self._stamp)

    def _now(self) -> Any:
        layouts = [(x.shape, x.stride()) for x in self._borrowed]
        return layouts, self._copied and stamp_of(self._copied, self._settings)


def _has_room_for_copies(inventory: Inventory) -> bool:
    """Whether packed copies, as large as the weights at most, leave half of the free memory."""
    device = next(iter(inventory.devices))
    if device.type != "cuda":
        return True
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = torch.cuda.mem_get_info(device)[0] + cached
    return 2 * sum(x.nbytes for x in inventory.weights.values()) <= free


def wait_for_tracing() -> None:
    """Waits for any trace, since PyTorch would record another thread's module calls in it."""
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
    """Switches flash and flex attention to "eager", which can be traced. Kiln fuses it again."""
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
