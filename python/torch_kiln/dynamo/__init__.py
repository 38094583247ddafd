"""Compiles programs made by `torch.export`."""

from .._common.settings import CompilationSettings
from .._compat.engine_bytes import (
    convert_exported_program_to_serialized_trt_engine,
    cross_compile_for_windows,
    load_cross_compiled_exported_program,
)
from .._compile import compile_exported as compile
from .._compile import trace
from .._files.save_load import export
from .._tools.debugger import Debugger
from .._tools.refit import refit_module_weights
from . import conversion, lowering, runtime, utils

__all__ = [
    "CompilationSettings",
    "Debugger",
    "compile",
    "conversion",
    "convert_exported_program_to_serialized_trt_engine",
    "cross_compile_for_windows",
    "export",
    "load_cross_compiled_exported_program",
    "lowering",
    "refit_module_weights",
    "runtime",
    "trace",
    "utils",
]
