"""How a weight becomes codes and scales, at compile time and at each refit."""

from __future__ import annotations

import dataclasses
import math

import torch

# The largest code of each 8-bit dtype.
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
# A 4-bit group tries these shares of its largest magnitude as the end of its range.
_CLIPS = (1.0, 0.93, 0.86, 0.79)
_MOST_ERROR_OF_FILTER = 0.65  # In steps.
_ELEMENTS_AT_ONCE = 1 << 25


@dataclasses.dataclass(frozen=True)
class Coding:
    """Files hold its fields. The names are those of the compiled model's weights."""

    weight: str
    shape: tuple[int, ...]
    # The dtypes of the weight and of its codes.
    source: str
    dtype: str
    # Whether the weight has its outputs along its second axis. Codes have them along the first.
    is_transposed: bool = False
    group: int = 0
    # The activation whose channels were scaled, so that the weight's are scaled the other way.
    smoothed: str = ""
    tied: tuple[str, ...] = ()
    # Of each channel of a convolution's input.
    means: tuple[float, ...] = ()

    def names_of_weight(self) -> tuple[str, ...]:
        return self.weight, *self.tied

    def names(self) -> list[str]:
        """Of what `encode` gives."""
        stem = self.weight + ".transposed" * self.is_transposed
        stem += f".for_{self.smoothed}" if self.smoothed else ""
        return [f"{stem}.{part}" for part in ("codes", "scale", "shift")[: 3 if self.means else 2]]

    def encode(
        self, weight: torch.Tensor, smoothing: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """Codes, scales and any shift. `smoothing` is what each input channel was multiplied by."""
        rows = weight.t() if self.is_transposed else weight
        factors = (
            torch.ones((), device=rows.device) if smoothing is None else smoothing.to(rows.device)
        )
        factors = factors.view(-1, *[1] * (rows.dim() - 2))
        count = max(_ELEMENTS_AT_ONCE // rows[0].numel(), 1)
        parts = [
            self._encode_rows((x.float() / factors).contiguous(), x.dtype)
            for x in rows.split(count)
        ]
        codes, scale = (torch.cat(each) for each in zip(*parts, strict=True))
        if not self.means:
            return [codes, scale]
        # Rounding errors times the mean input are the same at every pixel, so a bias cancels them.
        lost = (rows.float() - codes.float() * scale * factors).flatten(2).sum(2)
        means = torch.tensor(self.means, device=rows.device).view(-1, 1, rows.shape[1])
        shift = (lost.unflatten(0, (len(means), -1)) * means).sum(2)
        return [codes, scale, shift.view(-1, *[1] * (rows.dim() - 2)).to(rows.dtype)]

    def _encode_rows(
        self, wide: torch.Tensor, source: torch.dtype
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dtype = getattr(torch, self.dtype)
        if dtype == torch.uint8:
            return _four_bits(wide.unflatten(1, (-1, self.group)), source)
        largest = LARGEST[dtype]
        scale = wide.abs().amax(list(range(1, wide.dim())), keepdim=True) / largest
        scaled = _divided(wide, scale).clamp(-largest, largest)
        return (_rounded(scaled) if dtype == torch.int8 else scaled).to(dtype), scale


def _rounded(x: torch.Tensor) -> torch.Tensor:
    """Neighbouring pixels are alike, so the errors of a filter's taps should add up to little.

    Where they do not, the taps that lie nearest to a tie are rounded the other way.
    """
    if math.prod(x.shape[2:]) == 1:
        return x.round()
    errors = (x - x.round()).flatten(2)
    total = errors.sum(2, keepdim=True)
    ranks = (errors * -total.sign()).argsort(dim=2, stable=True).argsort(2)
    flips = ranks + _MOST_ERROR_OF_FILTER < total.abs()
    return x.round() + (flips * total.sign()).reshape(x.shape)


def _divided(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x / torch.where(scale == 0, 1, scale)


def _four_bits(groups: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The code -8 has no opposite, so a scale takes the sign that gives it to the extreme."""
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    extreme = torch.where(high > -low, high, low)

    def coded(scale: torch.Tensor) -> torch.Tensor:
        return _divided(groups, scale).round().clamp(-8, 7)

    def error(scale: torch.Tensor) -> torch.Tensor:
        return (coded(scale) * scale - groups).square().sum(2, keepdim=True)

    best, *others = ((extreme * (clip / -8)).to(dtype).float() for clip in _CLIPS)
    least = error(best)
    for scale in others:
        own = error(scale)
        best, least = torch.where(own < least, scale, best), torch.minimum(own, least)
    halves = coded(best).flatten(1).to(torch.int8).to(torch.uint8) & 15
    return halves[:, 0::2] | halves[:, 1::2] << 4, best.squeeze(2).to(dtype)
