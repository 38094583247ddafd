"""Norms whose work the kernels of the matmuls and convolutions around them do."""

import math
import os
import re

import pytest
import torch
from ir_cases import (
    DEVICE,
    HAS_GPU,
    IS_HOPPER,
    Case,
    Value,
    below,
    on_gpu,
    proposed_tactics,
    variants,
)
from problems import around, group_norm, normalized, normed_image, normed_rows

import torch_kiln
from torch_kiln import _core

__test__ = HAS_GPU and IS_HOPPER
pytestmark = on_gpu

VARIANTS = int(os.environ.get("KILN_TEST_VARIANTS", "2"))


def norm_tactics(case, pattern=""):
    names = [x for x in variants(case) if x.startswith("norm") and re.search(pattern, x)]
    assert names
    return names[:VARIANTS]


def in_float64(case, arguments):
    text = re.sub(r"\b(b?f16|f32)\[", "f64[", case.graph().text())
    text = re.sub(r"(cast\(.*\]).*", r"\1 exact", text)
    engine = _core.Engine(_core.parse(text), oracle=True)
    engine.load([w.double() for w in case.weights])
    return engine(*(x.double() for x in arguments))


def assert_as_accurate(case, tactic, *calls):
    """As the oracle, which rounds where eager does, in each image or row. Replays repeat."""
    engine = case.engine(tactics=[tactic])
    for sizes in calls or ({},):
        arguments, eager = case.answer(0, sizes)
        inputs = [x.to(DEVICE) for x in arguments]
        results = [y.cpu() for y in engine(*inputs)]
        assert engine.profile(*inputs)[0]["tactic"].startswith(tactic)
        torch.testing.assert_close(
            [y.cpu() for y in engine(*inputs)], results, rtol=0, atol=0, equal_nan=True
        )
        for ours, theirs, exact in zip(results, eager, in_float64(case, arguments)):
            assert torch.equal(ours.isfinite(), theirs.isfinite()), tactic
            ours, theirs = (
                (y - exact).nan_to_num(0, 0, 0).square().squeeze(0).flatten(1).sum(1).sqrt()
                for y in (ours, theirs)
            )
            assert ours.norm() <= 1.5 * theirs.norm(), tactic
            assert (ours <= 3 * theirs + 0.1 * theirs.median()).all(), tactic


@pytest.mark.parametrize(
    ("dtype", "x", "w", "size", "pattern"),
    [
        ("f16", [1, 47, 45, 16], [24, 3, 3, 16], 1, r"halo \d+x\d+ (pair|teams)"),
        ("bf16", [2, 48, 48, 8], [64, 3, 1, 8], 4, "halo .* swap"),
        ("f16", [2, 32, 32, 64], [80, 1, 1, 64], 10, r"wgmma \d+x80"),
        ("f16", [1, 31, 35, 128], [32, 1, 1, 128], 8, "split|twins"),
        ("f16", [2, 9, 16, 16, 16], [16, 3, 3, 3, 16], 1, "march"),
        ("bf16", [2, 1, 2111, 1], [32, 1, 5, 1], 1, "stem"),
    ],
    ids=str,
)
def test_statistics_from_each_kind_of_tile(dtype, x, w, size, pattern):
    case = normed_image(dtype, x, w, size)
    for name in norm_tactics(case, pattern):
        assert_as_accurate(case, name)


@pytest.mark.parametrize("source", ["concat", "upsampling"])
def test_statistics_from_a_loop(source):
    g = Case()
    shape = [2, 128, 128, 24]
    if source == "concat":
        parts = [g.input("f16", [*shape[:3], n], around(100)) for n in (8, 16)]
        y = g.cast(g.map("abs", g.node("concat", parts, "f16", shape, "axes=[3]")), "f16")
    else:
        x, z = (g.input("f32", [2, n, n, 24], torch.randn) for n in (64, 65))
        x, z = (
            g.view(x, shape, "i0, i1/2, i2/2, i3"),
            g.view(z, shape, "i0, (i1+1)/2, (i2+1)/2, i3"),
        )
        y = g.cast(g.map("add", x, z), "f16")
    g.output(y, group_norm(g, y, 6))
    for name in norm_tactics(g, "share" * (source == "upsampling")):
        assert_as_accurate(g, name)


def with_outliers(shape):
    x = torch.randn(shape)
    x[:, 0, 0] = 3e4  # Each thread's first deviations are from a value like this.
    return x


def not_finite(shape):
    x = torch.randn(shape)
    x[0, 0, 0, 0], x[0, 9, 9, 9], x[1, -1, -1, -1] = math.inf, math.nan, -math.inf
    return x


@pytest.mark.parametrize("residual", [around(1000), with_outliers, not_finite])
def test_statistics_do_not_cancel(residual):
    case = normed_image("f16", [2, 48, 48, 16], [16, 3, 1, 16], 4, residual)
    # Without the products, the norm's operand is exact, and eager's error only its last rounding.
    case.weights = [torch.zeros_like(w) for w in case.weights]
    assert_as_accurate(case, "norm")


def test_statistics_with_dynamic_sizes():
    sizes = {"n": (1, 2, 3), "h": (8, 48, 64), "w": (8, 48, 64)}
    case = normed_image("f16", ["n", "h", "w", 16], [16, 3, 3, 16], 4, g=Case(**sizes))
    calls = [dict(zip("nhw", each)) for each in [(2, 48, 48), (3, 9, 8), (1, 33, 50)]]
    assert_as_accurate(case, "norm statistics from wgmma halo", *calls)


