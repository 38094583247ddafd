"""Float32 products on tensor cores are as accurate as eager's, over the whole range of floats."""

import math

import pytest
import torch
from ir_cases import DEVICE, EMULATED, IS_HOPPER, Case, on_gpu

LARGEST, TINIEST = torch.finfo().max, 2.0**-149
ROWS, COLUMNS, DEPTH = (70, 40, 248) if EMULATED else (1030, 264, 776)
TACTICS = ["wgmma float32 128x32 pair depth", "wgmma float32 32x128 swap pair split 2"]
TACTICS += ["tiled float32"]


def powers(low, high, *shape):
    return torch.randint(low, high, shape).double().exp2()


def one_hot(w):
    return torch.eye(w.shape[1], dtype=w.dtype)[: w.shape[0]]


# Each makes both operands from normal numbers in float64.
OPERANDS = {
    "normal": lambda x, w: (x, w),
    "positive": lambda x, w: (x.abs(), w.abs()),
    "huge by tiny": lambda x, w: (x * 2.0**100, w * 2.0**-120),
    "too huge to split": lambda x, w: (x * 2.0**120, w * 2.0**-10),
    "huge results": lambda x, w: (x * 2.0**50, w * 2.0**50),
    "subnormal by huge": lambda x, w: (x * 2.0**-140, w * 2.0**90),
    "huge by subnormal": lambda x, w: (x * 2.0**90, w * 2.0**-135),
    "subnormal results": lambda x, w: (x * 2.0**-70, w * 2.0**-70),
    "rows of any size": lambda x, w: (x * powers(-145, 110, len(x), 1), w),
    "terms of any size": lambda x, w: (x * (s := powers(-100, 100, x.shape[1])), w / s),
    "a selection": lambda x, w: (x * powers(-149, 125, *x.shape), one_hot(w)),
}


def product(x, w, tactic):
    g = Case()
    operands = [g.input("f32", [1, *each.shape]) for each in (x, w)]
    engine = g.output(g.matmul(*operands)).engine(tactics=[tactic])
    assert engine.profile(x[None], w[None])[-1]["tactic"].startswith(tactic)
    return engine(x[None], w[None])[0][0]


def error(y, x, w):
    """Each result's is relative to the size of its terms, so that small results count too."""
    x, w = x.double(), w.double()
    size = (x.square() @ w.square().T).sqrt() + TINIEST * 2**24
    return ((y - x @ w.T) / size).square().mean().sqrt()


def assert_as_accurate_as_eager(kind, tactic, rows=ROWS, columns=COLUMNS, depth=DEPTH):
    normal = (torch.randn(n, depth, dtype=torch.float64) for n in (rows, columns))
    x, w = (each.float().to(DEVICE) for each in OPERANDS[kind](*normal))
    assert error(product(x, w, tactic), x, w) <= 1.5 * error(x @ w.T, x, w)


if IS_HOPPER:
    pytestmark = on_gpu

    @pytest.mark.parametrize("tactic", TACTICS)
    @pytest.mark.parametrize("kind", OPERANDS)
    def test_accuracy(kind, tactic):
        assert_as_accurate_as_eager(kind, tactic)

    @pytest.mark.skipif(EMULATED, reason="the emulator does not truncate sums")
    @pytest.mark.parametrize("kind", ["normal", "positive"])
    @pytest.mark.parametrize("depth", [64, 16384])
    @pytest.mark.parametrize("family", ["wgmma", "tiled"])
    def test_the_shortest_sums_and_long_ones(family, kind, depth):
        assert_as_accurate_as_eager(kind, f"{family} float32", depth=depth)

    @pytest.mark.parametrize("tactic", TACTICS)
    def test_results_that_are_not_finite_or_nearly_so(tactic):
        x, w = torch.randint(-2, 3, [ROWS, DEPTH]).float(), torch.randint(-1, 2, [COLUMNS, DEPTH])
        w = w.float()
        x[0, 3], x[9, -1], x[17, 40], x[33, :2] = math.inf, -math.inf, math.nan, math.inf
        w[5, 77], w[-1, 0] = math.inf, math.nan
        x[40:43] = 0
        x[40, 7], x[41, 9], x[42, 10:12] = LARGEST, -LARGEST, LARGEST  # The last may overflow.
        expected = (x.double() @ w.double().T).float()
        actual = product(x.to(DEVICE), w.to(DEVICE), tactic).cpu()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("tactic", TACTICS)
    def test_a_convolution_sums_again_over_its_own_taps(tactic):
        g = Case()
        huge = lambda shape: torch.randint(-2, 3, shape) * 2.0**110
        x, w = g.input("f32", [2, 6, 7, 40], huge), g.weight("f32", [24, 2, 3, 40])
        g.output(g.conv(x, w, padding=1)).check(family=tactic)

    @pytest.mark.parametrize("family", ["wgmma", "tiled"])
    def test_a_grouped_matmul_sums_again_with_its_own_weights(family):
        g = Case()
        huge = lambda shape: torch.randint(-2, 3, shape) * 2.0**110
        x, w = g.input("f32", [1, 40, 72], huge), g.weight("f32", [3, 32, 72])
        y = g.grouped_matmul(x, w, lambda _: torch.tensor([7, 7, 33]))
        g.output(y).check(family=f"{family} float32")

elif not EMULATED:

    @pytest.mark.slow
    def test_on_the_emulator(on_emulator):
        on_emulator("--hopper", __file__)
