"""Gives a compiled module new weights, without building its engines again."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import os
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from .. import _core
from .._common.input import gather_inputs
from .._core import InputError
from .._files.checkpoints import read_as_transformers, read_checkpoint
from .._frontend.exported_program import capture_program
from .._frontend.prequantized import plain_weights
from .._precision.sparsity import has_pattern
from .._pytorch.internals import foreach_copy_
from .._runtime.cache import Cache
from .._runtime.compare import have_same_bits
from .._runtime.derived_tensors import digest_of
from .._runtime.engine import EngineModule, open_program
from .._runtime.module import CompiledModule, compiled_module_of
from .._runtime.refit_gate import one_thread_if_forked, refitting
from ..logging import _logger
from .verify import verify

Weights = Mapping[str, torch.Tensor] | str | os.PathLike[str]
# A tensor of the module's, and its next value.
_Change = tuple[torch.Tensor, torch.Tensor]

# For each engine, the positions of the weights that indices are computed from.
_indexing: weakref.WeakKeyDictionary[EngineModule, list[int]] = weakref.WeakKeyDictionary()


def refit(compiled: torch.nn.Module, weights: Weights) -> None:
    """Replaces weights of a compiled module in place, without compiling it again.

    Afterwards the module answers as a fresh compile would. Quantized weights are quantized again,
    with the activation ranges of the first calibration. If it fails, nothing changes.

    Args:
        compiled: A compiled or loaded module.
        weights: All or part of a state dict, or the path of one: a safetensors file, a file from
            `torch.save`, an index of shards, or a folder of safetensors files.

    Raises:
        InputError: A name is unknown, a shape or dtype is wrong, tied weights get different values,
            or a tensor that the model derived from a changed weight is missing.
        TypeError: `compiled` is not a module of Kiln's.
    """
    module = compiled_module_of(compiled)
    if isinstance(weights, str | os.PathLike):
        weights = _read(module, weights)
    elif not isinstance(weights, Mapping):
        raise TypeError(f"refit takes a state dict or a path, not a {type(weights).__name__}")
    with refitting, one_thread_if_forked(), torch.no_grad():
        given = _with_known_names(module, weights)
        values, dependents = _Tensors(module, given).plan()
        with module._gate.closed():
            _drop_lost_sparsity(module, given)
            held = _held(module)
            _overwrite_or_keep(module, [(held[path], new) for path, new in values.items()])
        vars(module)["_interface"] = dataclasses.replace(module._interface, dependents=dependents)
        module._note_refit(given)


def _read(module: CompiledModule, path: str | os.PathLike[str]) -> Mapping[str, Any]:
    weights = read_checkpoint(path)
    try:
        _core.resolve_names(list(map(str, weights)), list(module._interface.weights))
    except InputError:
        return read_as_transformers(path) or weights
    return weights


def _with_known_names(
    module: CompiledModule, weights: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    places = module._interface.weights
    if not weights and places.keys() - module._interface.constants:
        raise InputError("a refit needs at least one weight")
    names = _core.resolve_names(list(map(str, weights)), list(places))
    given = plain_weights(dict(zip(names, weights.values(), strict=True)), places)
    for name, value in given.items():
        if not isinstance(value, torch.Tensor):
            raise InputError(f"weight '{name}' is a {type(value).__name__}, not a tensor")
        if places[name] and (value.is_meta or value.is_quantized or value.layout != torch.strided):
            raise InputError(f"weight '{name}' must be a dense tensor with data")
    return given


def _held(module: CompiledModule) -> dict[str, torch.Tensor]:
    held = dict(module.named_buffers(remove_duplicate=False))
    return held | dict(module.named_parameters(remove_duplicate=False))


class _Tensors:
    """The RefitTensors of src/engine/refitting.h. The slot of a module's tensor is its `id`."""

    def __init__(self, module: CompiledModule, given: dict[str, torch.Tensor]) -> None:
        self._interface, self._held, self._given = module._interface, _held(module), given
        self._paths: dict[int, str] = {}
        self._types = {id(x): (x.shape, x.dtype) for x in self._held.values()}
        # One that is a view of its packed form has more axes than in the model.
        for each in module.engines():
            for weight, shape in zip(each.weights(), each.engine.weight_shapes(), strict=True):
                self._types[id(weight)] = torch.Size(shape), weight.dtype
        for k, x in enumerate(self._interface.codings):
            self._types[self.slot_of_coding(k)] = torch.Size(x.shape), getattr(torch, x.source)

    def plan(self) -> tuple[dict[str, torch.Tensor], list[Any]]:
        """The new value for one path of each tensor that changes, and the dependents after that."""
        codings, dependents = self._interface.codings, self._interface.dependents
        text = json.dumps({"codings": codings, "dependents": dependents}, default=vars)
        writes, digests = _core.plan_refit(_core.RefitRules.parse(text), list(self._given), self)
        values = {self._paths[slot]: self._given[name] for slot, name in writes}
        pairs = zip(dependents, digests, strict=True)
        return values, [dataclasses.replace(each, digest=digest) for each, digest in pairs]

    def slots_named(self, name: str) -> list[int]:
        paths = self._interface.weights[name]
        for path in paths:
            self._paths.setdefault(id(self._held[path]), path)
        return [id(self._held[path]) for path in paths]

    def slot_of_coding(self, coding: int) -> int:
        return -1 - coding

    def check(self, name: str, slot: int) -> None:
        _check(name, self._given[name], *self._types[slot])

    def are_equal(self, first: str, second: str, slot: int) -> bool:
        a, b = self._given[first], self._given[second]
        is_one_tensor = a.device == b.device and a.dtype == b.dtype and a.is_set_to(b)
        return is_one_tensor or have_same_bits(a.to(self._types[slot][1]), b)

    def digest(self, name: str, dtype: str) -> int:
        return digest_of(self._given[name], getattr(torch, dtype))

    def quantize(self, name: str, position: int) -> None:
        """Adds the results to the given values. The ranges of activations stay."""
        interface, coding = self._interface, self._interface.codings[position]
        factors = [
            self._given.get(factor, self._held[interface.weights[factor][0]]).float()
            for factor in coding.names_of_factors()
        ]
        value = self._given[name].to(interface.device, getattr(torch, coding.source))
        parts = coding.encode(value, factors, Cache.of(interface.settings))
        self._given.update(zip(coding.names(), parts, strict=True))


