"""Handles attributes that a script's first call fills from the sizes of its inputs.

A trace with dynamic sizes cannot know their values, which later calls would have to keep. But as a
rule they are the same for any first call, as the strides of a detector's feature maps are.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..._common.input import Input
from ..._pytorch.internals import pytree
from ..._runtime.compare import call_apart, same_draws
from .graph import Script


@contextlib.contextmanager
def after_first_call(module: torch.jit.ScriptModule, given: Any) -> Iterator[None]:
    """Fills the attributes that get the same numbers from a call at each end of the ranges."""
    is_dynamic = any(
        isinstance(x, Input) and isinstance(x.shape, dict) for x in pytree.tree_leaves(given)
    )
    script = Script(module, torch.nn.Module()) if is_dynamic else None
    places = list(script.assigned.values()) if script else []
    before = [getattr(*place) for place in places]

    def assign(values: list[Any]) -> None:
        for place, value in zip(places, values, strict=True):
            place[0].setattr(place[1], value)

    def left_by_a_call(bound: int) -> list[Any]:
        assert script is not None
        device = next((x.device for x in module.state_dict().values()), None)
        examples = pytree.tree_map_only(
            Input, lambda x: x._random(x._bounds()[bound], script.dtype).to(device), given
        )
        try:
            with torch.no_grad(), same_draws(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                call_apart(module, *examples)
            return [getattr(*place) for place in places]
        except (RuntimeError, torch.jit.Error):  # The random examples may be invalid.
            return before
        finally:
            assign(before)

    if not any(value is None for value in before):
        yield
        return
    outcomes = zip(before, *map(left_by_a_call, range(3)), strict=True)
    assign([news[0] if old is None and _are_same_numbers(news) else old for old, *news in outcomes])
    try:
        yield
    finally:
        assign(before)


def _are_same_numbers(values: list[Any]) -> bool:
    contents = [pytree.tree_leaves(getattr(x, "__dict__", x)) for x in values]
    are_numbers = all(isinstance(x, int | float) for each in contents for x in each)
    return are_numbers and all(each == contents[0] for each in contents)
