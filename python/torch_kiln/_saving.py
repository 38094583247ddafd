"""Stores compiled modules: as .kiln files, and in PyTorch's formats, where an engine is an op."""

from __future__ import annotations

import contextlib
import io
import os
import zipfile
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection

from . import _core, _jit
from ._core import InputError, Unsupported
from ._device import resolve_device
from ._engine import without_writes
from ._engine_file import read_engine, write_engine
from ._module import CompiledModule, compiled_module_of
from ._replacing import File, replacing
from ._restoring import NOTE, note_on, restoring_program, restoring_script
from ._script_writer import to_script
from ._settings import parse_settings

_FORMATS = "kiln", "exported_program", "torchscript", "aot_inductor"
_REBUILD = "Kiln cannot run that. Rebuild it: compile the model again with Kiln."


def export(gm: torch.nn.Module, **_: Any) -> ExportedProgram:
    """A compiled module as an exported program that accepts the same shapes. It needs no inputs."""
    program = _export(compiled_module_of(gm))
    program.example_inputs = None  # type: ignore[assignment]
    return program


def _export(module: CompiledModule) -> ExportedProgram:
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
        return torch.export.export(
            module,
            args,
            kwargs,
            dynamic_shapes=dynamic if is_dynamic else None,  # type: ignore[arg-type]
        )


def save(
    module: torch.nn.Module | ExportedProgram,
    file_path: File = "",
    *,
    extra_files: Mapping[str, Any] | None = None,
    output_format: str | None = None,
    targets: Sequence[str] = (),
    weights: bool | None = None,
    pickle_protocol: int = 2,
    inductor_configs: Mapping[str, Any] | None = None,
    **_: Any,
) -> None:
    """Saves a compiled module. If that fails, a file that was there stays whole.

    The module knows its signature and ranges, so Torch-TensorRT's arguments about tracing are
    accepted but not needed.

    Args:
        output_format: "kiln", "exported_program", "torchscript" or "aot_inductor". The default is
            "kiln" for a name that ends in .kiln, and else "exported_program".
        targets: More GPUs for a .kiln file to hold code for, such as "sm_80". None need be here.
        weights: False leaves the state dict out of a .kiln file, for a later `refit` to bring.
    """
    is_kiln = str(getattr(file_path, "name", file_path)).lower().endswith(".kiln")
    output_format = output_format or ("kiln" if is_kiln else "exported_program")
    if output_format == "executorch":
        raise Unsupported("Kiln does not write 'executorch'. Use 'kiln' or 'exported_program'.")
    if output_format not in _FORMATS:
        raise ValueError(f"output_format must be one of {_FORMATS}, not {output_format!r}")
    if not file_path:
        raise ValueError("save needs a file_path")
    if output_format != "kiln" and (targets or weights is False):
        raise ValueError("`targets` and `weights` are for the format 'kiln'")
    if extra_files and output_format in ("kiln", "aot_inductor"):
        raise ValueError(f"the format '{output_format}' holds no extra_files")

    extras = dict(extra_files or {})
    try:
        compiled = compiled_module_of(module)
    except TypeError:
        kinds = {"exported_program": ExportedProgram, "torchscript": torch.jit.ScriptModule}
        if not isinstance(module, kinds.get(output_format, ())):
            kind = type(module).__name__
            raise ValueError(f"a {kind} cannot be saved as '{output_format}'") from None
        saved: Any = module
    else:
        if output_format == "kiln":
            with replacing(file_path) as file:
                return write_engine(compiled, file.write, targets=targets, weights=weights)
        if any(engine.missing for engine in compiled.engines()):
            raise InputError(f"'{output_format}' needs the weights, which this module lacks")
        if output_format == "aot_inductor":
            return _save_package(compiled, file_path, inductor_configs)
        saved = to_script(compiled) if output_format == "torchscript" else export(compiled)
        extras[NOTE] = note_on(compiled, saved)
    with replacing(file_path) as file:
        if isinstance(saved, ExportedProgram):
            torch.export.save(saved, file, extra_files=extras, pickle_protocol=pickle_protocol)
        else:
            _jit.save(saved, file, _extra_files=extras)


def _save_package(module: CompiledModule, path: File, configs: Mapping[str, Any] | None) -> None:
    with without_writes():
        program = _export(module)
    with replacing(path) as file:
        torch._inductor.aoti_compile_and_package(
            program, package_path=file, inductor_configs=dict(configs or {})
        )


def load(
    file_path: File = "",
    extra_files: dict[str, Any] | None = None,
    *,
    format: str | None = None,
    **settings: Any,
) -> Any:
    """Loads what `save` wrote. Every format holds code, so load only what you trust.

    A .kiln file gives a compiled module, and the others what PyTorch's loader for them gives.
    `settings` may be `device`, and for a .kiln file those about caches, tuning and streaming.
    """
    if format == "executorch":
        raise Unsupported("Kiln does not read 'executorch'")
    parsed = parse_settings(settings)
    with contextlib.ExitStack() as stack:
        is_path = isinstance(file_path, str | os.PathLike)
        file: Any = stack.enter_context(open(file_path, "rb")) if is_path else file_path  # type: ignore[arg-type]
        if not file.seekable():
            file, is_path = io.BytesIO(file.read()), False
        start = file.tell()
        is_archive = file.read(2) == b"PK"
        file.seek(start)
        if not is_archive:
            if is_path:
                return read_engine(_core.File.open(os.fsencode(file_path)), parsed)  # type: ignore[arg-type]
            return read_engine(_core.File.from_bytes(file.read()), parsed)

        kind = _kind_of(file, file_path)
        file.seek(start)
        device = None if parsed.device is None else resolve_device(parsed.device)
        if kind == "aot_inductor":
            index = -1 if device is None or device.index is None else device.index
            return torch._inductor.aoti_load_package(file, device_index=index)
        extras = {**(extra_files or {}), NOTE: ""}
        if kind == "exported_program":
            loaded: Any = torch.export.load(file, extra_files=extras)
        else:
            loaded = _jit.load(file, map_location=device, _extra_files=extras)
    note = extras.pop(NOTE)
    if extra_files is not None:
        extra_files.update(extras)
    restore = restoring_program if kind == "exported_program" else restoring_script
    return restore(loaded, note, device)


def _kind_of(file: IO[bytes], name: File) -> str:
    try:
        archive = zipfile.ZipFile(file)
        members = {each.partition("/")[2]: each for each in archive.namelist()}
        for member, full in members.items():
            if member.startswith(("models/", "code/", "data/aotinductor/")):
                text = archive.read(full) if member.endswith((".json", ".py")) else b""
                if b"tensorrt.execute_engine" in text or b"tensorrt::execute_engine" in text:
                    raise InputError(f"{name} holds a TensorRT engine. {_REBUILD}")
    except zipfile.BadZipFile as error:
        raise InputError(f"{name} is a truncated or damaged archive: {error}") from None
    if any(member.startswith("data/aotinductor/") for member in members):
        return "aot_inductor"
    if "archive_format" in members:
        return "exported_program"
    if "constants.pkl" in members:
        return "torchscript"
    raise InputError(
        f"{name} is neither an engine, an exported program nor TorchScript. If torch.save wrote "
        "it, torch.load reads it."
    )
