"""Flattens a model's result into tensors, and rebuilds it around other tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._core import Unsupported
from .._model_state.snapshot import PLAIN
from .._pytorch.internals import pytree

Rebuild = Callable[[Iterator[torch.Tensor]], Any]


def take_apart(value: Any, tensors: list[torch.Tensor]) -> Rebuild:
    """Appends the tensors in `value` to `tensors`, and returns a function that rebuilds it.

    It also looks into the libraries' own objects, such as a VAE's distribution.
    """
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return next
    if isinstance(value, PLAIN):
        return lambda _: value
    if not pytree.tree_is_leaf(value):
        leaves, structure = pytree.tree_flatten(value)
        parts = [take_apart(leaf, tensors) for leaf in leaves]
        return lambda rest: structure.unflatten([part(rest) for part in parts])
    kind = type(value)
    if kind.__module__.partition(".")[0] not in ("diffusers", "transformers") or callable(value):
        raise Unsupported(f"it returns a {kind.__name__}")
    fields = take_apart(vars(value), tensors)

    def rebuild(rest: Iterator[torch.Tensor]) -> Any:
        made = object.__new__(kind)
        vars(made).update(fields(rest))
        return made

    return rebuild
