"""The entry point that picks a frontend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from . import dynamo, ts
from ._common.device import resolve_device
from ._common.settings import parse_settings
from ._compiler.dynamo_backend import backend
from ._compiler.pipeline import compile_program
from ._frontend.exported_program import gather_inputs
from ._pytorch import jit as _jit
from ._tracing.checked_tracer import paths_of_state
from ._tracing.export_module import export_module


def compile(
    module: torch.nn.Module | torch.export.ExportedProgram,
    ir: str = "default",
    inputs: Sequence[Any] | None = None,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    enabled_precisions: Any = None,
    **settings: Any,
) -> Any:
    """Compiles a model for inference, and returns a module that is called like it.

    Args:
        module: A module, an exported program or a TorchScript module.
        ir: "dynamo" exports the module, "ts" takes and returns TorchScript, and "torch_compile"
            compiles at the first call. The default is "ts" for TorchScript, else "dynamo".
        inputs: The positional arguments, as example tensors or `Input`s, nested in any way.
        arg_inputs: Another name for `inputs`.
        kwarg_inputs: The keyword arguments, likewise.
        enabled_precisions: With `torch.half` or `torch.bfloat16` in it, float32 work is done in
            16 bits where that is safe.
        settings: The other fields of `CompilationSettings`.
    """
    if not isinstance(module, torch.nn.Module | torch.export.ExportedProgram):
        raise TypeError(
            f"compile takes a module or an exported program, not a {type(module).__name__}"
        )
    ir = "dynamo" if ir == "fx" else ir
    if ir not in ("default", "dynamo", "ts", "torchscript", "torch_compile"):
        raise ValueError(f"ir must be 'default', 'dynamo', 'ts' or 'torch_compile', not {ir!r}")
    settings["enabled_precisions"] = enabled_precisions
    args, kwargs = gather_inputs(inputs, arg_inputs, kwarg_inputs)
    if isinstance(module, torch.export.ExportedProgram):
        if ir in ("default", "dynamo"):
            return dynamo.compile(module, args, kwarg_inputs=kwargs, **settings)
        module = module.module()
    if ir == "torch_compile":
        return torch.compile(module, backend=backend, dynamic=False, options=settings)
    if all(each is None for each in (inputs, arg_inputs, kwarg_inputs)):
        if "input_signature" not in settings:
            raise AssertionError("compile needs `inputs`: example tensors or torch_kiln.Input")

    is_script = isinstance(module, torch.jit.ScriptModule)
    if is_script and ir == "dynamo":
        raise ValueError("torch.export cannot read TorchScript. Leave `ir` out, or pass ir='ts'.")
    if is_script or ir in ("ts", "torchscript"):
        script: Any = module if is_script else _jit.script(module)
        return ts.compile(script, args or None, kwarg_inputs=kwargs, **settings)

    parsed = parse_settings(settings)
    parsed.device = resolve_device(parsed.device)  # Fails before the slow part, if it does.
    program = export_module(module, args, kwargs, strict=parsed.strict or None)
    compiled = compile_program(program, args, kwargs, parsed)
    compiled._follow(module, paths_of_state(module, program, compiled))
    return dynamo._in_format(compiled, parsed.output_format)
