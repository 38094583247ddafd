"""Quantizes a weight, at compile time and at each refit. src/aten/weight_codes.cpp says how."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

import torch

from .. import _core
from .._pickles import stable_pickle
from .cache import Cache
from .engine import library_dirs

# The largest value of each 8-bit dtype.
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}

# The engines that quantize weights. Their sizes are dynamic, so a model needs few.
_encoders: dict[tuple[str, torch.device], _core.Engine] = {}


@stable_pickle
@dataclasses.dataclass(frozen=True)
class WeightEncoding:
    """How one weight is quantized. It mirrors the struct in src/engine/coding.h.

    Files store its fields by name; docs/format.md describes them.
    """

    weight: str
    shape: tuple[int, ...]
    source: str
    dtype: str
    is_transposed: bool = False
    group: int = 0
    smoothed: str = ""
    tied: tuple[str, ...] = ()
    means: tuple[float, ...] = ()
    is_stack: bool = False

    def names(self) -> list[str]:
        """The names of the tensors that `encode` returns."""
        return self._native().parts()

    def names_of_factors(self) -> list[str]:
        """The names of the smoothing factors that `encode` takes."""
        return self._native().factors()

    def encode(
        self, weight: torch.Tensor, factors: Sequence[torch.Tensor] = (), cache: Cache | None = None
    ) -> list[torch.Tensor]:
        """Returns the quantized values, scales and any bias correction, on `weight`'s device."""
        native, device = self._native(), weight.device
        if (key := (native.encoder_key(), device)) not in _encoders:
            _encoders[key] = _build(native.encoder(), device, cache or Cache.of())
        inputs = [weight.detach(), *(each.flatten().to(device) for each in factors)]
        if self.means:
            means = torch.tensor(self.means, dtype=torch.float32, device=device)
            inputs.append(means.view(-1, self.shape[1]))
        return list(_encoders[key](*inputs))

    def _native(self) -> _core.Coding:
        return _core.RefitRules.parse(json.dumps({"codings": [vars(self)]})).codings[0]


def _build(graph: _core.Graph, device: torch.device, cache: Cache) -> _core.Engine:
    engine = _core.Engine(
        graph,
        target="cuda" if device.type == "cuda" else "host",
        device=device.index or 0,
        optimization_level=0,
        library_dirs=library_dirs(),
        **cache.arguments(),
    )
    engine.load([])
    return engine


def _quantize_weight(
    weight: torch.Tensor, dtype: torch.dtype, group: int
) -> tuple[torch.Tensor, ...]:
    source, codes = (str(each).removeprefix("torch.") for each in (weight.dtype, dtype))
    return tuple(WeightEncoding("weight", weight.shape, source, codes, group=group).encode(weight))


def _quantize_weight_fake(
    weight: torch.Tensor, dtype: torch.dtype, group: int
) -> tuple[torch.Tensor, ...]:
    outputs, channels, *window = weight.shape
    if dtype == torch.uint8:
        codes = weight.new_empty(outputs, channels // 2, dtype=dtype)
        return codes, weight.new_empty(outputs, channels // group)
    scale = weight.new_empty(outputs, 1, *[1] * len(window), dtype=torch.float32)
    return weight.new_empty(weight.shape, dtype=dtype), scale


# For the graphs that get their weights in each call, and so must quantize them too.
_library = torch.library.Library("kiln", "FRAGMENT")
_library.define("quantize_weight(Tensor weight, ScalarType dtype, int group) -> (Tensor, Tensor)")
_library.impl("quantize_weight", _quantize_weight, "CompositeExplicitAutograd")
torch.library.register_fake("kiln::quantize_weight", _quantize_weight_fake, lib=_library)
quantize_weight = torch.ops.kiln.quantize_weight.default
