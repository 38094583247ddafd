"""Each form of the `tiled` kernel, on problems that end within a tile and within a slice."""

import re

import pytest
import torch
from ir_cases import EMULATED, HAS_GPU, IS_HOPPER, Case, on_gpu
from problems import (
    conv,
    depth_major,
    eight_bit,
    float32,
    grouped,
    matmul,
    quantized_experts,
    weight_only,
)

from torch_kiln import _core
from torch_kiln._runtime.engine import library_dirs

__test__ = HAS_GPU
pytestmark = on_gpu


# (problem, architecture, a pattern for the tactic's name)
CASES = {
    "direct": (lambda: matmul("f16", 1, 150, 264, 200, 2, "residual"), "sm_80", "128x256"),
    "direct gate": (
        lambda: matmul("bf16", 1, 70, 72, 136, 1, "gate"),
        "sm_80",
        "128x128 mma 2x2x1",
    ),
    "odd columns": (lambda: matmul("f16", 3, 33, 37, 72, 0), "sm_80", "64x64 mma 2x2x1"),
    "odd depth": (lambda: matmul("f16", 2, 70, 24, 77, 0), "sm_80", "64x64 mma 2x2x1"),
    "short runs": (lambda: matmul("f16", 2, 70, 24, 78, 0), "sm_80", "128x64 mma"),
    "warps along the depth": (
        lambda: matmul("f16", 1, 50, 56, 600, 1),
        "sm_80",
        r"64x48 \S+ \S+ \d",
    ),
    "swap": (lambda: matmul("bf16", 1, 45, 40, 328, 2, "residual"), "sm_80", r"40x64 .* swap \d"),
    "split": (lambda: matmul("f16", 1, 20, 20, 776, 2, "residual"), "sm_80", "32x32 .* split"),
    "split gate": (lambda: matmul("f16", 1, 20, 24, 520, 1, "gate"), "sm_80", "64x128 .* split"),
    "tf32": (lambda: matmul("f32", 1, 70, 76, 100, 2), "sm_80", r"64x64 mma 2x2x2 \d"),
    "window": (
        lambda: conv("f16", [2, 9, 7, 24], [40, 3, 3, 24], stride=2, padding=1),
        "sm_80",
        r"128x64 mma 4x1x1 \d",
    ),
    "taps": (
        lambda: conv("f16", [3, 7, 7, 40], [72, 3, 3, 40], padding=1, residual=True),
        "sm_80",
        r"128x128 mma 2x2x1 taps \d",
    ),
    "taps of groups": (
        lambda: conv("bf16", [2, 70, 32], [48, 5, 16], padding=6, dilation=3),
        "sm_80",
        "swap taps",
    ),
    "taps of a volume": (
        lambda: conv("f16", [1, 3, 4, 5, 32], [16, 3, 3, 3, 32], padding=1),
        "sm_80",
        "taps split",
    ),
    "int8": (
        lambda: eight_bit("i8", [2, 9, 7, 48], [40, 3, 3, 48], "f16", padding=1),
        "sm_80",
        "taps split",
    ),
    "split floats": (
        lambda: float32(matmul, 1, 70, 40, 132, 2),
        "sm_80",
        r"float32 64x64 \S+ \S+ \d",
    ),
    "scalar": (
        lambda: float32(conv, [2, 6, 7, 12], [24, 2, 3, 12], padding=1),
        "sm_80",
        "64x64 3x",
    ),
    "4-bit weights": (
        lambda: weight_only("bf16", 70, 72, 352, "u8", 32),
        "sm_80",
        r"decoding 64x128 \S+ \S+ \d",
    ),
    "8-bit weights": (lambda: weight_only("bf16", 19, 40, 520, "i8"), "sm_80", "decoding .* split"),
    "experts": (lambda: grouped("f16", 5, 90, 80, 136, "gate"), "sm_80", "64x128 mma"),
    "4-bit experts": (
        lambda: quantized_experts("f16", 4, 40, 48, 192, "u8", 64, 2),
        "sm_80",
        "swap",
    ),
    "depth-major experts": (lambda: depth_major("f16", 3, 70, 40, 72), "sm_80", "64x64 mma 2x2x1"),
    "Turing": (lambda: matmul("f16", 1, 150, 136, 200, 1), "sm_75", r"128x128 mma 2x2x1 \d"),
    "taps on Turing": (
        lambda: conv("f16", [2, 6, 7, 32], [40, 3, 3, 32], padding=1),
        "sm_75",
        r"128x64 mma 4x1x1 taps \d",
    ),
    "bfloat16 experts on Turing": (
        lambda: quantized_experts("bf16", 3, 40, 24, 96, "i8", 32),
        "sm_75",
        "32x32",
    ),
}
if IS_HOPPER:  # Without wgmma, it stands for the later GPUs that have TMA.
    CASES |= {
        "TMA": (
            lambda: matmul("f16", 1, 150, 136, 456, 2, "residual"),
            "sm_90",
            r"128x128 mma 2x2x1 tma",
        ),
        "TMA gate": (lambda: matmul("bf16", 1, 70, 72, 136, 1, "gate"), "sm_90", r"2x2x1 tma \d"),
        "TMA swap": (lambda: matmul("f32", 1, 45, 37, 520, 1), "sm_90", "swap tma split"),
        "TMA window": (
            lambda: conv("f16", [2, 9, 7, 64], [40, 2, 3, 64], stride=(2, 1), padding=1),
            "sm_90",
            r"64x32 mma 2x1x4 tma \d",
        ),
        "TMA int8": (
            lambda: eight_bit("i8", [1, 70, 272], [1, 40, 272], "f16"),
            "sm_90",
            "64x64 mma 2x2x1 tma",
        ),
        "early weights": (lambda: matmul("f16", 1, 50, 56, 600, 1), "sm_90", r"2x2x2 \d"),
    }


