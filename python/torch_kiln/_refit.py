"""Gives a compiled module new weights, without building its engines again."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from ._core import InputError
from ._engine import EngineModule
from ._export import capture_program, gather_inputs
from ._module import CompiledModule, compiled_module_of
from ._quantizing.foreign import plain_weights
from ._quantizing.sparsity import has_pattern
from ._verify import verify
from .logging import _logger

Weights = Mapping[str, torch.Tensor] | str | os.PathLike[str]
# A tensor of the module's, and its next value.
_Change = tuple[torch.Tensor, torch.Tensor]


def refit(compiled: torch.nn.Module, weights: Weights) -> None:
    """Overwrites weights and buffers, from all or part of a state dict or of a safetensors file.

    Values are cast as `load_state_dict` does. If it fails, nothing changes.
    """
    module = compiled_module_of(compiled)
    weights = weights if isinstance(weights, Mapping) else _read(weights)
    places = module._interface.weights
    weights = plain_weights(weights, places)
    if unknown := [name for name in weights if name not in places]:
        listed = ", ".join(map(repr, unknown[:10])) + ", ..." * (len(unknown) > 10)
        raise InputError(f"the compiled model has no weights named {listed}")
    weights = {**weights, **_encoded(module, weights)}
    _drop_lost_sparsity(module, weights)
    held = _held(module)
    shapes = {
        id(weight): torch.Size(shape)
        for each in module.engines()
        for weight, shape in zip(each.weights(), each.engine.weight_shapes(), strict=True)
    }
    changes = {
        id(old := held[path]): (old, _checked(name, value, old, shapes.get(id(old), old.shape)))
        for name, value in weights.items()
        for path in places[name]
    }
    # Only integers can be refused once they are in place: an index among them may be out of range.
    integers = [pair for pair in changes.values() if not pair[0].is_floating_point()]
    before = [(old, old.clone()) for old, _ in integers]
    try:
        _overwrite(module, integers)
        _overwrite(module, [pair for pair in changes.values() if pair[0].is_floating_point()])
    except Exception:
        _overwrite(module, before)
        raise
    module._note_refit(weights)


def _held(module: CompiledModule) -> dict[str, torch.Tensor]:
    held = dict(module.named_buffers(remove_duplicate=False))
    return held | dict(module.named_parameters(remove_duplicate=False))


@torch.no_grad()
def _encoded(module: CompiledModule, weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The codes and scales of the quantized ones. The ranges of activations stay."""
    interface, held = module._interface, _held(module)
    codes: dict[str, torch.Tensor] = {}
    for coding in interface.codings:
        if not (names := [name for name in coding.names_of_weight() if name in weights]):
            continue
        _check(names[0], value := weights[names[0]], torch.Size(coding.shape))
        smoothing = None
        if coding.smoothed:
            places = (interface.weights[f"{coding.smoothed}.{x}"] for x in ("multiplier", "scale"))
            multiplier, scale = (held[paths[0]].flatten() for paths in places)
            smoothing = multiplier * scale
        value = value.to(interface.device, getattr(torch, coding.source))
        codes.update(zip(coding.names(), coding.encode(value, smoothing), strict=True))
    return codes


def _drop_lost_sparsity(module: CompiledModule, weights: Mapping[str, Any]) -> None:
    interface = module._interface
    given = ((name, weights.get(name), axis) for name, axis in interface.sparse)
    lost = [
        n for n, x, axis in given if torch.is_tensor(x) and x.dim() > 1 and not has_pattern(x, axis)
    ]
    if lost:
        _logger.warning("'%s' no longer has the 2:4 pattern, so dense engines are built.", lost[0])
        children = dict(module.named_children())
        dense = {n: x.dense() for n, x in children.items() if isinstance(x, EngineModule)}
        module._modules.update(dense)
        vars(module)["_interface"] = dataclasses.replace(interface, sparse=())
        module.recompile()


def _read(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    import safetensors.torch

    try:
        return safetensors.torch.load_file(os.fspath(path))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} cannot be read as safetensors: {error}") from None


def _check(name: str, value: Any, shape: torch.Size) -> None:
    if not isinstance(value, torch.Tensor):
        raise InputError(f"weight '{name}' is a {type(value).__name__}, not a tensor")
    if value.is_meta or value.is_quantized or value.layout != torch.strided:
        raise InputError(f"weight '{name}' must be a dense tensor with data")
    if value.shape != shape:
        raise InputError(
            f"weight '{name}' has shape {tuple(value.shape)}, but must have {tuple(shape)}"
        )


def _checked(name: str, value: torch.Tensor, held: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """`value`, in a form that can be copied to `held`."""
    _check(name, value, shape)
    new = value if shape == held.shape else value.reshape(held.shape)
    return new if new.device == held.device else new.to(held.dtype).contiguous()


def _overwrite(module: CompiledModule, changes: Sequence[_Change]) -> None:
    """Every engine that is affected first gets its memory and stops its calls."""
    changed = {id(old) for old, _ in changes}
    groups: dict[Any, list[_Change]] = defaultdict(list)
    for old, new in changes:
        groups[old.dtype, old.device, new.dtype, new.device, old.stride() == new.stride()].append(
            (old, new)
        )

    def proceed(engines: Sequence[EngineModule]) -> None:
        if engines:
            return engines[0].reload(changed, lambda: proceed(engines[1:]))
        if staged := [x for x, new in changes if x.device != new.device and not x.is_contiguous()]:
            # Such a copy goes through a block of its size, which PyTorch then has at hand.
            torch.empty_like(max(staged, key=lambda x: x.nbytes))
        with torch.inference_mode():
            for group in groups.values():
                targets, sources = zip(*group, strict=True)
                torch._foreach_copy_(targets, sources)

    if changes:
        proceed([x for x in module.engines() if not changed.isdisjoint(map(id, x.weights()))])


def refit_module_weights(
    compiled_module: torch.nn.Module | ExportedProgram,
    new_weight_module: ExportedProgram | Weights,
    arg_inputs: Sequence[Any] | None = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    verify_output: bool = False,
    in_place: bool = False,
    *,
    use_weight_map_cache: bool = True,
) -> CompiledModule:
    """Returns `compiled_module`, or a copy, with new weights.

    They come from another export of its model, or from what `refit` takes.
    """
    is_loaded = isinstance(compiled_module, ExportedProgram)
    module = compiled_module_of(compiled_module.module() if is_loaded else compiled_module)  # type: ignore[operator]
    if isinstance(new_weight_module, ExportedProgram):
        capture, _ = capture_program(new_weight_module, (), {}, module._interface.settings)
        if capture.fingerprint() != module._interface.fingerprint:
            raise AssertionError("the new program's graph differs from the compiled one")
        weights: Weights = {capture.names.get(key, key): x for key, x in capture.owned.items()}
    elif verify_output:
        raise ValueError("verify_output needs an exported program to compare with")
    else:
        weights = new_weight_module
    module = module if in_place else copy.deepcopy(module)
    refit(module, weights)
    if verify_output:
        args, kwargs = gather_inputs(None, arg_inputs, kwarg_inputs)
        if not (result := verify(module, new_weight_module, args, kwargs)):  # type: ignore[arg-type]
            _logger.error("After the refit: %s", result)
    return module
