"""The matmul, convolution and attention kernels that every GPU runs, against the oracle."""

import pytest
import torch
from ir_cases import DEVICE, HAS_GPU, Case, among, on_gpu
from problems import CONVOLUTIONS, attention

from comparing import relative_error

__test__ = HAS_GPU
pytestmark = on_gpu

# (batch, rows, columns, depth)
PRODUCTS = [(1, 1, 1, 1), (1, 1, 200, 96), (1, 70, 72, 136), (3, 33, 17, 9), (2, 130, 136, 20)]


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32", "tf32", "f64", "i32"])
@pytest.mark.parametrize("sizes", PRODUCTS, ids=str)
def test_matmul(dtype, sizes):
    batch, m, n, k = sizes
    dtype, attributes = ("f32", "tf32") if dtype == "tf32" else (dtype, "")
    g = Case()
    a, b = g.input(dtype, [batch, m, k]), g.input(dtype, [batch, n, k])
    g.output(g.matmul(a, b, affine=m % 3, attributes=attributes)).check()


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_matmul_with_epilogue_and_dynamic_sizes(dtype, arch):
    g = Case(m=(0, 64, 300), k=(0, 40, 100))
    x, residual = g.input(dtype, [1, "m", 72]), g.input(dtype, [1, "m", 88])
    y = g.map("add", g.matmul(x, g.weight(dtype, [1, 88, 72]), affine=2, dtype="f32"), residual)
    g.output(g.cast(g.map("max", y, g.constant(0, y)), dtype))
    z = g.matmul(g.input(dtype, [2, "m", "k"]), g.input(dtype, [2, "m", "k"]))
    g.output(g.permute(z, [1, 0, 2]))
    calls = [{"m": m, "k": k} for m, k in [(64, 40), (1, 1), (0, 3), (5, 0), (131, 67)]]
    g.check(*calls, family="tiled", arch=arch)


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_gated_matmul(dtype):
    g = Case()
    x = g.input(dtype, [1, 37, 64], torch.randn)
    up, gate = (g.matmul(x, g.weight(dtype, [1, 96, 64], torch.randn), affine=1) for _ in range(2))
    g.output(g.cast(g.map("mul", up, g.map("sigmoid", gate)), dtype)).check(exact=False)


@pytest.mark.parametrize("family", ["loops with prologue", "tiled", "thin"])
@pytest.mark.parametrize("rows", [1, 3, "m"])
def test_a_norm_runs_in_the_step_of_a_matmul_of_few_rows(rows, family):
    g = Case(**({"m": (1, 2, 16)} if rows == "m" else {}))
    x = g.input("bf16", [1, rows, 264])
    y = g.cast(g.map("sub", x, g.spread(g.reduce("max", x, [2]), x.shape)), "bf16")
    up, gate = (g.matmul(y, g.weight("bf16", [1, 40, 264], among([-1, 0, 0, 1]))) for _ in range(2))
    g.output(g.cast(g.map("max", up, g.map("abs", gate)), "bf16"))
    engine = g.check({"m": 2}, {"m": 16}, family=family)
    assert "1 steps in each call" in engine.describe()


def test_float32_is_not_rounded_to_tf32():
    g = Case()
    a = g.input("f32", [1, 64, 64], among([1 + 2**-12, 1 - 2**-13]))
    g.output(g.matmul(a, g.weight("f32", [1, 64, 64]))).check(family="tiled")


@pytest.mark.parametrize("dtype", ["f16", "f32"])
@pytest.mark.parametrize(("x", "w", "window"), CONVOLUTIONS, ids=str)
def test_convolution(dtype, x, w, window):
    g = Case()
    y = g.conv(g.input(dtype, x), g.weight(dtype, w), affine=w[0] % 3, **window)
    g.output(g.cast(g.map("abs", y), dtype)).check()


@pytest.mark.parametrize("family", ["stem", "tiled"])
@pytest.mark.parametrize(
    ("dtype", "w", "window"),
    [
        ("f16", [40, 7, 7, 3], {"stride": 2, "padding": 3}),
        ("bf16", [70, 3, 2, 4], {"stride": (1, 3), "dilation": 2, "padding": (2, 1)}),
        ("f32", [21, 3, 3, 1], {"padding": 1, "attributes": "tf32"}),
    ],
    ids=str,
)
def test_few_channels_are_read_as_they_lie(dtype, w, window, family):
    g = Case(n=(1, 2, 8), h=(3, 30, 400), w=(3, 40, 400))
    x = g.permute(g.input(dtype, ["n", w[3], "h", "w"]), [0, 2, 3, 1])
    y = g.conv(x, g.weight(dtype, w), affine=2, **window)
    sizes = [(2, 30, 40), (1, 3, 3), (3, 17, 71)]
    engine = g.output(y).check(*(dict(zip("nhw", s)) for s in sizes), family=family)
    assert "1 steps in each call" in engine.describe()