def tactic_like(case, arch, pattern):
    """Which tactics there are depends on the card's figures."""
    estimator = _core.Estimator(case.graph(), arch, library_dirs())
    names = [name for step in range(estimator.steps()) for name in estimator.estimates(step, {})]
    return min(name for name in names if name.startswith("tiled") and re.search(pattern, name))


@pytest.mark.parametrize("name", CASES)
def test_form(name):
    build, arch, pattern = CASES[name]
    case = build()
    case.check(family=tactic_like(case, arch, pattern), arch=arch)


def test_taps_share_the_pixels_of_lines_of_any_length():
    g = Case(n=(1, 2, 9), w=(1, 9, 99))
    x, w = g.input("f16", ["n", 3, "w", 24]), g.weight("f16", [40, 2, 3, 24])
    g.output(g.conv(x, w, stride=(2, 1), padding=(1, 2), dilation=(1, 2), affine=1))
    calls = [{"n": n, "w": w} for n, w in [(2, 9), (1, 1), (5, 2), (3, 31)]]
    g.check(*calls, family="tiled 64x64 mma 2x2x1 taps", arch="sm_80")


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", *["sm_90"] * IS_HOPPER])
@pytest.mark.parametrize("depth", [24, 136])
def test_a_block_takes_several_tiles(depth, arch):
    """With the small depth, it fetches several tiles ahead."""
    rows = 1100 if EMULATED and not IS_HOPPER else 20011
    case = matmul("f16", 1, rows, 72, depth, 1, "residual")
    tma = " tma" * (arch == "sm_90" and depth > 64)
    case.check(family=tactic_like(case, arch, rf"64x64 mma 2x2x1{tma} \S+ persistent"), arch=arch)


@pytest.mark.skipif(EMULATED or not IS_HOPPER, reason="it takes a real GPU with TMA")
@pytest.mark.parametrize("tile", ["128x64 mma 4x1x1", "64x128 mma 2x2x1"])
def test_tma_does_not_overwrite_fragments_that_are_being_loaded(tile):
    """The epilogues of the other blocks on a multiprocessor hold those loads up."""
    case = matmul("f16", 1, 12544, 1024, 256, 1, "residual")
    tactic = tactic_like(case, "sm_90", f"{tile} tma 3x128B persistent")
    engine = case.engine(tactics=[tactic], arch="sm_90")
    x, residual = (each.cuda() for each in case.arguments({}))
    w, bias = (each.cuda().float() for each in case.weights)
    expected = ((x.float() @ w.mT + bias).abs() + residual).half()
    for _ in range(50):
        assert torch.equal(engine(x, residual)[0], expected)
