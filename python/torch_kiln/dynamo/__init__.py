"""Compiles programs made by `torch.export`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .._common.settings import CompilationSettings, parse_settings
from .._compat.engine_bytes import (
    convert_exported_program_to_serialized_trt_engine,
    cross_compile_for_windows,
    load_cross_compiled_exported_program,
)
from .._compiler.pipeline import compile_program
from .._files.save_load import export
from .._files.torchscript_writer import to_script
from .._frontend.exported_program import gather_inputs
from .._graph.argument_edits import EDITS, require_no_edits
from .._runtime.module import CompiledModule
from .._tools.debugger import Debugger
from .._tools.refit import refit_module_weights
from .._tracing.export_module import export_module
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


def compile(
    exported_program: ExportedProgram,
    inputs: Sequence[Any] | None = None,
    *,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Compiles an exported program, for the shapes that it was exported with.

    The inputs are optional. An `Input` among them narrows a range and names the shape to tune for.
    `settings` are the fields of `CompilationSettings`.
    """
    if not isinstance(exported_program, ExportedProgram):
        raise TypeError(
            f"dynamo.compile takes an ExportedProgram, not a {type(exported_program).__name__}. "
            "For a module, call torch_kiln.compile."
        )
    args, kwargs = gather_inputs(inputs, arg_inputs, kwarg_inputs)
    parsed = parse_settings(settings)
    return _in_format(compile_program(exported_program, args, kwargs, parsed), parsed.output_format)


def _in_format(module: CompiledModule, output_format: str | None) -> Any:
    if output_format in ("torchscript", "ts"):
        return to_script(module)
    return export(module) if output_format in ("exported_program", "ep") else module


def trace(
    mod: torch.nn.Module,
    inputs: Sequence[Any] | None = None,
    *,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> ExportedProgram:
    """Exports a module, with the ranges of its `Input`s as dynamic shapes."""
    args, kwargs = gather_inputs(inputs, arg_inputs, kwarg_inputs)
    program = export_module(mod, args, kwargs, strict=parse_settings(settings).strict or None)
    require_no_edits(program.graph_module.meta[EDITS])
    return program
