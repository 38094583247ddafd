"""Runs Hugging Face models and pipelines on engines."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from .._common.device import resolve_device
from .._common.settings import CompilationSettings, parse_settings
from .._core import InputError, PlatformError
from ..logging import _warn_once
from ._engines import Engines
from ._subclass import install

__all__ = ["accelerate"]

_Model = TypeVar("_Model")


def accelerate(model: _Model, *, max_cache_len: int | None = None, **settings: Any) -> _Model:
    """Makes a Hugging Face model or pipeline run on engines. Use it as before afterwards.

    Engines are built at the first call that needs them. They run on the model's device, and follow
    changes to its weights and LoRA adapters. A call that no engine can serve runs in PyTorch, with
    a warning that says why.

    Args:
        model: A transformers or diffusers model, a pipeline of either, a sentence-transformers
            model, or a PEFT wrapper. It is changed in place.
        max_cache_len: The most tokens, prompt included, that the KV cache of `generate` may hold
            for a sequence. The default is the model's number of positions.
        settings: Fields of `CompilationSettings`. A `device` moves the model there.

    Returns:
        `model` itself.

    Raises:
        TypeError: `model` holds no model of those libraries.
        InputError: A setting does not apply here, such as one that needs calibration.
        PlatformError: The installed transformers is too old for `generate`.
    """
    if max_cache_len is not None and (type(max_cache_len) is not int or max_cache_len < 1):
        raise ValueError(f"max_cache_len must be a count of tokens, not {max_cache_len!r}")
    parsed = parse_settings(settings)
    _refuse_unfit(parsed)
    parts = list(dict.fromkeys(_models_in(model)))
    if not parts:
        raise TypeError(
            "accelerate takes a model or a pipeline of transformers, diffusers or "
            f"sentence-transformers, not a {type(model).__name__}. For other modules, use "
            "torch_kiln.compile."
        )
    if any(map(_generates, parts)):
        _require_transformers()
    device = resolve_device(parsed.device)
    if parsed.device is not None:
        if not hasattr(model, "to"):
            raise ValueError(
                "give `device` to transformers.pipeline(), which also moves the inputs"
            )
        model.to(device)
    elif device.type == "cuda" and all(x.is_cpu for part in parts for x in part.parameters()):
        _warn_once(
            "The model is on the CPU, where engines are correct but not fast. Move it to the GPU, "
            "or pass device='cpu' to ask for the CPU."
        )
    for part in parts:
        _install(part, Engines(part, parsed, max_cache_len))
    return model


def _refuse_unfit(settings: CompilationSettings) -> None:
    names = "calibration calibrator autocast_calibration_dataloader offload_module_to_cpu"
    for name in [*names.split(), "strip_engine_weights", "output_format", "strict"]:
        if (value := getattr(settings, name)) is not None and value is not False:
            raise InputError(f"accelerate does not take `{name}`. Use torch_kiln.compile.")
    if settings.quantize in ("fp8", "int8"):
        raise InputError(
            f"accelerate cannot calibrate for quantize={settings.quantize!r}. Use a scheme such as "
            "'int8_weights'."
        )


def _is(value: Any, library: str, name: str) -> bool:
    """Imports nothing: whoever has an instance has imported its library."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name, ()))


def _generates(model: Any) -> bool:
    return _is(model, "transformers", "PreTrainedModel") and bool(model.can_generate())


def _require_transformers() -> None:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) < (5, 17):
        raise PlatformError(
            f"generate() on engines needs transformers 5.17 or newer, but {version} is installed.\n"
            "  Run: pip install 'torch-kiln[hf]'"
        )


def _models_in(holder: Any) -> Iterator[Any]:
    """The outermost models of transformers and diffusers."""
    if _is(holder, "transformers", "PreTrainedModel") or _is(holder, "diffusers", "ModelMixin"):
        yield holder
    elif isinstance(holder, torch.nn.Module):
        for child in holder.children():
            yield from _models_in(child)
    elif _is(holder, "diffusers", "DiffusionPipeline"):
        for name, component in holder.components.items():
            if name != "safety_checker":  # It decides in Python.
                yield from _models_in(component)
    elif _is(holder, "transformers.pipelines.base", "Pipeline"):
        yield from _models_in(holder.model)


def _install(model: Any, engines: Engines) -> None:
    if not _is(model, "transformers", "PreTrainedModel"):
        is_autoencoder = hasattr(type(model), "encode") and hasattr(type(model), "decode")
        install(model, engines, ("encode", "decode") if is_autoencoder else ("forward",))
    elif not _generates(model):
        install(model, engines, ("forward",))
    else:
        from ._generate import Generating

        install(model, engines, ("forward",), Generating)
        if model.config.is_encoder_decoder and (encoder := model.get_encoder()) is not model:
            install(encoder, engines, ("forward",))
