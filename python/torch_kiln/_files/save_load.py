"""Stores compiled modules: as .kiln files, and in PyTorch's formats, where an engine is an op."""

from __future__ import annotations

import contextlib
import difflib
import io
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from .. import _core
from .._common.atomic_file import File, replacing
from .._common.device import resolve_device
from .._common.settings import parse_settings
from .._core import InputError, Unsupported
from .._pytorch import aot_inductor, jit
from .._runtime.engine import without_writes
from .._runtime.module import (
    CompiledModule,
    compiled_module_of,
    find_compiled_module,
    require_no_graph_breaks,
)
from .archives import checked_archive, format_of, require_classes
from .embedded_module import NOTE, note_on, restoring_program, restoring_script
from .kiln_file import read_engine, write_engine
from .torchscript_writer import to_script

_FORMATS = "kiln", "exported_program", "torchscript", "aot_inductor"
# Torch-TensorRT's arguments of `save` that say how to trace the module again.
_TRACING = "inputs arg_inputs kwarg_inputs retrace use_legacy_exporter dynamic_shapes".split()


def export(gm: torch.nn.Module, **_: Any) -> ExportedProgram:
    """Turns a compiled module into an exported program that accepts the same shapes.

    Args:
        gm: What `compile` returned. It knows its inputs, so other keywords are ignored.

    Raises:
        Unsupported: The module takes an int that varies, or changes a list or a dict among its
            arguments.
        InputError: The module was loaded without its weights.
    """
    compiled = compiled_module_of(gm)
    require_weights(
        compiled, "exported_program", not compiled._interface.settings.strip_engine_weights
    )
    return _export(compiled)


def require_weights(module: CompiledModule, output_format: str, may_store: bool = True) -> None:
    """Raises if the weights are missing or may not be stored. Only .kiln files can lack them."""
    if not may_store:
        raise ValueError(
            f"the module was compiled with strip_engine_weights, but '{output_format}' always "
            "holds the weights. Save it as a .kiln file, or pass weights=True to `save`."
        )
    if module._interface.missing_state or any(engine.missing for engine in module.engines()):
        raise InputError(f"'{output_format}' needs the weights, which this module lacks")


def _export(module: CompiledModule, keeps_examples: bool = False) -> ExportedProgram:
    from .._pytorch import export_internals  # It imports Dynamo, which `load` does not need.

    interface, dynamic = module._interface, ShapesCollection()
    examples: list[Any] = []
    for example, device in zip(interface.examples, interface.input_devices, strict=True):
        if example.dtype is None:
            raise Unsupported("a module that takes an int which varies cannot be exported")
        examples.append(example.make(device))
        if example.varying:
            dynamic[examples[-1]] = dict.fromkeys(example.varying, Dim.AUTO)
    args, kwargs = interface.signature.arrange(examples)
    is_dynamic = any(example.varying for example in interface.examples)
    with torch.no_grad():
        program = export_internals.export(module, args, kwargs, dynamic if is_dynamic else None)
    if not keeps_examples:
        program.example_inputs = None  # type: ignore[assignment]
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # Lines of Kiln's, by their paths on this machine.
    return program


def _is_named_kiln(file: File) -> bool:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", "")
    return isinstance(name, str | bytes | os.PathLike) and os.fsdecode(name).lower().endswith(
        ".kiln"
    )


def _refuse_unknown(keywords: Mapping[str, Any]) -> None:
    """Raises for an unknown keyword. Ignoring one could store weights that were to be left out."""
    known = [*_TRACING, *save.__kwdefaults__]  # type: ignore[misc]
    for name in keywords.keys() - known:
        nearest = ["weights"] if "weight" in name else difflib.get_close_matches(name, known, n=1)
        suggestion = f" Did you mean '{nearest[0]}'?" if nearest else ""
        raise TypeError(f"save has no argument '{name}'.{suggestion}")


