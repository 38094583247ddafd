"""Controls how compiled modules run.

`checked_calls` and `weight_streaming` change what a call does. The other switches exist so that
programs written for Torch-TensorRT run unchanged. An engine always uses CUDA graphs, allocates its
outputs in each call, runs on its own device and serves all its profiles.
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
    """Sets what `get_cudagraphs_mode` returns. Engines use CUDA graphs either way."""
    global _cudagraphs_mode
    _cudagraphs_mode = bool(mode)


def get_cudagraphs_mode() -> bool:
    """Returns the value that was last set, which at first is False."""
    return _cudagraphs_mode


def get_whole_cudagraphs_mode() -> bool:
    """Returns False: Kiln's CUDA graphs never include ops that run in PyTorch."""
    return False


@contextlib.contextmanager
def enable_cudagraphs(compiled_module: _Module) -> Iterator[_Module]:
    """Returns a context that yields the module itself, in which `get_cudagraphs_mode` is true."""
    before = get_cudagraphs_mode()
    set_cudagraphs_mode(True)
    try:
        yield compiled_module
    finally:
        set_cudagraphs_mode(before)


class enable_pre_allocated_outputs(contextlib.AbstractContextManager[Any]):
    """A context whose value is called like `module`. It changes nothing about a call."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def set_pre_allocated_output(self, enable: bool) -> None:
        """Does nothing: outputs always come from PyTorch's caching allocator."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def __exit__(self, *_: object) -> None:
        return None


def enable_output_allocator(module: _Module) -> contextlib.nullcontext[_Module]:
    """Returns a context that yields `module`. Shapes that depend on data work without it."""
    return contextlib.nullcontext(module)


def optimization_profile(
    module: _Module, profile: int | str | None
) -> contextlib.nullcontext[_Module]:
    """Returns a context that yields `module`, after checking that it has such a profile.

    A call always uses the kernels that were tuned for the nearest sizes.

    Args:
        module: A compiled module.
        profile: None, "auto", or an index into the `profiles` of its `Input`s.

    Raises:
        ValueError: There is no such profile.
    """
    # A module that PyTorch loaded holds its engines as ops, so any index passes.
    engines: Any = getattr(vars(module).get("_kiln_module", module), "engines", list)()
    later = (json.loads(engine.spec)["options"].get("profiles", ()) for engine in engines)
    count = 1 + max(map(len, later), default=1 << 10)
    if profile not in (None, "auto", *range(count)):
        raise ValueError(f"a profile is None, 'auto' or an index below {count}, not {profile!r}")
    return contextlib.nullcontext(module)


def set_multi_device_safe_mode(mode: bool) -> contextlib.nullcontext[None]:
    """Returns a context that does nothing: an engine always runs on its own device."""
    return contextlib.nullcontext()