@pytest.mark.parametrize(("taps", "stride", "dilation"), [(3, 1, 1), (5, 2, 1), (3, 1, 2)])
def test_depthwise_lines_of_any_length(taps, stride, dilation):
    g = Case(h=(1, 56, 100), w=(1, 61, 100))
    x, w = g.input("f16", [2, "h", "w", 72]), g.weight("f16", [72, taps, taps, 1])
    y = g.conv(x, w, stride, taps // 2 * dilation, dilation, affine=2)
    g.output(y).check(*({"h": h, "w": w} for h, w in [(5, 23), (3, 8), (1, 1), (2, 3), (4, 14)]))


def test_a_wide_depthwise_window_shares_its_loads():
    g = Case(n=(1, 500, 1000))
    g.output(g.conv(g.input("f16", [8, "n", 512]), g.weight("f16", [512, 31, 1]), padding=15))
    engine = g.check(*({"n": n} for n in (45, 7, 1)))
    (step,) = engine.profile(g.arguments({"n": 45})[0].to(DEVICE))
    assert "windows" in step["tactic"]


def test_convolution_with_dynamic_sizes():
    g = Case(n=(0, 2, 8), h=(1, 8, 40), w=(1, 8, 40))
    x = g.input("bf16", ["n", "h", "w", 16])
    y = g.conv(x, g.weight("bf16", [24, 3, 3, 16]), stride=2, padding=1, affine=1)
    sizes = [(2, 8, 8), (1, 1, 1), (0, 4, 4), (3, 17, 6)]
    g.output(g.permute(y, [0, 3, 1, 2])).check(*(dict(zip("nhw", s)) for s in sizes))


@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "keys", "size", "mask", "causal"),
    [
        ("f16", (2, 2), 64, 128, 64, None, False),
        ("bf16", (1, 1), 197, 197, 64, None, False),
        ("f16", (4, 2), 150, 150, 32, None, True),
        ("f16", (1, 1), 20, 140, 8, None, True),
        ("f16", (1, 1), 140, 20, 40, None, True),
        ("bf16", (4, 1), 1, 300, 128, "padding", False),
        ("f16", (1, 1), 33, 77, 256, "f16", False),
        ("f16", (2, 2), 70, 72, 80, "f32", True),
        ("f16", (2, 2), 40, 131, 16, "sparse", False),
    ],
    ids=str,
)
def test_attention(dtype, heads, queries, keys, size, mask, causal):
    g = attention(Case(), dtype, heads, queries, keys, size, mask, causal)
    g.check(exact=False, family="flash")


@pytest.mark.parametrize("tactic", ["4x16 rows, 1x32 keys;", "4x16 rows, 1x32 keys, mma totals"])
@pytest.mark.parametrize("growth", [0.01, 0.3, 1e12])
def test_attention_follows_scores_that_grow_from_key_to_key(growth, tactic):
    """By less than a step rescales for, by more, and until their rounding errors would overflow."""
    g, shape = Case(), [1, 1, 300, 16]
    q = g.input("bf16", shape, lambda shape: torch.rand(shape) + 0.5)
    k = g.input("bf16", shape, lambda shape: (growth * torch.arange(300.0)[:, None]).expand(shape))
    v = g.input("bf16", shape, torch.randn)
    g.output(g.node("attention", [q, k, v], "bf16", shape, "value=0.1"))
    g.check(exact=False, family=f"flash {tactic}")


@pytest.mark.parametrize(
    ("arch", "size", "tactic"),
    [
        ("sm_75", 128, "4x32 rows, 1x32 keys"),
        ("sm_75", 256, "4x16 rows, 1x16 keys"),
        ("sm_80", 128, "4x32 rows, 1x64 keys"),
        ("sm_80", 40, "1x16 rows, 4x32 keys, split 4"),
    ],
)
def test_attention_with_one_stage_or_without_clusters(arch, size, tactic):
    g = attention(Case(), "f16", (2, 1), 19, 400, size, "padding")
    g.check(exact=False, family=f"flash {tactic}", arch=arch)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80"])
def test_attention_with_dynamic_sizes(arch):
    g = attention(Case(q=(0, 64, 200), k=(0, 64, 200)), "f16", (2, 2), "q", "k", 64, "padding")
    calls = [{"q": q, "k": k} for q, k in [(64, 64), (1, 1), (0, 5), (5, 0), (130, 67)]]
    g.check(*calls, exact=False, family="flash", arch=arch)


def test_tuned_engine():
    g = Case()
    x = g.matmul(g.input("f16", [1, 40, 64]), g.weight("f16", [1, 64, 64]), affine=1, dtype="f32")
    g.output(g.map("sub", x, g.spread(g.reduce("max", x, [2]), x.shape))).check(
        optimization_level=3
    )


@pytest.mark.parametrize("tile", ["8x16", "32x32"])
@pytest.mark.parametrize("depth", [256, 4096])
def test_small_float32_products_are_as_accurate_as_split_sums(tile, depth):
    """cuBLAS has errors of 1.1e-7 and 1.3e-7 here. One running sum has 2.9e-7 and 1.1e-6."""
    g, x, w = Case(), torch.randn(1, 4, depth), torch.randn(1, 64, depth)
    w[0, 0, 7] = torch.inf
    g.output(g.matmul(g.input("f32", x.shape), g.input("f32", w.shape)))
    (y,) = g.engine(tactics=[f"tiled {tile}"])(x.to(DEVICE), w.to(DEVICE))
    exact = x.double() @ w.double().mT
    assert torch.equal(y[..., 0].cpu(), exact[..., 0].float())
    assert relative_error(y[..., 1:].cpu(), exact[..., 1:]) < 1.5e-7


def test_wide_fp8_sums_keep_their_digits():
    """Ada's tensor cores would lose a quarter of a percent of these."""
    g = Case()
    x, w = (g.input("e4m3", [1, 16, 4096], torch.rand) for _ in range(2))
    g.output(g.matmul(x, w, attributes="wide", dtype="f32"))
    x, w = g.arguments({})
    (y,) = g.engine(tactics=["tiled"])(x.to(DEVICE), w.to(DEVICE))
    assert relative_error(y.cpu(), x.double() @ w.double().mT) < 2e-4
