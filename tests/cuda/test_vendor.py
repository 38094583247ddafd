"""The tactics of cuBLASLt and cuDNN against the oracle.

A library reads an input through a copy and writes an output through scratch memory. So most cases
put a loop before the call and a reduction after it, and then it works on their buffers directly.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from ir_cases import DEVICE, EMULATED, HAS_GPU, IS_HOPPER, Case, among, on_gpu
from problems import CONVOLUTIONS, attention

import torch_kiln
from torch_kiln._runtime.engine import library_dirs

__test__ = HAS_GPU
pytestmark = on_gpu

FLOATS = ["f16", "bf16", "f32", "f64"]


def temporary(g, dtype, shape):
    return g.cast(g.map("neg", g.input(dtype, shape)), dtype)


def consumed(g, y):
    """y, but for a reduction that keeps it from being written to an output."""
    return g.map("sub", y, g.spread(g.reduce("min", y, [1]), y.shape))


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "affine"),
    [
        (1, 70, 72, 136, 1),
        (1, 1, 200, 96, 0),
        (1, 40, 64, 32, 2),
        (3, 33, 17, 9, 1),
        (2, 5, 8, 24, 0),
    ],
)
def test_matmul(dtype, batch, m, n, k, affine):
    g = Case()
    w = g.weight(dtype, [batch, n, k])
    g.output(consumed(g, g.matmul(temporary(g, dtype, [batch, m, k]), w, affine)))
    g.output(g.matmul(g.input(dtype, [batch, m, k]), g.input(dtype, w.shape), affine))
    g.check(family="cublaslt")


@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_matmul_of_views(dtype):
    g = Case()
    rows = temporary(g, dtype, [40, 100])
    heads = g.view(rows, [3, 40, 32], "i1, 32*i0 + i2")
    shifted = g.view(rows, [3, 24, 32], "i1, 3 + i2")
    overlapping = g.view(rows, [3, 20, 32], "i0, 2*i1 + i2")
    reversed_rows = g.view(rows, [3, 16, 32], "39 - i1, 32*i0 + i2")
    shared = g.spread(g.input(dtype, [1, 8, 32]), [3, 8, 32])
    for other in (shifted, overlapping, reversed_rows, shared):
        g.output(consumed(g, g.permute(g.matmul(heads, other), [1, 0, 2])))
    g.check(family="cublaslt")


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_epilogues(dtype):
    g = Case()
    product = lambda x, affine: g.matmul(x, g.weight(dtype, [1, 48, 16]), affine, dtype="f32")
    x, y, z = (g.input(dtype, [1, 37, 16]) for _ in range(3))
    g.output(g.cast(g.map("add", g.map("abs", product(x, 2)), g.input(dtype, [1, 37, 48])), dtype))
    g.output(g.permute(product(y, 1), [0, 2, 1]))
    g.output(g.map("mul", product(z, 1), g.map("abs", product(z, 1))))
    g.check(family="cublaslt")


def test_matmul_with_dynamic_sizes():
    g = Case(b=(1, 2, 4), m=(0, 64, 300), k=(0, 40, 100))
    g.output(g.matmul(g.input("f32", [1, "m", 72]), g.weight("f32", [1, 88, 72]), affine=1))
    g.output(
        consumed(g, g.matmul(temporary(g, "f16", ["b", 9, "k"]), g.input("f16", ["b", "m", "k"])))
    )
    sizes = [(2, 64, 40), (1, 1, 1), (2, 0, 3), (3, 5, 0), (4, 131, 67)]
    g.check(*(dict(zip("bmk", each)) for each in sizes), family="cublaslt")


def test_sums_are_float32():
    """Each partial sum is beyond float16, and a deep product invites splitting."""
    g = Case()
    signs = lambda shape: torch.where(torch.arange(shape[-1]) < shape[-1] // 2, 64, -64).expand(
        shape
    )
    a = g.input("f16", [1, 8, 8192], lambda shape: signs(shape).contiguous())
    g.output(g.matmul(a, g.weight("f16", [1, 8, 8192], among([64])))).check(family="cublaslt")


# Depthwise convolutions become loops, and uneven padding is left to Kiln's own kernels.
@pytest.mark.parametrize("dtype", FLOATS[:3])
@pytest.mark.parametrize(
    ("x", "w", "window"),
    [(x, w, window) for x, w, window in CONVOLUTIONS if w[-1] > 1 and "after" not in window],
    ids=str,
)
def test_convolution(dtype, x, w, window):
    g = Case()
    # cuDNN rounds before the bias is added, so the sums must be small enough for bfloat16.
    weight = g.weight(dtype, w, among([-1, 0, 0, 1]))
    g.output(consumed(g, g.conv(temporary(g, dtype, x), weight, **window)))
    y = g.conv(g.input(dtype, x), weight, affine=1 + w[0] % 3 % 2, **window)
    g.output(g.cast(g.map("abs", y), dtype)).check(family="cudnn")


@pytest.mark.skipif(EMULATED, reason="the emulated cuDNN only convolves")
@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "keys", "size"),
    [("f16", (3, 3), 197, 197, 64), ("bf16", (4, 2), 67, 1031, 128), ("f16", (1, 1), 129, 31, 40)],
)
def test_attention(dtype, heads, queries, keys, size):
    attention(Case(), dtype, heads, queries, keys, size).check(exact=False, family="cudnn")
    g = Case()
    packed = g.cast(g.map("neg", g.input(dtype, [2, keys, 3, heads[0], size], torch.randn)), dtype)
    shape = [2, heads[0], keys, size]
    parts = [g.view(packed, shape, f"i0, i2, {k}, i1, i3") for k in range(3)]
    y = g.node("attention", parts, dtype, shape, "value=0.125")
    g.output(g.cast(g.map("abs", y), dtype)).check(exact=False, family="cudnn")


def contraction(family, fill, attributes=""):
    g = Case()
    if family == "cublaslt":
        x, w = g.input("f32", [1, 64, 1024], fill), g.weight("f32", [1, 64, 1024])
        return g.output(g.matmul(x, w, attributes=attributes))
    x, w = g.input("f32", [1, 8, 8, 64], fill), g.weight("f32", [64, 3, 3, 64])
    return g.output(g.conv(x, w, padding=1, attributes=attributes))


@pytest.mark.parametrize("family", ["cublaslt", "cudnn"])
def test_tf32_only_where_it_is_allowed(family):
    contraction(family, among([1 + 2**-12, 1 - 2**-12])).check(family=family)
    contraction(family, among([1, -1, 2]), "tf32").check(family=family)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("family", ["cublaslt", "cudnn"])
def test_results_repeat(family, rank):
    g = contraction(family, torch.randn)
    engine = g.check(exact=False, family=f"{family} #{rank}")
    x = g.arguments({})[0].to(DEVICE)
    first = engine(x)[0]
    assert all(torch.equal(engine(x.clone())[0], first) for _ in range(3))


@pytest.mark.parametrize("family", ["cublaslt", "cudnn"])
def test_tuning_among_a_librarys_suggestions(family):
    contraction(family, among([1, -1])).check(family=family, optimization_level=3)


UNUSABLE = {
    "cublaslt": (
        "libcublasLt.so.13",
        "cublasLtGetVersion",
        110904,
        "cuBLASLt",
        "11.9.4.* 12 or 13",
    ),
    "cudnn": ("libcudnn.so.9", "cudnnGetVersion", 8907, "cuDNN", "8.9.7.* version 9"),
}


def without_library(family, message):
    """Runs in a process of its own, since a library that was opened stays open."""
    g = contraction(family, among([1, -1]))
    assert family in str(torch_kiln._core.tactics_for(g.graph(), "sm_80", library_dirs()))
    # Without wgmma the estimates favour the library. A stand-in would not even consider it.
    options = {"arch": "sm_90" if IS_HOPPER else None, "optimization_level": 0}
    assert family not in g.check(**options).describe()
    with pytest.raises(torch_kiln.PlatformError, match=f"{UNUSABLE[family][3]}.*{message}.*pip"):
        g.check(family=family, **options)


@pytest.mark.parametrize("is_old", [False, True], ids=["missing", "old"])
def test_an_unusable_library_is_avoided_or_named(is_old, tmp_path):
    for name in ["libcuda.so.1", "libnvrtc.so.13"] * EMULATED:
        (tmp_path / name).symlink_to(Path(os.environ["KILN_LIBRARY_DIR"], name))
    script = "import emulation; emulation.emulate()\n" * EMULATED + "import test_vendor\n"
    for family, (file, function, version, _, versions) in UNUSABLE.items():
        (tmp_path / file).touch()
        if is_old:
            source = f"unsigned long {function}() {{ return {version}; }}".encode()
            command = ["cc", "-shared", "-xc", "-", "-o", tmp_path / file]
            subprocess.run(command, input=source, check=True)
        message = versions if is_old else "could not be loaded"
        script += f"test_vendor.without_library({family!r}, {message!r})\n"
    env = {"KILN_LIBRARY_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | env, check=True)
