"""Compiles TorchScript modules: traced or scripted, also ones loaded from a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._common.device import resolve_device
from .._common.settings import parse_settings
from .._compat.engine_bytes import convert_method_to_trt_engine, embed_engine_in_new_module
from .._compiler.pipeline import IncompleteCompilation, compile_program
from .._core import Unsupported
from .._files.torchscript_writer import to_script
from .._frontend.exported_program import gather_inputs
from .._frontend.torchscript.graph import lacking_ops
from .._frontend.torchscript.reader import export_script
from ..logging import _logger
from . import logging, ptq

__all__ = [
    "check_method_op_support",
    "compile",
    "convert_method_to_trt_engine",
    "embed_engine_in_new_module",
    "logging",
    "ptq",
]


def compile(
    module: torch.jit.ScriptModule,
    inputs: Sequence[Any] | None = None,
    input_signature: Sequence[Any] | None = None,
    *,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> torch.jit.ScriptModule:
    """Compiles the module's `forward`, and returns TorchScript that `torch.jit.save` can store.

    `inputs` are the positional arguments, as example tensors or `Input`s, nested in any way, and
    `input_signature` is another name for them. `settings` are the fields of `CompilationSettings`.
    """
    if not isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"ts.compile takes a TorchScript module, not a {type(module).__name__}. "
            "Trace or script it first, or call torch_kiln.compile."
        )
    parsed = parse_settings({"min_block_size": 3, **settings})
    parsed.device = resolve_device(parsed.device)
    if parsed.require_full_compilation and (
        parsed.torch_executed_ops or parsed.torch_executed_modules
    ):
        raise ValueError("require_full_compilation excludes torch_executed_ops and _modules")
    args, kwargs = gather_inputs(inputs or None, input_signature, kwarg_inputs)
    try:
        program = export_script(module, args, kwargs)
        return to_script(compile_program(program, args, kwargs, parsed))
    except IncompleteCompilation:
        raise
    except Unsupported as error:
        if parsed.require_full_compilation:
            raise IncompleteCompilation(f"require_full_compilation is set, but {error}") from error
        _logger.warning("The whole module runs in PyTorch, because %s", error)
        return module


def check_method_op_support(module: torch.jit.ScriptModule, method_name: str = "forward") -> bool:
    """Whether Kiln has a rule or a decomposition for each op of the method, whatever its inputs."""
    lacking = lacking_ops(module._c._get_method(method_name).inlined_graph)
    if lacking:
        _logger.warning("These ops would run in PyTorch: %s", ", ".join(sorted(lacking)))
    return not lacking