def test_statistics_of_a_part_of_the_image_make_no_run():
    g = Case()
    y = g.conv(g.input("f16", [1, 50, 47, 16]), g.weight("f16", [16, 3, 3, 16]), padding=1)
    part = g.view(y, [1, 49, 47, 16], "i0, i1, i2, i3")
    assert not any(
        x.startswith("norm") for x in proposed_tactics(g.output(y, group_norm(g, part, 4)))
    )


@pytest.mark.parametrize(
    ("problem", "pattern"),
    [
        (("f16", 13, 96, 136, "layer"), r"x24 .*and wgmma 64x\d+ depth"),
        (("bf16", 11, 256, 72, "layer"), "swap .* and .* swap"),
        (("f16", 5, 512, 64, "rms gate"), "and .* split"),
        (("f16", 3, 64, 64, "layer plain"), ""),
    ],
    ids=str,
)
def test_a_norm_between_each_kind_of_tile(problem, pattern):
    for residual in torch.randn, hard_rows:
        case = normed_rows(*problem, residual=residual)
        for name in norm_tactics(case, pattern):
            assert_as_accurate(case, name)


def test_a_norm_between_matmuls_with_dynamic_rows():
    case = normed_rows("bf16", "m", 64, 1032, "layer", g=Case(m=(1, 9, 16)))
    assert_as_accurate(case, "norm", {"m": 9}, {"m": 1}, {"m": 16})


def hard_rows(shape):
    """The last few rows are those for which x gamma may not serve."""
    x = torch.randn(shape)
    x[0, -1] += 1000
    x[0, -2] += 3
    x[0, -3, 5] = 6e4
    return x


def with_one(value):
    """In each row, at a place of its own."""
    return lambda shape: torch.randn(shape).scatter(-1, torch.arange(16).view(1, 16, 1) * 5, value)


# One row that x gamma does not serve has its warp compute all again, so each kind is tried alone.
ROWS = {
    "zeros": torch.zeros,
    "constant": around(3, 0),
    "off centre": around(1.2),
    "far off centre": around(1000),
    "tiny": around(0, 1e-5),
    "huge": around(0, 1e4),
    "outliers": with_one(6e4),
    "infinite": with_one(math.inf),
    "not a number": with_one(math.nan),
}


@pytest.mark.parametrize("form", ["layer", "rms"])
@pytest.mark.parametrize("gamma", [0.001, 30])
def test_rows_that_float16_barely_holds(form, gamma):
    case = normed_rows("f16", 16, 96, 64, form, gamma=gamma)
    case.weights[0].zero_()  # As above, eager's operand is then exact.
    for fill in ROWS.values():
        case.inputs[1] = "f16", [1, 16, 96], fill
        case.answers.clear()
        assert_as_accurate(case, "norm")


def test_infinite_weights_after_a_norm():
    case = normed_rows("f16", 8, 64, 72)
    case.weights[3][0, 5, 7], case.weights[3][0, 70, 0] = math.inf, -math.inf
    case.check(exact=False, family="norm between")


def test_a_norm_between_matmuls_follows_new_weights():
    case = normed_rows("f16", 8, 64, 72)
    engine = case.check(exact=False, family="norm")
    case.weights = [w.flip(-1) * 2 for w in case.weights]
    engine.load([w.to(DEVICE) for w in case.weights])
    arguments, expected = case.answer(2, {})
    (y,) = engine(*(x.to(DEVICE) for x in arguments))
    torch.testing.assert_close(y.cpu(), expected[0], rtol=0.01, atol=0.02)


@pytest.mark.parametrize(
    ("dtype", "form", "fuses"), [("bf16", "rms", True), ("f16", "layer", False)]
)
def test_live_weights_are_not_prepared_for_a_run(dtype, form, fuses):
    case = normed_rows(dtype, 8, 64, 72, form)
    engine = case.engine(live_weights=True, tactics=["norm"])
    assert ("norm between" in engine.describe()) == fuses
    case.weights = [w.flip(-1) for w in case.weights]
    arguments, expected = case.answer(0, {})
    (y,) = engine(*(x.to(DEVICE) for x in (*arguments, *case.weights)))
    torch.testing.assert_close(y.cpu(), expected[0], rtol=0.03, atol=0.05)


def test_a_fault_in_the_second_matmul_is_reported():
    case = normed_rows("bf16", 8, 64, 72, "rms")
    name = case.tail.pop().split()[1]
    z, at = Value(name, "bf16", [1, 8, 72]), case.input("i64", [1, 8, 72], below(5))
    table = case.input("bf16", [5])
    found = case.node("gather", [table, at], "bf16", z.shape, "index=[0] axes=[0]")
    engine = case.output(case.cast(case.map("add", z, found), "bf16")).check(
        exact=False, family="norm between"
    )
    inputs = [x.to(DEVICE) for x in case.arguments({})]
    inputs[-2][0, 3, 3] = 5
    with pytest.raises(_core.InputError, match="out of range"), torch_kiln.runtime.checked_calls():
        engine(*inputs)


def test_a_tuned_norm_is_remembered(tmp_path):
    case = normed_rows("bf16", 8, 64, 72, "rms")
    options = {"exact": False, "optimization_level": 1, "cache_dir": str(tmp_path)}
    first, again = (case.check(**options) for _ in range(2))
    assert first.describe() == again.describe()


@pytest.mark.parametrize(("dtype", "rows"), [("f16", 41), ("bf16", 1)])
def test_a_norm_adds_the_parts_of_long_sums(dtype, rows):
    g = Case()
    y = g.matmul(g.input(dtype, [1, rows, 2048]), g.weight(dtype, [1, 72, 2048]), affine=2)
    x = g.cast(g.map("add", y, g.input(dtype, y.shape)), dtype)
    g.output(g.cast(normalized(g, x, [2]), dtype), x)
    for name in norm_tactics(g, "adds"):
        assert_as_accurate(g, name)