def _check(name: str, value: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> None:
    if value.is_meta or value.is_quantized or value.layout != torch.strided:
        raise InputError(f"weight '{name}' must be a dense tensor with data")
    if value.shape != shape:
        raise InputError(
            f"weight '{name}' has shape {tuple(value.shape)}, but must have {tuple(shape)}"
        )
    if value.dtype == dtype or (value.is_complex() and dtype.is_complex):
        return
    _core.require_castable(name, *(str(x).removeprefix("torch.") for x in (value.dtype, dtype)))
    if not dtype.is_floating_point and not torch.equal(value.to(dtype).double(), value.double()):
        raise InputError(f"weight '{name}' has values that do not fit the model's {dtype}")


def _drop_lost_sparsity(module: CompiledModule, weights: Mapping[str, Any]) -> None:
    interface = module._interface
    lost = [n for n, axis in interface.sparse if n in weights and not has_pattern(weights[n], axis)]
    if lost:
        _logger.warning("'%s' no longer has the 2:4 pattern, so dense engines are built.", lost[0])
        children = dict(module.named_children())
        dense = {n: x.dense() for n, x in children.items() if isinstance(x, EngineModule)}
        module._modules.update(dense)
        vars(module)["_interface"] = dataclasses.replace(interface, sparse=())
        module.recompile()


def _overwrite_or_keep(module: CompiledModule, changes: Sequence[_Change]) -> None:
    changes = [(old, _fitted(new, old)) for old, new in changes]
    # Only indices are refused after they are in place. If any change, the old weights are kept.
    indexing = {id(x) for engine in module.engines() for x in _indexing_weights(engine)}
    may_fail = any(id(old) in indexing and not have_same_bits(old, new) for old, new in changes)
    before = [(old, old.to("cpu", copy=True)) for old, _ in changes] if may_fail else []
    try:
        _overwrite(module, changes)
    except InputError:
        _overwrite(module, before)
        raise


def _fitted(value: torch.Tensor, held: torch.Tensor) -> torch.Tensor:
    """`value`, in a form that can be copied to `held` with no more memory."""
    new = value.detach().reshape(held.shape)
    return new if new.device == held.device else new.to(held.dtype).contiguous()


def _indexing_weights(engine: EngineModule) -> list[torch.Tensor]:
    if engine not in _indexing:
        _indexing[engine] = _core.indexing_weights(open_program(engine.program).graph)
    return [getattr(engine, engine.weight_names[k]) for k in _indexing[engine]]


def _overwrite(module: CompiledModule, changes: Sequence[_Change]) -> None:
    """Copies the new values in, once each affected engine has shown that it can reload."""
    changed = {id(old) for old, _ in changes}
    engines = [x for x in module.engines() if not changed.isdisjoint(map(id, x.weights()))]
    device = module._interface.device
    # An engine waits for its own calls, but those of PyTorch's segments may be on any stream.
    waits = device.type == "cuda" and module._interface.checker is not None

    def copy_all() -> None:
        if waits:
            torch.cuda.synchronize(device)
        _copy(changes)
        if waits:
            torch.cuda.synchronize(device)

    for engine in engines[1:]:
        _rehearse(engine, changed)
    if not engines:
        copy_all()
    for engine in engines:
        engine.reload(changed, copy_all if engine is engines[0] else None)


class _Rehearsed(Exception):
    pass


def _rehearse(engine: EngineModule, changed: Collection[int]) -> None:
    """Starts a reload and stops it once it has its memory, which PyTorch's allocator then keeps."""

    def stop() -> None:
        raise _Rehearsed

    with contextlib.suppress(_Rehearsed):
        engine.reload(changed, stop)


def _copy(changes: Sequence[_Change]) -> None:
    groups: dict[Any, list[_Change]] = defaultdict(list)
    for old, new in changes:
        kind = old.dtype, old.device, new.dtype, new.device, old.stride() == new.stride()
        groups[kind].append((old, new))
    if staged := [x for x, new in changes if x.device != new.device and not x.is_contiguous()]:
        # Such a copy goes through a block of its size, which PyTorch then has at hand.
        torch.empty_like(max(staged, key=lambda x: x.nbytes))
    with torch.inference_mode():
        for group in groups.values():
            targets, sources = zip(*group, strict=True)
            foreach_copy_(targets, sources)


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
    """Torch-TensorRT's form of `torch_kiln.refit`, which by default changes a copy.

    Args:
        compiled_module: A compiled module, or an exported program from `torch_kiln.load`.
        new_weight_module: An export of the same model with new weights, or whatever `refit` takes.
        arg_inputs: Positional arguments for `verify_output`.
        kwarg_inputs: Keyword arguments for `verify_output`.
        verify_output: Compares the result with the new program, and logs an error if they differ.
        in_place: Changes `compiled_module` itself.
        use_weight_map_cache: Has no effect.

    Returns:
        The module with the new weights.

    Raises:
        AssertionError: The new program has another graph.
        InputError: As for `refit`.
    """
    module = compiled_module_of(compiled_module)
    if isinstance(new_weight_module, ExportedProgram):
        capture, _ = capture_program(new_weight_module, (), {}, module._interface.settings)
        # Files of Kiln 0.1.0 hold only the first part of an identity.
        if not capture.identity().startswith(module._interface.fingerprint):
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
