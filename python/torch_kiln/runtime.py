"""Switches for calls: `checked_calls`, and those of Torch-TensorRT.

An engine is always one CUDA graph, sizes its outputs at each call, runs on its own device and
serves all its profiles. So the switches for these leave it as it is.
"""

from __future__ import annotations

import contextlib
import importlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from ._runtime.checked_calls import checked_calls

if TYPE_CHECKING:
    from ._compat.engine_bytes import TorchTensorRTModule
    from ._compat.engine_bytes import TorchTensorRTModule as PythonTorchTensorRTModule
    from ._runtime.weight_streaming import weight_streaming

__all__ = [
    "PythonTorchTensorRTModule",
    "TorchTensorRTModule",
    "checked_calls",
    "enable_cudagraphs",
    "enable_output_allocator",
    "enable_pre_allocated_outputs",
    "get_cudagraphs_mode",
    "get_whole_cudagraphs_mode",
    "optimization_profile",
    "set_cudagraphs_mode",
    "set_multi_device_safe_mode",
    "weight_streaming",
]

_Module = TypeVar("_Module")
_cudagraphs_mode = False


def __getattr__(name: str) -> Any:
    """These need the compiler, which is imported on use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "._runtime.weight_streaming" if name == "weight_streaming" else "._compat.engine_bytes"
    return getattr(importlib.import_module(home, __package__), name.removeprefix("Python"))


def set_cudagraphs_mode(mode: bool) -> None:
    global _cudagraphs_mode
    _cudagraphs_mode = bool(mode)


def get_cudagraphs_mode() -> bool:
    return _cudagraphs_mode


def get_whole_cudagraphs_mode() -> bool:
    """PyTorch segments are never part of a graph that Kiln records."""
    return False


@contextlib.contextmanager
def enable_cudagraphs(compiled_module: _Module) -> Iterator[_Module]:
    before = get_cudagraphs_mode()
    set_cudagraphs_mode(True)
    try:
        yield compiled_module
    finally:
        set_cudagraphs_mode(before)


class enable_pre_allocated_outputs(contextlib.AbstractContextManager[Any]):
    """A context whose value can be called like the module."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def set_pre_allocated_output(self, enable: bool) -> None:
        """Outputs come from PyTorch's caching allocator either way."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def __exit__(self, *_: object) -> None:
        return None


def enable_output_allocator(module: _Module) -> contextlib.nullcontext[_Module]:
    return contextlib.nullcontext(module)


def optimization_profile(
    module: _Module, profile: int | str | None
) -> contextlib.nullcontext[_Module]:
    """Checks the index. A call always takes the kernels that were tuned for the nearest sizes."""
    # A module that PyTorch loaded holds its engines as ops, so any index passes.
    engines: Any = getattr(vars(module).get("_kiln_module", module), "engines", list)()
    later = (json.loads(engine.spec)["options"].get("profiles", ()) for engine in engines)
    count = 1 + max(map(len, later), default=1 << 10)
    if profile not in (None, "auto", *range(count)):
        raise ValueError(f"a profile is None, 'auto' or an index below {count}, not {profile!r}")
    return contextlib.nullcontext(module)


def set_multi_device_safe_mode(mode: bool) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()
