"""The entry points: the three `compile` functions, and `trace`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from ._common.device import resolve_device
from ._common.input import gather_inputs
from ._common.settings import CompilationSettings, parse_settings
from ._compiler.dynamo_backend import backend
from ._compiler.graph_breaks import with_graph_breaks
from ._compiler.pipeline import IncompleteCompilation, compile_program
from ._compiler.size_cases import compile_cases, export_first_case
from ._core import Unsupported
from ._files.save_load import export
from ._files.torchscript_writer import to_script
from ._frontend.other_ways import NoSingleGraph, examples_for, export_in_any_way, export_otherwise
from ._frontend.torchscript.graph import lacking_ops
from ._frontend.torchscript.reader import export_script
from ._graph.argument_edits import EDITS, require_no_edits
from ._pytorch import jit
from ._runtime.module import CompiledModule
from ._tracing.export_module import export_examples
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

    Ops that Kiln lacks run in PyTorch between engines, with a warning. The result holds a copy of
    the weights; `refit` replaces them. Call `eval()` on the model first.

    If the model cannot be captured as one graph, the result runs it through `torch.compile` with
    graph breaks, and a warning names the line. That module uses the model's own weights.

    Args:
        module: An `nn.Module`, an exported program or a TorchScript module.
        ir: How to capture the model. "dynamo" uses `torch.export`. "ts" uses TorchScript, and
            scripts a plain module first. "torch_compile" calls `torch.compile`, which builds at the
            first call. The default is "ts" for TorchScript, and else "dynamo".
        inputs: The positional arguments, as example tensors or `Input`s, nested in any way. A
            tensor fixes its shape; an `Input` can give a range. An exported program needs none.
        arg_inputs: Another name for `inputs`.
        kwarg_inputs: The keyword arguments, in the same forms.
        enabled_precisions: With `torch.half` or `torch.bfloat16` in this set, float32 matmuls,
            convolutions and attention use 16 bits where that is safe.
        settings: The other fields of `CompilationSettings`. An unknown one is ignored with a
            warning.

    Returns:
        A `torch.fx.GraphModule`, unless `output_format` asks for another form. With "ts" it is a
            `ScriptModule`, and with "torch_compile" PyTorch's wrapper.

    Raises:
        Unsupported: `require_full_compilation` is set and the model cannot be one engine. That
            error is also an `AssertionError`. Or the model has graph breaks, and `output_format`
            or calibration needs one graph.
        PlatformError: The device is missing.
        ValueError: A setting has an invalid value.
    """
    if not isinstance(module, torch.nn.Module | torch.export.ExportedProgram):
        raise TypeError(
            f"compile takes a module or an exported program, not a {type(module).__name__}"
        )
    if not isinstance(ir, str):
        raise TypeError("the second argument of compile is `ir`. Pass examples as `inputs=[...]`.")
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
    try:
        program = export_first_case(module, args, kwargs, parsed)
    except Exception as error:
        return _compile_otherwise(module, args, kwargs, parsed, error)
    return _in_format(compile_cases(module, program, args, kwargs, parsed), parsed.output_format)


def _compile_otherwise(
    module: torch.nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: CompilationSettings,
    error: Exception,
) -> Any:
    """Compiles a module whose export raised `error`."""
    is_whole = settings.require_full_compilation
    try:
        program = export_otherwise(module, args, kwargs, error, may_refuse_calls=is_whole)
    except NoSingleGraph as reason:
        return with_graph_breaks(module, (args, kwargs), settings, reason)
    try:
        compiled = compile_cases(module, program, args, kwargs, settings)
    except Unsupported as refusal:
        raise refusal from None  # It has nothing to do with `error`.
    return _in_format(compiled, settings.output_format)


def compile_exported(
    exported_program: ExportedProgram,
    inputs: Sequence[Any] | None = None,
    *,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """Compiles a program from `torch.export`, for the shapes that it was exported with.

    Args:
        exported_program: The result of `torch.export.export`, `torch.export.load` or `trace`.
        inputs: Optional. An `Input` among them narrows a dynamic range and gives the shape to tune
            for.
        arg_inputs: Another name for `inputs`.
        kwarg_inputs: The keyword arguments, in the same forms.
        settings: Fields of `CompilationSettings`.

    Returns:
        A `torch.fx.GraphModule` that is called like the model, unless `output_format` asks for
            another form.

    Raises:
        TypeError: `exported_program` is no `ExportedProgram`.
        ValueError: An `Input` has a range where the program has a fixed size.
        Unsupported: `require_full_compilation` is set and the model cannot be one engine. That
            error is also an `AssertionError`.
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
    dynamic_shapes: Any = None,
    **settings: Any,
) -> ExportedProgram:
    """Exports a module as `torch_kiln.compile` would, without compiling it.

    Args:
        mod: The model.
        inputs: Its positional arguments, as example tensors or `Input`s. Ranges become dynamic
            shapes.
        arg_inputs: Another name for `inputs`.
        kwarg_inputs: The keyword arguments, in the same forms.
        dynamic_shapes: As for `torch.export.export`, instead of the ranges of `Input`s.
        settings: Fields of `CompilationSettings`. Only `strict` has an effect here.

    Returns:
        A program for `torch_kiln.dynamo.compile`.

    Raises:
        Unsupported: The model does something that an exported program would not repeat, such as
            changing a list among its arguments.
    """
    args, kwargs = gather_inputs(inputs, arg_inputs, kwarg_inputs)
    strict = parse_settings(settings).strict
    if dynamic_shapes is None:
        program = export_in_any_way(mod, args, kwargs, strict=strict or None)
    else:
        program = export_examples(mod, examples_for(mod, (args, kwargs)), dynamic_shapes, strict)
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
    """Compiles the `forward` method of a TorchScript module.

    Args:
        module: A traced or scripted module, or one that `torch_kiln.load` has read.
        inputs: The positional arguments, as example tensors or `Input`s, nested in any way.
        input_signature: Another name for `inputs`.
        kwarg_inputs: The keyword arguments, in the same forms.
        settings: Fields of `CompilationSettings`. Here `min_block_size` defaults to 3.

    Returns:
        TorchScript that calls engines, which `torch_kiln.save` can store for libtorch. If Kiln
            cannot read the module's graph, it warns and returns `module` itself.

    Raises:
        TypeError: `module` is no TorchScript.
        Unsupported: `require_full_compilation` is set and the model cannot be one engine. That
            error is also an `AssertionError`.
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
    """Returns whether Kiln knows every op in a method, and logs a warning that names the others.

    It looks only at which ops occur. `compile` may still leave one to PyTorch for its dtypes or
    arguments.

    Args:
        module: A TorchScript module.
        method_name: The method to check.
    """
    lacking = lacking_ops(jit.method_of(module, method_name).inlined_graph)
    if lacking:
        _logger.warning("These ops would run in PyTorch: %s", ", ".join(sorted(lacking)))
    return not lacking


def _in_format(module: CompiledModule, output_format: str | None) -> Any:
    if output_format in ("torchscript", "ts"):
        return to_script(module)
    return export(module) if output_format in ("exported_program", "ep") else module
