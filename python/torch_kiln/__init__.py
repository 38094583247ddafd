"""Kiln compiles PyTorch models into engines for inference on NVIDIA GPUs."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

from . import _core, distributed, logging, ptq, runtime
from ._common.device import Device
from ._common.enums import DeviceType, EngineCapability, dtype, memory_format
from ._common.errors import Error, InputError, InternalError, PlatformError, Unsupported
from ._common.input import Input
from ._common.settings import CompilationSettings
from ._compat.alias import alias_torch_tensorrt
from ._compat.top_level import ENABLED_FEATURES
from ._files.migration import accept_old_pickles as _accept_old_pickles
from ._pytorch.backend_names import register_backends as _register_backends
from ._pytorch.size_arithmetic import correct_size_arithmetic as _correct_size_arithmetic

# Saved programs may call the ops, and return the classes, that these register with PyTorch.
from ._runtime import engine as _engine_ops  # noqa: F401
from ._runtime import objects as _objects  # noqa: F401
from ._runtime import quantize_ops as _quantize_ops  # noqa: F401
from ._runtime import records as _records  # noqa: F401
from ._runtime import user_kernel as _user_kernel  # noqa: F401
from ._runtime.weight_changes import refresh_weights
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from . import dynamo, hf, kernels, ts
    from ._compat.engine_bytes import (
        convert_method_to_trt_engine,
        cross_compile_for_windows,
        load_cross_compiled_exported_program,
    )
    from ._compat.mutable_module import MutableTorchTensorRTModule
    from ._compile import compile
    from ._files.save_load import load, save
    from ._tools.profile import profile
    from ._tools.refit import refit
    from ._tools.verify import verify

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
    "MutableTorchTensorRTModule": "._compat.mutable_module",
    "compile": "._compile",
    "convert_method_to_trt_engine": "._compat.engine_bytes",
    "cross_compile_for_windows": "._compat.engine_bytes",
    "load": "._files.save_load",
    "load_cross_compiled_exported_program": "._compat.engine_bytes",
    "profile": "._tools.profile",
    "refit": "._tools.refit",
    "save": "._files.save_load",
    "verify": "._tools.verify",
    **dict.fromkeys(_OLD_NAMES, "._compat.top_level"),
    **dict.fromkeys(runtime.__all__, ".runtime"),
}

_accept_old_pickles()
_register_backends()
_correct_size_arithmetic()


def __getattr__(name: str) -> Any:
    if name in _IMPORTED_ON_USE:
        return getattr(importlib.import_module(_IMPORTED_ON_USE[name], __name__), name)
    if name in ("dynamo", "hf", "kernels", "ts"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
