"""Finds, on calibration data, the range that each quantized activation has to cover."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx

from .._core import InputError
from .calibration import Batches, Runner

_BINS = 2048
_PERCENTILE = 0.99999
# The smoothing of a channel stays within this factor of 1, so that float16 can hold the results.
_MOST_SMOOTHING = 64.0
# A channel that is small in calibration may be larger later. In a feature map its peak counts as at
# least this share of the largest channel's, and elsewhere as at least the median.
_QUIETEST = 1 / 32
_MOST_HEADROOM = 3.0


@dataclasses.dataclass
class Range:
    peak: float
    is_signed: bool
    # What each channel is multiplied by first, if anything.
    smoothing: list[float] | None = None
    # The mean of each channel of a feature map, for bias correction.
    means: list[float] | None = None


@dataclasses.dataclass(frozen=True)
class Watched:
    """An activation as `reader` sees it. Its channels lie along `axis`."""

    x: fx.Node
    reader: fx.Node
    axis: int
    # The other operand in `relu(addend + x)`. Values of x below `-addend` need no range.
    addend: fx.Node | None = None
    # How much to smooth it, and the largest weight that meets each channel.
    strength: float = 0
    weight_peaks: torch.Tensor | None = None


def find_ranges(
    runner: Runner, batches: Batches, watched: Mapping[str, Watched], method: str, leaves_room: bool
) -> dict[str, Range]:
    pixels: dict[str, float] = {}  # For a feature map: its pixels divided by its channels.

    def observe(visit: Callable[[str, str, torch.Tensor], None]) -> None:
        readers: dict[fx.Node, list[str]] = {}
        for key, each in watched.items():
            readers.setdefault(each.reader, []).append(key)
        for name, inputs in batches:

            def before(node: fx.Node, values: Mapping[fx.Node, Any], name: str = name) -> None:
                for key in readers.get(node, ()):
                    if not (x := values[watched[key].x]).numel():
                        continue
                    axis, addend = watched[key].axis, watched[key].addend
                    if axis != -1:
                        pixels.setdefault(key, math.prod(x.shape[axis + 1 :]) / x.shape[axis])
                    if addend and values[addend].shape == x.shape:
                        x = torch.maximum(x, -values[addend].relu())
                    visit(name, key, x.movedim(axis, -1).reshape(-1, x.shape[axis]))

            runner.run_batch(name, inputs, before=before)

    peaks: dict[str, torch.Tensor] = {}
    signed: set[str] = set()
    sums: dict[str, tuple[Any, int]] = {}

    def note_peaks(batch: str, key: str, x: torch.Tensor) -> None:
        low, high = x.aminmax(dim=0)
        if watched[key].axis != -1:
            total, rows = sums.get(key, (0, 0))
            sums[key] = total + x.sum(0, dtype=torch.float32), rows + len(x)
        peak = torch.maximum(-low, high).float()
        if not peak.isfinite().all():
            raise InputError(f"{batch} makes the model's value '{key}' infinite or NaN")
        peaks[key] = torch.maximum(peak, peaks.get(key, peak))
        signed.update([key] if low.min() < 0 else [])

    if method != "max":
        batches.hold()
    observe(note_peaks)
    smoothings = {
        key: _smoothing(peaks[key], each, pixels.get(key))
        for key, each in watched.items()
        if each.strength and key in peaks
    }
    ends = {key: float((peak * smoothings.get(key, 1)).max()) for key, peak in peaks.items()}
    counts: dict[str, Any] = {}

    def count(_: str, key: str, x: torch.Tensor) -> None:
        sizes = (x.float() * smoothings.get(key, 1)).abs_()
        # A ReLU's zeros are exact at any scale.
        found = torch.histc(sizes, _BINS, 0, ends[key]).cpu().double()
        found[0] = (found[0] - float((sizes == 0).sum())).clamp(min=0)
        counts[key] = counts.get(key, 0) + found

    if method != "max":
        observe(count)
        clip = _percentile if method == "percentile" else _least_divergent
        ends = {key: end and end * clip(counts[key]) / _BINS for key, end in ends.items()}
    if leaves_room:
        ends |= {key: ends[key] * _headroom(each) for key, each in pixels.items()}
    listed = {key: each.tolist() for key, each in smoothings.items()}
    averages = {key: (total / rows).tolist() for key, (total, rows) in sums.items()}
    return {k: Range(end, k in signed, listed.get(k), averages.get(k)) for k, end in ends.items()}


def _headroom(pixels_per_channel: float) -> float:
    """The factor by which to widen the range of a feature map with many channels and few pixels.

    Each channel of such a map responds to few images, so calibration seldom sees its peak. Clipping
    then costs more than coarser steps do.
    """
    return min(max((2 * pixels_per_channel) ** -0.5, 1), _MOST_HEADROOM)


def _trust(pixels_per_channel: float) -> float:
    """Scales the smoothing, since a larger feature map shows a channel's peak more reliably."""
    return min(max(0.8 + 0.16 * math.log2(pixels_per_channel), 0.7), 1.7)


def _smoothing(
    peaks: torch.Tensor, watched: Watched, pixels_per_channel: float | None
) -> torch.Tensor:
    """Moves part of each channel's size from the activation to the weights (SmoothQuant)."""
    weights = torch.ones_like(peaks) if watched.weight_peaks is None else watched.weight_peaks
    strength = watched.strength
    if pixels_per_channel is None:
        peaks = peaks.clamp(min=peaks.median())
    else:
        strength = min(strength * _trust(pixels_per_channel), 1)
        peaks, weights = (x.clamp(min=x.max() * _QUIETEST) for x in (peaks, weights))
    factors = weights.to(peaks.device) ** (1 - strength) / peaks**strength
    usable = factors.isfinite() & (factors > 0)
    typical = factors[usable].median() if usable.any() else 1
    return torch.where(usable, factors / typical, 1).clamp(1 / _MOST_SMOOTHING, _MOST_SMOOTHING)


def _percentile(counts: torch.Tensor) -> int:
    return int(torch.searchsorted(counts.cumsum(0), counts.sum() * _PERCENTILE)) + 1


def _least_divergent(counts: torch.Tensor, levels: int = 128) -> int:
    """How many bins to keep, so that clipping and then merging them loses the least information."""
    counts = counts.clone()
    counts[0] = counts[1]  # Values that are all but 0 are no reason for a finer scale.

    def divergence(kept: int) -> float:
        clipped = counts[:kept].clone()
        clipped[-1] += counts[kept:].sum()
        level, used = torch.arange(kept) * levels // kept, (clipped > 0).double()
        merged = torch.bincount(level, counts[:kept]) / torch.bincount(level, used).clamp(min=1)
        p, q = clipped / clipped.sum(), merged[level] * used
        q = (q / q.sum()).clamp(min=1e-12)
        return float(torch.xlogy(p, p / q).sum().nan_to_num(torch.inf))

    return min(range(_BINS, levels - 1, -16), key=divergence)
