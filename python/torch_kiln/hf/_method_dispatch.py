"""Runs a method such as `forward` or `decode` on an engine for each kind of arguments."""

from __future__ import annotations

import dataclasses
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._common.input import Input
from .._model_state.snapshot import PLAIN
from .._pytorch.internals import pytree
from ._engines import Declined, Engines, run
from ._lora import scale_keyword
from ._model_snapshot import Inventory
from ._program import UNBOUNDED, Function

_TYPICAL_BATCH, _TYPICAL_LENGTH = 8, 128
# A model with more positions than this computes them, and has no table that bounds a length.
_LONGEST_TABLE = 4096


@dataclasses.dataclass(frozen=True)
class _Axis:
    name: str
    most: int
    typical: int = dataclasses.field(compare=False)


class Method:
    """One method of a class. With `is_dynamic`, an engine takes any batch and text length."""

    def __init__(self, function: Callable[..., Any], is_dynamic: bool) -> None:
        self.function, self.is_dynamic = function, is_dynamic
        self._scale_keyword = scale_keyword(function)
        names = list(inspect.signature(function).parameters)[1:]
        self._timestep = names.index("timestep") if "timestep" in names else None

    def call(self, engines: Engines, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        inventory, came = engines.inventory(), (args, kwargs)
        device = next(iter(inventory.devices))
        args, kwargs = self._with_tensor_timestep(list(args), dict(kwargs), device)
        lora_scale = self._take_lora_scale(inventory, args, kwargs)
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = [_on(device, x) for x in leaves if isinstance(x, torch.Tensor)]
        constants = tuple(map(_constant, leaves))
        ranges = _varying_axes(module.config, tensors) if self.is_dynamic else [{} for _ in tensors]
        shapes = tuple(
            (x.dtype, *(axes.get(k, n) for k, n in enumerate(x.shape)))
            for x, axes in zip(tensors, ranges, strict=True)
        )

        def function(inputs: list[torch.Tensor]) -> Any:
            rest = iter(inputs)
            filled = [next(rest) if isinstance(x, torch.Tensor) else x for x in leaves]
            given = structure.unflatten(filled)
            result = self.function(module, *given[0], **given[1])
            left, arranged = pytree.tree_flatten(given)
            if arranged != structure or any(map(operator.is_not, left, filled)):
                raise Declined("it changes a list or a dict among its arguments")
            return result

        def recipe() -> tuple[Function, Sequence[Any]]:
            return function, list(map(_input, tensors, ranges))

        key: Any = self.function, type(module), _Structure(structure), constants, shapes
        program = engines.program(inventory, key, recipe, lora_scale)
        if program.fills_tables:  # The model should be left as its first call leaves it.
            with engines.filling_tables():
                program.fills_tables = False
                return self.function(module, *came[0], **came[1])
        return run(program, *tensors)

    def _with_tensor_timestep(
        self, args: list[Any], kwargs: dict[str, Any], device: torch.device
    ) -> tuple[list[Any], dict[str, Any]]:
        """Makes a denoiser's timestep a tensor. As a number, each value would need an engine."""
        if self._timestep is not None:
            holder: Any = args if self._timestep < len(args) else kwargs
            where: Any = self._timestep if holder is args else "timestep"
            if (holder is args or where in kwargs) and type(step := holder[where]) in (int, float):
                dtype = torch.float64 if type(step) is float else torch.int64
                holder[where] = torch.full((), step, dtype=dtype, device=device)
        return args, kwargs

    def _take_lora_scale(self, inventory: Inventory, args: Any, kwargs: dict[str, Any]) -> float:
        name, scale = self._scale_keyword, 1.0
        if name and isinstance(kwargs.get(name), dict):
            rest = dict(kwargs[name])
            scale = rest.pop("scale", 1.0)
            if not inventory.has_other_adapters:
                kwargs[name] = rest or None
        others = [*args, *(value for key, value in kwargs.items() if key != name)]
        if inventory.folded and any(isinstance(x, dict) and x.get("scale", 1) != 1 for x in others):
            raise Declined("it is given a scale that may apply to its LoRA layers")
        return 1.0 if scale is None else float(scale)


class _Structure:
    """Makes a tree's structure a dict key. The structure of a model's output cannot be hashed."""

    def __init__(self, structure: pytree.TreeSpec) -> None:
        self._structure = structure

    def __hash__(self) -> int:
        return self._structure.num_nodes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self._structure == other._structure


def _on(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    if tensor.dim():
        raise Declined(f"an argument is on {tensor.device}, and the model on {device}")
    return tensor.to(device)


def _constant(leaf: Any) -> Any:
    # No engine draws random numbers, so it does not matter which generator comes.
    if isinstance(leaf, torch.Tensor | torch.Generator):
        return isinstance(leaf, torch.Tensor)
    if not isinstance(leaf, PLAIN):
        raise Declined(f"it is given a {type(leaf).__name__}")
    return type(leaf), repr(leaf)


def longest_sequence(config: Any) -> int | None:
    """How many positions the model's text has at most, by its configuration."""
    text = config.get_text_config(decoder=True) if config.sub_configs else config
    limits = (getattr(text, x, None) for x in ("max_target_positions", "max_position_embeddings"))
    return next((n for n in limits if isinstance(n, int) and n > 0), None)


def _varying_axes(config: Any, tensors: Sequence[torch.Tensor]) -> list[dict[int, _Axis]]:
    """Finds each tensor's batch and length axes. Axes that are equal now are assumed to stay so."""
    limit = longest_sequence(config) or UNBOUNDED
    limit = UNBOUNDED if limit > _LONGEST_TABLE else limit
    width = getattr(config, "hidden_size", None)
    is_text = [x.dim() == 2 or (x.dim() == 3 and x.shape[2] == width) for x in tensors]
    batch = max((len(x) for x in tensors if x.dim() > 1), default=0)
    typical_batch = max(batch, _TYPICAL_BATCH if all(is_text) else 1)
    varying: list[dict[int, _Axis]] = [{} for _ in tensors]
    lengths: dict[int, str] = {}
    for x, has_length, axes in zip(tensors, is_text, varying, strict=True):
        if x.dim() > 1 and x.numel() and len(x) == batch:
            axes[0] = _Axis("batch", UNBOUNDED, typical_batch)
        if has_length and x.numel():
            most = limit if x.shape[1] <= limit else UNBOUNDED
            name = lengths.setdefault(x.shape[1], f"length{len(lengths)}")
            axes[1] = _Axis(name, most, min(max(x.shape[1], _TYPICAL_LENGTH), most))
    return varying


def _input(tensor: torch.Tensor, axes: dict[int, _Axis]) -> Any:
    sizes = {k: (1, axis.typical, axis.most) for k, axis in axes.items()}
    return ranged(tensor, sizes, {k: axis.name for k, axis in axes.items()}) if axes else tensor


def ranged(
    like: torch.Tensor, axes: dict[int, tuple[int, int, int]], names: dict[int, str] | None = None
) -> Input:
    """An input whose `axes` have a least, a typical and a largest size."""
    sizes = [axes.get(k, (n, n, n)) for k, n in enumerate(like.shape)]
    low, typical, high = (tuple(each[k] for each in sizes) for k in range(3))
    if low == high:
        return Input(low, dtype=like.dtype)
    shared = {k: name for k, name in (names or {}).items() if low[k] != high[k]}
    return Input(
        min_shape=low, opt_shape=typical, max_shape=high, dtype=like.dtype, shared_dims=shared
    )
