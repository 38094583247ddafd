"""The ops that a quantized graph holds. src/aten/quantization.cpp has their lowerings."""

from __future__ import annotations

import torch

from .._pytorch.internals import assert_async


def _quantize(
    x: torch.Tensor, multiplier: torch.Tensor | None, dtype: torch.dtype, zero: int
) -> torch.Tensor:
    scaled = x.float() * (1 if multiplier is None else multiplier) + zero
    if dtype == torch.int8:
        return scaled.round().clamp(-128, 127).to(dtype)
    return scaled.clamp(-448, 448).to(dtype)


def _dequantize(
    codes: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, zero: int
) -> torch.Tensor:
    """Scales quantized values back.

    A uint8 holds two signed 4-bit values, the first in its low half. The last axis of `scale` may
    have one element for each group of values.
    """
    if codes.dtype == torch.uint8:
        halves = torch.stack((codes << 4, codes), -1).flatten(-2)
        codes = halves.view(torch.int8) >> 4
    if scale.dim() and scale.shape[-1] > 1:
        scale = scale.repeat_interleave(codes.shape[-1] // scale.shape[-1], -1)
    return ((codes.float() - zero) * scale.float()).to(dtype)


def _assuming(x: torch.Tensor, holds: torch.Tensor, reason: str) -> torch.Tensor:
    assert_async(holds, f"the engine was compiled for {reason}")
    return x.clone()


_library = torch.library.Library("kiln", "FRAGMENT")
for _schema, _function in (
    ("quantize(Tensor x, Tensor? multiplier, ScalarType dtype, int zero)", _quantize),
    ("dequantize(Tensor codes, Tensor scale, ScalarType dtype, int zero)", _dequantize),
    ("assuming(Tensor x, Tensor holds, str reason)", _assuming),
):
    _name = _library.define(f"{_schema} -> Tensor")
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kiln::{_name}", _function, lib=_library)

quantize = torch.ops.kiln.quantize.default
dequantize = torch.ops.kiln.dequantize.default
assuming = torch.ops.kiln.assuming.default
