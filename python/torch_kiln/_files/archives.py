"""Looks into the zip archives of PyTorch's formats, before PyTorch's loaders do."""

from __future__ import annotations

import re
import zipfile
import zlib
from typing import IO

from .._common.atomic_file import File
from .._core import InputError
from .._pytorch.internals import pytree
from .structures import library_output

_BLOCK = 1 << 22
_FOLDER = 0x10  # A DOS attribute. PyTorch leaves the tensor of such a member uninitialized.
# What zipfile raises, depending on which field is damaged.
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError
# A class in the description of an exported program's arguments or results, which is JSON in JSON.
_CLASS = re.compile(rb'\\"type\\": \\"([\w.]+)\\"')


def checked_archive(file: IO[bytes], name: File) -> zipfile.ZipFile:
    """Compares each member with its CRC, which PyTorch writes but does not read."""
    try:
        archive = zipfile.ZipFile(file)
        for member in archive.infolist():
            if member.external_attr & _FOLDER and member.file_size:
                raise zipfile.BadZipFile(f"{member.filename!r} is marked as a folder")
            if member.CRC:  # It is 0 after torch.serialization.set_crc32_options(False).
                with archive.open(member) as content:
                    while content.read(_BLOCK):
                        pass
    except _DAMAGE as error:
        raise InputError(f"{name} is a truncated or damaged archive: {error}") from None
    return archive


def format_of(archive: zipfile.ZipFile, name: File) -> str:
    members = {each.partition("/")[2]: each for each in archive.namelist()}
    for member, full in members.items():
        if member.startswith(("models/", "code/", "data/aotinductor/")):
            text = archive.read(full) if member.endswith((".json", ".py")) else b""
            if b"tensorrt.execute_engine" in text or b"tensorrt::execute_engine" in text:
                raise InputError(
                    f"{name} holds a TensorRT engine. Kiln cannot run that. Rebuild it: compile "
                    "the model again with Kiln."
                )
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


def require_classes(archive: zipfile.ZipFile, name: File) -> None:
    """Imports Hugging Face's classes that an exported program takes or returns."""
    graphs = (each for each in archive.namelist() if each.partition("/")[2].startswith("models/"))
    for each in {found.decode() for x in graphs for found in _CLASS.findall(archive.read(x))}:
        if each not in pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE and not library_output(each):
            raise InputError(
                f"{name} takes or returns the class {each}. Import it, and register it with "
                "PyTorch as at export, before loading."
            )
