"""The entry points: the three `compile` functions, and `trace`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from ._common.device import resolve_device
from ._common.input import gather_inputs
from ._common.settings import parse_settings
from ._compiler.dynamo_backend import backend
from ._compiler.pipeline import IncompleteCompilation, compile_program
from ._core import Unsupported
from ._files.save_load import export
from ._files.torchscript_writer import to_script
from ._frontend.torchscript.graph import lacking_ops
from ._frontend.torchscript.reader import export_script
from ._graph.argument_edits import EDITS, require_no_edits
from ._pytorch import jit
from ._runtime.module import CompiledModule
from ._tracing.checked_tracer import paths_of_state
from ._tracing.export_module import export_module
from .logging import _logger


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
            return compile_exported(module, args, kwarg_inputs=kwargs, **settings)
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
        script: Any = module if is_script else jit.script(module)
        return compile_torchscript(script, args or None, kwarg_inputs=kwargs, **settings)

    parsed = parse_settings(settings)
    parsed.device = resolve_device(parsed.device)  # Fails before the slow part, if it does.
    program = export_module(module, args, kwargs, strict=parsed.strict or None)
    compiled = compile_program(program, args, kwargs, parsed)
    compiled._follow(module, paths_of_state(module, program, compiled))
    return _in_format(compiled, parsed.output_format)


def compile_exported(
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


def compile_torchscript(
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
    lacking = lacking_ops(jit.method_of(module, method_name).inlined_graph)
    if lacking:
        _logger.warning("These ops would run in PyTorch: %s", ", ".join(sorted(lacking)))
    return not lacking


def _in_format(module: CompiledModule, output_format: str | None) -> Any:
    if output_format in ("torchscript", "ts"):
        return to_script(module)
    return export(module) if output_format in ("exported_program", "ep") else module