def save(
    module: torch.nn.Module | ExportedProgram,
    file_path: File = "",
    *,
    extra_files: Mapping[str, Any] | None = None,
    output_format: str | None = None,
    targets: Sequence[str] = (),
    weights: bool | None = None,
    allow_missing_sizes: bool = False,
    pickle_protocol: int = 2,
    inductor_configs: Mapping[str, Any] | None = None,
    **others: Any,
) -> None:
    """Saves a compiled module, with its shape ranges and its state.

    If saving fails, a file that was already there stays intact.

    Args:
        module: What `compile` or `load` returned. A plain exported program or TorchScript module is
            saved in its own format.
        file_path: A path, or a binary file object.
        extra_files: Names and contents to store beside an exported program or TorchScript.
        output_format: "kiln", "exported_program", "torchscript" or "aot_inductor". The default is
            "kiln" for a name that ends in .kiln, and else "exported_program". A .kiln file holds
            one engine, and also runs without PyTorch.
        targets: More GPU architectures for a .kiln file to hold code for, such as "sm_80". They
            need not be in this machine.
        weights: False leaves the weights and the state out of a .kiln file, for a later `refit` to
            supply. True stores them even if the module was compiled with `strip_engine_weights`.
        allow_missing_sizes: Saves a module that builds some of its declared sizes only when they
            come. The saved one refuses those that have not come yet.
        pickle_protocol: Passed to `torch.export.save`.
        inductor_configs: Passed to AOTInductor.
        others: Torch-TensorRT's arguments about tracing, such as `inputs`. They are not needed.

    Raises:
        Unsupported: The format cannot hold the module. For example, "kiln" cannot hold ops that run
            in PyTorch, and no format can build missing sizes.
        ValueError: An argument does not apply to the format, or `module` is a plain program or
            TorchScript and the format is not its own.
        TypeError: A keyword is unknown.
    """
    is_kiln = _is_named_kiln(file_path)
    output_format = output_format or ("kiln" if is_kiln else "exported_program")
    if output_format == "executorch":
        raise Unsupported("Kiln does not write 'executorch'. Use 'kiln' or 'exported_program'.")
    if output_format not in _FORMATS:
        raise ValueError(f"output_format must be one of {_FORMATS}, not {output_format!r}")
    _refuse_unknown(others)
    if not isinstance(weights, bool | None):
        raise TypeError(f"weights is True or False, not {type(weights).__name__}")
    if is_kiln and output_format != "kiln":
        raise ValueError(f"a name that ends in .kiln is not for the format '{output_format}'")
    if not file_path:
        raise ValueError("save needs a file_path")
    if output_format != "kiln" and (targets or weights is False):
        raise ValueError("`targets` and `weights` are for the format 'kiln'")
    if extra_files and output_format in ("kiln", "aot_inductor"):
        raise ValueError(f"the format '{output_format}' holds no extra_files")

    require_no_graph_breaks(module)
    extras = dict(extra_files or {})
    if (compiled := find_compiled_module(module)) is None:
        kinds = {"exported_program": ExportedProgram, "torchscript": torch.jit.ScriptModule}
        if not isinstance(module, kinds.get(output_format, ())):
            kind = type(module).__name__
            raise ValueError(f"a {kind} cannot be saved as '{output_format}'")
        saved: Any = module
    else:
        if compiled._missing_sizes and not allow_missing_sizes:
            raise Unsupported(
                f"the saved module would refuse some sizes: {compiled._missing_sizes.describe()}\n"
                "  Call the module with the sizes that you need, and pass "
                "allow_missing_sizes=True. Or declare a smaller range."
            )
        if output_format == "kiln":
            with replacing(file_path) as file:
                return write_engine(compiled, file.write, targets=targets, weights=weights)
        may_store = weights or not compiled._interface.settings.strip_engine_weights
        require_weights(compiled, output_format, may_store)
        if output_format == "aot_inductor":
            return _save_package(compiled, file_path, inductor_configs)
        saved = to_script(compiled) if output_format == "torchscript" else _export(compiled)
        extras[NOTE] = note_on(compiled, saved)
    with replacing(file_path) as file:
        if isinstance(saved, ExportedProgram):
            torch.export.save(saved, file, extra_files=extras, pickle_protocol=pickle_protocol)
        else:
            jit.save(saved, file, _extra_files=extras)


def _save_package(module: CompiledModule, path: File, configs: Mapping[str, Any] | None) -> None:
    with without_writes():
        program = _export(module, keeps_examples=True)
    with replacing(path) as file:
        aot_inductor.save_package(program, file, dict(configs or {}))


def load(
    file_path: File = "",
    extra_files: dict[str, Any] | None = None,
    *,
    format: str | None = None,
    **settings: Any,
) -> Any:
    """Loads what `save` wrote. Every format holds code, so load only what you trust.

    Args:
        file_path: A path, or a binary file object.
        extra_files: A dict whose keys name extra files to read. Their contents become its values.
        format: The only format to accept; see `save`. The default is "kiln" for a name that ends in
            .kiln, and else whichever the file has.
        settings: `device`, to load onto. For a .kiln file also the fields of `CompilationSettings`
            about caches, `optimization_level` and `enable_weight_streaming`.

    Returns:
        A compiled module for a .kiln file, a `ScriptModule` for TorchScript, or AOTInductor's
            model. For an exported program it is an `ExportedProgram`, whose `module()` is callable.

    Raises:
        InputError: The file is damaged, is of another format, or holds a TensorRT engine.
    """
    if format == "executorch":
        raise Unsupported("Kiln does not read 'executorch'")
    if format not in (None, *_FORMATS):
        raise ValueError(f"format must be one of {_FORMATS}, not {format!r}")
    format = format or ("kiln" if _is_named_kiln(file_path) else None)
    parsed = parse_settings(settings)
    with contextlib.ExitStack() as stack:
        is_path = isinstance(file_path, str | os.PathLike)
        file: Any = stack.enter_context(open(file_path, "rb")) if is_path else file_path  # type: ignore[arg-type]
        if not file.seekable():
            file, is_path = io.BytesIO(file.read()), False
        start = file.tell()
        is_archive = file.read(2) == b"PK"
        file.seek(start)
        if is_archive and format == "kiln":
            raise InputError(
                f"{file_path} is no Kiln engine but a zip archive, which may hold a pickle. If you "
                "trust it, name its format, as in torch_kiln.load(..., format='exported_program')."
            )
        if not is_archive and format not in (None, "kiln"):
            raise InputError(f"{file_path} is no archive, so it is not of the format '{format}'")
        if not is_archive:
            if is_path:
                return read_engine(_core.File.open(os.fsencode(file_path)), parsed)  # type: ignore[arg-type]
            return read_engine(_core.File.from_bytes(file.read()), parsed)

        archive = checked_archive(file, file_path)
        kind = format_of(archive, file_path)
        if format not in (None, kind):
            raise InputError(f"{file_path} is of the format '{kind}', not '{format}'")
        require_classes(archive, file_path)
        file.seek(start)
        device = None if parsed.device is None else resolve_device(parsed.device)
        if kind == "aot_inductor":
            index = -1 if device is None or device.index is None else device.index
            return aot_inductor.load_package(file, index)
        extras = {**(extra_files or {}), NOTE: ""}
        if kind == "exported_program":
            loaded: Any = torch.export.load(file, extra_files=extras)
        else:
            loaded = jit.load(file, map_location=device, _extra_files=extras)
    note = extras.pop(NOTE)
    if extra_files is not None:
        extra_files.update(extras)
    restore = restoring_program if kind == "exported_program" else restoring_script
    return restore(loaded, note, device)
