"""Leaves the most sensitive layers unquantized, until the outputs' error is within a budget."""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from .._core import InputError
from .calibration import Batches, Runner
from .layers import Layer
from .rewrite import Rewriter

# Layers are ranked on this many batches. The budget is checked on all.
_RANKING_BATCHES = 2


def most_sensitive(
    rewriter: Rewriter, layers: Sequence[Layer], batches: Batches, budget: float
) -> dict[Layer, float]:
    """The layers to leave unquantized, each with the error that quantizing it alone gives."""
    runner = Runner(rewriter.capture)
    expected = [_floats(runner.run_batch(*batch)) for batch in batches]
    if not any(expected):
        raise InputError("quantize_error_budget needs a model with a floating-point output")

    def error(chosen: Sequence[Layer], count: int | None = None) -> float:
        quantized = Runner(rewriter.rewritten(chosen)[0])
        wanted = expected[:count]
        got = (_floats(quantized.run_batch(*b)) for _, b in zip(wanted, batches, strict=False))
        squares = torch.stack([_squares(*pair) for pair in zip(got, wanted, strict=True)]).sum(0)
        ratios = torch.where(squares[:, 0] == 0, 0, squares[:, 0] / squares[:, 1])
        return math.sqrt(ratios.nan_to_num(math.inf, math.inf).max())

    if error(layers) <= budget:
        return {}
    alone = {layer: error([layer], _RANKING_BATCHES) for layer in layers}
    ranked = sorted(layers, key=alone.__getitem__, reverse=True)

    @functools.cache
    def holds(count: int) -> bool:
        return error([layer for layer in layers if layer not in ranked[:count]]) <= budget

    # The search ends on a count that it has checked, or on all the layers.
    count = bisect.bisect_left(range(len(layers)), True, lo=1, key=holds)
    return {layer: alone[layer] for layer in ranked[:count]}


def _floats(outputs: Sequence[Any]) -> list[torch.Tensor]:
    return [x.to("cpu", copy=True) for x in outputs if torch.is_tensor(x) and x.is_floating_point()]


def _squares(actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> torch.Tensor:
    """For each output, the squared norms of its error and of itself, where it should be finite."""
    rows = []
    for got, wanted in zip(actual, expected, strict=True):
        counts = wanted.isfinite()
        exact = wanted[counts].double()
        error = (got[counts] - exact).square().sum() if got.shape == wanted.shape else math.inf
        rows.append([float(error), float(exact.square().sum())])
    return torch.tensor(rows, dtype=torch.float64)
