"""Reads a state dict from the files that checkpoints come in. Nothing in them is ever run."""

from __future__ import annotations

import importlib.util
import json
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import _core
from .._core import InputError


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads safetensors, a file of `torch.save`, an index of shards, or a folder of shards."""
    weights: dict[str, Any] = {}
    for file in _core.checkpoint_files(os.fspath(path)):
        shard = _read(file)
        if twice := weights.keys() & shard.keys():
            raise InputError(f"several files in '{path}' hold '{min(twice)}'. Name the one to use")
        weights.update(shard)
    return weights


def read_as_transformers(folder: str | os.PathLike[str]) -> dict[str, Any] | None:
    """Loads a folder through transformers, which renames and joins the weights of some models.

    Returns None unless the folder is for one of transformers' own classes.
    """
    config = Path(folder, "config.json")
    if not config.is_file() or not importlib.util.find_spec("transformers"):
        return None
    import transformers

    (name, *_) = json.loads(config.read_bytes()).get("architectures") or [""]
    if not hasattr(kind := getattr(transformers, name, None), "from_pretrained"):
        return None
    model, report = kind.from_pretrained(folder, local_files_only=True, output_loading_info=True)  # type: ignore[union-attr]
    if report["unexpected_keys"]:
        return None
    return {name: x for name, x in model.state_dict().items() if name not in report["missing_keys"]}


def _read(path: str) -> Mapping[str, Any]:
    with open(path, "rb") as file:
        start = file.read(9)
    # The header of safetensors is JSON that follows its length. Older checkpoints are bare pickles.
    is_pickled = start.startswith((b"PK\3\4", pickle.PROTO)) and not start.endswith(b"{")
    return _state_dict_in(_unpickled(path), path) if is_pickled else _read_safetensors(path)


def _read_safetensors(path: str) -> dict[str, torch.Tensor]:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise InputError(
            f"'{path}' is no file of torch.save, and cannot be read as safetensors: {error}"
        ) from None


def _unpickled(path: str) -> Any:
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:
        if found := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise InputError(
                f"'{path}' holds more than weights: reading it would run {found[1]}. Save the "
                "model's state_dict() instead"
            ) from None
        raise InputError(f"'{path}' cannot be read as a state dict: {error}") from None


def _state_dict_in(content: Any, path: str) -> Mapping[str, Any]:
    """Finds the state dict, which a training checkpoint holds beside the optimizer's state."""
    if not isinstance(content, Mapping):
        raise InputError(f"'{path}' holds a {type(content).__name__}, not a state dict")
    inner = [
        key
        for key, value in content.items()
        if isinstance(value, Mapping) and value and all(map(torch.is_tensor, value.values()))
    ]
    if len(inner) > 1:
        raise InputError(f"'{path}' holds several state dicts: {inner}. Load it, and pass one")
    return content[inner[0]] if inner else content  # type: ignore[no-any-return]
