"""Kiln compiles PyTorch models into engines for inference on NVIDIA GPUs."""

from __future__ import annotations

import importlib
import operator
import os
from typing import TYPE_CHECKING, Any

from . import _core, _registration, _rounding, distributed, logging, ptq, runtime
from . import _launch as _launch  # Saved programs may call its op.
from . import _quantize_ops as _quantize_ops  # And these.
from . import _records as _records  # Saved programs may return its classes.
from ._alias import alias_torch_tensorrt
from ._changes import refresh_weights
from ._core import Error, InputError, InternalError, PlatformError, Unsupported
from ._device import Device
from ._enums import DeviceType, EngineCapability, dtype, memory_format
from ._features import ENABLED_FEATURES
from ._input import Input
from ._settings import CompilationSettings

if TYPE_CHECKING:
    from . import dynamo, hf, kernels, ts
    from ._compile import compile
    from ._engine_bytes import (
        convert_method_to_trt_engine,
        cross_compile_for_windows,
        load_cross_compiled_exported_program,
    )
    from ._mutable import MutableTorchTensorRTModule
    from ._profile import profile
    from ._refit import refit
    from ._saving import load, save
    from ._verify import verify

__version__ = "0.1.0"
# Where CMake finds libkiln.
cmake_prefix_path = os.path.join(os.path.dirname(_core.__file__), "native")
__all__ = [
    "ENABLED_FEATURES",
    "CompilationSettings",
    "Device",
    "DeviceType",
    "EngineCapability",
    "Error",
    "Input",
    "InputError",
    "InternalError",
    "MutableTorchTensorRTModule",
    "PlatformError",
    "Unsupported",
    "alias_torch_tensorrt",
    "cmake_prefix_path",
    "compile",
    "convert_method_to_trt_engine",
    "cross_compile_for_windows",
    "distributed",
    "dtype",
    "dynamo",
    "hf",
    "kernels",
    "load",
    "load_cross_compiled_exported_program",
    "logging",
    "memory_format",
    "profile",
    "ptq",
    "refit",
    "refresh_weights",
    "runtime",
    "save",
    "ts",
    "verify",
]

_OLD_NAMES = "TensorFormat", "dump_build_info", "get_build_info", "set_device"
# The compiler needs sympy, which takes longer to import than all the rest.
_IMPORTED_ON_USE = {
    "MutableTorchTensorRTModule": "._mutable",
    "compile": "._compile",
    "convert_method_to_trt_engine": "._engine_bytes",
    "cross_compile_for_windows": "._engine_bytes",
    "load": "._saving",
    "load_cross_compiled_exported_program": "._engine_bytes",
    "profile": "._profile",
    "refit": "._refit",
    "save": "._saving",
    "verify": "._verify",
    **dict.fromkeys(_OLD_NAMES, "._old_names"),
    **dict.fromkeys(runtime.__all__, ".runtime"),
}

_registration.register_backends()
_rounding.correct_round()
# PyTorch's own gives the same numbers, but ties an exported pool to sizes of one remainder.
vars(importlib.import_module("torch._meta_registrations"))["div_rtn"] = operator.floordiv


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name], __name__), name)
    if name in ("dynamo", "hf", "kernels", "ts"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
