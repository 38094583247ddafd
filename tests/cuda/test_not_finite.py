"""Each family of kernels keeps NaN and infinity where the oracle has them."""

import math

import pytest
import torch
from ir_cases import HAS_GPU, IS_HOPPER, Case, among, on_gpu

NOT_FINITE = torch.tensor([math.nan, math.inf, -math.inf])


def spoiled(shape):
    x = torch.randint(-2, 3, shape).float()
    x.view(-1)[torch.randperm(x.numel())[:3]] = NOT_FINITE
    return x


def with_gaps(dtype, filters, groups=2):
    g = Case()
    x = g.input(dtype, [2, 9, 10, filters[3] * groups], spoiled)
    w = g.weight(dtype, filters, among([-0.0, -0.0, -0.0, 0.0, 1.0, -1.0]))
    attributes = "gaps" + " tf32" * (dtype == "f32")
    return g.output(g.conv(x, w, padding=1, affine=2, attributes=attributes))


def spoiled_keys(shape):
    k = torch.randn(shape)
    k[:, :, -3:, 0] = NOT_FINITE
    return k


def visible(shape):
    """The first sequence hides its spoiled keys, the second all keys, and the third none."""
    counts = torch.tensor([shape[3] - 5, 0, shape[3]]).view(3, 1, 1, 1)
    return (torch.arange(shape[3]) < counts).expand(shape)


def filling(shape):
    numbers = torch.where(visible(shape), torch.randn(shape), -1e4)
    return numbers.view(torch.int32) & ~1 | (~visible(shape)).int()


def masked(mask, kind, rows):
    g, shape = Case(), [3, 1, 70, 64]
    q, k, v = (g.input("f16", shape, fill) for fill in (torch.randn, spoiled_keys, torch.randn))
    given = g.input(mask, [3, 1, rows, 70], visible if mask == "b8" else filling)
    operands = [q, k, v, g.spread(given, [3, 1, 70, 70])]
    return g.output(g.node("attention", operands, "f16", shape, f"value=0.125 {kind}"))


FILTERS = {"tiled": [24, 3, 2, 8], "stem": [16, 3, 3, 3]}
if IS_HOPPER:
    FILTERS |= {"wgmma": [128, 3, 2, 64], "wgmma halo": [128, 3, 3, 64]}

if HAS_GPU:
    pytestmark = on_gpu

    @pytest.mark.parametrize("dtype", ["f16", "f32"])
    @pytest.mark.parametrize("family", FILTERS)
    def test_a_gap_multiplies_nothing(family, dtype):
        with_gaps(dtype, FILTERS[family], 1 if family == "stem" else 2).check(family=family)

    @pytest.mark.parametrize("family", ["flash 4x16", "flash 1x16", *["flash wgmma"] * IS_HOPPER])
    @pytest.mark.parametrize("rows", [1, 70], ids=["by_key", "by_score"])
    @pytest.mark.parametrize(("mask", "kind"), [("b8", ""), ("b8", "spelled"), ("i32", "spelled")])
    def test_masks_add_or_replace(mask, kind, rows, family):
        masked(mask, kind, rows).check(exact=False, family=family)

else:

    @pytest.mark.slow
    def test_on_the_emulator(on_emulator):
        on_emulator("--hopper", __file__)
